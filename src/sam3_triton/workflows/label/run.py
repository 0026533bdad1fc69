"""A labelling run: its checks, and its steps in order."""

import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from statistics import fmean

from sam3_triton.errors import InvalidInput
from sam3_triton.request import Segmenter
from sam3_triton.workflows.classes import Classes, ClassesLike
from sam3_triton.workflows.label import review as sheet
from sam3_triton.workflows.label.darkroom import Darkroom
from sam3_triton.workflows.label.database import STATE_FOLDER
from sam3_triton.workflows.label.export import Export, Progress
from sam3_triton.workflows.label.files import Walk, find_images, no_images
from sam3_triton.workflows.label.formats import WRITERS, Format
from sam3_triton.workflows.label.formats.base import Destination
from sam3_triton.workflows.label.formats.pictures import Overlays
from sam3_triton.workflows.label.inventory import Inventory
from sam3_triton.workflows.label.labeller import CONCURRENCY, Criteria, Labeller, check_whole
from sam3_triton.workflows.label.store import Store
from sam3_triton.workflows.label.summary import Summary
from sam3_triton.workflows.label.written import in_the_way

log = logging.getLogger(__name__)

_FILE_BYTES = 4_000_000  # in flight, for each unit of `concurrency`. Each is held about four times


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
    review: int = sheet.IMAGES,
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
    if not (output / STATE_FOLDER).exists():
        _check_first_run(folder, output, walk)
    class_names, is_yolo = settings.classes.names, format.startswith("yolo")
    decodes = overlays or copy_images or is_yolo or format == "png"
    labeller = Labeller(segmenter, settings, _affordable(concurrency, folder, walk, decodes))
    model = Path(labeller.model.checkpoint).name
    dataset = Destination(class_names, model, folder.resolve(), copy_images or is_yolo)
    writers = [WRITERS[format](dataset), *[Overlays(dataset)] * overlays]
    targets = ["summary.json", "review.html", *(name for w in writers for name in w.targets)]
    described = settings.describe(labeller.model)
    summary = Summary(
        output, described, dict.fromkeys(class_names, 0), dict.fromkeys(class_names, 0)
    )

    with closing(_open_store(folder, output, targets)) as store, closing(Darkroom()) as darkroom:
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

        export = Export(inventory, writers, summary, sheet.Shortlist(review))
        for name, reason in (walk.unlisted | unreadable).items():
            export.skip(name, reason)
        export.write_labels(progress or (lambda done, total: None))
        export.write_report()
    summary.seconds = time.perf_counter() - started
    return summary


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


def _open_store(folder: Path, output: Path, targets: Sequence[str]) -> Store:
    """Only where no input, and no file of the user's, would be written over."""
    if output.exists() and not output.is_dir():
        raise InvalidInput(f"the output {output} is a file; give a folder")
    inputs, outputs = folder.resolve(), output.resolve()
    if inputs == outputs:
        raise InvalidInput(f"the output must be a folder of its own, such as {folder / 'labels'}")
    holder = inputs.relative_to(outputs).parts[0] if inputs.is_relative_to(outputs) else None
    store = Store(output) if (output / STATE_FOLDER).exists() else None
    try:
        if holder and (holder in targets or (store and store.written.owns(holder))):
            raise InvalidInput(
                f"labelling into {output} writes to {output / holder}, where the input is; "
                "choose another output folder"
            )
        for target in targets:
            if _is_taken(output / target) and not (store and store.written.owns(target)):
                raise in_the_way(output / target)
    except BaseException:
        if store:
            store.close()
        raise
    return store or Store(output)
