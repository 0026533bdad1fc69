"""What to hide in each frame: all that was found, and where it may be when it was not."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from sam3_triton.detections import Detections, box_iou
from sam3_triton.errors import Sam3Error
from sam3_triton.workflows.video.box_tracker import BoxTracker
from sam3_triton.workflows.video.moment import EARLY, FAINT, LOST, UNTRACED, Moment
from sam3_triton.workflows.video.plan import VideoPlan
from sam3_triton.workflows.video.trails import Corners, Guess, Trails

Retrace = Callable[
    [Sequence[Moment], dict[int, list[int]]], Iterable[tuple[int, Detections, list[int]]]
]

LOOK_BACK = 2.0  # seconds that a file's frames wait for objects that are found later
_FEWEST_AHEAD, _MOST_AHEAD = 3, 60  # analysed frames, for the same
_SAME = 0.7  # IoU of two boxes on one object
_NEAR_MISS = 0.5  # of the threshold


@dataclass(eq=False)
class _Held:
    moment: Moment
    boxes: dict[Hashable, Corners]
    starts: list[int]  # rows of tracks that the frame before lacked, until they are retraced
    traced: dict[Hashable, Corners] = field(default_factory=dict)


class Redactor:
    """Fills in each moment's `cover` and `doubts`. `retrace` comes with SAM 3's tracker."""

    def __init__(
        self, plan: VideoPlan, retrace: Retrace | None, hinted: Iterator[tuple[int, Detections]]
    ) -> None:
        self._plan, self._retrace, self._hinted = plan, retrace, hinted
        self._next_hinted = next(hinted, None)
        self._strays, self._forwards = BoxTracker(), Trails()
        self._held: list[_Held] = []
        self._last: Moment | None = None
        self._last_ids: set[int] = set()

    def live(self, moments: Iterable[Moment]) -> Iterator[Moment]:
        return (self._take(moment).moment for moment in moments)

    def file(self, moments: Iterable[Moment], is_cut: Callable[[], bool]) -> Iterator[Moment]:
        """A run that `is_cut` leaves out its last frames, which may hold objects not yet found."""
        ripe = 0
        for moment in moments:
            self._held.append(self._take(moment))
            moment.kept_pixels = None
            old = sum(moment.time - held.moment.time > LOOK_BACK for held in self._held)
            ripe = min(max(old, len(self._held) - _MOST_AHEAD), len(self._held) - _FEWEST_AHEAD)
            if 3 * ripe >= len(self._held):  # in batches, which share a pass backwards
                yield from self._release(ripe)
                ripe = 0
        if count := max(ripe, 0) if is_cut() else len(self._held):
            yield from self._release(count)

    def _take(self, moment: Moment) -> _Held:
        assert moment.raw is not None
        boxes: dict[Hashable, Corners] = {}
        starts = []
        if self._retrace is not None:  # the box tracker's objects are among the raw ones
            boxes |= self._cover(moment, moment.found, moment.ids)
            hinted = moment.frame.index == self._plan.at  # those are followed back already
            starts = [
                row
                for row, id in enumerate(moment.ids)
                if id not in self._last_ids
                and not (hinted and moment.found.prompt_indexes[row] >= len(self._plan.prompts))
            ]
            self._last_ids = set(moment.ids)
        if self._next_hinted and self._next_hinted[0] == moment.frame.index:
            found, self._next_hinted = self._next_hinted[1], next(self._hinted, None)
            boxes |= self._cover(moment, found, [("hinted", id) for id in np.asarray(found.ids)])
        self._cover(moment, moment.raw, range(len(moment.raw)))
        strays = _apart(moment.raw, list(boxes.values()))
        for id, box in zip(self._strays.update(strays, moment.time), strays.boxes, strict=True):
            boxes["stray", id] = box.astype(float)
        _guess(moment, self._forwards.update(moment.time, boxes), LOST)
        if self._is_faint(moment.raw):
            moment.doubts.add(FAINT)
        return _Held(moment, boxes, starts)

    def _release(self, count: int) -> Iterator[Moment]:
        self._follow_back()
        # Guesses from the tracks alone as well, in case the way back led to something else.
        alone, traced = Trails(), Trails()
        for place, held in reversed(list(enumerate(self._held))):
            guesses = traced.update(held.moment.time, held.traced | held.boxes)
            others = alone.update(held.moment.time, held.boxes)
            if place < count:
                _guess(held.moment, guesses, EARLY)
                _guess(held.moment, others, None)
        for _ in range(count):
            self._last = self._held.pop(0).moment
            yield self._last

    def _follow_back(self) -> None:
        starts = {place: held.starts for place, held in enumerate(self._held) if held.starts}
        if self._retrace is None or not starts:
            return
        moments = [held.moment for held in self._held]
        try:
            for place, found, ids in self._retrace(moments, starts):
                self._held[place].traced |= self._cover(moments[place], found, ids)
                if found.warnings or (ids and place == 0 and self._last is not None):
                    moments[place].doubts.add(UNTRACED)
        except Sam3Error as error:  # such as a server with no room for a second stream
            moments[0].warnings.append(f"some objects could not be followed backwards: {error}")
            for moment in moments[: max(starts)]:
                moment.doubts.add(UNTRACED)
        for held in self._held:
            held.starts = []

    def _cover(
        self, moment: Moment, found: Detections, keys: Iterable[Hashable]
    ) -> dict[Hashable, Corners]:
        moment.cover.add(found, self._plan.request.masks)
        return dict(zip(keys, found.boxes.astype(float), strict=True))

    def _is_faint(self, raw: Detections) -> bool:
        pairs = zip(raw.best_scores, self._plan.request.thresholds, strict=False)
        return any(_NEAR_MISS * conf < best <= conf for best, conf in pairs)


def _apart(raw: Detections, known: list[Corners]) -> Detections:
    """One detection of each object that no track has."""
    rows = []
    for row, box in enumerate(raw.boxes):
        if not (box_iou(box[None], np.reshape(known, (-1, 4))) >= _SAME).any():
            rows.append(row)
            known.append(box.astype(float))
    return raw[np.array(rows, int)]


def _guess(moment: Moment, guesses: list[Guess], doubt: str | None) -> None:
    for guess in guesses:
        moment.cover.add_box(guess.box)
        if guess.lost and doubt:
            moment.doubts.add(doubt)
