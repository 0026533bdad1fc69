"""One object from its pieces in several views. The closest view that shows all of it decides."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sam3_triton.detections import box_iou
from sam3_triton.masks.spans import Rect, Spans

SAME_OBJECT = 0.5  # mask IoU, counted only where both views look
_EDGE = 0.01  # of a view's side: a mask that ends this close to its edge may go on beyond it
_NEARLY_ALL = 0.95
_OUTWARD = np.array([-1, -1, 1, 1])  # for left, top, right and bottom


@dataclass(frozen=True)
class View:
    rect: Rect
    image_size: tuple[int, int]
    is_tile: bool = True

    @cached_property
    def margin(self) -> float:
        return max(_EDGE * max(self.rect[2] - self.rect[0], self.rect[3] - self.rect[1]), 2)

    @cached_property
    def seams(self) -> NDArray[np.bool_]:
        """The sides beyond which the image goes on."""
        return np.not_equal(self.rect, (0, 0, *self.image_size))

    def room(self, extent: NDArray[np.float64]) -> NDArray[np.float64]:
        """How far it is from each side of `extent` to a seam."""
        return np.where(self.seams, (self.rect - extent) * _OUTWARD, np.inf)

    def cuts(self, extent: NDArray[np.float64]) -> NDArray[np.bool_]:
        """The sides on which this view does not show where `extent` ends."""
        return self.room(extent) < self.margin


@dataclass(frozen=True, eq=False)
class Piece:
    """What one view shows of an object, in the image's pixels."""

    view: View
    prompt: int
    score: float
    box: NDArray[np.float64]  # the model's
    mask: Spans
    extent: NDArray[np.float64]  # of the box and the mask, less any specks far from the box

    @classmethod
    def of(cls, view: View, prompt: int, score: float, box: NDArray, mask: Spans) -> "Piece":
        box = box.astype(float).clip(view.rect[:2] * 2, view.rect[2:] * 2)
        bounds = mask.clipped(_rounded(box + 3 * view.margin * _OUTWARD)).bounds
        return cls(view, prompt, score, box, mask, _hull([box, np.array(bounds or box, float)]))

    @cached_property
    def cuts(self) -> NDArray[np.bool_]:
        return self.view.cuts(self.extent)


def merge(pieces: Sequence[Piece], views: Sequence[View]) -> list[Piece]:
    """Whole objects, best first. No prompt's objects depend on another's."""
    tiles = [view for view in views if view.is_tile]
    neighbours = _neighbours(tiles)
    pieces = [piece if piece.view.is_tile else _without_strays(piece) for piece in pieces]
    useful = [p for p in pieces if not any(_sees_more(v, p) for v in neighbours.get(p.view, ()))]
    useful = [p for p in useful if (p.view.is_tile and not p.cuts.any()) or not _is_garbled(p)]
    joined = [_joined(group, tiles) for group in _groups(useful, neighbours)]
    sure = sorted((piece for piece, is_sure in joined if is_sure), key=lambda p: -p.score)
    doubtful = [piece for piece, is_sure in joined if not is_sure]
    ranked = sure + sorted(doubtful, key=lambda piece: (piece.view.is_tile, -piece.mask.area))

    extents = np.array([piece.extent for piece in ranked]).reshape(-1, 4)
    prompts = np.array([piece.prompt for piece in ranked])
    kept = np.zeros(len(ranked), bool)
    for row, piece in enumerate(ranked):
        near = kept & (prompts == piece.prompt)
        near &= (extents[:, :2] < piece.extent[2:]).all(1)
        near &= (extents[:, 2:] > piece.extent[:2]).all(1)
        others = [ranked[n] for n in np.flatnonzero(near)]
        if row < len(sure):
            kept[row] = all(piece.mask.iou(other.mask) < SAME_OBJECT for other in others)
        else:
            kept[row] = not _is_part_of(piece, others)
    return sorted((ranked[row] for row in np.flatnonzero(kept)), key=lambda piece: -piece.score)


def _neighbours(tiles: Sequence[View]) -> dict[View, list[View]]:
    rects = np.array([view.rect for view in tiles]).reshape(-1, 4)
    return {
        view: [tiles[n] for n in np.flatnonzero(box_iou(rects[row, None], rects)[0]) if n != row]
        for row, view in enumerate(tiles)
    }


def _without_strays(piece: Piece) -> Piece:
    """A mask, above all one from afar, can take in parts of look-alikes far from its box."""
    return replace(piece, mask=piece.mask.clipped(_rounded(piece.extent)))


