"""The labels that a person may have started from, and how their sheet differs from each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from sam3_triton.workflows.label.corrections.compare import SheetReading
from sam3_triton.workflows.label.corrections.ledger import Revision
from sam3_triton.workflows.label.corrections.sheets import Sheet
from sam3_triton.workflows.label.history import History
from sam3_triton.workflows.label.labelled import Labelled, placed
from sam3_triton.workflows.label.recipe import LabelRecipe
from sam3_triton.workflows.label.things import Thing
from sam3_triton.workflows.shapes import Size


class Start(NamedTuple):
    recipe: LabelRecipe
    things: list[Thing]


class Difference(NamedTuple):
    changes: int  # objects
    drawn: int  # those of them that were added or altered, not deleted
    recipe: LabelRecipe
    given: list[Thing]
    own: list[Thing]  # the sheet's
    frozen: set[int]  # the classes that it settles
    unoffered: list[Thing]  # the objects of the other classes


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

    def __post_init__(self) -> None:
        self.drawn = self.sheet.read(self.size)
        self._reading = SheetReading(self.drawn, self.sheet, self.size, self.source)
        self._own = [n for n, edit in enumerate(self.edits) if edit.line == self.sheet.line]

    def starts(self, runs: Iterable[int], is_guess: bool = False) -> Iterator[Start]:
        """If the tool was given one of these runs' labels. Oldest first, and each once."""
        met: list[Start] = []
        for run in runs:
            for labels in filter(None, self._possible(run, is_guess)):
                if (start := Start(labels.recipe, labels.things)) not in met:
                    met.append(start)
                    yield start

    def starts_in_place(self, made: Sequence[int]) -> Iterator[Start]:
        """`made` are the runs that may have written the file, newest first."""
        if self._own and (last := self.edits[self._own[-1]]).run > made[0]:
            yield self._start_from(last, self.history.recipe_of(made[0]))
            return
        for run in made:
            then = next((edit.result for edit in reversed(self.edits) if edit.run <= run), None)
            if labels := self.history.labels(self.image, self.version, run, then):
                yield Start(labels.recipe, labels.things)

    def closest(self, starts: Iterable[Start]) -> Difference | None:
        """Of equals the first, since taking an edit for a later one could hide a conflict."""
        best = None
        for difference in map(self.against, starts):
            if not difference.changes:
                return difference
            best = difference if best is None or difference.changes < best.changes else best
        return best

    def against(self, start: Start) -> Difference:
        recipe, kinds = start.recipe, start.recipe.kinds
        kind_of = partial(self.named, among=kinds)
        shown = set(kinds) & self._offered(recipe) | {kind_of(one.label) for one in self.drawn}
        given = [thing for thing in start.things if thing.kind in shown or thing.kind not in kinds]
        others = [x for x in start.things if x.kind not in shown and x.kind in kinds]
        earlier = self.edits[-1].result if self.edits else None
        gone, _ = placed(earlier.rejected if earlier else (), recipe, self.history.lineage)
        own = self._reading.against(given, kind_of, [x._replace(source="") for x in gone])
        changed = {thing.key for thing in set(given) ^ set(own)}
        return Difference(
            len(changed), len(set(own) - set(given)), recipe, given, own, shown, others
        )

    def _offered(self, recipe: LabelRecipe) -> set[int]:
        sheet = self.sheet
        if sheet.labels is None:
            return set(recipe.kinds)
        offered = {self.named(label, among=recipe.kinds) for label in sheet.labels}
        if sheet.only_used:  # a class's last object may have been deleted since
            for edit in (self.edits[n] for n in self._own):
                offered.update(thing.kind for thing in self._start_from(edit, recipe).things)
        return offered

    def _possible(self, run: int, is_guess: bool) -> Iterator[Start | Labelled | None]:
        """The tool has at least what it gave us the last time."""
        history, edits, own, sheet = self.history, self.edits, self._own, self.sheet
        labels, recipe = partial(history.labels, self.image, self.version), history.recipe_of(run)
        if own:
            yield self._start_from(edits[own[-1]], recipe)
        elif not (edits and sheet.was_corrected):
            if edits and is_guess and (before := history.before(edits[0].run)):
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
