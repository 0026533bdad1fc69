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
from sam3_triton.workflows.label.run import check_options
from sam3_triton.workflows.label.sources import check_folder
from sam3_triton.workflows.label.splits import SplitPlan, Together
from sam3_triton.workflows.label.summary import (
    describe_conflict,
    describe_doubts,
    describe_export,
    some_of,
)

log = logging.getLogger(__name__)

_CONFLICTS_SHOWN = 10
_DOUBTS_SHOWN = 3  # of each export


def label(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="Images and videos, in subfolders too.")
    ],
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
        Option(
            help="The share of images to hold out for validation.",
            show_default="as before, or 0.1 where there are splits",
        ),
    ] = None,
    test: Annotated[
        float | None,
        Option(
            help="The share to hold out for testing.", metavar="SHARE", show_default="as before"
        ),
    ] = None,
    keep_together: Annotated[
        Together | None,
        Option(help="What never spans two splits.", show_default="as before, or video"),
    ] = None,
    every: Annotated[
        float | None,
        Option(
            help="The time between the frames taken from videos. 0 leaves videos out.",
            metavar="SECONDS",
            show_default="as before, or 1",
        ),
    ] = None,
    corrections: Annotated[
        list[Path] | None,
        Option(
            help="Corrected labels: COCO, or an export of Label Studio or CVAT. Repeat for more.",
            metavar="FILE",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    made_from: Annotated[
        str | None,
        Option(
            help="What the last --corrections was made from: a run's number, or an earlier export.",
            metavar="RUN|FILE",
            show_default="traced",
        ),
    ] = None,
    overlays: Annotated[
        bool, Option("--overlays", help="Also draw the labels on every image.")
    ] = False,
    copy_images: Annotated[
        bool, Option("--copy-images", help="Put upright copies in images/, as YOLO always does.")
    ] = False,
    review: Annotated[int, Option(help="The most doubtful images to show for review.")] = IMAGES,
    prune: Annotated[
        bool, Option("--prune", help="Delete the labels and copies of images whose file is gone.")
    ] = False,
    restart: Annotated[
        bool, Option("--restart", help="Discard the earlier answers and files. Corrections stay.")
    ] = False,
    concurrency: labelling.Concurrency = CONCURRENCY,
    as_json: options.Json = False,
    model: options.Model = options.Model(),
) -> None:
    """Turn a folder of images into a training set.

    Run it again to resume, to change thresholds, classes or the format, or to take in your
    corrections. The model is asked only what is new. The exit status is 3 if some files or edits
    had to be skipped.
    """
    wanted = labelling.read_classes(classes, phrases, exemplars)
    if wanted is None:
        raise InvalidInput("say what to label, with --prompt, --classes or --exemplar")
    check_folder(folder)  # these fail before a model takes its time to load
    Criteria(wanted, conf, one_label, min_area, max_detections, tile)
    check_options(format, SplitPlan(val, test, keep_together), every)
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
                test=test,
                keep_together=keep_together,
                every=every,
                corrections=corrections,
                made_from=made_from,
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
    if summary.skipped or summary.unread_edits:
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
    if twice := sum(pair["objects"] for pair in summary.claimed_twice):
        first = " and ".join(summary.claimed_twice[0]["classes"])
        log.info(f"Objects that two classes claim: {twice:,}, most by {first}. See --one-label.")
    _report_corrections(summary)
    log.info(f"Wrote {summary.output}. Check it in {summary.output / 'review.html'}")
    if summary.skipped:
        log.warning(f"Files skipped: {len(summary.skipped):,}. summary.json gives the reasons.")


def _report_corrections(summary: Summary) -> None:
    for export in summary.exports:
        log.info("%s.", describe_export(export))
        doubts = describe_doubts(export)
        for doubt in doubts[:_DOUBTS_SHOWN]:
            log.warning("Warning: %s", doubt)
        if more := len(doubts[_DOUBTS_SHOWN:]):
            log.warning(f"Less likely origins of %s: {more:,}, in summary.json.", export["file"])
    if summary.corrected:
        log.info(
            f"Images corrected by hand: {summary.corrected:,}, {summary.edited:,} in this run. "
            "corrected.txt lists them."
        )
    if summary.excluded:
        log.info(f"Images excluded: {summary.excluded:,}. excluded.txt can bring them back.")
    for name, fit in summary.suggested_conf.items():
        if fit["mistakes"] < fit["mistakes_now"]:
            log.info(
                f"Suggested threshold for {name}: {fit['conf']:g}. In your corrected images, its "
                f"mistakes would fall from {fit['mistakes_now']:,} to {fit['mistakes']:,}."
            )
    for conflict in summary.conflicts[:_CONFLICTS_SHOWN]:
        log.warning(f"Warning: two edits disagree in {describe_conflict(conflict)}.")
    homeless = ", ".join(f"{n:,} {name}" for name, n in summary.objects_without_class.items())
    for what, count in {
        "Conflicts between edits: {}. summary.json has both sides": len(summary.conflicts),
        "Corrected boxes that stay boxes, since the model cannot select them: {}": (
            summary.boxes_without_masks
            and f"{summary.boxes_without_masks:,}, in {some_of(summary.images_without_masks)}"
        ),
        "Corrected objects left out until their class is listed: {}": homeless,
        "Images whose corrections are stored until their picture returns: {}": (
            summary.corrections_waiting
        ),
        "Edits that could not be used: {}. summary.json gives the reasons": len(
            summary.unread_edits
        ),
    }.items():
        if count:
            log.warning(f"{what.format(count)}.")
