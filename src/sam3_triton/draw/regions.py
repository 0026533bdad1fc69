"""The pixels of a box, and of a mask with a margin."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from sam3_triton.masks.spans import Rect, Spans


def pixels_of(box: ArrayLike, picture: Image.Image) -> Rect:
    """At least one pixel, inside the picture."""
    box = np.asarray(box)
    left = min(max(math.floor(box[0]), 0), picture.width - 1)
    top = min(max(math.floor(box[1]), 0), picture.height - 1)
    right = min(max(math.ceil(box[2]), left + 1), picture.width)
    return left, top, right, min(max(math.ceil(box[3]), top + 1), picture.height)


def painted(mask: Spans, rect: Rect) -> NDArray[np.bool_]:
    """As `mask.painted`, but stored row by row as a picture is, and made without the GIL."""
    left, top, right, bottom = rect
    inside = mask.clipped(rect)
    stride = -(-(right - left) // 8) * 8
    flips = np.zeros((bottom - top + 1, stride), bool)
    columns = inside.x - (left + top * stride)
    flips.ravel()[inside.top * stride + columns] = True
    flips.ravel()[inside.bottom * stride + columns] ^= True
    words = flips.view(np.uint64)  # eight columns at once
    return np.bitwise_xor.accumulate(words).view(bool)[:-1, : right - left]


def grown(pixels: NDArray[np.bool_], reach: int) -> NDArray[np.bool_]:
    """Dilate by `reach` pixels, in place."""
    for view in (pixels, pixels.T):
        done = 0
        while done < reach:
            step = min(done + 1, reach - done)
            view[step:] |= view[:-step]
            view[:-step] |= view[step:]
            done += step
    return pixels
