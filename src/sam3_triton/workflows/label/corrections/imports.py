"""Reading what `--corrections` gives, each upload against the labels that it was made from."""

import io
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from PIL import Image

from sam3_triton.errors import InvalidInput
from sam3_triton.images.samples import orientation
from sam3_triton.workflows.label.corrections import label_studio, origin
from sam3_triton.workflows.label.corrections.conflicts import open_conflicts
from sam3_triton.workflows.label.corrections.exports import ToolExport
from sam3_triton.workflows.label.corrections.intake import FAULTS, EditIntake
from sam3_triton.workflows.label.corrections.ledger import Revision, mark_of
from sam3_triton.workflows.label.corrections.pictures import OtherPicture, SheetPictures
from sam3_triton.workflows.label.corrections.readings import Base, ExportReading, Readings
from sam3_triton.workflows.label.corrections.sheets import Sheet
from sam3_triton.workflows.label.corrections.starts import Comparison
from sam3_triton.workflows.label.store import Entry

log = logging.getLogger(__name__)

_WITNESSES = 250  # corrected images of a large upload, and as many others, that try every base
_FINALISTS = 6  # the bases that all its images then try


class _Due(NamedTuple):
    entry: Entry
    version: str
    sheet: Sheet
    mark: str

    @property
    def title(self) -> str:
        is_todays = self.entry.stamp and self.version == self.entry.content
        return self.entry.title if is_todays else f"the earlier {self.entry.title}"


