"""From a sheet to a correction: what did the person start from, and what did they change?"""

import io
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

import xxhash
from PIL import Image

from sam3_triton.errors import InvalidInput
from sam3_triton.images.samples import orientation
from sam3_triton.workflows.label.corrections import origin
from sam3_triton.workflows.label.corrections.conflicts import described, open_conflicts
from sam3_triton.workflows.label.corrections.exports import ToolExport
from sam3_triton.workflows.label.corrections.ledger import EditLedger, Revision
from sam3_triton.workflows.label.corrections.merge import Merge
from sam3_triton.workflows.label.corrections.names import Names
from sam3_triton.workflows.label.corrections.sheets import Sheet
from sam3_triton.workflows.label.corrections.starts import Comparison, Difference, Start
from sam3_triton.workflows.label.history import History
from sam3_triton.workflows.label.inventory import Inventory
from sam3_triton.workflows.label.labelled import Labelled
from sam3_triton.workflows.label.recipe import LabelRecipe
from sam3_triton.workflows.label.store import Entry
from sam3_triton.workflows.label.things import Thing
from sam3_triton.workflows.shapes import Size

log = logging.getLogger(__name__)

# What malformed values in a person's file can raise. `InvalidInput` is a `ValueError`.
FAULTS = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
_LOGGED = 10  # of the edits that cannot be read; summary.json has them all


class _Due(NamedTuple):
    """A sheet of an export that no run has read."""

    entry: Entry
    version: str
    sheet: Sheet
    mark: str


class Taken(NamedTuple):
    own: Labelled  # what the sheet says
    is_edit: bool
    unoffered: list[Thing]  # the objects of classes that the person did not have


