"""Hiding parts of a picture for good."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sam3_triton.detections import Detections
from sam3_triton.draw.regions import grown, painted, pixels_of
from sam3_triton.masks import rle
from sam3_triton.masks.spans import Rect, Spans

_BLUR_CELLS = 5  # along an object's longer side: too few to know a face or read a plate
_WIDER = 3  # times the area, for a margin that takes in the thin tips which masks round off


class Cover:
    """What to hide in a video's frame. Holes and gaps in an object's mask are hidden with it."""

    def __init__(self) -> None:
        self._regions: list[str] = []  # run lengths of all that matches a prompt
        self._masks: list[str] = []
        self._boxes: set[tuple[float, ...]] = set()

    def __bool__(self) -> bool:
        return bool(self._regions or self._masks or self._boxes)

    def add(self, found: Detections, masks: bool = True) -> None:
        self._regions += filter(rle.area, found.semantic_rles or ())
        for row, box in enumerate(found.boxes):
            if masks and found.rles is not None and rle.area(found.rles[row]):
                self._masks.append(found.rles[row])
            else:
                self.add_box(box)

    def add_box(self, box: NDArray[np.floating]) -> None:
        margin = _margin(float((box[2:] - box[:2]).clip(0).prod()))
        self._boxes.add(tuple(box + np.array([-1, -1, 1, 1]) * margin))

    def hide(self, picture: Image.Image, solid: bool = False) -> None:
        """In place."""
        for counts in self._regions:
            hide_mask(picture, Spans.from_rle(counts, picture.height), solid)
        for counts in self._masks:
            hide_mask(picture, Spans.from_rle(counts, picture.height), solid, whole=True)
        for box in sorted(self._boxes):
            hide(picture, pixels_of(box, picture), None, solid)


def hide_mask(picture: Image.Image, mask: Spans, solid: bool = False, whole: bool = False) -> None:
    """With a margin, and if `whole`, with all that lies between its parts."""
    if (bounds := mask.bounds) is None:
        return
    margin = _margin(mask.area * (_WIDER if whole else 1))
    rect = pixels_of(np.add(bounds, (-margin, -margin, margin, margin)), picture)
    pixels = grown(painted(mask, rect), margin)
    for view in (pixels, pixels.T) if whole else ():
        view[:] = np.logical_or.accumulate(view) & np.logical_or.accumulate(view[::-1])[::-1]
    hide(picture, rect, Image.fromarray(pixels), solid)


def hide(picture: Image.Image, rect: Rect, mask: Image.Image | None, solid: bool = False) -> None:
    """Averaging throws the detail away. A Gaussian blur only weakens it, and can be undone."""
    if solid:
        picture.paste((0, 0, 0), rect, mask)
        return
    width, height = rect[2] - rect[0], rect[3] - rect[1]
    cell = max(max(width, height) / _BLUR_CELLS, 8)
    cells = (max(round(width / cell), 1), max(round(height / cell), 1))
    coarse = picture.resize(cells, Image.Resampling.BOX, box=rect)
    picture.paste(coarse.resize((width, height), Image.Resampling.BILINEAR), rect, mask)


def _margin(area: float) -> int:
    return max(round(math.sqrt(area) / 12), 3)  # an outline is never exact
