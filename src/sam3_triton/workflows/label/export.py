"""Every image's way out. Kept and new answers take one path, so resuming changes nothing."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from sam3_triton.contract import SELECT
from sam3_triton.errors import InvalidImage, InvalidPrompt
from sam3_triton.masks import rle
from sam3_triton.workflows.label import layout, report
from sam3_triton.workflows.label.corrections import choices
from sam3_triton.workflows.label.corrections.conflicts import open_conflicts
from sam3_triton.workflows.label.corrections.ledger import EditLedger, Revision
from sam3_triton.workflows.label.formats import WRITERS
from sam3_triton.workflows.label.history import History
from sam3_triton.workflows.label.inventory import Inventory
from sam3_triton.workflows.label.labelled import Labelled
from sam3_triton.workflows.label.sources import Page
from sam3_triton.workflows.label.store import Entry
from sam3_triton.workflows.label.summary import Summary
from sam3_triton.workflows.label.tally import Tally
from sam3_triton.workflows.label.things import Thing, fits
from sam3_triton.workflows.label.writer import Item, Writer
from sam3_triton.workflows.label.written import File
from sam3_triton.workflows.shapes import Size

log = logging.getLogger(__name__)

Progress = Callable[[int, int], None]  # images done, images in all
_TURNED = (
    "stored with an EXIF rotation. The labels fit the upright picture; for a reader that ignores "
    "the rotation, such as torchvision's CocoDetection, add --copy-images"
)


@dataclass
class _Outcome:
    labelled: Labelled | None = None  # if the image is in the export
    prepared: Sequence[Any] = ()  # for each writer
    conflicts: Sequence[dict[str, Any]] = ()
    resumed: bool = True
    from_copy: bool = False
    fault: str | None = None  # why its file cannot be used


@dataclass(eq=False)
class Export:
    inventory: Inventory
    history: History
    ledger: EditLedger
    writers: Sequence[Writer]
    summary: Summary
    tally: Tally

    def __post_init__(self) -> None:
        self._store, self._labeller = self.inventory.store, self.inventory.labeller
        self._dataset = self.writers[0].dataset
        self._kinds = {kind for writer in self.writers for kind in writer.kinds}
        self._from_copy: dict[Entry, bool] = {}  # for each image in the export
        self._corrected: list[Entry] = []

    def skip(self, name: str, reason: str) -> None:
        log.warning("Skipped %s: %s", self.inventory.folder / name, reason)
        self.summary.skipped[name] = reason

    def write_labels(self, progress: Progress) -> None:
        everything = sorted(self.inventory.entries, key=lambda entry: (entry.name, entry.page))
        excluded = [entry for entry in everything if entry.excluded]
        for entry in excluded:
            self._withdraw(entry)
        self.inventory.arrange(self._kinds)
        entries = [entry for entry in everything if not entry.excluded]
        progress(0, len(entries))
        must_move = False
        with ExitStack() as stack:
            adders = [stack.enter_context(writer.collect(self._store)) for writer in self.writers]
            outcomes = stack.enter_context(self._labeller.map(self._attempt, entries))
            for count, (entry, outcome) in enumerate(zip(entries, outcomes, strict=True), 1):
                for add, prepared in zip(adders, outcome.prepared, strict=False):
                    add(prepared)
                self._count(entry, outcome)
                progress(count, len(entries))
            if self._dataset.is_split:
                must_move = self.inventory.split_again(self._from_copy)
                counts = Counter(entry.split for entry in self._from_copy)
                self.summary.splits = {name: counts[name] for name in layout.SPLITS if counts[name]}
        self._remove_stale()
        if must_move:
            self.inventory.arrange(self._kinds)
        choices.write_list(self._store, choices.EXCLUDED, excluded, everything)
        choices.write_list(self._store, choices.CORRECTED, self._corrected, everything)
        self.summary.excluded = len(excluded)
        self._name_outdated_formats()

    def write_report(self) -> None:
        summary, tally, edits = self.summary, self.tally, self.ledger.versions()
        summary.claimed_twice, summary.suggested_conf = tally.claimed_twice, tally.suggestions
        live = {(entry.id, entry.version or entry.content) for entry in self.inventory.entries}
        summary.corrections_waiting = len(
            {image for image, _ in edits} - {image for image, _ in live.intersection(edits)}
        )
        with self._store.written.writing(File("summary.json", "report")) as file:
            file.write(f"{json.dumps(summary.to_dict(), indent=2)}\n".encode())
        unsure = tally.unsure
        with self._labeller.map(self._card, unsure + tally.empty) as results:
            cards = list(results)
        with self._store.written.writing(File("review.html", "report")) as file:
            file.write(report.page(summary, tally, cards[: len(unsure)], cards[len(unsure) :]))

    def _withdraw(self, entry: Entry) -> None:
        """An excluded image leaves every format. A copy may be all that is left of it."""
        written = self._store.written
        files = [file for file in written.files(entry.id) if not choices.is_tombstone(file)]
        if not entry.stamp or entry.content != entry.version:
            written.retire(entry.id, layout.COPIES)
        written.remove(files)

    def _attempt(self, entry: Entry) -> _Outcome:
        """From the image's file, or else from its copy, where the labels can refer to a copy."""
        fault = None
        if entry.stamp:
            try:
                return self._prepare(entry, from_copy=False)
            except InvalidImage as error:
                fault = str(error)
        if self._dataset.copy_kind(entry) and self.inventory.copy_of(entry):
            with suppress(InvalidImage):
                return replace(self._prepare(entry, from_copy=True), fault=fault)
        return _Outcome(fault=fault)

    def _prepare(self, entry: Entry, from_copy: bool) -> _Outcome:
        inventory, history, recipe = self.inventory, self.history, self.history.recipe
        copy = inventory.copy_of(entry) if from_copy else None
        version = (from_copy and entry.version) or entry.content

        def read() -> Page:
            return inventory.read(entry, copy)

        answer = history.answer(entry.id, version, history.run)
        edit = self.ledger.last(entry.id, version)
        is_corrected = bool(edit and edit.result)
        if (lacking := recipe.lacking(answer, is_corrected)) or answer is None:
            page = read()
            new = self._labeller.ask(
                page.for_model(inventory.darkroom), lacking, in_full=is_corrected
            )
            if answer and answer.size != new.size:
                raise InvalidImage("its size has changed since it was labelled")
            new = replace(new, turned=(page.jpeg_orientation() or 1) > 1)
            answer, entry.version = answer.then(new) if answer else new, version
            self._store.put(entry, recipe.asker, new.to_bytes())
        elif entry.version != version:  # an earlier picture is back
            entry.version = version
            self._store.save(entry)
        if edit:
            edit = edit._replace(conflicts=open_conflicts(edit, history))
            edit = self._outlined(entry, version, edit, answer.size, read)
        labelled = Labelled.of(recipe, answer, edit.result if edit else None, history.lineage)
        self._store.written.retire(entry.id, self._kinds, entry.version)
        item = Item(entry, inventory.stems[entry.id], labelled, self._store, read)
        prepared = inventory.darkroom.run(
            labelled.size, lambda: [writer.prepare(item) for writer in self.writers]
        )
        return _Outcome(labelled, prepared, edit.conflicts if edit else (), not lacking, from_copy)

    def _outlined(
        self, entry: Entry, version: str, edit: Revision, size: Size, read: Callable[[], Page]
    ) -> Revision:
        """With a mask for each box that a person drew. The box stays theirs."""
        model = self._labeller.model
        if not edit.result or SELECT not in model.tasks or not model.masks:
            return edit
        things = edit.result.things
        if not (
            bare := [x for x in things if x.mask is None and not x.outlined and max(x.box) > 1]
        ):
            return edit
        try:
            data = read().for_model(self.inventory.darkroom)
            masks = self._labeller.outline(data, size, [thing.box for thing in bare])
        except (InvalidImage, InvalidPrompt) as error:  # the next run tries again
            log.warning("Warning: the boxes drawn in %s get no masks: %s", entry.title, error)
            return edit
        outlined: dict[Thing, Thing] = {}
        for thing, mask in zip(bare, masks, strict=True):
            outlined[thing] = thing._replace(outlined=True)
            if fits(mask, thing.box, size[1]):  # people draw where the model is weak
                outlined[thing] = thing._replace(mask=mask, area=rle.area(mask), outlined=True)
        result = replace(edit.result, things=[outlined.get(thing, thing) for thing in things])
        edit = Revision(self.history.run, "", [], result, edit.conflicts)
        self.ledger.add(entry.id, version, edit)
        return edit

    def _count(self, entry: Entry, outcome: _Outcome) -> None:
        summary, labelled = self.summary, outcome.labelled
        if outcome.fault:
            self.skip(entry.title, outcome.fault)
        if labelled is None:
            summary.left_out += entry.version is not None
            return
        self._from_copy[entry] = outcome.from_copy
        summary.add(entry.title, labelled)
        summary.resumed += outcome.resumed
        summary.kept_without_source += outcome.from_copy
        summary.conflicts += ({"image": entry.title} | one for one in outcome.conflicts)
        summary.objects_without_class.update(
            self.history.lineage.name(x.kind) for x in labelled.waiting
        )
        if labelled.answer and labelled.answer.turned and not self._dataset.copy_kind(entry):
            summary.warnings[_TURNED] += 1
        if labelled.corrected:
            self._corrected.append(entry)
        self.tally.add(entry, labelled)

    def _remove_stale(self) -> None:
        """What an image that is left out has is kept, unless it would mislead a trainer."""
        written, history = self._store.written, self.history
        sourced = {entry.id for entry, from_copy in self._from_copy.items() if not from_copy}
        stale = [file for writer in self.writers for file in written.stale(writer.owner)]
        lent = self._copies_of_other_formats()
        stale = [file for file in stale if (file.image, file.kind, file.version) not in lent]
        outdated = {  # their classes' numbers may mean something else now
            file.image
            for file in stale
            if file.kind in layout.LABELS
            and history.recipe_of(file.runs[0]).digest != history.recipe.digest
        }
        replaceable = {x.id for x in self.inventory.entries if x.stamp and x.content == x.version}
        written.remove(
            file
            for file in stale
            if file.image is None
            or file.image in sourced
            or (file.kind == layout.YOLO_LABELS and written.is_orphan(file))
            or (
                file.image in outdated and (file.kind in layout.LABELS or file.image in replaceable)
            )
        )

    def _copies_of_other_formats(self) -> set[tuple[int, str, str | None]]:
        """Formats share copies, so one that this run does not need may be in another's labels."""
        written, database, own = self._store.written, self._store.database, self.writers[0]
        kinds = database.fact("copies") or {}
        if set(own.kinds) & set(Writer.kinds):
            used = {self._dataset.copy_kind(entry) for entry in self._from_copy}
            database.set_fact("copies", kinds | {own.targets[0]: sorted(filter(None, used))})
        others = (x for index in kinds.keys() - {own.targets[0]} for x in written.at(index))
        lent = {kind for index in others if written.exists(index) for kind in kinds[index.path]}
        return {(entry.id, kind, entry.version) for entry in self._from_copy for kind in lent}

    def _name_outdated_formats(self) -> None:
        history, edited = self.history, self.ledger.last_run()
        for index in dict.fromkeys(kind.targets[0] for kind in WRITERS.values()):
            for file in self._store.written.at(index):
                run = file.runs[0]
                is_old = run < edited or history.recipe_of(run).digest != history.recipe.digest
                if is_old and self._store.written.exists(file):
                    log.warning("Warning: %s has earlier labels. Its --format renews it.", index)

    def _card(self, entry: Entry) -> str:
        inventory, history = self.inventory, self.history
        correction = self.ledger.correction(entry.id, entry.version)
        if (labelled := history.labels(entry.id, entry.version, history.run, correction)) is None:
            return ""
        copy = inventory.copy_of(entry) if self._from_copy[entry] else None
        return inventory.darkroom.run(
            labelled.size,
            lambda: report.card(entry.title, lambda: inventory.read(entry, copy), labelled),
        )
