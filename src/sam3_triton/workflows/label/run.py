"""A labelling run: its checks, and its steps in order."""

import logging
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from statistics import fmean

from sam3_triton.errors import InvalidInput, Unsupported
from sam3_triton.request import Segmenter
from sam3_triton.workflows.classes import Classes, ClassesLike
from sam3_triton.workflows.label import layout, report, splits
from sam3_triton.workflows.label.corrections import choices
from sam3_triton.workflows.label.corrections.exports import read_export
from sam3_triton.workflows.label.corrections.imports import Imports
from sam3_triton.workflows.label.corrections.in_place import InPlace
from sam3_triton.workflows.label.corrections.intake import EditIntake
from sam3_triton.workflows.label.corrections.ledger import EditLedger
from sam3_triton.workflows.label.darkroom import Darkroom
from sam3_triton.workflows.label.database import STATE_FOLDER
from sam3_triton.workflows.label.export import Export, Progress
from sam3_triton.workflows.label.formats import FOR_BOXES, WRITERS, Format, Overlays
from sam3_triton.workflows.label.frames import EVERY, VideoSampler
from sam3_triton.workflows.label.history import History
from sam3_triton.workflows.label.inventory import Inventory
from sam3_triton.workflows.label.labeller import CONCURRENCY, Criteria, Labeller, check_whole
from sam3_triton.workflows.label.recipe import LabelRecipe
from sam3_triton.workflows.label.sources import Walk, find_images, no_images
from sam3_triton.workflows.label.store import open_store
from sam3_triton.workflows.label.summary import Summary
from sam3_triton.workflows.label.tally import Tally
from sam3_triton.workflows.label.writer import Destination, Writer, cannot_be_shown
from sam3_triton.workflows.label.written import in_the_way

log = logging.getLogger(__name__)

_FILE_BYTES = 4_000_000  # in flight, for each unit of `concurrency`. Each is held about four times
_NO_VIDEO_EXTRA = "a video, which needs the 'video' extra"

Place = str | os.PathLike[str]


