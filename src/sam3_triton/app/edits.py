"""What the visitor has done by hand: objects added, refined and removed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sam3_triton.detections import Detections, box_iou
from sam3_triton.errors import InvalidInput
from sam3_triton.hints import Hints, Point
from sam3_triton.masks import rle
from sam3_triton.masks.spans import Spans
from sam3_triton.prompts import Box

_SAME_MASK_IOU = 0.8  # another run outlines an object a little differently


@dataclass(frozen=True)
class Outline:
    """An object, as it is known again in another answer, where it has another row."""

    label: str
    box: tuple[float, ...]
    mask: str

    @classmethod
    def all_of(cls, found: Detections) -> list["Outline"]:
        boxes = map(tuple, found.boxes.tolist())
        return list(map(cls, found.labels, boxes, found.rles or ()))


@dataclass(frozen=True)
class Edit:
    id: str
    label: str
    clicks: tuple[Point, ...]  # none if the object is removed
    origin: Outline | None = None  # the found object that it stands in for

    @classmethod
    def from_page(cls, sent: dict[str, Any]) -> "Edit":
        origin = sent.get("origin")
        return cls(
            sent["id"],
            sent["label"],
            tuple(Point(**click) for click in sent["clicks"]),
            Outline(origin["label"], tuple(origin["box"]), origin["mask"]) if origin else None,
        )

    @property
    def hints(self) -> Hints:
        if self.origin is None:
            return self.clicks
        # The box grows to hold the positive clicks, or it would contradict them.
        xs = [*self.origin.box[::2], *(click.x for click in self.clicks if click.positive)]
        ys = [*self.origin.box[1::2], *(click.y for click in self.clicks if click.positive)]
        x, y = math.floor(min(xs)), math.floor(min(ys))
        return (Box(x, y, math.ceil(max(xs)) - x, math.ceil(max(ys)) - y), *self.clicks)


def originals(edits: Iterable[Edit], candidates: Detections) -> set[Outline]:
    """The candidates that were refined or removed: at most one each, whatever the confidence."""
    origins = {edit.origin: None for edit in edits if edit.origin}
    outlines = Outline.all_of(candidates)
    taken = set(outlines).intersection(origins)
    for origin in [origin for origin in origins if origin not in taken]:
        free = (other for other in outlines if other not in taken)
        if same := next(alike(origin, free, candidates.height, candidates.width), None):
            taken.add(same)
    return taken


def alike(one: Outline, others: Iterable[Outline], height: int, width: int) -> Iterator[Outline]:
    """Those with its label and nearly its mask."""
    if rle.decompress(one.mask).sum() != height * width:
        raise InvalidInput("an edit is not of this picture; press Clear")
    own = Spans.from_rle(one.mask, height)
    for other in others:
        if (
            other.label == one.label
            and box_iou(np.array([one.box]), np.array([other.box])).any()
            and own.iou(Spans.from_rle(other.mask, height)) > _SAME_MASK_IOU
        ):
            yield other


def doubles(clicked: Detections, edits: Sequence[Edit], found: Detections) -> set[Outline]:
    """Objects added or renamed by hand that the prompts find too. They count once."""
    outlines = Outline.all_of(found)
    return {
        other
        for edit, own in zip(edits, Outline.all_of(clicked), strict=True)
        if edit.origin is None or edit.origin.label != edit.label
        for other in alike(own, outlines, found.height, found.width)
    }


def joined(
    found: Detections | None, clicked: Detections, edits: Sequence[Edit]
) -> tuple[Detections, list[str]]:
    """Both as one answer with each label once, and each row's edit's id ("" for none)."""
    asked = found.prompt_labels if found is not None else []
    whole = clicked if found is None else Detections.merge([found, clicked])
    ids = [""] * len(asked) + [edit.id for edit in edits]
    labels = asked + [name for name in dict.fromkeys(clicked.labels) if name not in asked]
    places = np.array([*range(len(asked)), *map(labels.index, clicked.labels)], np.int32)
    best = np.zeros(len(labels), np.float32)
    np.maximum.at(best, places, whole.best_scores)
    indexes = places[whole.prompt_indexes]
    return (
        replace(whole, prompt_labels=labels, prompt_indexes=indexes, best_scores=best),
        [ids[index] for index in whole.prompt_indexes],
    )
