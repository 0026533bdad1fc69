"""AP as pycocotools computes it, and from its matches the threshold with the best F1."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sam3_triton.workflows.evaluate.dataset import ANY_SIZE, Annotation, Key, ScoredImage

PER_IMAGE = 100  # objects of one class that count in one image, as in COCO


@dataclass(frozen=True)
class Scores:
    """AP is the mean over IoU 0.5 to 0.95, and AP50 is at 0.5. None where there is no measure."""

    objects: int  # in the truth, crowds aside
    box_ap: float | None
    box_ap50: float | None
    mask_ap: float | None
    mask_ap50: float | None
    # Keeping what scores above `conf` gives the best F1, with matches at IoU 0.5.
    conf: float | None
    f1: float | None
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class Evaluation:
    images: int
    overall: Scores  # AP is the mean of the classes'; F1 is for one threshold over all objects
    classes: dict[str, Scores]
    warnings: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # images left out, with the reason
    ignored: int = 0  # crowd regions, where a prediction is neither right nor wrong

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}


class _Tally(NamedTuple):
    """All that is kept of one class."""

    objects: int
    box_ap: NDArray[np.float64] | None  # [IoUs]
    mask_ap: NDArray[np.float64] | None
    scores: NDArray[np.float64]  # [predictions], but for those on a crowd
    hits: NDArray[np.bool_]  # [predictions], at IoU 0.5


def score(
    images: Mapping[Key, ScoredImage],
    wanted: Sequence[Annotation],
    found: Sequence[Annotation],
    labels: Sequence[str],
    per_image: int,
    floor: float,
) -> tuple[Scores, dict[str, Scores]]:
    """Overall and by class. `found` has all that scores above `floor`."""
    with_masks = all(o.counts is not None for o in [*wanted, *found])
    sides: dict[str, tuple[list[Annotation], list[Annotation]]] = defaultdict(lambda: ([], []))
    for side, objects in enumerate((wanted, found)):
        for o in objects:
            sides[o.label][side].append(o)
    # A class at a time, on its own images: pycocotools keeps a list for each class in each image.
    tallies = {label: _tally(images, *sides[label], with_masks, per_image) for label in labels}
    by_class = {label: _scores([tally], floor) for label, tally in tallies.items()}
    return _scores(list(tallies.values()), floor), by_class


def _tally(
    images: Mapping[Key, ScoredImage],
    wanted: list[Annotation],
    found: list[Annotation],
    with_masks: bool,
    per_image: int,
) -> _Tally:
    from pycocotools.cocoeval import COCOeval

    if not wanted and not found:
        return _Tally(0, None, None, np.empty(0), np.empty(0, bool))
    # The order of images breaks ties between equal scores, so pycocotools' order is kept.
    keys = sorted({o.image for o in [*wanted, *found]}, key=lambda key: (isinstance(key, str), key))
    own = {key: images[key] for key in keys}
    objects = sum(not o.crowd for o in wanted)
    ap = {}
    for kind in ["bbox", "segm"] if with_masks else ["bbox"]:
        with contextlib.redirect_stdout(io.StringIO()):
            judge = COCOeval(_indexed(own, wanted), _indexed(own, found), kind)
            judge.params.maxDets = [per_image]
            judge.params.areaRng, judge.params.areaRngLbl = [[0, float("inf")]], ["all"]
            judge.evaluate()
            judge.accumulate()
        if objects:
            ap[kind] = judge.eval["precision"].mean((1, 2, 3, 4))
    entries = judge.evalImgs
    counted = np.concatenate([~entry["dtIgnore"][0].astype(bool) for entry in entries])
    scores = np.concatenate([entry["dtScores"] for entry in entries])[counted]
    hits = np.concatenate([entry["dtMatches"][0] > 0 for entry in entries])[counted]
    return _Tally(objects, ap.get("bbox"), ap.get("segm"), scores, hits)


def _indexed(images: Mapping[Key, ScoredImage], objects: Sequence[Annotation]) -> Any:
    """Everything is numbered anew from 1: pycocotools takes a match with id 0 for no match."""
    from pycocotools.coco import COCO

    numbers = {key: number for number, key in enumerate(images, 1)}
    sizes = {key: (image.size or ANY_SIZE)[::-1] for key, image in images.items()}
    index = COCO()
    index.dataset = {
        "images": [
            {"id": number, "height": sizes[key][0], "width": sizes[key][1]}
            for key, number in numbers.items()
        ],
        "categories": [{"id": 1}],
        "annotations": [
            {
                "id": number,
                "image_id": numbers[o.image],
                "category_id": 1,
                "bbox": o.box,
                "area": 1,  # only sorts objects into sizes, and there is one size here
                "segmentation": {"size": sizes[o.image], "counts": o.counts},
                "score": o.score,
                "iscrowd": int(o.crowd),
            }
            for number, o in enumerate(objects, 1)
        ],
    }
    index.createIndex()
    return index


def _scores(tallies: Sequence[_Tally], floor: float) -> Scores:
    objects = sum(tally.objects for tally in tallies)
    return Scores(
        objects,
        *_mean_ap([tally.box_ap for tally in tallies]),
        *_mean_ap([tally.mask_ap for tally in tallies]),
        *_best_f1(tallies, objects, floor),
    )


def _mean_ap(classes: list[NDArray[np.float64] | None]) -> tuple[float | None, float | None]:
    known = np.array([ap for ap in classes if ap is not None])  # [classes, IoUs]
    return (float(known.mean()), float(known[:, 0].mean())) if len(known) else (None, None)


def _best_f1(
    tallies: Sequence[_Tally], objects: int, floor: float
) -> tuple[float | None, float | None, float | None, float | None]:
    if not objects:
        return None, None, None, None
    scores = np.concatenate([tally.scores for tally in tallies])
    hits = np.concatenate([tally.hits for tally in tallies])
    if not hits.any():
        return None, 0.0, 0.0, 0.0
    order = np.argsort(-scores, kind="stable")
    scores, right = scores[order], np.cumsum(hits[order])
    kept = np.arange(1, len(scores) + 1)
    # Nothing is known below `floor`, so no threshold far beneath it is advised.
    following = np.append(scores[1:], floor if floor < scores[-1] else max(scores[-1] - 0.02, 0))
    can_cut = np.append(scores[:-1] > scores[1:], True)  # no threshold parts equal scores
    f1 = np.where(can_cut, 2 * right / (kept + objects), -1)
    last = int(f1.argmax())
    conf = _between(float(following[last]), float(scores[last]))
    return conf, float(f1[last]), float(right[last] / kept[last]), float(right[last] / objects)


def _between(low: float, high: float) -> float:
    """A short number near the middle, so that it can be typed back."""
    middle = (low + high) / 2
    return next((n for digits in range(2, 9) if low < (n := round(middle, digits)) < high), middle)
