"""A mask as vertical spans of pixels: it can be moved, cut and joined without being painted."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sam3_triton.masks import rle

Rect = tuple[int, int, int, int]  # left, top, right, bottom; the last two exclusive
_COLUMN = 1 << 32  # taller than any image, so that spans of two columns never touch


@dataclass(frozen=True, eq=False)
class Spans:
    """Disjoint, and sorted by column and then by row."""

    x: NDArray[np.int64]
    top: NDArray[np.int64]
    bottom: NDArray[np.int64]  # exclusive

    @classmethod
    def from_rle(cls, counts: str, height: int) -> "Spans":
        edges = np.cumsum(rle.decompress(counts))
        ends = edges[1::2]
        starts = edges[::2][: len(ends)]
        if not (real := ends > starts).all():
            starts, ends = starts[real], ends[real]
        if len(starts):  # a run that goes on into the next column is cut there
            cuts = np.arange(starts[0] // height + 1, (ends[-1] - 1) // height + 1) * height
            runs = starts.searchsorted(cuts) - 1
            runs, cuts = runs[ends[runs] > cuts], cuts[ends[runs] > cuts]
            starts, ends = np.insert(starts, runs + 1, cuts), np.insert(ends, runs, cuts)
        x = starts // height
        return cls(x, starts - x * height, ends - x * height)

    @classmethod
    def union(cls, masks: Sequence["Spans"]) -> "Spans":
        starts = np.sort(np.concatenate([mask.x * _COLUMN + mask.top for mask in masks]))
        ends = np.sort(np.concatenate([mask.x * _COLUMN + mask.bottom for mask in masks]))
        gaps = starts[1:] > ends[:-1]
        starts = np.concatenate([starts[:1], starts[1:][gaps]])
        ends = np.concatenate([ends[:-1][gaps], ends[-1:]])
        return cls(starts // _COLUMN, starts % _COLUMN, ends % _COLUMN)

    def to_rle(self, height: int, width: int) -> str:
        flips = np.concatenate([self.x * height + self.top, self.x * height + self.bottom])
        places, times = np.unique(flips, return_counts=True)
        return rle.from_changes(places[(times == 1) & (places < height * width)], height * width)

    @property
    def area(self) -> int:
        return int((self.bottom - self.top).sum())

    @property
    def bounds(self) -> Rect | None:
        if not len(self.x):
            return None
        return int(self.x[0]), int(self.top.min()), int(self.x[-1]) + 1, int(self.bottom.max())

    def overlap(self, other: "Spans") -> int:
        """How many pixels are in both."""
        return self.area + other.area - Spans.union([self, other]).area

    def iou(self, other: "Spans") -> float:
        both = self.overlap(other)
        return both / max(self.area + other.area - both, 1)

    def moved(self, right: int, down: int) -> "Spans":
        return Spans(self.x + right, self.top + down, self.bottom + down)

    def enlarged(self, factor: int) -> "Spans":
        x = (self.x[:, None] * factor + np.arange(factor)).ravel()
        order = np.argsort(x, kind="stable")
        rows = order // factor
        return Spans(x[order], self.top[rows] * factor, self.bottom[rows] * factor)

    def clipped(self, rect: Rect) -> "Spans":
        top, bottom = np.maximum(self.top, rect[1]), np.minimum(self.bottom, rect[3])
        kept = (self.x >= rect[0]) & (self.x < rect[2]) & (bottom > top)
        return Spans(self.x[kept], top[kept], bottom[kept])

    def painted(self, rect: Rect) -> NDArray[np.bool_]:
        """The pixels inside `rect`, rows by columns."""
        left, top, right, bottom = rect
        inside = self.clipped(rect).moved(-left, -top)
        height, width = bottom - top, right - left
        flips = np.stack([inside.top, inside.bottom], 1) + inside.x[:, None] * height
        runs = np.diff(flips.ravel(), prepend=0, append=height * width)
        return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T
