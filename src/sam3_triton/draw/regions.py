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
    """As `mask.painted`, but stored row by row as a picture is, and made mostly without the GIL."""
    left, top, right, bottom = rect
    inside = mask.clipped(rect)
    # In strips of eight columns, a word to a row. Each column's flips cancel out, so one running
    # sum serves all strips, and NumPy lets the GIL go only for a sum along one axis.
    flips = np.zeros((-(-(right - left) // 8), bottom - top + 1, 8), bool)
    x = inside.x - left
    columns = (x >> 3) * (8 * flips.shape[1]) + (x & 7) - 8 * top
    flips.ravel()[8 * inside.top + columns] = True
    flips.ravel()[8 * inside.bottom + columns] ^= True
    words = np.bitwise_xor.accumulate(flips.ravel().view(np.uint64)).reshape(flips.shape[:2])
    return words.T.copy().view(bool)[:-1, : right - left]


def grown(pixels: NDArray[np.bool_], reach: int, beyond: bool = False) -> NDArray[np.bool_]:
    """Dilated by `reach` pixels. `beyond` is what lies past the edges."""
    pixels, side = np.pad(pixels, reach, constant_values=beyond), 2 * reach + 1
    for _ in range(2):
        done = 1
        while done < side:
            step = min(done, side - done)
            pixels, done = pixels[step:] | pixels[:-step], done + step
        pixels = pixels.T
    return pixels
