import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from sam3_triton.cli import labelling, options
from sam3_triton.cli.terminal import print_table
from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.evaluate import Evaluation, Scores, evaluate_file, evaluate_model
from sam3_triton.workflows.evaluate.run import CONF
from sam3_triton.workflows.evaluate.truth import Crowds
from sam3_triton.workflows.label.labeller import CONCURRENCY

log = logging.getLogger(__name__)


def evaluate(
    truth: Annotated[
        Path, Argument(metavar="TRUTH", help="The right answers: a COCO file, or a YOLO data set.")
    ],
    predictions: Annotated[
        Path | None,
        Argument(
            metavar="[PREDICTIONS]",
            help="What `sam3 label` wrote, or COCO results. Without it, the model is run.",
        ),
    ] = None,
    images: Annotated[
        Path | None, Option(help="The folder of the truth's images. Default: the truth's own.")
    ] = None,
    phrases: options.Phrases = None,
    classes: labelling.ClassesFile = None,
    exemplars: options.Exemplars = None,
    conf: options.Conf = CONF,
    one_label: options.OneLabel = False,
    min_area: labelling.MinArea = 0,
    tile: options.Tile = None,
    per_image: Annotated[
        int | None,
        Option(
            help="The most predictions of one class that count in one image. "
            "Default: 100, or all if the truth has more objects than that."
        ),
    ] = None,
    crowds: Annotated[
        Crowds,
        Option(help="What is marked iscrowd. auto ignores it, unless every mask is so marked."),
    ] = "auto",
    split: Annotated[
        str | None, Option(help="Of a YOLO data set: train, val or test. Default: all.")
    ] = None,
    concurrency: labelling.Concurrency = CONCURRENCY,
    as_json: options.Json = False,
    model: options.Model = options.Model(),
) -> None:
    """Measure box and mask AP on your own data, and find each class's best threshold.

    Each class's name is its phrase, unless --classes says otherwise.
    """
    if predictions is not None:
        given = [images, phrases, classes, exemplars, one_label, min_area, tile]
        if any(given) or conf != CONF or model != options.Model():
            raise InvalidInput(
                "with PREDICTIONS no model runs, so "
                "only --per-image, --crowds, --split and --json apply"
            )
        file = predictions / "annotations.json" if predictions.is_dir() else predictions
        result = evaluate_file(truth, file, per_image=per_image, crowds=crowds, split=split)
    else:
        wanted = labelling.read_classes(classes, phrases, exemplars)
        with model.open(retries=0) as segmenter, labelling.progress() as progress:
            result = evaluate_model(
                segmenter,
                truth,
                images,
                wanted,
                conf=conf,
                one_label=one_label,
                min_area=min_area,
                tile=tile,
                per_image=per_image,
                crowds=crowds,
                split=split,
                concurrency=concurrency,
                progress=progress,
            )
    for name, reason in result.skipped.items():
        log.warning("Skipped %s: %s", name, reason)
    for warning in result.warnings:
        log.warning("Warning: %s", warning)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        _print(result)
    if result.skipped:
        raise Exit(labelling.SOME_SKIPPED)


def _print(result: Evaluation) -> None:
    headings = ["class", "objects", "box AP", "mask AP", "conf", "F1", "precision", "recall"]
    rows = [*result.classes.items(), ("all", result.overall)]
    print_table(headings, ([name, *_cells(scores)] for name, scores in rows))
    print(f"Images: {result.images:,}. Crowd regions ignored: {result.ignored:,}.")
    print("conf is the threshold with the best F1, at IoU 0.5.")


def _cells(scores: Scores) -> list[str]:
    shares = (scores.box_ap, scores.mask_ap, scores.f1, scores.precision, scores.recall)
    cells = ["-" if share is None else f"{share:.3f}" for share in shares]
    conf = "-" if scores.conf is None else str(scores.conf)
    return [f"{scores.objects:,}", *cells[:2], conf, *cells[2:]]
