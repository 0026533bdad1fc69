"""The objects of named classes, and outlines that a person can edit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sam3_triton import images
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidPrompt
from sam3_triton.masks import polygons
from sam3_triton.masks.spans import Rect, Spans
from sam3_triton.request import Segmenter
from sam3_triton.workflows.classes import ClassPrompt
from sam3_triton.workflows.label.things import box_mask

_LEEWAY = 0.9  # pixels that an outline may stray: a little more than a staircase's steps stand out
_LEEWAY_SHARE = 0.02  # of the object's shorter side, which keeps a small one's shape


def find(
    segmenter: Segmenter,
    image: images.ImageLike,
    entries: Sequence[ClassPrompt],
    as_boxes: bool = False,
    **options: Any,
) -> Detections:
    """With class names as labels. An object that two phrases of one class find counts once.

    `as_boxes` says that only boxes will be used, so that a model without a mask head will do.
    """
    asked = options
    if as_boxes and not segmenter.info().masks:
        asked = options | {"masks": False, "one_label": False}
    try:
        found = segmenter.segment(image, [entry.prompt for entry in entries], **asked)
    except InvalidPrompt as error:
        name = entries[error.number - 1].name
        raise InvalidPrompt(f"the label {name[:80]!r}: {error}", error.number) from None
    if found.rles is None:  # filled boxes stand in
        size = found.width, found.height
        found = replace(found, rles=[box_mask(tuple(box), size) for box in found.boxes.tolist()])
        found = found.one_label_each() if options.get("one_label") else found
    found = replace(found, prompt_labels=[entry.name for entry in entries])
    labels, rows = np.array(found.labels), []
    for name in set(found.labels):
        (own,) = np.nonzero(labels == name)
        rows += own[found[own].distinct_rows()].tolist()
    found = found[np.array(sorted(rows), int)]
    return found[found.areas > 0]


def cropped(found: Detections, row: int) -> tuple[NDArray[np.bool_], Rect]:
    """An object's pixels within its bounds, and those."""
    mask = Spans.from_rle((found.rles or ())[row], found.height)
    bounds = mask.bounds or (0, 0, 1, 1)
    return mask.painted(bounds), bounds


def outline(found: Detections, row: int) -> polygons.Polygon:
    """One polygon of few corners. A slit of no width leads to each hole and further piece."""
    ring = polygons.single_from_rle((found.rles or ())[row], found.height, found.width)
    simple = _simplified(ring, min(_LEEWAY, _LEEWAY_SHARE * np.ptp(ring, axis=0).min()))
    return simple if len(simple) >= 3 else ring


def _simplified(ring: polygons.Polygon, leeway: float) -> polygons.Polygon:
    """By Douglas and Peucker's method."""
    path = np.concatenate([ring, ring[:1]])
    kept, pending = [0], [(0, len(ring))]
    while pending:
        start, end = pending.pop()
        if end - start < 2:
            continue
        chord, points = path[end] - path[start], path[start + 1 : end] - path[start]
        along = (points @ chord / max(chord @ chord, 1e-12)).clip(0, 1)
        distances = np.hypot(*(points - along[:, None] * chord).T)
        if distances.max() > leeway:
            kept.append(farthest := start + 1 + int(distances.argmax()))
            pending += [(start, farthest), (farthest, end)]
    return ring[sorted(kept)]
