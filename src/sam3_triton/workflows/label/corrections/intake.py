"""From a sheet to a correction: what did the person start from, and what did they change?"""

import io
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import xxhash
from PIL import Image

from sam3_triton.errors import InvalidInput
from sam3_triton.images.samples import orientation
from sam3_triton.workflows.label.corrections.compare import SheetReading
from sam3_triton.workflows.label.corrections.exports import ToolExport
from sam3_triton.workflows.label.corrections.ledger import EditLedger, Revision
from sam3_triton.workflows.label.corrections.merge import Merge
from sam3_triton.workflows.label.corrections.names import Names
from sam3_triton.workflows.label.corrections.sheets import Drawn, Sheet
from sam3_triton.workflows.label.history import History
from sam3_triton.workflows.label.inventory import Inventory
from sam3_triton.workflows.label.labelled import Labelled, placed
from sam3_triton.workflows.label.recipe import LabelRecipe
from sam3_triton.workflows.label.store import Entry
from sam3_triton.workflows.label.things import Thing
from sam3_triton.workflows.shapes import Size

log = logging.getLogger(__name__)

# What malformed values in a person's file can raise. `InvalidInput` is a `ValueError`.
FAULTS = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
_LOGGED = 10  # of the edits that cannot be read; summary.json has them all


class Start(NamedTuple):
    """Labels that a person may have started from."""

    recipe: LabelRecipe
    things: list[Thing]


class _Difference(NamedTuple):
    changes: int  # objects
    recipe: LabelRecipe
    given: list[Thing]
    own: list[Thing]  # the sheet's
    frozen: set[int]  # the classes that it settles


class Taken(NamedTuple):
    own: Labelled  # what the sheet says
    is_edit: bool
    given: list[Thing]


