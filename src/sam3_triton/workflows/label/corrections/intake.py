"""From a sheet to a correction: what did the person start from, and what did they change?"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from sam3_triton.workflows.label.corrections.conflicts import described, open_conflicts
from sam3_triton.workflows.label.corrections.ledger import EditLedger, Revision, mark_of
from sam3_triton.workflows.label.corrections.merge import Merge
from sam3_triton.workflows.label.corrections.readings import Base
from sam3_triton.workflows.label.corrections.sheets import Sheet
from sam3_triton.workflows.label.corrections.starts import Comparison, Difference
from sam3_triton.workflows.label.history import History
from sam3_triton.workflows.label.inventory import Inventory
from sam3_triton.workflows.label.labelled import Labelled, merged_away
from sam3_triton.workflows.label.store import Entry
from sam3_triton.workflows.label.things import Thing
from sam3_triton.workflows.shapes import Size

log = logging.getLogger(__name__)

# What malformed values in a person's file can raise. `InvalidInput` is a `ValueError`.
FAULTS = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
_LOGGED = 10  # of the edits that cannot be read; summary.json has them all


class Taken(NamedTuple):
    own: Labelled  # what the sheet says
    is_edit: bool
    unoffered: list[Thing]  # the objects of classes that the person did not have
    is_stored: bool = False  # as an edit, or since a person has confirmed it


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
        self.earlier = self.history.distinct(run for run, _ in self.ledger.lines())

    def pass_over(self, place: str, reason: object) -> None:
        if len(self.unread) < _LOGGED:
            log.warning("Warning: cannot use %s: %s", place, reason)
        self.unread[place] = str(reason)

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
        base: Base | None = None,
    ) -> Taken:
        """`made` are the runs that may have written the file, if it is one of ours in its place.
        `base` is what another tool's export was made from, if that is known.
        """
        history = self.history
        comparison = self.comparison(entry, version, sheet, source, made)
        edits, size, marked = comparison.edits, comparison.size, comparison.marked
        is_new_line = all(edit.line != sheet.line for edit in edits)
        earlier = edits[-1].result if edits else None
        is_resubmitted = sheet.confirmed and not is_new_line  # and so starts from itself
        start = comparison.start_of(base) if base and not is_resubmitted else None
        if start and comparison.may_be(start):
            found = comparison.against(start)
            may_be_older = bool(found.shaped) and not start.is_edited
        else:
            if made and not self._is_outdated(sheet, edits, made[0]):
                found = comparison.closest(comparison.starts_in_place(made), made[0])
            else:
                found = comparison.guessed(*made[:1])
            may_be_older = bool(found.changes) and is_new_line
        if not made and not sheet.confirmed:
            # An upload may mix runs, and a tool exports what nobody has touched again and again.
            untouched = mark_of(sheet.name, version, sorted(map(repr, comparison.drawn)))
            if may_be_older and self.ledger.has_seen(untouched):
                return Taken(Labelled(found.recipe, size, found.own), False, found.unoffered)
            if may_be_older and not marked:
                found = self._as_written(comparison) or found
            if not found.changes:
                self.ledger.see(untouched)
        changes, _, recipe, given, own, frozen, unoffered = found
        taken = Taken(Labelled(recipe, size, own), bool(changes), unoffered)
        if not changes and not (sheet.confirmed and is_new_line and frozen):
            return taken

        hidden = merged_away(earlier, recipe, history.lineage, size) if earlier else set()
        merge = Merge(given, hidden, history.lineage, recipe.kinds, size[1])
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
        return taken._replace(is_stored=True)

    def comparison(
        self, entry: Entry, version: str, sheet: Sheet, source: str, made: Sequence[int] = ()
    ) -> Comparison:
        marked = self._last_with(sheet.settings)
        if marked and sheet.only_used:  # our tasks come with a configuration of all the classes
            sheet = replace(sheet, labels=None)
        edits = self.ledger.edits(entry.id, version)
        size = self.size_of(entry, version, made or self.earlier[::-1])
        return Comparison(
            self.history, self._named, entry.id, version, edits, sheet, size, source, marked
        )

    def _as_written(self, comparison: Comparison) -> Difference | None:
        """If the sheet holds just what the model gave some earlier run."""
        starts = (comparison.start_of(Base(run)) for run in self.earlier)
        differences = (comparison.against(start) for start in starts if not start.is_edited)
        return next((one for one in differences if one.frozen and not one.changes), None)

    def _is_outdated(self, sheet: Sheet, edits: list[Revision], run: int) -> bool:
        """Whether a tool that had an earlier version of our file has saved over it."""
        then = next((edit.result for edit in reversed(edits) if edit.run <= run), None)
        is_of_then = sheet.settings in ("", self.history.recipe_of(run).digest)
        return not is_of_then or (then is not None and sheet.was_corrected is False)