def label_folder(
    segmenter: Segmenter,
    folder: Place,
    classes: ClassesLike,
    output: Place,
    *,
    format: Format = "coco",
    conf: float = 0.5,
    one_label: bool = False,
    min_area: int = 0,
    max_detections: int | None = None,
    tile: int | None = None,
    val: float | None = None,
    test: float | None = None,
    keep_together: splits.Together | None = None,
    every: float | None = None,
    corrections: Place | Sequence[Place] | None = None,
    made_from: Place | int | None = None,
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
    plan = splits.SplitPlan(val, test, keep_together)
    check_options(format, plan, every)
    check_whole("review", review, 0, 2000)
    check_whole("concurrency", concurrency, 1, 256)
    walk = find_images(folder, output, None if find_spec("av") else _NO_VIDEO_EXTRA)
    if is_first_run := not (output / STATE_FOLDER).exists():
        _check_first_run(folder, output, walk if every != 0 else _without_videos(walk))
    given = [corrections] if isinstance(corrections, str | os.PathLike) else corrections or ()
    if made_from is not None and not given:
        raise InvalidInput("--made-from says what an export was made from; give --corrections too")
    exports = [read_export(Path(path)) for path in given]
    names, is_yolo = settings.classes.names, format.startswith("yolo")
    copy_images = copy_images or is_yolo or _needs_copies(format, folder, output, walk)
    decodes = overlays or copy_images or format == "png"
    labeller = Labeller(segmenter, settings, _affordable(concurrency, folder, walk, decodes))
    if not labeller.model.masks:
        _check_boxes_suffice(Path(labeller.model.checkpoint).name, format, tile)
    model, digest = Path(labeller.model.checkpoint).name, LabelRecipe(labeller.described).digest
    dataset = Destination(format, names, model, digest, folder.resolve(), copy_images)
    dataset = replace(dataset, is_split=is_yolo or any(plan))
    summary = Summary(output, labeller.described, dict.fromkeys(names, 0), dict.fromkeys(names, 0))
    _check_output(folder, output)
    targets = _targets(_writers(dataset, overlays))
    if is_first_run:  # before the store makes its folder
        lists = [choices.EXCLUDED, choices.CORRECTED]
        _check_targets(folder, output, targets + lists, owns=lambda path: False)

    with open_store(output) as store, closing(Darkroom()) as darkroom:
        database, ledger = store.database, EditLedger(store.database)
        _check_targets(folder, output, targets, store.written.owns)
        plan.over(splits.SplitPlan() if restart else splits.stored(database)).check()
        every = next(value for value in (every, database.fact("every"), EVERY) if value is not None)
        inventory = Inventory(
            folder, store, labeller, darkroom, VideoSampler(database.folder, every)
        )
        walk = walk.with_known({entry.name for entry in inventory.entries})
        walk = walk if every else _without_videos(walk)
        # A folder that is not mounted looks empty too, so an empty one never deletes anything.
        goes_on = copy_images and not prune and not restart
        if not walk.names and not (goes_on and any(map(inventory.copy_of, inventory.entries))):
            raise no_images(folder, walk)
        store.adopt(folder, restart)
        database.set_fact("every", every)
        summary.ignored = walk.ignored
        _log_ignored(walk)

        # People's work is stored before anything is renamed, replaced or forgotten.
        intake = EditIntake(inventory, history := History(store, labeller.described), ledger)
        inventory.follow_moves()
        choices.follow_deletions(inventory.entries, store)
        choices.read_lists(intake)
        InPlace(intake).take_all()
        corrected = {image for image, _ in ledger.versions()}
        splitting = dataset.is_split or (not restart and any(x.split for x in inventory.entries))
        # A picture must be known by its pixels for its corrections to outlive new metadata.
        compare = bool(copy_images or splitting or corrected or exports)
        found, unreadable = inventory.survey(walk.names, compare, corrected)
        inventory.update(found)
        told = None if made_from is None else str(made_from)
        summary.exports = Imports(intake).take_all(exports, told) if exports else []
        store.recognise(inventory.entries)
        database.sync()
        summary.edited, summary.unread_edits = len(intake.edited), intake.unread

        if restart:
            inventory.restart(found)
            inventory.update(found)
        elif history.previous and history.previous.asker != history.recipe.asker:
            log.info("The model or --tile is not the last run's. Its answers stay stored too.")
        if prune:
            summary.pruned = inventory.prune(walk.unlisted | unreadable)
        dataset = replace(dataset, is_split=(splitting and inventory.split(plan)) or is_yolo)
        writers = _writers(dataset, overlays)
        _check_targets(folder, output, _targets(writers), store.written.owns)

        export = Export(inventory, history, ledger, writers, summary, Tally(history.recipe, review))
        for name, reason in (walk.unlisted | unreadable).items():
            export.skip(name, reason)
        export.write_labels(progress or (lambda done, total: None))
        history.finish()
        export.write_report()
    summary.seconds = time.perf_counter() - started
    return summary


def check_options(format: str, plan: splits.SplitPlan, every: float | None) -> None:
    if format not in WRITERS:
        raise InvalidInput(f"format is {format!r}; it must be one of {', '.join(WRITERS)}")
    plan.check()
    if every is not None and not (isinstance(every, Real) and 0 <= every < math.inf):
        raise InvalidInput(f"every is {every!r}; it is in seconds, and 0 leaves videos out")


def _check_boxes_suffice(model: str, format: str, tile: int | None) -> None:
    if format not in FOR_BOXES or tile:
        need = "leave out --tile" if tile else f"use --format {' or '.join(FOR_BOXES)}"
        raise Unsupported(
            f"{model} has no mask head, so it finds only boxes: {need}. For masks, load it over a "
            "model that has one, as in facebook/sam3+checkpoint.pt"
        )
    log.info("%s has no mask head, so its labels are boxes.", model)


def _writers(dataset: Destination, overlays: bool) -> list[Writer]:
    return [WRITERS[dataset.format](dataset), *[Overlays(dataset)] * overlays]


def _targets(writers: Sequence[Writer]) -> list[str]:
    dataset = writers[0].dataset
    targets = ["summary.json", "review.html", *(name for w in writers for name in w.targets)]
    if dataset.is_split and dataset.format.startswith("coco"):
        targets += [f"{split}.json" for split in layout.SPLITS]
    return targets + ["images"] * dataset.copy_images


def _without_videos(walk: Walk) -> Walk:
    videos = dict.fromkeys(filter(layout.is_video, walk.names), "a video, with --every 0")
    names = [name for name in walk.names if name not in videos]
    return walk._replace(names=names, ignored=dict(sorted((walk.ignored | videos).items())))


def _needs_copies(format: str, folder: Path, output: Path, walk: Walk) -> bool:
    """Label Studio and supervision read from under one root, so copies cannot lie elsewhere."""
    if not format.startswith("label-studio"):  # beside images, names start from the input
        return bool(walk.names) and all(map(layout.is_video, walk.names))
    odd = (name for name in walk.names if cannot_be_shown(format, name) or layout.is_video(name))
    if not (example := next(odd, None)):
        return False
    if output.resolve().is_relative_to(folder.resolve().parent):
        log.info("A browser is shown a copy of %s: add %s as local storage too.", example, output)
        return False
    log.info("A browser needs a copy of %s, so all are copied: the root is %s.", example, output)
    return True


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
    sizes, names = [], _without_videos(walk).names
    for name in names[:: len(names) // 500 + 1]:
        with suppress(OSError):
            sizes.append((folder / name).stat().st_size)
    fitting = concurrency * _FILE_BYTES / (2 if decodes else 1) / (fmean(sizes or [0]) + 1)
    return min(concurrency, max(int(fitting), 2))


def _log_ignored(walk: Walk) -> None:
    for reason, count in Counter(walk.ignored.values()).items():
        example = next(name for name, why in walk.ignored.items() if why == reason)
        log.info("Ignoring %s (%s), such as %s.", f"{count:,}", reason, example)


def _is_taken(path: Path) -> bool:
    """Not by empty folders, which a killed run may leave."""
    if not path.is_dir():
        return os.path.lexists(path)
    return any(inner.is_symlink() or not inner.is_dir() for inner in path.rglob("*"))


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
