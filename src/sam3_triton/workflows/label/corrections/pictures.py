"""Which picture each sheet of an export is of, where names have changed hands since."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from sam3_triton.workflows.label import former
from sam3_triton.workflows.label.corrections.exports import ToolExport
from sam3_triton.workflows.label.corrections.intake import FAULTS, EditIntake
from sam3_triton.workflows.label.corrections.names import Names, NoSuchImage
from sam3_triton.workflows.label.corrections.readings import Base
from sam3_triton.workflows.label.corrections.sheets import Sheet
from sam3_triton.workflows.label.store import Entry
from sam3_triton.workflows.label.summary import some_of

log = logging.getLogger(__name__)

_WITNESSES = 100  # sheets of an upload, whose labels say when it was handed out


class Pictured(NamedTuple):
    entry: Entry
    version: str


Holders = dict[float, Pictured]  # of one name, by the run that ended it. Today's has no end


class SheetPictures:
    def __init__(self, intake: EditIntake, export: ToolExport) -> None:
        self._intake, self._source = intake, str(export.path)
        store, entries = intake.inventory.store, intake.inventory.entries
        self._by_id = {entry.id: entry for entry in entries}
        self._names = Names(entries, store.written, former.paths(store))
        self._listed = (store.database.fact("listed") or {}).get("images", {})
        uploads = defaultdict(list)
        for sheet in export.sheets:
            with suppress(*FAULTS):  # which `find` raises again
                if len(set(self._holders(sheet).values())) > 1:
                    uploads[sheet.upload].append(sheet)
        self._times = {upload: self._handed_out(own) for upload, own in uploads.items()}

    def find(self, sheet: Sheet) -> Pictured:
        """Raises a ValueError unless it can be only one."""
        return _held_at(self._holders(sheet), self._times.get(sheet.upload, math.inf))

    def _holders(self, sheet: Sheet) -> Holders:
        earlier = () if sheet.picture else self._names.former(sheet.name)
        holders: Holders = {x.until: Pictured(self._by_id[x.image], x.version) for x in earlier}
        # In a copy of our own COCO file, names are those of the time.
        image, version, _ = self._listed.get(sheet.name, (0, "", ""))
        if sheet.settings and not sheet.picture and (entry := self._by_id.get(image)):
            return holders | {math.inf: Pictured(entry, version)}
        try:
            entry = self._names.find(sheet.name, sheet.picture)
        except NoSuchImage:
            if holders:
                return holders
            raise
        version = entry.content if holders else entry.version or entry.content
        return holders | {math.inf: Pictured(entry, version)}

    def _handed_out(self, sheets: list[Sheet]) -> float:
        """The time whose pictures had most of the sheets' objects. Of equals, the latest."""
        holders = {sheet: self._holders(sheet) for sheet in sheets}
        times = sorted({time for own in holders.values() for time in own}, reverse=True)
        votes = dict.fromkeys(times, 0)
        for sheet in sheets[:: len(sheets) // _WITNESSES + 1]:
            known = {x: max(self._kept(sheet, x), default=0) for x in set(holders[sheet].values())}
            for time in times:
                votes[time] += known[_held_at(holders[sheet], time)]
        if not any(votes.values()):
            log.warning(
                "Warning: other pictures have had the names %s. Nothing in %s is from those, so it "
                "is taken to be of today's.",
                *(some_of([sheet.name for sheet in sheets]), self._source),
            )
        return max(times, key=votes.__getitem__)

    def _kept(self, sheet: Sheet, picture: Pictured) -> Iterator[int]:
        """For each earlier run, how many of the sheet's shapes it gave that picture."""
        with suppress(*FAULTS):  # such as another size
            comparison = self._intake.comparison(*picture, sheet, self._source)
            for run in self._intake.earlier:
                found = comparison.against(comparison.start_of(Base(run)))
                yield len(found.own) - len(found.shaped)


def _held_at(holders: Holders, time: float) -> Pictured:
    return holders[min((end for end in holders if end >= time), default=max(holders))]
