"""Which objects in a person's file are the ones that they were given, and which have changed.

Tools round numbers, reorder objects and turn masks into polygons. None of that is an edit.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sam3_triton.detections import box_iou
from sam3_triton.masks import polygons, rle
from sam3_triton.masks.spans import Spans
from sam3_triton.workflows.label import things
from sam3_triton.workflows.label.corrections.sheets import Drawn, Sheet
from sam3_triton.workflows.label.things import Corners, Thing
from sam3_triton.workflows.shapes import Size, coco_mask, filled, mask_box

_MOVED_IOU = 0.3  # of boxes: below it, one object was deleted and another drawn
_SAME_SIZE = 0.03  # pixels: tools round corners to two decimals
_STRAY_PIXELS = 2  # that filling a rounded polygon may gain or lose


class SheetReading:
    """One sheet's objects, to be compared with any labels that it may have started from."""

    def __init__(self, drawn: Sequence[Drawn], sheet: Sheet, size: Size, source: str) -> None:
        self._sheet, self._size, self._source = sheet, size, source
        self._drawn = [self._within(one) for one in drawn]
        self._extents = [_extent(one.box, one.mask, size) for one in self._drawn]

    def against(
        self, given: list[Thing], kind_of: Callable[[str], int], deleted: Sequence[Thing] = ()
    ) -> tuple[list[Thing], set[int]]:
        """The sheet's objects, and the rows whose shapes were not given.

        An object that has not changed is the very one that was given. One of those `deleted`
        before is known again if it is put back.
        """
        kinds = [kind_of(one.label) for one in self._drawn]
        keys = {thing.key for thing in given}
        known = [*given, *(thing for thing in deleted if thing.key not in keys)]
        pairs = self._near(known)
        # The surest pairs are made first. Each step has its test, and says what has changed.
        steps: tuple[tuple[Callable[[int, Thing], bool], str], ...] = (
            (lambda row, old: self._drawn[row].mask == old.mask and self._is_same(row, old), ""),
            (self._is_same, ""),
            (self._is_same, "class"),
            (lambda row, old: old.key in keys and self._has_mask_of(row, old), "class and shape"),
            (lambda row, old: old.key in keys and self._is_moved(row, old), "shape"),
        )
        own: dict[int, Thing] = {}
        taken: set[int] = set()
        shaped: set[int] = set()
        for fits, change in steps:
            for row, old in pairs:
                is_free = row not in own and old.key not in taken
                if is_free and ("class" in change or kinds[row] == old.kind) and fits(row, old):
                    taken.add(old.key)
                    own[row] = (
                        self._changed(row, kinds[row], old, change == "class") if change else old
                    )
                    if "shape" in change or old.key not in keys:
                        shaped.add(row)
        new = [row for row in range(len(kinds)) if row not in own and _has_area(self._extents[row])]
        shaped.update(new)
        for old in (old for old in given if old.key not in taken):
            dragged = (row for row in new if kinds[row] == old.kind and self._has_size_of(row, old))
            if (found := next(dragged, None)) is not None:
                own[found] = self._changed(found, old.kind, old)
                new.remove(found)
                taken.add(old.key)
        shapes = (
            (f"{kinds[row]} {self._extents[row]}", self._drawn[row].mask or "") for row in new
        )
        for row, key in zip(new, things.keys(shapes), strict=True):
            while key in keys:  # drawn where an object was first drawn, which has moved since
                key = (key + 2**32) % 2**63
            own[row] = self._changed(row, kinds[row], Thing(key, kinds[row], "", 1, (), None, 0))
        unseen = [x for x in given if self._sheet.masks_only and not x.area and x.key not in taken]
        return things.best_first([*(own[row] for row in sorted(own)), *unseen]), shaped

    def _within(self, drawn: Drawn) -> Drawn:
        box = drawn.box and tuple(np.clip(drawn.box, 0, self._size * 2).tolist())
        mask = drawn.mask if drawn.mask and rle.area(drawn.mask) else None
        if box and mask and not drawn.traced:
            left, top, right, bottom = bounds = _extent(None, mask, self._size)
            if box == (left, top, right - 1, bottom - 1):  # CVAT ends it at the last pixel's index
                box = bounds
        return drawn._replace(box=box, mask=mask)

    def _near(self, known: list[Thing]) -> list[tuple[int, Thing]]:
        """The pairs that touch, or nearly. The closest come first."""
        reach = np.array([-1, -1, 1, 1]) * self._sheet.slack
        theirs = np.reshape(self._extents, (-1, 4)) + reach
        overlaps = box_iou(theirs, things.boxes_of(known) + reach)
        bounds = [_extent(None, thing.mask, self._size) for thing in known]
        masks = np.reshape([_extent(None, x.mask, self._size) for x in self._drawn], (-1, 4))
        by_mask = box_iou(masks, np.reshape(bounds, (-1, 4)))
        overlaps = np.maximum(overlaps, by_mask)
        pairs = sorted(np.argwhere(overlaps > 0).tolist(), key=lambda pair: -overlaps[tuple(pair)])
        return [(row, known[column]) for row, column in pairs]

    def _is_same(self, row: int, old: Thing) -> bool:
        drawn = self._drawn[row]
        if drawn.mask and not self._has_mask_of(row, old):
            return False
        if drawn.box is None:
            return bool(drawn.mask)
        slack = self._sheet.slack
        if drawn.mask and self._sheet.derives_boxes:  # from the mask, our box, or both
            sides = np.array([old.box, _extent(None, drawn.mask, self._size)])
            beyond = np.maximum(sides.min(0) - drawn.box, drawn.box - sides.max(0))
            if beyond.max() <= 1.01 + 0.51 * drawn.traced:
                return True
        # Tools work a box out anew from its mask, and a polygon's lies half a pixel inside.
        may_fit_mask = old.mask and (drawn.mask or self._sheet.masks_only)
        return is_close(drawn.box, old.box, slack) or bool(
            may_fit_mask
            and any(
                is_close(drawn.box, _extent(None, mask, self._size), slack + 0.51 * drawn.traced)
                for mask in (old.mask, drawn.mask)
                if mask
            )
        )

    def _has_mask_of(self, row: int, old: Thing) -> bool:
        drawn, (width, height) = self._drawn[row], self._size
        mask = old.mask_or_box(self._size)
        if not drawn.mask or drawn.mask == mask or not drawn.traced:
            return drawn.mask == mask

        def renderings() -> Iterator[str]:
            yield mask
            if len(outline := polygons.single_from_rle(mask, height, width)):
                yield filled(outline, self._size)  # as YOLO has it: pieces joined, specks gone
            pieces = list(map(polygons.for_rounding, polygons.from_rle(mask, height, width)))
            for whole in (np.rint, np.floor):  # which flattens the thinnest parts
                yield coco_mask([whole(piece) for piece in pieces], self._size) or mask
            if self._sheet.fills_holes:
                outlines = polygons.from_rle(mask, height, width, holes=False)
                yield coco_mask(outlines, self._size) or mask

        reach = math.ceil(self._sheet.slack - 0.01)
        return any(is_alike(drawn.mask, ours, height, reach) for ours in renderings())

    def _is_moved(self, row: int, old: Thing) -> bool:
        return box_iou(np.array([self._extents[row]]), np.array([old.box]))[0, 0] >= _MOVED_IOU

    def _has_size_of(self, row: int, old: Thing) -> bool:
        """A box that is dragged keeps its size, however far it goes."""
        left, top, right, bottom = (a - b for a, b in zip(self._extents[row], old.box, strict=True))
        return max(abs(right - left), abs(bottom - top)) <= _SAME_SIZE

    def _changed(self, row: int, kind: int, old: Thing, is_same_shape: bool = False) -> Thing:
        phrase = old.phrase if kind == old.kind else ""
        thing = old._replace(kind=kind, phrase=phrase, score=1.0, source=self._source)
        if is_same_shape:
            return thing
        box, mask = self._extents[row], self._drawn[row].mask
        if mask and old.box and self._has_mask_of(row, old):
            if old.mask and things.fits(old.mask, box, self._size[1]):
                return thing._replace(box=box)
            if old.mask and is_close(box, old.box, self._sheet.slack):
                return thing
            mask = None  # the box has left it behind
        if mask and old.box and is_close(box, old.box, self._sheet.slack):  # left as it was
            box = _extent(None, mask, self._size)
        area = rle.area(mask) if mask else things.box_area(box)
        return thing._replace(box=box, mask=mask, area=area, outlined=False)