class Imports:
    def __init__(self, intake: EditIntake) -> None:
        self._intake, self._history, self._ledger = intake, intake.history, intake.ledger
        self._store = intake.inventory.store
        self._readings = Readings(self._store.database, self._history, self._ledger)

    def take_all(self, exports: list[ToolExport], made_from: str | None) -> list[dict[str, Any]]:
        """How each was read. `made_from` is of the last. The list is emptied, to free memory."""
        reports = {}
        while exports:
            export = exports.pop(0)
            reading = self._readings.of(export)
            reports[reading.digest] = self._take(export, reading, None if exports else made_from)
        return list(reports.values())

    def _take(
        self, export: ToolExport, reading: ExportReading, made_from: str | None
    ) -> dict[str, Any]:
        """Giving the same file again changes nothing, unless it is said to have another base."""
        readings, run = self._readings, self._history.run
        told = None if made_from is None else readings.find(made_from, reading)
        with self._store.database.transaction():
            due = list(self._matched(export, reading, told))
            if told is not None and (reading.outdated or set(reading.bases.values()) != {told}):
                due, reading.outdated = self._taken_back(reading, due, told), {}
                reading.bases = {one.sheet.upload: told for one in due} or {"": told}
            else:
                due = [one for one in due if not self._ledger.has_seen(one.mark)]
            reading.doubts = reading.doubts if told is None else []
            self._read(export, reading, due, by_date=told is None)
            reading.runs += [run] * bool(due or not reading.runs)
            readings.save(reading)
        bases = (readings.base(key, upload) for upload, key in reading.bases.items())
        return {
            "file": reading.file,
            "is_new": run in reading.runs,
            "compared_with": list(dict.fromkeys(map(readings.describe, bases))),
            "changed": reading.changed,
            "outdated": reading.outdated,
            "doubts": reading.doubts,
        }

    def _read(
        self, export: ToolExport, reading: ExportReading, due: list[_Due], by_date: bool
    ) -> None:
        history, source, unoffered = self._history, reading.file, Counter[str]()
        uploads, unopened, changed = defaultdict(list), 0, dict.fromkeys(reading.changed)
        for one in due:
            has_ids = export.has_ids(one.sheet)
            if one.sheet.from_browser and not one.sheet.confirmed:
                unopened += 1
            elif by_date and has_ids and (newer := self._readings.newer_of_line(one.sheet)):
                self._leave_to(newer, reading, one)
            else:
                uploads[one.sheet.upload].append(one)
        # Label Studio's JSON continues no other file, and each of its sheets has its own date.
        newer_ones = self._readings.newer(reading) if by_date else []
        newer_ones = [x for x in newer_ones if not x.lines[0].startswith(label_studio.LINE)]
        bases = {key: self._base(export, reading, own, newer_ones) for key, own in uploads.items()}
        for one in (one for own in uploads.values() for one in own):
            (entry, version, sheet, mark), base = one, bases[one.sheet.upload]
            # It has shapes that only a newer export has, so that one continues it.
            heirs = [x for x in newer_ones if base and base.holds(x) and not _is_studios(sheet)]
            edits = self._ledger.edits(entry.id, version) if heirs else ()
            if newer := next((x for x in heirs if any(map(x.made, edits))), None):
                self._leave_to(newer, reading, one)
                continue
            try:
                taken = self._intake.take(entry, version, sheet, source, base=base)
                if sheet.only_used:
                    unoffered.update(history.lineage.name(x.kind) for x in taken.unoffered)
                if taken.is_stored:
                    changed[one.title] = None
                self._ledger.see(mark)
            except FAULTS as error:
                self._intake.pass_over(f"{source}: {sheet.name}", error)
        reading.changed = sorted(changed)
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

    def _leave_to(self, newer: ExportReading, reading: ExportReading, one: _Due) -> None:
        reading.outdated.setdefault(newer.file, []).append(one.title)
        self._ledger.see(one.mark)

    def _base(
        self,
        export: ToolExport,
        reading: ExportReading,
        due: list[_Due],
        newer: list[ExportReading],
    ) -> Base | None:
        """Of one upload. It is noted in the reading, with any doubts."""
        readings, history, sheet = self._readings, self._history, due[0].sheet
        if sheet.upload in reading.bases:
            return readings.base(reading.bases[sheet.upload], sheet.upload)
        edits = {one.mark: self._ledger.edits(one.entry.id, one.version) for one in due}
        if sheet.confirmed:  # one that has been read before starts from itself
            due = [one for one in due if all(x.line != one.sheet.line for x in edits[one.mark])]
        if not due:
            return None
        # Label Studio's JSON numbers its annotations, so those that continue others say so.
        known = [
            x for own in edits.values() for x in own if not x.line.startswith(label_studio.LINE)
        ]
        exports = [
            base
            for base in readings.exports(sheet.upload, reading)
            if not _is_studios(sheet) and any(map(base.exports[0].made, known))
        ]
        bases = [*map(Base, self._intake.earlier), *exports]
        if history.last_with(sheet.settings):
            bases = [
                x for x in bases if x.run and history.recipe_of(x.run).digest == sheet.settings
            ]
        last = next(
            (x for x in bases[::-1] if x.exports and sheet.line in x.exports[0].lines), None
        )
        if bases[_FINALISTS:] and due[2 * _WITNESSES :]:
            groups = ([x for x in due if bool(edits[x.mark]) == edited] for edited in (True, False))
            few = [one for own in groups for one in own[:: len(own) // _WITNESSES + 1]]
            best = origin.likeliest(self._witnesses(few, reading), bases, _FINALISTS)
            newest = (last, bases[-1], Base(self._intake.earlier[-1]))  # a sample can miss edits
            bases = [base for base in bases if base in best or base in newest]
        base, rivals = origin.Origin(next(iter(bases), None), [])
        if bases[1:]:
            is_sure = export.has_ids(sheet)
            too_new = [base for base in bases if any(map(base.holds, newer))]
            undated = [x for x in exports if not reading.follows(x.exports[0]) and x not in too_new]
            witnesses = partial(self._witnesses, due, reading)
            base, rivals = origin.trace(witnesses, bases, last, is_sure, too_new, undated)
        reading.bases[sheet.upload] = base.key if base else 0
        titles = {one.entry.id: one.entry.title for one in due}
        reading.doubts += (
            {
                "made_from": rival.name,
                "which_is": readings.describe(rival),
                "images": sorted(titles[image] for image in images),
            }
            for rival, images in rivals
        )
        return base

    def _witnesses(self, due: Sequence[_Due], reading: ExportReading) -> Iterator[Comparison]:
        for entry, version, sheet, _ in due:
            with suppress(*FAULTS):  # which are reported when it is taken
                yield self._intake.comparison(entry, version, sheet, reading.file)

    def _taken_back(self, reading: ExportReading, due: list[_Due], told: int | str) -> list[_Due]:
        """The sheets to read anew, once what they did against another base is undone."""
        ledger, history, again = self._ledger, self._history, []
        for one in due:
            entry, version, sheet, _ = one
            edits = ledger.edits(entry.id, version)
            first = next((n for n, edit in enumerate(edits) if reading.made(edit)), len(edits))
            if edits[first:] and not self._would_start_from(told, reading, one, edits[:first]):
                continue
            if all(reading.made(x) or (x.result and not x.line) for x in edits[first:]):
                again.append(one)
                if edits[first:]:
                    last = edits[first - 1] if first else Revision(history.run, "", [], None, [])
                    for edit in filter(reading.made, edits):
                        ledger.disown(entry.id, version, edit)
                    edit = Revision(history.run, "", [], last.result, open_conflicts(last, history))
                    ledger.add(entry.id, version, edit)
                continue
            keys = (told, reading.bases.get(sheet.upload, told))
            for witness in self._witnesses([one], reading):
                starts = (witness.start_of(self._readings.base(x, sheet.upload)) for x in keys)
                if len({witness.effect(witness.against(start)) for start in starts}) > 1:
                    reason = "it has been edited since this file was read, so it stays as it is"
                    self._intake.pass_over(f"{reading.file}: {sheet.name}", reason)
        undone = {one.title for one in again}
        reading.changed = [title for title in reading.changed if title not in undone]
        return again

    def _would_start_from(
        self, told: int | str, reading: ExportReading, one: _Due, before: list[Revision]
    ) -> bool:
        """Not a sheet that continues itself, nor one of ours that says it began otherwise."""
        if one.sheet.confirmed and any(edit.line == one.sheet.line for edit in before):
            return False
        base = self._readings.base(told, one.sheet.upload)
        return all(x.may_be(x.start_of(base)) for x in self._witnesses([one], reading))

    def _matched(
        self, export: ToolExport, reading: ExportReading, told: int | str | None
    ) -> Iterator[_Due]:
        listed, matched = (self._store.database.fact("listed") or {}).get("images", {}), 0
        run = None if told is None else self._readings.base(told, "").run
        pictures = SheetPictures(self._intake, str(export.path), export.sheets, listed, run=run)
        for number, sheet in enumerate(export.sheets):
            try:
                entry, version = pictures.find(sheet)
                matched += 1
                self._check_shown_upright(entry, sheet)
                sheet = replace(sheet, upload=sheet.upload.removeprefix(str(export.path)))
                yield _Due(entry, version, sheet, mark_of(reading.digest, number, version))
            except FAULTS as error:
                matched += isinstance(error, OtherPicture)
                self._intake.pass_over(f"{export.path}: {sheet.name}", error)
        if not matched:
            raise InvalidInput(
                f"{export.path} names no image of {self._intake.inventory.folder}; "
                f"its first is {export.sheets[0].name!r}"
            )

    def _check_shown_upright(self, entry: Entry, sheet: Sheet) -> None:
        if sheet.from_browser and entry.stamp and ".webp" in sheet.name.lower():
            data = io.BytesIO(self._intake.inventory.read(entry).data)
            with suppress(OSError), Image.open(data, formats=["WEBP"]) as image:
                if orientation(image) != 1:
                    raise ValueError(
                        "browsers ignore a WebP's EXIF rotation; label an upright copy"
                    )


def _is_studios(sheet: Sheet) -> bool:
    return sheet.line.startswith(label_studio.LINE)
