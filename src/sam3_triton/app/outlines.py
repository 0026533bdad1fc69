"""Masks as SVG paths, which stay sharp at any window size."""

import math

import contourpy
import numpy as np

from sam3_triton.masks.spans import Spans

_MOST_CELLS = 1600  # along the picture's longer side: a screen shows no more


def svg_path(counts: str, height: int, width: int) -> str:
    """In the picture's pixels. Holes are rings of their own: fill by the even-odd rule."""
    cell = math.ceil(max(height, width) / _MOST_CELLS)
    fine = Spans.from_rle(counts, height)
    mask = Spans.union([Spans(fine.x // cell, fine.top // cell, -(-fine.bottom // cell))])
    if (bounds := mask.bounds) is None:
        return ""
    pixels = np.pad(mask.painted(bounds), 1)
    paths = []
    for line in contourpy.contour_generator(z=pixels, line_type="Separate").lines(0.5):
        ring = (np.asarray(line) + bounds[:2] - 0.5) * cell
        steps = np.diff(ring, axis=0)
        corners = ring[:-1][(steps != np.roll(steps, 1, axis=0)).any(1)]
        paths.append("M" + " ".join(f"{value:g}" for value in corners.ravel().tolist()) + "Z")
    return "".join(paths)