def is_close(first: Corners, second: Corners, slack: float) -> bool:
    """As corners, or as a corner and a size: a tool may have rounded either."""
    left, top, right, bottom = (a - b for a, b in zip(first, second, strict=True))
    far = min(max(abs(right), abs(bottom)), max(abs(right - left), abs(bottom - top)))
    return max(abs(left), abs(top), far) <= slack


def is_alike(first: str, second: str, height: int, reach: int) -> bool:
    """Whether each mask lies within `reach` pixels of the other."""
    one, other = (Spans.from_rle(mask, height).moved(reach, reach) for mask in (first, second))
    for inner, outer in ((one, other), (other, one)):
        tall = Spans(outer.x, outer.top - reach, outer.bottom + reach)
        grown = Spans.union([tall.moved(step, 0) for step in range(-reach, reach + 1)])
        if inner.area - grown.overlap(inner) > min(_STRAY_PIXELS, inner.area // 2):
            return False
    return True


def _extent(box: Corners | None, mask: str | None, size: Size) -> Corners:
    if box and (_has_area(box) or not mask):
        return box
    x, y, w, h = mask_box(mask, size) if mask else (0, 0, 0, 0)
    return x, y, x + w, y + h


def _has_area(box: Corners) -> bool:
    return box[2] > box[0] and box[3] > box[1]