@dataclass(eq=False)
class EditIntake:
    inventory: Inventory
    history: History
    ledger: EditLedger
    edited: set[int] = field(default_factory=set)  # the images, in this run
    unread: dict[str, str] = field(default_factory=dict)  # why, for each place

    def __post_init__(self) -> None:
        self._named = cache(self.history.lineage.named)

    def pass_over(self, place: str, reason: object) -> None:
        if len(self.unread) < _LOGGED:
            log.warning("Warning: cannot use %s: %s", place, reason)
        self.unread[place] = str(reason)

    def take_export(self, export: ToolExport) -> None:
        """Giving the same file again changes nothing, whatever has been corrected since."""
        store = self.inventory.store
        names, matched = Names(self.inventory.entries, store.written), 0
        listing = store.database.fact("listed") or {}
        by_id = {entry.id: entry for entry in self.inventory.entries}
        used, unlisted = set[int](), Counter[int]()
        with store.database.transaction():
            for number, sheet in enumerate(export.sheets):
                # In a copy of our own COCO file, names are those of the time.
                image, version, _ = listing.get("images", {}).get(sheet.name, (0, "", ""))
                try:
                    if not (sheet.settings and not sheet.picture and (entry := by_id.get(image))):
                        entry = names.find(sheet.name, sheet.picture)
                        version = entry.version or entry.content
                    matched += 1
                    self._check_shown_upright(entry, sheet)
                    mark = _mark(export.digest, number, version)
                    if not self.ledger.has_seen(mark):
                        own, _, given = self.take(entry, version, sheet, str(export.path))
                        used.update(thing.kind for thing in own.things)
                        if sheet.labels is None and not sheet.settings:
                            unlisted.update(thing.kind for thing in given)
                        self.ledger.see(mark)
                except FAULTS as error:
                    self.pass_over(f"{export.path}: {sheet.name}", error)
        for kind in sorted(unlisted.keys() - used):  # or the tool did not offer that class
            log.warning(
                f"Warning: %s has no %s at all, so {unlisted[kind]:,} count as deleted.",
                *(export.path, self.history.lineage.name(kind)),
            )
        if not matched:
            raise InvalidInput(
                f"{export.path} names no image of {self.inventory.folder}; "
                f"its first is {export.sheets[0].name!r}"
            )

    def written(self, entry: Entry, version: str, run: int) -> Labelled | None:
        correction = self.ledger.correction(entry.id, version, run)
        return self.history.labels(entry.id, version, run, correction)

    def size_of(self, entry: Entry, version: str, runs: Sequence[int]) -> Size:
        for run in runs:
            if answer := self.history.answer(entry.id, version, run):
                return answer.size
        copy = None if entry.stamp else self.inventory.copy_of(entry)
        return self.inventory.read(entry, copy).picture().size

    def take(
        self, entry: Entry, version: str, sheet: Sheet, source: str, made: Sequence[int] = ()
    ) -> Taken:
        """`made` are the runs that may have written the file, if it is one of ours in its place."""
        history, edits = self.history, self.ledger.edits(entry.id, version)
        marked = history.last_with(sheet.settings) if sheet.settings else None
        runs = list(made) or [marked or history.finished or history.run]
        size = self.size_of(entry, version, runs)
        drawn = sheet.read(size)
        untouched = _mark(sheet.name, version, sorted(map(repr, drawn)))
        is_new_line = all(edit.line != sheet.line for edit in edits)
        if made and not self._is_outdated(sheet, edits, made[0]):
            starts = self._starts_in_place(entry, version, sheet, edits, made)
        else:
            starts = self._starts(entry, version, sheet, edits, marked or runs[0])
        earlier = edits[-1].result if edits else None
        reading = SheetReading(drawn, sheet, size, source)
        options = [
            self._compare(reading, drawn, sheet, start, (earlier and earlier.rejected) or [])
            for start in starts
        ]
        # Of equals the oldest, since taking an edit for a later one could hide a conflict.
        changes, recipe, given, own, frozen = min(options, key=attrgetter("changes"))
        taken = Taken(Labelled(recipe, size, own), bool(changes), given)
        if not made and not sheet.confirmed and is_new_line:
            # A tool exports the images that nobody has touched again and again.
            if self.ledger.has_seen(untouched):
                return taken._replace(is_edit=False)
            if not changes:
                self.ledger.see(untouched)
        if not changes and not (sheet.confirmed and is_new_line):
            return taken

        merge = Merge(given, partial(self._place, recipe), size[1])
        result = merge.apply(earlier, own, frozen, source)
        conflicts = [
            {"kept": self._described(later), "other": self._described(other)}
            for later, other in merge.conflicts
        ]
        if edits and (edits[-1].run == history.run or not changes):
            conflicts = edits[-1].conflicts + conflicts
        if earlier and changes and set(result.things) != set(own) and entry.id in self.edited:
            log.info("%s was edited in several files. The edits are merged.", entry.title)
        self.ledger.add(
            entry.id, version, Revision(history.run, sheet.line, own, result, conflicts)
        )
        self.edited.add(entry.id)
        return taken

    def _check_shown_upright(self, entry: Entry, sheet: Sheet) -> None:
        if sheet.from_browser and entry.stamp and ".webp" in sheet.name.lower():
            data = io.BytesIO(self.inventory.read(entry).data)
            with suppress(OSError), Image.open(data, formats=["WEBP"]) as image:
                if orientation(image) != 1:
                    raise ValueError(
                        "browsers ignore a WebP's EXIF rotation; label an upright copy"
                    )

    def _is_outdated(self, sheet: Sheet, edits: list[Revision], run: int) -> bool:
        """Whether a tool that had an earlier version of our file has saved over it."""
        then = next((edit.result for edit in reversed(edits) if edit.run <= run), None)
        is_of_then = sheet.settings in ("", self.history.recipe_of(run).digest)
        return not is_of_then or (then is not None and sheet.was_corrected is False)

    def _starts_in_place(
        self, entry: Entry, version: str, sheet: Sheet, edits: list[Revision], made: Sequence[int]
    ) -> list[Start]:
        recipe = self.history.recipe_of(made[0])
        if since := [edit for edit in edits if edit.line == sheet.line and edit.run > made[0]]:
            return [self._start_from(since[-1], recipe)]
        written = (self.written(entry, version, run) for run in made)
        return [Start(x.recipe, x.things) for x in written if x] or [Start(recipe, [])]

    def _starts(
        self, entry: Entry, version: str, sheet: Sheet, edits: list[Revision], run: int
    ) -> list[Start]:
        """Oldest first. The tool has at least what it gave us the last time."""
        history, recipe = self.history, self.history.recipe_of(run)

        def possible() -> Iterator[Start | Labelled | None]:
            own = [n for n, edit in enumerate(edits) if edit.line == sheet.line]
            if own:
                yield self._start_from(edits[own[-1]], recipe)
            elif not (edits and sheet.was_corrected):
                if edits and not sheet.settings and (before := history.before(edits[0].run)):
                    yield history.labels(entry.id, version, before, None)
                yield history.labels(entry.id, version, run, None)
            for edit in edits[own[-1] if own else 0 :]:
                if edit.run < history.run and edit.line:  # or another export of that same work
                    yield self._start_from(edit, recipe)
                if edit.run < history.run and sheet.was_corrected is not False:
                    yield history.labels(entry.id, version, run, edit.result)

        starts = [Start(start.recipe, start.things) for start in possible() if start]
        return starts or [Start(recipe, [])]

    def _start_from(self, edit: Revision, recipe: LabelRecipe) -> Start:
        kept, waiting = placed(edit.own, recipe, self.history.lineage)
        return Start(recipe, kept + waiting)

    def _compare(
        self,
        reading: SheetReading,
        drawn: list[Drawn],
        sheet: Sheet,
        start: Start,
        deleted: list[Thing],
    ) -> _Difference:
        recipe, kinds = start.recipe, start.recipe.kinds
        kind_of = partial(self._named, among=kinds)
        shown = set(kinds) & set(kinds if sheet.labels is None else map(kind_of, sheet.labels))
        shown |= {kind_of(one.label) for one in drawn}
        given = [thing for thing in start.things if thing.kind in shown or thing.kind not in kinds]
        gone, _ = placed(deleted, recipe, self.history.lineage)
        own = reading.against(given, kind_of, [thing._replace(source="") for thing in gone])
        changed = {thing.key for thing in set(given) ^ set(own)}
        return _Difference(len(changed), recipe, given, own, shown)

    def _place(self, recipe: LabelRecipe, thing: Thing) -> int:
        kind = self.history.lineage.place(thing, recipe.kinds)
        return thing.kind if kind is None else kind

    def _described(self, side: Thing | str) -> dict[str, Any]:
        if isinstance(side, str):
            return {"file": side, "deleted": True}
        box = [round(number, 2) for number in side.box]
        return {"file": side.source, "class": self.history.lineage.name(side.kind), "box": box}


def _mark(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())
