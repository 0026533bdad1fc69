"""Where a run's labels are most likely wrong. Its memory does not grow with the images."""

import bisect
import math
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco

from sam3_triton.detections import box_iou
from sam3_triton.masks.doubles import SAME_OBJECT_IOU
from sam3_triton.workflows.label.candidates import FLOOR
from sam3_triton.workflows.label.labelled import Labelled
from sam3_triton.workflows.label.recipe import LabelRecipe
from sam3_triton.workflows.label.store import Entry
from sam3_triton.workflows.label.things import Thing, boxes_of

STEPS = 100  # of the scores. A score is in step n if it is above (n - 1) / STEPS, up to n / STEPS
_MATCH_IOU = 0.5  # of boxes


class CloseCall(NamedTuple):
    margin: float  # 0 at the threshold, and 1 at a score of 0 or 1
    thing: Thing
    is_kept: bool


def doubts(labelled: Labelled) -> list[CloseCall]:
    """The model's objects and its near misses, the closest to their threshold first."""
    phrases, found = labelled.recipe.phrases, []
    for thing in labelled.things:
        if thing.kind not in labelled.frozen and thing.phrase in phrases:
            conf = phrases[thing.phrase].conf
            found.append(CloseCall((thing.score - conf) / max(1 - conf, 1e-6), thing, True))
    least = labelled.recipe.settings["min_area"]
    low = [
        thing
        for thing in labelled.candidates
        if thing.score <= phrases[thing.phrase].conf
        and thing.kind not in labelled.frozen
        and thing.area >= least
    ]
    if low and labelled.things:  # a second opinion on an object that was kept misses nothing
        overlaps = box_iou(boxes_of(low), boxes_of(labelled.things))
        alike = np.equal.outer([x.kind for x in low], [x.kind for x in labelled.things])
        seen = (overlaps >= np.where(alike, _MATCH_IOU, SAME_OBJECT_IOU)).any(1)
        low = [thing for thing, is_seen in zip(low, seen.tolist(), strict=True) if not is_seen]
    found += [
        CloseCall(1 - thing.score / phrases[thing.phrase].conf, thing, False) for thing in low
    ]
    return sorted(found, key=itemgetter(0))


def claims(labelled: Labelled) -> Iterator[tuple[int, int]]:
    """For each object that a second class has too: the indexes of the two classes."""
    indexes, found = labelled.indexes, labelled.found
    if len(set(indexes)) < 2:
        return
    rivals = np.tril(box_iou(found.boxes, found.boxes) > 0.3) & np.not_equal.outer(indexes, indexes)
    masks = [{"size": [found.height, found.width], "counts": x} for x in found.rles or ()]
    counted: set[int] = set()
    for row in np.flatnonzero(rivals.any(1)).tolist():
        others = np.flatnonzero(rivals[row]).tolist()
        overlaps = coco.iou([masks[row]], [masks[n] for n in others], [0] * len(others))[0]
        if same := [n for n, iou in zip(others, overlaps, strict=True) if iou >= SAME_OBJECT_IOU]:
            if counted.isdisjoint(same):
                yield min(indexes[row], indexes[same[0]]), max(indexes[row], indexes[same[0]])
            counted.update([row, *same])