@dataclass(eq=False)
class EditIntake:
    inventory: Inventory
    history: History
    ledger: EditLedger
    edited: set[int] = field(default_factory=set)  # the images, in this run
    unread: dict[str, str] = field(default_factory=dict)  # why, for each place

    def __post_init__(self) -> None:
        self._named = cache(self.history.lineage.named)
        self._last_with = cache(self.history.last_with)
        self._earlier = self.history.distinct()

    def pass_over(self, place: str, reason: object) -> None:
        if len(self.unread) < _LOGGED:
            log.warning("Warning: cannot use %s: %s", place, reason)
        self.unread[place] = str(reason)

    def take_export(self, export: ToolExport) -> None:
        """Giving the same file again changes nothing, whatever has been corrected since."""
        source, unoffered, unopened = str(export.path), Counter[str](), 0
        with self.inventory.store.database.transaction():
            due = list(self._due(export))
            origins = self._origins(due, source)
            for entry, version, sheet, mark in due:
                if sheet.from_browser and not sheet.confirmed:
                    unopened += 1
                    continue
                try:
                    likely = origins.get(sheet.upload, ()) if self._is_untold(sheet) else ()
                    taken = self.take(entry, version, sheet, source, likely=likely)
                    if sheet.only_used:
                        unoffered.update(self.history.lineage.name(x.kind) for x in taken.unoffered)
                    self.ledger.see(mark)
                except FAULTS as error:
                    self.pass_over(f"{source}: {sheet.name}", error)
        for name, count in unoffered.items():
            log.warning(
                f"Warning: %s has no %s at all, so it leaves the {count:,} in its images alone.",
                *(source, name),
            )
        if unopened:
            log.warning(
                f"Warning: %s does not say if anyone opened its images without objects, so these "
                f"{unopened:,} keep their labels. Label Studio's JSON does say.",
                source,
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
        self,
        entry: Entry,
        version: str,
        sheet: Sheet,
        source: str,
        made: Sequence[int] = (),
        likely: Sequence[int] = (),
    ) -> Taken:
        """`made` are the runs that may have written the file, if it is one of ours in its place.
        `likely` are those that another tool's export seems to have started from.
        """
        history, marked = self.history, self._last_with(sheet.settings)
        if marked and sheet.only_used:  # our tasks come with a configuration of all the classes
            sheet = replace(sheet, labels=None)
        runs = made or likely or [marked or history.finished or history.run]
        comparison = self._comparison(entry, version, sheet, source, runs)
        edits, size = comparison.edits, comparison.size
        untouched = _mark(sheet.name, version, sorted(map(repr, comparison.drawn)))
        is_new_line = all(edit.line != sheet.line for edit in edits)
        earlier = edits[-1].result if edits else None
        if made and not self._is_outdated(sheet, edits, made[0]):
            starts = comparison.starts_in_place(made)
        elif likely:
            starts = comparison.starts(likely)
        else:
            starts = comparison.starts([marked or runs[0]], is_guess=not marked)
        nothing = Start(history.recipe_of(runs[0]), [])
        found = comparison.closest(starts) or comparison.against(nothing)
        # What is only deleted from its upload's labels is an edit, whatever else it then equals.
        if not made and self._is_untold(sheet) and (found.drawn if likely else found.changes):
            found = self._as_written(comparison) or found
        changes, _, recipe, given, own, frozen, unoffered = found
        taken = Taken(Labelled(recipe, size, own), bool(changes), unoffered)
        if not made and not sheet.confirmed and is_new_line:
            # A tool exports the images that nobody has touched again and again.
            if self.ledger.has_seen(untouched):
                return taken._replace(is_edit=False)
            if not changes:
                self.ledger.see(untouched)
        if not changes and not (sheet.confirmed and is_new_line and frozen):
            return taken

        merge = Merge(given, partial(self._place, recipe), size[1])
        result = merge.apply(earlier, own, frozen, source)
        conflicts = [described(conflict, history) for conflict in merge.conflicts]
        if edits and (edits[-1].run == history.run or not changes):
            conflicts = open_conflicts(edits[-1], history) + conflicts
        if earlier and changes and set(result.things) != set(own) and entry.id in self.edited:
            log.info("%s was edited in several files. The edits are merged.", entry.title)
        self.ledger.add(
            entry.id, version, Revision(history.run, sheet.line, own, result, conflicts)
        )
        self.edited.add(entry.id)
        return taken

    def _due(self, export: ToolExport) -> Iterator[_Due]:
        store = self.inventory.store
        names, matched = Names(self.inventory.entries, store.written), 0
        listing = store.database.fact("listed") or {}
        by_id = {entry.id: entry for entry in self.inventory.entries}
        for number, sheet in enumerate(export.sheets):
            # In a copy of our own COCO file, names are those of the time.
            image, version, _ = listing.get("images", {}).get(sheet.name, (0, "", ""))
            try:
                if not (sheet.settings and not sheet.picture and (entry := by_id.get(image))):
                    entry = names.find(sheet.name, sheet.picture)
                    version = entry.version or entry.content
                matched += 1
                self._check_shown_upright(entry, sheet)
                if not self.ledger.has_seen(mark := _mark(export.digest, number, version)):
                    yield _Due(entry, version, sheet, mark)
            except FAULTS as error:
                self.pass_over(f"{export.path}: {sheet.name}", error)
        if not matched:
            raise InvalidInput(
                f"{export.path} names no image of {self.inventory.folder}; "
                f"its first is {export.sheets[0].name!r}"
            )

    def _is_untold(self, sheet: Sheet) -> bool:
        """Whether it says neither which run it came from, nor that a person has looked at it."""
        return not (sheet.confirmed or self._last_with(sheet.settings))

    def _origins(self, due: list[_Due], source: str) -> dict[str, list[int]]:
        """For each upload, the runs that it may have been made from."""
        uploads = defaultdict(list)
        for one in due if self._earlier[1:] else ():
            if self._is_untold(one.sheet) and not one.sheet.from_browser:
                uploads[one.sheet.upload].append(one)

        def witnesses(own: list[_Due]) -> Iterator[Comparison]:
            for entry, version, sheet, _ in own[:: (len(own) - 1) // origin.WITNESSES + 1]:
                with suppress(*FAULTS):  # which are reported when it is taken
                    yield self._comparison(entry, version, sheet, source, self._earlier[::-1])

        return {key: origin.likeliest(witnesses(x), self._earlier) for key, x in uploads.items()}

    def _comparison(
        self, entry: Entry, version: str, sheet: Sheet, source: str, runs: Sequence[int]
    ) -> Comparison:
        edits, size = self.ledger.edits(entry.id, version), self.size_of(entry, version, runs)
        return Comparison(self.history, self._named, entry.id, version, edits, sheet, size, source)

    def _as_written(self, comparison: Comparison) -> Difference | None:
        """If the sheet holds just what some earlier run wrote."""
        differences = map(comparison.against, comparison.starts(self._earlier))
        return next((one for one in differences if one.frozen and not one.changes), None)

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

    def _place(self, recipe: LabelRecipe, thing: Thing) -> int:
        kind = self.history.lineage.place(thing, recipe.kinds)
        return thing.kind if kind is None else kind


def _mark(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())
