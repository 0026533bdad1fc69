"""Every image's way out. Kept and new answers take the same path, so resuming changes nothing."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from sam3_triton.workflows.label import layout, review
from sam3_triton.workflows.label.formats.base import Item, Writer
from sam3_triton.workflows.label.inventory import Inventory
from sam3_triton.workflows.label.labeller import Unusable
from sam3_triton.workflows.label.store import Entry, Labelled
from sam3_triton.workflows.label.summary import Summary
from sam3_triton.workflows.label.written import File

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
    resumed: bool = True
    from_copy: bool = False
    fault: str | None = None  # why its file cannot be used


@dataclass(eq=False)
class Export:
    inventory: Inventory
    writers: Sequence[Writer]
    summary: Summary
    shortlist: review.Shortlist

    def __post_init__(self) -> None:
        self._store, self._labeller = self.inventory.store, self.inventory.labeller
        self._dataset = self.writers[0].dataset
        self._kinds = {kind for writer in self.writers for kind in writer.kinds}
        self._from_copy: dict[Entry, bool] = {}  # for each image in the export

    def skip(self, name: str, reason: str) -> None:
        log.warning("Skipped %s: %s", self.inventory.folder / name, reason)
        self.summary.skipped[name] = reason

    def write_labels(self, progress: Progress) -> None:
        self.inventory.arrange(self._kinds)
        entries = sorted(self.inventory.entries, key=lambda entry: (entry.name, entry.page))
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
            if layout.YOLO_IMAGES in self._kinds:
                must_move = self.inventory.split_again(self._from_copy)
                counts = Counter(entry.split for entry in self._from_copy)
                self.summary.splits = {name: counts[name] for name in layout.SPLITS if counts[name]}
        self._remove_stale()
        if must_move:
            self.inventory.arrange(self._kinds)

    def write_report(self) -> None:
        with self._store.written.writing(File("summary.json", "report")) as file:
            file.write(f"{json.dumps(self.summary.to_dict(), indent=2)}\n".encode())
        unsure = self.shortlist.unsure
        with self._labeller.map(self._card, unsure + self.shortlist.empty) as results:
            cards = list(results)
        with self._store.written.writing(File("review.html", "report")) as file:
            file.write(review.page(self.summary, cards[: len(unsure)], cards[len(unsure) :]))

    def _attempt(self, entry: Entry) -> _Outcome:
        """From the image's file, or else from its copy, where the labels can refer to a copy."""
        outcome = _Outcome()
        if entry.stamp:
            try:
                return self._prepare(entry, from_copy=False)
            except Unusable as error:
                outcome.fault = str(error)
        if (self._dataset.copy_images or entry.page) and self.inventory.copy_of(entry):
            with suppress(Unusable):
                outcome, fault = self._prepare(entry, from_copy=True), outcome.fault
                outcome.fault = fault
        return outcome

    def _prepare(self, entry: Entry, from_copy: bool) -> _Outcome:
        inventory, darkroom = self.inventory, self.inventory.darkroom
        copy = inventory.copy_of(entry) if from_copy else None
        labelled = self._kept(entry) if from_copy or entry.version == entry.content else None
        resumed = labelled is not None
        if labelled is None:
            page = inventory.read(entry, copy)
            found = self._labeller.label(page.for_model(darkroom))
            labelled = Labelled(found, found.areas.tolist(), (page.jpeg_orientation() or 1) > 1)
            entry.version = entry.version if from_copy else entry.content
            self._store.put(entry, labelled.to_bytes())
        self._store.written.retire(entry.id, self._kinds, entry.version)
        stem = inventory.stems[entry.id]
        item = Item(entry, stem, labelled, self._store.written, lambda: inventory.read(entry, copy))
        size = (labelled.found.width, labelled.found.height)
        prepared = darkroom.run(size, lambda: [writer.prepare(item) for writer in self.writers])
        return _Outcome(labelled, prepared, resumed, from_copy)

    def _kept(self, entry: Entry) -> Labelled | None:
        answer = self._store.answer(entry)
        return Labelled.from_bytes(answer, self._dataset.class_names) if answer else None

    def _count(self, entry: Entry, outcome: _Outcome) -> None:
        if outcome.fault:
            self.skip(entry.title, outcome.fault)
        if outcome.labelled is None:
            self.summary.left_out += entry.version is not None
            return
        self._from_copy[entry] = outcome.from_copy
        self.summary.add(outcome.labelled.found)
        self.summary.resumed += outcome.resumed
        self.summary.kept_without_source += outcome.from_copy
        if outcome.labelled.turned and not self._dataset.copy_images:
            self.summary.warnings[_TURNED] += 1
        self.shortlist.add(entry, outcome.labelled.found)

    def _remove_stale(self) -> None:
        """What an image without a file has is kept, apart from YOLO labels that have no image."""
        written = self._store.written
        sourced = {entry.id for entry, from_copy in self._from_copy.items() if not from_copy}
        for writer in self.writers:
            written.remove(
                file
                for file in written.stale(writer.owner)
                if file.image is None
                or file.image in sourced
                or (file.kind == layout.YOLO_LABELS and written.is_orphan(file))
            )

    def _card(self, entry: Entry) -> str:
        if (labelled := self._kept(entry)) is None:
            return ""
        found, inventory = labelled.found, self.inventory
        copy = inventory.copy_of(entry) if self._from_copy[entry] else None
        return inventory.darkroom.run(
            (found.width, found.height),
            lambda: review.card(entry.title, lambda: inventory.read(entry, copy), found),
        )