def _sees_more(view: View, piece: Piece) -> bool:
    """Whether `view` shows all of a cut piece, and what lies beyond one of its cuts."""
    if not piece.cuts.any():
        return False
    cuts = view.cuts(piece.extent)
    same_seam = piece.cuts & np.equal(view.rect, piece.view.rect)
    return not (cuts & ~same_seam).any() and bool((piece.cuts & ~cuts).any())


def _groups(pieces: Sequence[Piece], neighbours: dict[View, list[View]]) -> list[list[Piece]]:
    """Link the pieces that agree most first. What one view tells apart stays apart."""
    links = [(_agreement(a, b), a, b) for a, b in _touching_pairs(pieces, neighbours)]
    group_of = {piece: [piece] for piece in pieces}
    for agreement, a, b in sorted(links, key=lambda link: -link[0]):
        if agreement < SAME_OBJECT:
            break
        first, second = group_of[a], group_of[b]
        if {piece.view for piece in first}.isdisjoint(piece.view for piece in second):
            first += second
            group_of.update(dict.fromkeys(second, first))
    return [group for piece, group in group_of.items() if group[0] is piece]


def _touching_pairs(
    pieces: Sequence[Piece], neighbours: dict[View, list[View]]
) -> Iterator[tuple[Piece, Piece]]:
    by_view = defaultdict(list)
    for piece in pieces:
        by_view[piece.view].append(piece)
    extents = {view: np.array([p.extent for p in found]) for view, found in by_view.items()}
    for view, found in by_view.items():
        later = [v for v in neighbours[view] if v.rect > view.rect] if view.is_tile else neighbours
        for other in filter(by_view.__contains__, later):
            for a, b in np.argwhere(box_iou(extents[view], extents[other]) > 0):
                if found[a].prompt == by_view[other][b].prompt:
                    yield found[a], by_view[other][b]


def _agreement(a: Piece, b: Piece) -> float:
    if not a.mask.area and not b.mask.area:
        return float(box_iou(a.box[None], b.box[None])[0, 0])
    return a.mask.clipped(b.view.rect).iou(b.mask.clipped(a.view.rect))


def _joined(group: Sequence[Piece], tiles: Sequence[View]) -> tuple[Piece, bool]:
    """The object, and whether it stands even where it overlaps others."""
    close = [piece for piece in group if piece.view.is_tile]
    far = next((piece for piece in group if not piece.view.is_tile), None)
    score = max(piece.score for piece in group)
    if uncut := [piece for piece in close if not piece.cuts.any()]:
        best = max(uncut, key=lambda piece: piece.view.room(piece.extent).min())
        # A tile can take a part for the whole, as when the rest lies beyond something in front.
        if all(_lies_in(piece, best.view.rect) for piece in group):
            return replace(best, score=score), True
    complete = bool(close) and all(_continued(piece, close) for piece in close)
    if far is not None and complete:
        complete = _lies_in(far, _rounded(_hull([np.array(p.view.rect) for p in close])))
    if far is not None and not complete:
        return replace(far, score=score), all(tile.cuts(far.extent).any() for tile in tiles)
    box, extent = _hull([p.box for p in close]), _hull([p.extent for p in close])
    mask = Spans.union([piece.mask for piece in close])
    return replace(close[0], score=score, box=box, mask=mask, extent=extent), complete


def _lies_in(piece: Piece, rect: Rect) -> bool:
    own = _without_strays(piece).mask
    return own.clipped(rect).area >= _NEARLY_ALL * own.area


def _continued(piece: Piece, group: Sequence[Piece]) -> bool:
    """Whether, at each of its cuts, another piece of the group takes over."""
    beyond = [(np.subtract(p.view.rect, piece.view.rect) * _OUTWARD > 0) for p in group]
    return not (piece.cuts & ~np.any(beyond, axis=0)).any()


def _hull(boxes: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
    return (np.array(boxes) * _OUTWARD).max(0) * _OUTWARD


def _is_part_of(piece: Piece, others: Sequence[Piece]) -> bool:
    """Whether a fragment, or a glimpse from afar, is only other objects badly seen."""
    if not others:
        return False
    covered = Spans.union([other.mask for other in others]).overlap(piece.mask)
    return covered >= SAME_OBJECT * piece.mask.area


def _is_garbled(piece: Piece) -> bool:
    """What a view cannot make out gets a mask that has little to do with its box."""
    inside = piece.mask.clipped(_rounded(piece.box)).bounds
    return inside is None or box_iou(np.array([inside]), piece.box[None])[0, 0] < SAME_OBJECT


def _rounded(box: NDArray[np.float64]) -> Rect:
    left, top, right, bottom = map(round, box)
    return left, top, right, bottom
