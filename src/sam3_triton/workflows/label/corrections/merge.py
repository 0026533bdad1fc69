"""One more edit of an image, joined object by object with those before it."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from sam3_triton.detections import box_iou
from sam3_triton.workflows.label import things
from sam3_triton.workflows.label.corrections.compare import is_alike, is_close
from sam3_triton.workflows.label.labelled import Correction
from sam3_triton.workflows.label.lineage import Kinds, Lineage
from sam3_triton.workflows.label.things import Thing

_SAME_OBJECT_IOU = 0.6  # of boxes


class Conflict(NamedTuple):
    """Two edits of one object, of which the later one holds. A deletion is its file's name."""

    later: Thing | str
    earlier: Thing | str


class Merge:
    def __init__(
        self, given: list[Thing], hidden: set[Thing], lineage: Lineage, kinds: Kinds, height: int
    ) -> None:
        """`given` is what the person started from, under these `kinds`.

        `hidden` are the doubles that a merging of classes kept from them.
        """
        self._given = {thing.key: thing for thing in given}
        self._hidden = [thing for thing in hidden if thing.key not in self._given]
        self._lineage, self._kinds, self._height = lineage, kinds, height
        self.conflicts: list[Conflict] = []

    def apply(
        self, earlier: Correction | None, own: list[Thing], frozen: Collection[int], source: str
    ) -> Correction:
        """`own` is what they made of it. What they left alone follows the earlier edits."""
        earlier = earlier or Correction([], [])
        kept = {thing.key: self._as_shown(thing) for thing in earlier.things}
        rejected = {thing.key: thing for thing in earlier.rejected}
        own_keys = {thing.key for thing in own}
        for edited in set(self._given.values()) - set(own):
            while double := self._twin(edited, self._hidden):  # or it would be shown instead
                del kept[double.key]
        # The same object has another key if another model found it, or each person drew it.
        strangers = [
            [thing for thing in side if thing.key not in own_keys and thing.key not in self._given]
            for side in (kept.values(), earlier.rejected)
        ]
        for thing in own:
            old = self._given.get(thing.key)
            if other := kept.get(thing.key) or self._twin(old or thing, strangers[0], old is None):
                kept[other.key] = other if thing == old else self._both(old, other, thing)
                continue
            gone = old and (rejected.get(old.key) or self._twin(old, strangers[1]))
            if gone and thing == old:
                continue
            if gone:
                self.conflicts.append(Conflict(thing, gone.source))
            kept[thing.key] = thing
            rejected.pop(gone.key if gone else thing.key, None)
        for old in (old for old in self._given.values() if old.key not in own_keys):
            rejected[old.key] = old._replace(source=source)
            if other := kept.get(old.key) or self._twin(old, strangers[0]):
                del kept[other.key]
                if other.source and any(self._changes(old, other)):
                    self.conflicts.append(Conflict(source, other))
        both = sorted({*earlier.frozen, *frozen})
        return Correction(things.best_first(kept.values()), both, list(rejected.values()))

    def _place(self, thing: Thing) -> int:
        """Its class in the person's terms."""
        kind = self._lineage.place(thing, self._kinds)
        return thing.kind if kind is None else kind

    def _as_shown(self, thing: Thing) -> Thing:
        """Of a class that was split, it stays in the part where the person has now seen it."""
        shown = self._given.get(thing.key)
        if shown and shown.source == thing.source and len(self._parts(thing)) > 1:
            return thing._replace(kind=shown.kind, phrase=shown.phrase)
        return thing

    def _parts(self, thing: Thing) -> set[int]:
        return self._lineage.parts(thing, self._kinds) or {thing.kind}

    def _twin(self, thing: Thing, others: list[Thing], is_new: bool = False) -> Thing | None:
        """It is taken out of `others`. Two people may have drawn one object as two classes."""
        overlaps = box_iou(np.array([thing.box]), things.boxes_of(others))[0]
        for row in np.argsort(-overlaps)[: (overlaps >= _SAME_OBJECT_IOU).sum()].tolist():
            if thing.kind in self._parts(others[row]) or (is_new and others[row].source):
                return others.pop(row)
        return None

    def _changes(self, old: Thing | None, new: Thing) -> tuple[bool, bool]:
        """Of its class, and of its shape."""
        if old is None:
            return True, True
        is_filled_in = old.mask is None and new.outlined
        is_reshaped = new.box != old.box or (new.mask != old.mask and not is_filled_in)
        return self._place(new) != old.kind, is_reshaped

    def _both(self, old: Thing | None, other: Thing, own: Thing) -> Thing:
        relabelled, reshaped = self._changes(old, own)
        theirs = self._changes(old, other)
        is_alike = self._is_alike(own, other)
        differs = (self._place(other) != own.kind, not is_alike)
        if other.source and any(
            map(all, zip((relabelled, reshaped), theirs, differs, strict=True))
        ):
            self.conflicts.append(Conflict(own, other))
        label = own if relabelled else other
        shape = own if reshaped and (own.mask or not is_alike) else other
        return shape._replace(
            key=other.key, kind=label.kind, phrase=label.phrase, score=own.score, source=own.source
        )

    def _is_alike(self, first: Thing, second: Thing) -> bool:
        masks = [thing.mask for thing in (first, second) if thing.mask and not thing.outlined]
        is_same_box = is_close(first.box, second.box, 1)
        return is_same_box and (len(masks) < 2 or is_alike(masks[0], masks[1], self._height, 1))
