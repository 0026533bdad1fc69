"""The labels that a person may have started from, and how their sheet differs from each."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from sam3_triton.workflows.label.corrections.compare import SheetReading
from sam3_triton.workflows.label.corrections.ledger import Revision
from sam3_triton.workflows.label.corrections.readings import Base
from sam3_triton.workflows.label.corrections.sheets import Sheet
from sam3_triton.workflows.label.history import History
from sam3_triton.workflows.label.labelled import Labelled, placed
from sam3_triton.workflows.label.recipe import LabelRecipe
from sam3_triton.workflows.label.things import Thing
from sam3_triton.workflows.shapes import Size


class Start(NamedTuple):
    recipe: LabelRecipe
    things: list[Thing]
    was_corrected: bool = False  # in the run's output
    is_edited: bool = False  # then, or in an export since
    rejected: frozenset[int] = frozenset()  # the keys of what had been deleted


class Difference(NamedTuple):
    changed: set[int]  # the objects' keys
    shaped: set[int]  # the rows of the sheet whose shapes were not given
    recipe: LabelRecipe
    given: list[Thing]
    own: list[Thing]  # the sheet's
    frozen: set[int]  # the classes that it settles
    unoffered: list[Thing]  # the objects of the other classes

    @property
    def changes(self) -> int:
        return len(self.changed)


@dataclass(eq=False)
class Comparison:
    """Of one sheet."""

    history: History
    named: Callable[..., int]  # `Lineage.named`
    image: int
    version: str
    edits: list[Revision]  # of the image, so far
    sheet: Sheet
    size: Size
    source: str
    marked: int | None  # the last run with the settings that the sheet names

    def __post_init__(self) -> None:
        self.drawn = self.sheet.read(self.size)
        self._reading = SheetReading(self.drawn, self.sheet, self.size, self.source)
        self._own = [n for n, edit in enumerate(self.edits) if edit.line == self.sheet.line]
        self._differences: dict[Hashable, Difference] = {}

    def start_of(self, base: Base) -> Start:
        recipe = self.history.recipe_of(base.run or self.history.run)
        then = next((edit.result for edit in reversed(self.edits) if edit.run <= base.run), None)
        exported = (x for reading in base.exports for x in reversed(self.edits) if reading.made(x))
        if edit := next(exported, None):
            things, result = self._start_from(edit, recipe).things, edit.result
        else:
            labels = base.run and self.history.labels(self.image, self.version, base.run, then)
            things, result = labels.things if labels else [], then
        rejected = frozenset(thing.key for thing in (result.rejected if result else ()))
        return Start(recipe, things, bool(then), bool(result), rejected)

    def may_be(self, start: Start) -> bool:
        """Our own files say whether each image had been corrected."""
        return not self.marked or self.sheet.was_corrected in (None, start.was_corrected)

    def has_more_classes(self, recipe: LabelRecipe) -> bool:
        """Whether the tool tells apart classes that are one in the recipe."""
        labels = self.sheet.labels or ()
        kinds = {self.named(label, among=recipe.kinds) for label in labels}
        return len(kinds) < len({label.casefold() for label in labels})

    def effect(self, found: Difference) -> Hashable:
        """Equal for differences that leave the image the same. False for none."""
        if not (found.changes and self.edits and (now := self.edits[-1].result)):
            return bool(found.changes) and not self.sheet.confirmed
        keys, own = {thing.key for thing in now.things}, set(found.own)
        changed = {(x.key, bool(x.source)) for x in found.given if x.key in keys and x not in own}
        return bool(changed or found.shaped) and (frozenset(changed), len(found.shaped))

    def guessed(self, likeliest: int = 0) -> Difference:
        """Where no base is known, from the closest labels that the image has had."""
        run = self.marked or likeliest or self.history.finished or self.history.run
        return self.closest((Start(x.recipe, x.things) for x in self._possible(run) if x), run)

    def starts_in_place(self, made: Sequence[int]) -> Iterator[Start]:
        """`made` are the runs that may have written the file, newest first."""
        if self._own and (last := self.edits[self._own[-1]]).run > made[0]:
            yield self._start_from(last, self.history.recipe_of(made[0]))
            return
        for run in made:
            then = next((edit.result for edit in reversed(self.edits) if edit.run <= run), None)
            if labels := self.history.labels(self.image, self.version, run, then):
                yield Start(labels.recipe, labels.things)

    def closest(self, starts: Iterable[Start], run: int) -> Difference:
        """Of equals the first, since taking an edit for a later one could hide a conflict."""
        best = None
        for difference in map(self.against, starts):
            if not difference.changes:
                return difference
            best = difference if best is None or difference.changes < best.changes else best
        return best or self.against(Start(self.history.recipe_of(run), []))

    def against(self, start: Start) -> Difference:
        if (key := (start.recipe, *start.things)) not in self._differences:
            self._differences[key] = self._against(start)
        return self._differences[key]

    def _against(self, start: Start) -> Difference:
        recipe, kinds = start.recipe, start.recipe.kinds
        kind_of = partial(self.named, among=kinds)
        shown = set(kinds) & self._offered(recipe) | {kind_of(one.label) for one in self.drawn}
        given = [thing for thing in start.things if thing.kind in shown or thing.kind not in kinds]
        others = [x for x in start.things if x.kind not in shown and x.kind in kinds]
        earlier = self.edits[-1].result if self.edits else None
        gone, _ = placed(earlier.rejected if earlier else (), recipe, self.history.lineage)
        own, shaped = self._reading.against(given, kind_of, [x._replace(source="") for x in gone])
        changed = {thing.key for thing in set(given) ^ set(own)}
        return Difference(changed, shaped, recipe, given, own, shown, others)

    def _offered(self, recipe: LabelRecipe) -> set[int]:
        sheet = self.sheet
        if sheet.labels is None:
            return set(recipe.kinds)
        offered = {self.named(label, among=recipe.kinds) for label in sheet.labels}
        if sheet.only_used:  # a class's last object may have been deleted since
            for edit in (self.edits[n] for n in self._own):
                offered.update(thing.kind for thing in self._start_from(edit, recipe).things)
        return offered

    def _possible(self, run: int) -> Iterator[Start | Labelled | None]:
        """The tool has at least what it gave us the last time."""
        history, edits, own, sheet = self.history, self.edits, self._own, self.sheet
        labels, recipe = partial(history.labels, self.image, self.version), history.recipe_of(run)
        if own:
            yield self._start_from(edits[own[-1]], recipe)
            if sheet.was_corrected is False and not sheet.confirmed:  # a copy from before that
                yield labels(run, None)
        elif not (edits and sheet.was_corrected):
            if edits and not self.marked and (before := history.before(edits[0].run)):
                yield labels(before, None)
            yield labels(run, None)
        for edit in edits[own[-1] if own else 0 :]:
            if edit.run < history.run and edit.line:  # or another export of that same work
                yield self._start_from(edit, recipe)
            if edit.run < history.run and sheet.was_corrected is not False:
                yield labels(run, edit.result)

    def _start_from(self, edit: Revision, recipe: LabelRecipe) -> Start:
        kept, waiting = placed(edit.own, recipe, self.history.lineage)
        return Start(recipe, kept + waiting)
