import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from sam3_triton.cli import labelling, options
from sam3_triton.cli.terminal import print_table
from sam3_triton.errors import DeadlineExceeded, InvalidInput
from sam3_triton.workflows.label import Summary, label_folder
from sam3_triton.workflows.label.formats import Format
from sam3_triton.workflows.label.labeller import CONCURRENCY, Criteria
from sam3_triton.workflows.label.report import IMAGES
from sam3_triton.workflows.label.sources import check_folder

log = logging.getLogger(__name__)


def label(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Images, in subfolders too.")],
    output: Annotated[Path, Option(help="The folder to write, or to resume.", show_default=False)],
    phrases: options.Phrases = None,
    classes: labelling.ClassesFile = None,
    exemplars: options.Exemplars = None,
    format: Annotated[Format, Option(help="yolo has boxes, and yolo-seg polygons.")] = "coco",
    conf: options.Conf = 0.5,
    one_label: options.OneLabel = False,
    min_area: labelling.MinArea = 0,
    max_detections: options.MaxDetections = None,
    tile: options.Tile = None,
    val: Annotated[
        float | None,
        Option(help="For YOLO: the share of images to hold out.", show_default="0.1, or as before"),
    ] = None,
    overlays: Annotated[
        bool, Option("--overlays", help="Also draw the labels on every image.")
    ] = False,
    copy_images: Annotated[
        bool, Option("--copy-images", help="Put upright copies in images/, as YOLO always does.")
    ] = False,
    review: Annotated[int, Option(help="The least confident images to show for review.")] = IMAGES,
    prune: Annotated[
        bool, Option("--prune", help="Delete the labels and copies of images whose file is gone.")
    ] = False,
    restart: Annotated[
        bool, Option("--restart", help="Discard the run in the output folder, and its files.")
    ] = False,
    concurrency: labelling.Concurrency = CONCURRENCY,
    as_json: options.Json = False,
    model: options.Model = options.Model(),
) -> None:
    """Turn a folder of images into a training set.

    Run it again to resume, to add new images, or to write another format from the same answers.
    The exit status is 3 if some files had to be skipped.
    """
    wanted = labelling.read_classes(classes, phrases, exemplars)
    if wanted is None:
        raise InvalidInput("say what to label, with --prompt, --classes or --exemplar")
    check_folder(folder)  # these two fail before a model takes its time to load
    Criteria(wanted, conf, one_label, min_area, max_detections, tile)
    started = False
    try:
        with model.open(retries=0) as segmenter, labelling.progress() as update:

            def progress(done: int, total: int) -> None:
                nonlocal started
                started = True
                update(done, total)

            summary = label_folder(
                segmenter,
                folder,
                wanted,
                output,
                format=format,
                conf=conf,
                one_label=one_label,
                min_area=min_area,
                max_detections=max_detections,
                tile=tile,
                val=val,
                overlays=overlays,
                copy_images=copy_images,
                review=review,
                prune=prune,
                restart=restart,
                concurrency=concurrency,
                progress=progress,
            )
    except (KeyboardInterrupt, OSError) as error:  # a lost server, or a full disk
        if started:
            again = "without --restart" if restart else "again"
            log.warning("Stopped. What is done is kept: run the command %s to go on.", again)
        if started and isinstance(error, DeadlineExceeded):
            log.warning("A slow server needs a lower --concurrency.")
        raise
    _report(summary, as_json)
    if summary.skipped:
        raise Exit(labelling.SOME_SKIPPED)


def _report(summary: Summary, as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary.to_dict()))
    else:
        rows = summary.objects.items()
        print_table(
            ["class", "objects", "images"],
            ([name, f"{count:,}", f"{summary.images_with[name]:,}"] for name, count in rows),
        )
    for warning, count in summary.warnings.items():
        log.warning(f"Warning, for {count:,} of the images: {warning}")
    counts = {
        "with no objects": summary.empty,
        "from an earlier run": summary.resumed,
        "kept without their source (--prune deletes them)": summary.kept_without_source,
    }
    notes = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    log.info(f"Images labelled in {summary.seconds:.1f} s: {summary.images:,}{notes}.")
    if summary.splits:
        log.info(f"Splits: {', '.join(f'{n:,} {name}' for name, n in summary.splits.items())}.")
    if summary.pruned:
        log.info(f"Images pruned, since their files are gone: {summary.pruned:,}.")
    if summary.left_out:
        log.warning(
            f"Images left out until their files return: {summary.left_out:,}. "
            "Their labels stay stored; --prune deletes them."
        )
    log.info(f"Wrote {summary.output}. Check it in {summary.output / 'review.html'}")
    if summary.skipped:
        log.warning(f"Files skipped: {len(summary.skipped):,}. summary.json gives the reasons.")
