"""A labelling run: its checks, and its steps in order."""

import json
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from sam3_triton.errors import InvalidImage, InvalidInput
from sam3_triton.request import Segmenter
from sam3_triton.workflows.classes import Classes, ClassesLike
from sam3_triton.workflows.label import layout, report
from sam3_triton.workflows.label.darkroom import Darkroom
from sam3_triton.workflows.label.database import STATE_FOLDER
from sam3_triton.workflows.label.formats import WRITERS, Format, Overlays
from sam3_triton.workflows.label.inventory import Inventory
from sam3_triton.workflows.label.labeller import CONCURRENCY, Criteria, Labeller, check_whole
from sam3_triton.workflows.label.report import Summary
from sam3_triton.workflows.label.sources import Walk, find_images, no_images
from sam3_triton.workflows.label.store import Entry, Labelled, open_store
from sam3_triton.workflows.label.writer import Destination, Item, Writer
from sam3_triton.workflows.label.written import File, in_the_way

log = logging.getLogger(__name__)

_FILE_BYTES = 4_000_000  # in flight, for each unit of `concurrency`. Each is held about four times

Progress = Callable[[int, int], None]  # images done, images in all
_TURNED = (
    "stored with an EXIF rotation. The labels fit the upright picture; for a reader that ignores "
    "the rotation, such as torchvision's CocoDetection, add --copy-images"
)


def label_folder(
    segmenter: Segmenter,
    folder: str | os.PathLike[str],
    classes: ClassesLike,
    output: str | os.PathLike[str],
    *,
    format: Format = "coco",
    conf: float = 0.5,
    one_label: bool = False,
    min_area: int = 0,
    max_detections: int | None = None,
    tile: int | None = None,
    val: float | None = None,
    overlays: bool = False,
    copy_images: bool = False,
    review: int = report.IMAGES,
    prune: bool = False,
    restart: bool = False,
    concurrency: int = CONCURRENCY,
    progress: Progress | None = None,
) -> Summary:
    """Label every image under `folder`, or go on with the run that `output` holds.

    The options are those of `sam3 label`. Files that cannot be read are in `Summary.skipped`.

    >>> list(label_folder(client, "photos", ["ring"], "rings", format="yolo").objects)
    ['ring']
    """
    started = time.perf_counter()
    folder, output = Path(folder), Path(output)
    settings = Criteria(Classes.of(classes), conf, one_label, min_area, max_detections, tile)
    _check_format(format, val)
    check_whole("review", review, 0, 2000)
    check_whole("concurrency", concurrency, 1, 256)
    walk = find_images(folder, output)
    if is_first_run := not (output / STATE_FOLDER).exists():
        _check_first_run(folder, output, walk)
    class_names, is_yolo = settings.classes.names, format.startswith("yolo")
    decodes = overlays or copy_images or is_yolo or format == "png"
    labeller = Labeller(segmenter, settings, _affordable(concurrency, folder, walk, decodes))
    model = Path(labeller.model.checkpoint).name
    dataset = Destination(format, class_names, model, folder.resolve(), copy_images or is_yolo)
    writers = [WRITERS[format](dataset), *[Overlays(dataset)] * overlays]
    targets = ["summary.json", "review.html", *(name for w in writers for name in w.targets)]
    if dataset.copy_images:
        targets.append("images")
    described = settings.describe(labeller.model)
    summary = Summary(
        output, described, dict.fromkeys(class_names, 0), dict.fromkeys(class_names, 0)
    )
    _check_output(folder, output)
    if is_first_run:  # before the store makes its folder
        _check_targets(folder, output, targets, owns=lambda path: False)

    with open_store(output) as store, closing(Darkroom()) as darkroom:
        _check_targets(folder, output, targets, store.written.owns)
        inventory = Inventory(folder, store, labeller, darkroom)
        walk = walk.with_known({entry.name for entry in inventory.entries})
        # A folder that is not mounted looks empty too, so an empty one never deletes anything.
        goes_on = dataset.copy_images and not prune and not restart
        if not walk.names and not (goes_on and any(map(inventory.copy_of, inventory.entries))):
            raise no_images(folder, walk)
        if not restart:
            store.adopt(folder, described)
        summary.ignored = walk.ignored
        _log_ignored(walk)
        found, unreadable = inventory.survey(walk.names, compare=dataset.copy_images)
        if restart:
            inventory.restart(found)
            store.adopt(folder, described)
        inventory.update(found)
        if prune:
            summary.pruned = inventory.prune(walk.unlisted | unreadable)
        if is_yolo:
            inventory.split(val)

        export = _Export(inventory, writers, summary, report.Shortlist(review))
        for name, reason in (walk.unlisted | unreadable).items():
            export.skip(name, reason)
        export.write_labels(progress or (lambda done, total: None))
        export.write_report()
    summary.seconds = time.perf_counter() - started
    return summary


