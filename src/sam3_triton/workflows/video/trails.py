"""Where an object may be when the model has lost it, or sees only a part of it.

Times may run either way, so the same guess serves before an object is first seen.
"""

from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sam3_triton.detections import box_iou

Corners = NDArray[np.float64]  # xyxy
Past = deque[tuple[float, Corners]]  # times and boxes
Sightings = Mapping[Any, Corners]

_REACH = 1.0  # seconds for which a guess is made
_WHOLE = 0.75  # of its largest recent box: less is taken for a part of the object
_STEADY = 0.25  # seconds over which speed is measured
_SLACK = 0.25  # of the distance moved, on every side, since objects turn
_SAME = 0.5  # IoU of one object's boxes in two frames that follow each other


class Guess(NamedTuple):
    box: Corners
    lost: bool  # or else it is seen, but perhaps not all of it


class _Left:
    """The key of a trail that its own key has leapt from."""


class _Trail:
    def __init__(self, other: "_Trail | None" = None) -> None:
        self.seen: Past = deque(other.seen if other else ())
        self.whole: Past = deque(other.whole if other else ())

    def leaps(self, time: float, box: Corners) -> bool:
        if not self.seen:
            return False
        last = self.seen[-1][1]
        places = np.array([last, last + _moves(self.seen, time).ravel()])
        return bool(box_iou(box[None], places).max() < _SAME)

    def see(self, time: float, box: Corners) -> None:
        for past in (self.seen, self.whole):
            while len(past) > 1 and abs(time - past[0][0]) > _REACH:
                past.popleft()
        recent = (_area(other) for then, other in self.seen if abs(time - then) <= _REACH)
        if _area(box) >= _WHOLE * max(recent, default=0):
            self.whole.append((time, box))
        self.seen.append((time, box))


class Trails:
    """Give it each frame's boxes in turn."""

    def __init__(self) -> None:
        self._trails: dict[Hashable, _Trail] = {}
        self._time = 0.0

    def update(self, time: float, boxes: Sightings) -> list[Guess]:
        before, self._time = self._time, time
        self._hand_over(before, boxes)
        for key, box in boxes.items():
            trail = self._trails.setdefault(key, _Trail())
            if trail.leaps(time, box):  # perhaps to a neighbour, and its own object is still there
                self._trails[_Left()] = _Trail(trail)
            trail.see(time, box)
        guesses = []
        for key, trail in list(self._trails.items()):
            # The frame after a sighting is always guessed at, however large the stride.
            recent = [
                past
                for past in (trail.whole, trail.seen)
                if past[-1][0] == before or abs(time - past[-1][0]) <= _REACH
            ]
            if not recent:
                del self._trails[key]
            ends = {past[-1][0]: past for past in recent if past[-1][0] != time}
            lost = key not in boxes and not isinstance(key, _Left)
            guesses += [Guess(_swept(past, time), lost) for past in ends.values()]
        return guesses

    def _hand_over(self, before: float, boxes: Sightings) -> None:
        """A key that appears just where one vanishes is the same object."""
        new = [key for key in boxes if key not in self._trails]
        for key, trail in list(self._trails.items()):
            then, box = trail.seen[-1]
            if new and key not in boxes and then == before:
                overlaps = box_iou(box[None], np.array([boxes[other] for other in new]))[0]
                if overlaps.max() >= _SAME:
                    self._trails[new.pop(overlaps.argmax())] = self._trails.pop(key)


def _area(box: Corners) -> float:
    return float((box[2:] - box[:2]).prod())


def _moves(past: Past, time: float) -> NDArray[np.float64]:
    """Of both corners since the last sighting: a side that something cuts off stands still."""
    last, box = past[-1]
    then, earlier = next((x for x in reversed(past) if abs(last - x[0]) >= _STEADY), past[0])
    share = min(abs(time - last), _REACH) / abs(last - then) if then != last else 0
    return ((box - earlier) * share).reshape(2, 2)


def _swept(past: Past, time: float) -> Corners:
    """From its last place to where it would be by now."""
    moves = _moves(past, time)
    slack = _SLACK * np.abs(moves).max()
    low, high = moves.min(0).clip(max=0) - slack, moves.max(0).clip(min=0) + slack
    return past[-1][1] + np.concatenate([low, high])
