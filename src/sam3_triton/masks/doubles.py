"""Masks that show the same object, found without comparing every pair."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from sam3_triton.masks import rle

SAME_OBJECT_IOU = 0.7
Rows = NDArray[np.intp]
_STRIPS = 64


def distinct(masks: Sequence[str], may_match: Callable[[int, Rows], NDArray[np.bool_]]) -> Rows:
    """The masks, given best first, that are not the double of a better one that is kept.

    `may_match(row, others)` can rule pairs out.
    """
    index = _Index(masks)
    kept = np.ones(len(masks), bool)
    for row in np.flatnonzero(index.areas).tolist():
        if not kept[row]:
            continue
        others = index.near(row)
        others = others[(others > row) & kept[others]]
        others = others[may_match(row, others)]
        kept[index.doubles(row, others)] = False
    return np.flatnonzero(kept)


class _Mask:
    """Places count pixels column by column, as run lengths do."""

    def __init__(self, counts: str) -> None:
        runs = rle.decompress(counts)
        self.edges = np.cumsum(runs, dtype=float)
        runs[::2] = 0
        self._covered = np.cumsum(runs, dtype=float)
        self.area, self.pixels = self._covered[-1], self.edges[-1]

    def area_before(self, places: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.interp(places, self.edges, self._covered)

    def place_of(self, share: float) -> float:
        """Where that share of its area has been passed."""
        run = np.searchsorted(self._covered, share * self.area)
        return float(self.edges[run] - (self._covered[run] - share * self.area))

    def overlaps(self, others: Sequence["_Mask"]) -> NDArray[np.float64]:
        spans = [other.edges[: len(other.edges) // 2 * 2] for other in others]
        starts, ends = self.area_before(np.concatenate(spans)).reshape(-1, 2).T
        firsts = np.cumsum([0, *map(len, spans[:-1])]) // 2
        return np.add.reduceat(ends - starts, firsts)


class _Index:
    """Sorted by size and place. Each of its short cuts only skips pairs that cannot be doubles."""

    def __init__(self, masks: Sequence[str]) -> None:
        self._masks = list(map(_Mask, masks))
        self.areas = np.array([mask.area for mask in self._masks])
        pixels = max((mask.pixels for mask in self._masks), default=0)
        cuts = np.linspace(0, pixels, _STRIPS + 1).round()
        self._strips = np.array([np.diff(mask.area_before(cuts)) for mask in self._masks])
        # Doubles are in the same size class or in neighbouring ones.
        classes = np.log(self.areas.clip(1)) // np.log(1.01 / SAME_OBJECT_IOU)
        self._origins, self._steps = classes * pixels, np.array([[-pixels], [0], [pixels]])
        keys = self._origins + [mask.place_of(0.5) for mask in self._masks]
        self._order = np.argsort(keys)
        self._keys = keys[self._order]

    def near(self, row: int) -> Rows:
        """Doubles share most of their area, so the middle of each lies well inside the other."""
        margin, mask = SAME_OBJECT_IOU - 0.51, self._masks[row]
        window = (
            self._origins[row] + self._steps + [mask.place_of(margin), mask.place_of(1 - margin)]
        )
        return np.concatenate([self._order[a:b] for a, b in np.searchsorted(self._keys, window)])

    def doubles(self, row: int, others: Rows) -> Rows:
        at_most = np.minimum(self._strips[row], self._strips[others]).sum(1)
        others = self._enough(at_most, row, others)
        if not len(others):
            return others
        return self._enough(
            self._masks[row].overlaps([self._masks[n] for n in others]), row, others
        )

    def _enough(self, overlaps: NDArray[np.float64], row: int, others: Rows) -> Rows:
        unions = self.areas[row] + self.areas[others] - overlaps
        return others[overlaps / unions >= SAME_OBJECT_IOU]