@dataclass
class _Outcome:
    labelled: Labelled | None = None  # if the image is in the export
    prepared: Sequence[Any] = ()  # for each writer
    resumed: bool = True
    from_copy: bool = False
    fault: str | None = None  # why its file cannot be used


@dataclass(eq=False)
class _Export:
    """Every image's way out. Kept and new answers take one path, so resuming changes nothing."""

    inventory: Inventory
    writers: Sequence[Writer]
    summary: Summary
    shortlist: report.Shortlist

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
            file.write(report.page(self.summary, cards[: len(unsure)], cards[len(unsure) :]))

    def _attempt(self, entry: Entry) -> _Outcome:
        """From the image's file, or else from its copy, where the labels can refer to a copy."""
        fault = None
        if entry.stamp:
            try:
                return self._prepare(entry, from_copy=False)
            except InvalidImage as error:
                fault = str(error)
        if (self._dataset.copy_images or entry.page) and self.inventory.copy_of(entry):
            with suppress(InvalidImage):
                return replace(self._prepare(entry, from_copy=True), fault=fault)
        return _Outcome(fault=fault)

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
            lambda: report.card(entry.title, lambda: inventory.read(entry, copy), found),
        )


def _check_format(format: str, val: float | None) -> None:
    if format not in WRITERS:
        raise InvalidInput(f"format is {format!r}; it must be one of {', '.join(WRITERS)}")
    if val is not None and not 0 <= val < 1:
        raise InvalidInput(f"val is {val!r}; it is a share of the images, from 0 to below 1")
    if val and not format.startswith("yolo"):
        raise InvalidInput(f"val splits the formats yolo and yolo-seg, not {format}")


def _check_first_run(folder: Path, output: Path, walk: Walk) -> None:
    if walk.in_output:
        raise InvalidInput(
            f"the output {output} holds images of the input, such as {walk.in_output[0]}, and "
            "nothing in an output folder is labelled; choose a new or empty folder"
        )
    if not walk.names:
        raise no_images(folder, walk)


def _affordable(concurrency: int, folder: Path, walk: Walk, decodes: bool) -> int:
    """Fewer large files are in flight, and half as many where whole pictures need memory too."""
    sizes = []
    for name in walk.names[:: len(walk.names) // 500 + 1]:
        with suppress(OSError):
            sizes.append((folder / name).stat().st_size)
    fitting = concurrency * _FILE_BYTES / (2 if decodes else 1) / (fmean(sizes or [0]) + 1)
    return min(concurrency, max(int(fitting), 2))


def _log_ignored(walk: Walk) -> None:
    for reason, count in Counter(walk.ignored.values()).items():
        example = next(name for name, why in walk.ignored.items() if why == reason)
        log.info("Ignoring %s (%s), such as %s.", f"{count:,}", reason, example)


def _is_taken(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


def _check_output(folder: Path, output: Path) -> None:
    if output.exists() and not output.is_dir():
        raise InvalidInput(f"the output {output} is a file; give a folder")
    if folder.resolve() == output.resolve():
        raise InvalidInput(f"the output must be a folder of its own, such as {folder / 'labels'}")


def _check_targets(
    folder: Path, output: Path, targets: Sequence[str], owns: Callable[[str], bool]
) -> None:
    """No input, and no file of the user's, may be written over."""
    inputs, outputs = folder.resolve(), output.resolve()
    holder = inputs.relative_to(outputs).parts[0] if inputs.is_relative_to(outputs) else None
    if holder and (holder in targets or owns(holder)):
        raise InvalidInput(
            f"labelling into {output} writes to {output / holder}, where the input is; "
            "choose another output folder"
        )
    for target in targets:
        if _is_taken(output / target) and not owns(target):
            raise in_the_way(output / target)
