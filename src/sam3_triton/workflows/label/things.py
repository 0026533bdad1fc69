"""One object of a data set, whether the model found it or a person drew it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from sam3_triton.detections import Detections, box_iou
from sam3_triton.masks.spans import Spans
from sam3_triton.workflows.shapes import Size

Corners = tuple[float, ...]  # left, top, right, bottom

_INSIDE = 0.75  # of a mask, within its box
_SPANNING = 0.25  # IoU of the box and the mask's bounds, below which that is a speck


class Thing(NamedTuple):
    key: int  # the same in every run, and like no other in its image
    kind: int  # its class: see `lineage`
    phrase: str  # that found it. Empty once a person has chosen its class
    score: float
    box: Corners
    mask: str | None  # COCO's `counts`. None for a box that no model has outlined
    area: int
    source: str = ""  # the file in which a person drew or changed it
    outlined: bool = False  # the model has been asked for the mask in its box

    def mask_or_box(self, size: Size) -> str:
        return box_mask(self.box, size) if self.mask is None else self.mask


def box_mask(box: Corners, size: Size) -> str:
    left, top = (min(round(box[n]), size[n] - 1) for n in (0, 1))
    right, bottom = max(round(box[2]), left + 1), max(round(box[3]), top + 1)
    x = np.arange(left, right)
    return Spans(x, np.full_like(x, top), np.full_like(x, bottom)).to_rle(size[1], size[0])


def box_area(box: Corners) -> int:
    return math.ceil((box[2] - box[0]) * (box[3] - box[1]))


def fits(mask: str, box: Corners, height: int) -> bool:
    """Whether the mask can be that of the object in the box."""
    left, top, right, bottom = np.rint(box).astype(int).tolist()
    spans = Spans.from_rle(mask, height)
    inside = spans.clipped((left - 1, top - 1, right + 1, bottom + 1)).area
    if (bounds := spans.bounds) is None or inside < _INSIDE * spans.area:
        return False
    return bool(box_iou(np.array([bounds]), np.array([box]))[0, 0] >= _SPANNING)


def keys(shapes: Iterable[tuple[str, str]]) -> Iterator[int]:
    """For each phrase and mask."""
    met: Counter[int] = Counter()
    for phrase, mask in shapes:
        shape = xxhash.xxh3_64_intdigest(mask.encode(), xxhash.xxh3_64_intdigest(phrase.encode()))
        met[shape] += 1
        yield (shape + met[shape]) % 2**63


def best_first(things: Iterable[Thing]) -> list[Thing]:
    return sorted(things, key=lambda thing: -thing.score)


def boxes_of(things: Sequence[Thing]) -> NDArray[np.float32]:
    return np.array([thing.box for thing in things], np.float32).reshape(-1, 4)


def as_detections(
    things: Sequence[Thing], size: Size, indexes: Sequence[int], labels: list[str]
) -> Detections:
    """`indexes` are into `labels`."""
    return Detections(
        *size,
        boxes_of(things),
        np.array([thing.score for thing in things], np.float32),
        np.array(indexes, np.int32),
        labels,
        np.zeros(len(labels), np.float32),
        [thing.mask_or_box(size) for thing in things],
    )


def without_doubles(things: list[Thing], size: Size, finders: Sequence[object]) -> list[Thing]:
    """Of an object that several finders have, the best one stays. The order is kept."""
    numbers = {finder: number for number, finder in enumerate(dict.fromkeys(finders))}
    if len(numbers) < 2:
        return things
    boxes, owners = boxes_of(things), np.array([numbers[finder] for finder in finders])
    touches = [  # a row at a time, since tiles can give thousands
        (
            (np.minimum(boxes[:, 2:], box[2:]) > np.maximum(boxes[:, :2], box[:2])).all(1)
            & (owners != owner)
        ).any()
        for box, owner in zip(boxes, owners, strict=True)
    ]
    if not len(rows := np.flatnonzero(touches)):
        return things
    found = as_detections(
        [things[n] for n in rows], size, owners[rows].tolist(), [""] * len(numbers)
    )
    doubles = set(np.delete(rows, found.distinct_rows()).tolist())
    return [thing for row, thing in enumerate(things) if row not in doubles]
