"""Which picture each sheet of a file is of, where names have changed hands since it was made."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from sam3_triton.workflows.label import former
from sam3_triton.workflows.label.corrections.intake import FAULTS, EditIntake
from sam3_triton.workflows.label.corrections.names import Names, NoSuchImage
from sam3_triton.workflows.label.corrections.readings import Base
from sam3_triton.workflows.label.corrections.sheets import Sheet
from sam3_triton.workflows.label.former import FormerPath
from sam3_triton.workflows.label.store import Entry
from sam3_triton.workflows.label.summary import some_of

log = logging.getLogger(__name__)

_WITNESSES = 100  # sheets of an upload, whose labels say when it was handed out
_UNCHECKED = 0.5  # the share of a sheet's objects that count for a picture whose labels are gone
_TODAY = math.inf


class OtherPicture(ValueError):
    """The name is known, but the sheet may not be of a picture that the run has."""


class Pictured(NamedTuple):
    entry: Entry
    version: str


Holders = dict[float, Pictured | None]  # of a name, by the run that ended it. None is forgotten


class SheetPictures:
    def __init__(
        self,
        intake: EditIntake,
        source: str,
        sheets: Sequence[Sheet],
        listed: Mapping[str, Sequence[Any]],
        *,
        run: int | None = None,
        in_place: bool = False,
    ) -> None:
        """`listed` has the ids and versions in our COCO file. `run` made these, if that is told."""
        self._intake, self._source, self._listed = intake, source, listed
        self._store, entries = intake.inventory.store, intake.inventory.entries
        self._in_place, self._holders = in_place, cache(self._find_holders)
        self._names = Names(entries, self._store.written, former.paths(self._store))
        self._by_id = {entry.id: entry for entry in entries}
        self._by_picture = defaultdict(list)
        for entry in entries:
            self._by_picture[entry.content, entry.page].append(entry)
        uploads = defaultdict(list)
        for sheet in sheets:
            with suppress(*FAULTS):  # which `find` raises again
                if len(set(self._holders(sheet).values())) > 1:
                    uploads[sheet.upload].append(sheet)
        self._times = {
            upload: run + 1 if run else self._handed_out(own) for upload, own in uploads.items()
        }

    def find(self, sheet: Sheet) -> Pictured:
        """Raises a ValueError unless it can be only one."""
        holders, time = self._holders(sheet), self._times.get(sheet.upload, _TODAY)
        advice = f"If it is of the last run's, add --made-from {self._intake.history.finished}"
        if time is None and len(set(holders.values())) > 1:
            raise OtherPicture(f"several pictures have had that name. {advice}")
        if found := _held_at(holders, time or _TODAY):
            return found
        gone = "it is of a picture that was pruned or discarded"
        raise OtherPicture(
            f"{gone}. {advice}" if _TODAY in holders and not self._in_place else gone
        )

    def _find_holders(self, sheet: Sheet) -> Holders:
        earlier = () if sheet.picture else self._names.former(sheet.name)
        holders: Holders = {one.until: self._as_now(one) for one in earlier}
        ids: dict[float, int] = {one.until: one.image for one in earlier}
        try:
            holders[_TODAY] = today = self._today(sheet, bool(holders))
            ids[_TODAY] = today.entry.id
        except NoSuchImage:
            if not holders:
                raise
        return {end: x for end, x in holders.items() if ids[end] == sheet.image} or holders

    def _today(self, sheet: Sheet, has_changed_hands: bool) -> Pictured:
        # In our own COCO file, names are those of the time.
        image, version, *_ = self._listed.get(sheet.name, (0, ""))
        is_ours = self._in_place or (sheet.settings and not sheet.picture)
        if is_ours and (entry := self._by_id.get(image)):
            return Pictured(entry, version)
        entry = self._names.find(sheet.name, sheet.picture)
        return Pictured(entry, (not has_changed_hands and entry.version) or entry.content)

    def _as_now(self, then: FormerPath) -> Pictured | None:
        entry = self._by_id.get(then.image)
        if entry and entry.page == then.page and self._store.has_answer(entry.id, then.version):
            return Pictured(entry, then.version)
        twins = self._by_picture.get((then.version, then.page), [])
        twins = [twin for twin in twins if twin.name == then.path] or twins
        return Pictured(twins[0], then.version) if len(twins) == 1 else None

    def _handed_out(self, sheets: list[Sheet]) -> float | None:
        """The time whose pictures had most of the sheets' objects. Of equals, the latest."""
        holders = {sheet: self._holders(sheet) for sheet in sheets}
        times = sorted({time for own in holders.values() for time in own}, reverse=True)
        votes, objects, given = dict.fromkeys(times, 0.0), 0, 0
        for sheet in sheets[:: len(sheets) // _WITNESSES + 1]:
            tried = {x: list(self._tried(sheet, x)) for x in set(holders[sheet].values()) if x}
            counts = [one for own in tried.values() for one in own]
            drawn = max((one.drawn for one in counts), default=0)
            objects, given = objects + drawn, given + sum(one.given for one in counts)
            for time in times:
                if picture := _held_at(holders[sheet], time):
                    votes[time] += max((one.kept for one in tried[picture]), default=0)
                else:
                    votes[time] += _UNCHECKED * drawn
        if not (any(votes.values()) or self._in_place):
            if given and not objects:
                return None
            if objects:
                log.warning(
                    "Warning: other pictures have had the names %s. Nothing in %s is from those, "
                    "so it is taken to be of today's.",
                    *(some_of([sheet.name for sheet in sheets]), self._source),
                )
        return max(times, key=votes.__getitem__)

    def _tried(self, sheet: Sheet, picture: Pictured) -> Iterator["_Counts"]:
        """Against what each earlier run gave that picture."""
        with suppress(*FAULTS):  # such as another size
            comparison = self._intake.comparison(*picture, sheet, self._source)
            for run in self._intake.earlier:
                found = comparison.against(comparison.start_of(Base(run)))
                yield _Counts(len(found.own), len(found.given), len(found.own) - len(found.shaped))


class _Counts(NamedTuple):
    drawn: int
    given: int
    kept: int


def _held_at(holders: Holders, time: float) -> Pictured | None:
    return holders[min((end for end in holders if end >= time), default=max(holders))]
