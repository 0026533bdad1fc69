"""Masks as polygons, for formats that know neither holes nor run lengths.

Outlines pass through the centres of a mask's outermost pixels. Readers that fill the pixels whose
centres are covered (pycocotools) and readers that also draw the edge (OpenCV, Pillow) then agree.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sam3_triton.masks.spans import Rect, Spans

Polygon = NDArray[np.float64]  # [corners, 2], x and y; the first pixel's centre is (0.5, 0.5)
_Links = dict[int, list[tuple[int, int, int]]]  # ring -> (its corner, other ring, that one's)

_STEPS = 100  # to a pixel. Corners are whole steps until the end, so that comparisons are exact.
_TRACED_AT_ONCE = 1_000_000  # pixels; contourpy needs about 30 bytes for each


def from_rle(counts: str, height: int, width: int, holes: bool = True) -> list[Polygon]:
    """One polygon for each piece of the mask. A slit of no width joins each hole to its outline."""
    return [_in_pixels(piece) for piece in _pieces(counts, height, width, holes)]


def single_from_rle(counts: str, height: int, width: int) -> Polygon:
    """The whole mask as one polygon, its pieces joined by lines of no width.

    Some readers draw those lines, so a speck with fewer pixels than its line is left out.
    """
    pieces = sorted(_pieces(counts, height, width), key=_pixel_count, reverse=True)
    if not pieces:
        return np.empty((0, 2))
    links: _Links = defaultdict(list)
    joined = np.empty((sum(map(len, pieces)), 4), np.int64)  # x, y, piece, corner
    used = 0
    for number, piece in enumerate(pieces):
        if number:
            row = _nearest(joined[:used, :2], piece[0])
            entry = _nearest(piece, joined[row, :2])
            row = _nearest(joined[:used, :2], piece[entry])
            if np.abs(joined[row, :2] - piece[entry]).max() / _STEPS - 1 > _pixel_count(piece):
                continue
            links[int(joined[row, 2])].append((int(joined[row, 3]), number, entry))
        corners = np.arange(len(piece))
        joined[used : used + len(piece)] = np.c_[piece, np.full_like(corners, number), corners]
        used += len(piece)
    return _in_pixels(_splice(pieces, 0, links))


def for_rounding(polygon: Polygon) -> Polygon:
    """Move corners by a hundredth of a pixel, for readers that round them to the nearest index.

    Such a reader (supervision's default) would add a pixel on the right and below. Only corners
    that face those ways stay at 0.5, the least at which pycocotools still fills their pixel.
    """
    pixels = np.floor(polygon)
    faces_right, faces_down = (polygon - pixels > 0.5 + 0.5 / _STEPS).T
    return (pixels + np.where(np.c_[faces_right, faces_right | faces_down], 0.5, 0.49)).round(2)


def _pieces(counts: str, height: int, width: int, holes: bool = True) -> list[NDArray[np.int64]]:
    mask = Spans.from_rle(counts, height).clipped((0, 0, width, height))
    if (bounds := mask.bounds) is None:
        return []
    rings = list(_rings(mask, bounds))
    outlines, links = _link_holes(rings)
    links = links if holes else {}
    return [_without_straight_corners(_splice(rings, outline, links)) for outline in outlines]


def _rings(mask: Spans, bounds: Rect) -> Iterator[NDArray[np.int64]]:
    """Traced in strips that share a column, where the lines of one meet those of the next."""
    import contourpy

    first, top, last, bottom = bounds
    columns = _TRACED_AT_ONCE // (bottom - top) + 1
    cut = {}  # by their first corner
    for left in range(first - 1, last, columns):
        strip = mask.painted((left, top - 1, min(left + columns, last) + 1, bottom + 1))
        for line in contourpy.contour_generator(z=strip, line_type="Separate").lines(
            1 - 1 / _STEPS
        ):
            corners = np.rint((np.asarray(line) + np.array([left, top - 1])) * _STEPS).astype(
                np.int64
            )
            if corners[0].tobytes() == corners[-1].tobytes():
                yield corners[:-1]
            else:
                cut[corners[0].tobytes()] = corners
    while cut:
        parts = [cut.popitem()[1]]
        while (end := parts[-1][-1].tobytes()) in cut:
            parts.append(cut.pop(end))
        yield np.concatenate([part[:-1] for part in parts])


def _link_holes(rings: list[NDArray[np.int64]]) -> tuple[list[int], _Links]:
    """Tell outlines from holes, and link each hole's top to the ring straight above it."""
    points = np.concatenate(rings)
    sizes = [len(ring) for ring in rings]
    owners = np.repeat(np.arange(len(rings)), sizes)
    corners = np.arange(len(points)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    # Down each column of pixels, these corners enter and leave the mask by turns.
    crossings = np.flatnonzero(points[:, 0] % _STEPS == 0)
    crossings = crossings[np.lexsort((points[crossings, 1], points[crossings, 0]))]
    from_top = np.argsort(points[crossings, 1], kind="stable")
    tops = from_top[np.unique(owners[crossings[from_top]], return_index=True)[1]]
    outlines: list[int] = []
    links: _Links = defaultdict(list)
    for ring, top in enumerate(tops):
        if top % 2 == 0:
            outlines.append(ring)
        else:
            above, own = crossings[top - 1], crossings[top]
            links[int(owners[above])].append((int(corners[above]), ring, int(corners[own])))
    return outlines, links


def _splice(rings: list[NDArray[np.int64]], root: int, links: _Links) -> NDArray[np.int64]:
    """Walk round `root`, with a detour there and back to every ring that is linked to it."""
    parts = []
    pending: list[tuple[int, int] | NDArray[np.int64]] = [(root, 0)]
    while pending:  # not recursion: a speckled mask chains thousands of holes
        item = pending.pop()
        if not isinstance(item, tuple):
            parts.append(item)
            continue
        number, entry = item
        ring = rings[number]
        path = np.concatenate([ring[entry:], ring[: entry + 1]])
        detours = [((at - entry) % len(ring), *to) for at, *to in links.get(number, ())]
        end = len(path)
        for at, other, other_entry in sorted(detours, reverse=True):
            pending += [path[at:end], (other, other_entry)]
            end = at + 1
        pending.append(path[:end])
    return np.concatenate(parts)[:-1]


def _without_straight_corners(ring: NDArray[np.int64]) -> NDArray[np.int64]:
    before, after = ring - np.roll(ring, 1, 0), np.roll(ring, -1, 0) - ring
    turns = before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]
    return ring[turns | ((before * after).sum(1) <= 0)]


def _pixel_count(ring: NDArray[np.int64]) -> float:
    """By Pick's theorem, since the corners are the centres of pixels."""
    points = np.rint((ring - ring[0]) / _STEPS)
    following = np.roll(points, -1, 0)
    area = abs((points[:, 0] * following[:, 1] - points[:, 1] * following[:, 0]).sum()) / 2
    return float(area + np.abs(following - points).max(1).sum() / 2 + 1)


def _nearest(points: NDArray[np.int64], target: NDArray[np.int64]) -> int:
    """Among very many points, only a near one: a speckled mask asks thousands of times."""
    stride = len(points) // 2048 + 1
    rough = int(np.square(points[::stride] - target).sum(1).argmin()) * stride
    start = max(rough - stride, 0)
    return start + int(np.square(points[start : rough + stride] - target).sum(1).argmin())


def _in_pixels(ring: NDArray[np.int64]) -> Polygon:
    return (ring + _STEPS // 2) / _STEPS
