"""Ids that stay with objects from frame to frame, from their boxes alone.

This is not SAM 3's own video tracker, which remembers what each object looks like.
"""

from dataclasses import dataclass, field
from itertools import count

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from sam3_triton.detections import Detections, box_iou

_MEMORY = 1.0  # seconds for which an object that goes missing keeps its id
# Each round pairs what the earlier ones left:
# (least IoU, growth of the boxes, same prompt only, moved on at its speed).
_ROUNDS = (
    (0.3, 0.0, True, True),
    (0.7, 0.0, False, True),  # the same object under another label
    (0.1, 0.5, True, True),  # it moved about its own length: it is fast and new, or it turned
    (0.3, 0.0, True, False),  # its speed says nothing after a long gap, such as a drop-out
)


@dataclass
class _Track:
    id: int
    prompt: int
    box: NDArray[np.float64]
    seen: float  # seconds
    velocity: NDArray[np.float64] = field(default_factory=lambda: np.zeros(2))  # pixels a second
    sightings: int = 1

    def box_at(self, time: float) -> NDArray[np.float64]:
        return self.box + np.tile(self.velocity * (time - self.seen), 2)

    def see(self, box: NDArray[np.float64], prompt: int, time: float) -> None:
        if time > self.seen:
            velocity = (box - self.box).reshape(2, 2).mean(0) / (time - self.seen)
            self.velocity = velocity if self.sightings == 1 else (self.velocity + velocity) / 2
        self.box, self.prompt, self.seen, self.sightings = box, prompt, time, self.sightings + 1


class BoxTracker:
    """Give it each frame's objects in order. Ids count from 1 and are never used again."""

    def __init__(self) -> None:
        self._tracks: list[_Track] = []
        self._new_ids = count(1)
        self._time = 0.0

    def update(self, found: Detections, time: float) -> list[int]:
        """One id for each object. `time` is the frame's, in seconds."""
        # What the last frame showed is not missing, however long ago that frame was.
        self._tracks = [t for t in self._tracks if t.seen >= min(self._time, time - _MEMORY)]
        self._time = time
        boxes, prompts = found.boxes.astype(float), found.prompt_indexes
        paired = self._pair(boxes, prompts, time)
        for row in range(len(found)):
            if row in paired:
                paired[row].see(boxes[row], int(prompts[row]), time)
            else:
                paired[row] = _Track(next(self._new_ids), int(prompts[row]), boxes[row], time)
                self._tracks.append(paired[row])
        return [paired[row].id for row in range(len(found))]

    @property
    def live_ids(self) -> set[int]:
        return {track.id for track in self._tracks}

    def _pair(self, boxes: NDArray, prompts: NDArray, time: float) -> dict[int, _Track]:
        alike = prompts[:, None] == np.array([track.prompt for track in self._tracks])
        free = np.ones(alike.shape, bool)
        paired = {}
        for least, growth, same_prompt, moved in _ROUNDS:
            places = [track.box_at(time) if moved else track.box for track in self._tracks]
            expected = np.array(places).reshape(-1, 4)
            overlap = box_iou(_grown(boxes, growth), _grown(expected, growth))
            overlap *= free & (overlap >= least) & (alike | (not same_prompt))
            for row, column in zip(*linear_sum_assignment(overlap, maximize=True), strict=True):
                if overlap[row, column]:
                    paired[int(row)] = self._tracks[column]
                    free[row], free[:, column] = False, False
        return paired


def _grown(boxes: NDArray[np.float64], growth: float) -> NDArray[np.float64]:
    margin = (boxes[:, 2:] - boxes[:, :2]) * growth
    return boxes + np.concatenate([-margin, margin], 1)