class Tally:
    def __init__(self, recipe: LabelRecipe, size: int) -> None:
        """`size` is how many images to review."""
        self.recipe, self._size = recipe, size
        count = len(recipe.kinds)
        self.kept, self.missed = ([[0] * (STEPS + 1) for _ in range(count)] for _ in range(2))
        self.open_images = [0, 0]  # that nobody has corrected: with objects, and without
        self._claims: Counter[tuple[int, int]] = Counter()
        self._unsure: list[list[tuple[float, int, Entry]]] = [[] for _ in range(count)]
        self._empty: list[tuple[float, Entry]] = []
        self._right, self._wrong = np.zeros((2, count, STEPS + 1), int)  # candidates, by step
        self._true, self._judged = [0] * count, [0] * count  # people's objects, and their images
        self._mistakes = [0] * count  # in those, at today's thresholds

    def add(self, entry: Entry, labelled: Labelled) -> None:
        self._claims.update(claims(labelled))
        if labelled.frozen:
            self._judge(labelled)
        if len(labelled.frozen) == len(self.recipe.kinds):
            return
        margins: dict[int, float] = {}
        for margin, thing, is_kept in doubts(labelled):
            index = self.recipe.index_of[thing.kind]
            (self.kept if is_kept else self.missed)[index][_step(thing.score)] += 1
            margins.setdefault(index, margin)
        self.open_images[not labelled.things] += 1
        if labelled.things:
            for index, margin in margins.items():
                bisect.insort(self._unsure[index], (margin, self.open_images[0], entry))
                del self._unsure[index][self._size :]
        elif labelled.answer:
            best = max(self.recipe.best_scores(labelled.answer))
            bisect.insort(self._empty, (-best, entry), key=itemgetter(0))
            del self._empty[(self._size + 3) // 4 :]

    @property
    def unsure(self) -> list[Entry]:
        """Half of the places are shared among the classes, so that one cannot take them all."""
        ranked = list(dict.fromkeys(entry for *_, entry in sorted(chain(*self._unsure))))
        share = self._size // (2 * len(self._unsure))
        due = [entry for own in self._unsure for *_, entry in own[:share]]
        shown = set(list(dict.fromkeys(due + ranked))[: self._size])
        return [entry for entry in ranked if entry in shown]

    @property
    def empty(self) -> list[Entry]:
        return [entry for _, entry in self._empty]

    @property
    def claimed_twice(self) -> list[dict[str, Any]]:
        return [
            {"classes": [self.recipe.names[index] for index in pair], "objects": count}
            for pair, count in self._claims.most_common()
        ]

    @property
    def suggestions(self) -> dict[str, dict[str, Any]]:
        """For each class, the threshold that makes the fewest mistakes in the corrected images."""
        fitted = {}
        for index, name in enumerate(self.recipe.names):
            right, wrong = self._right[index], self._wrong[index]
            if not self._true[index] and not wrong.any():
                continue
            kept_wrongly = wrong.sum() - wrong.cumsum()
            missed = self._true[index] - (right.sum() - right.cumsum())
            first = round(FLOOR * STEPS)
            mistakes = (kept_wrongly + missed)[first:STEPS]
            best = np.flatnonzero(mistakes == mistakes.min()) + first
            # The middle of the widest range that does as well, which leaves the most room.
            widest = max(np.split(best, np.flatnonzero(np.diff(best) > 1) + 1), key=len)
            is_better = mistakes.min() < self._mistakes[index]
            fitted[name] = {
                "conf": int(widest[len(widest) // 2]) / STEPS
                if is_better
                else self.thresholds(index)[0],
                "mistakes": min(int(mistakes.min()), self._mistakes[index]),
                "mistakes_now": self._mistakes[index],
                "images": self._judged[index],
            }
        return fitted

    def thresholds(self, index: int) -> list[float]:
        own = (p for p in self.recipe.settings["prompts"] if p["class"] == self.recipe.names[index])
        return sorted({prompt["conf"] for prompt in own})

    def _judge(self, labelled: Labelled) -> None:
        recipe = self.recipe
        candidates = recipe.filtered(labelled.candidates, labelled.size)
        for kind in labelled.frozen:
            index = recipe.index_of[kind]
            own = [thing for thing in candidates if thing.kind == kind]
            truth = [thing for thing in labelled.things if thing.kind == kind]
            overlaps = box_iou(boxes_of(own), boxes_of(truth))
            self._true[index] += len(truth)
            self._judged[index] += 1
            self._mistakes[index] += len(truth)
            for thing, row in zip(own, overlaps, strict=True):  # the best choose first
                if is_right := row.max(initial=0) >= _MATCH_IOU:
                    overlaps[:, row.argmax()] = 0
                (self._right if is_right else self._wrong)[index, _step(thing.score)] += 1
                if thing.score > recipe.phrases[thing.phrase].conf:
                    self._mistakes[index] += -1 if is_right else 1


def _step(score: float) -> int:
    return min(math.ceil(score * STEPS), STEPS)
