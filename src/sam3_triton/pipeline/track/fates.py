"""Which tracks begin, go on and end: transformers' Sam3VideoModel's rules, on plain numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sam3_triton.masks.doubles import SAME_OBJECT_IOU
from sam3_triton.pipeline.track.memories import Past
from sam3_triton.request import BY_HAND, TrackRequest
from sam3_triton.tracker_rules import TrackerRules

# A track that was seen no more often and for no longer, and then not again, was a flicker.
_FLICKER_FRAMES, _FLICKER_SECONDS = 2, 0.3
_NEVER = -1
RECORD = 6  # numbers


@dataclass
class Track:
    """A frame changes a shallow copy, so that one which fails changes nothing."""

    id: int
    prompt: int
    score: float
    born_at: float  # a time
    on_trial: bool
    credit: int  # rises while detections bear it out
    past: Past = ()
    age: int = 0  # frames that it has been followed into
    sightings: int = 1
    unmatched: int = 0  # frames on which it had a mask that no detection bore out
    doubled: dict[int, int] = field(default_factory=dict)  # frames shared with each older track
    last_hidden: int = _NEVER
    gone_frames: int = 0
    gone_at: float = 0.0

    @property
    def record(self) -> tuple[int, ...]:
        """All that its trial's verdict depends on."""
        older, doubled = max(self.doubled.items(), key=lambda x: x[1], default=(0, 0))
        lasted = self.gone_frames > 0 and self.gone_at - self.born_at >= _FLICKER_SECONDS
        sightings = self.sightings + _FLICKER_FRAMES * lasted
        return self.age, self.unmatched, sightings, self.gone_frames, older, doubled

    def resumed(self, record: Sequence[int]) -> "Track":
        age, unmatched, sightings, gone, older, doubled = record
        return replace(
            self,
            on_trial=True,
            age=age,
            unmatched=unmatched,
            sightings=sightings,
            gone_frames=gone,
            gone_at=self.born_at,
            doubled={older: doubled},
        )


class Sightings(NamedTuple):
    """A frame's detections, best first."""

    scores: NDArray[np.float32]
    prompts: NDArray[np.intp]
    may_start: NDArray[np.bool_]  # sure enough to start a track beside others


@dataclass
class Fates:
    """By row, of the tracks or of the candidates."""

    ended: set[int] = field(default_factory=set)
    blanked: set[int] = field(default_factory=set)  # it has jumped onto another's object
    withheld: set[int] = field(default_factory=set)  # followed, but not shown
    anchored: dict[int, int] = field(default_factory=dict)  # to the detection that vouches for it
    born: list[int] = field(default_factory=list)
    dropped: int = 0  # for want of room


class Judge:
    """Of one frame. `shared` has the overlaps of the tracks' masks, then the candidates'."""

    def __init__(
        self,
        rules: TrackerRules,
        options: TrackRequest,
        frame: int,
        time: float,
        tracks: Sequence[Track],
        candidates: Sightings,
        shared: NDArray[np.float32],
    ) -> None:
        self._rules, self._options, self._frame, self._time = rules, options, frame, time
        self._tracks, self._found, count = tracks, candidates, len(tracks)
        areas = shared.diagonal()
        self._in_view, self._solid = areas[:count] > 0, areas[count:] > 0
        ious = shared / (areas[:, None] + areas - shared).clip(min=1)
        prompts = np.array([*(track.prompt for track in tracks), *candidates.prompts])
        related = (prompts[:, None] == prompts) & (prompts != BY_HAND)
        if options.one_label:
            related |= ious >= SAME_OBJECT_IOU
        ious = ious * related
        self._among_tracks = ious[:count, :count]
        self._kept = _suppress(ious[count:, count:], rules.det_nms_thresh)
        self._ious = ious[count:, :count] * self._kept[:, None]  # [candidates, tracks]

    def decide(self, object_logits: NDArray[np.float32]) -> Fates:
        fates = Fates()
        self._count_doubles()
        for row, track in enumerate(self._tracks):
            self._bear_out(row, track)
        fates.ended = {row for row, track in enumerate(self._tracks) if self._is_false(track)}
        fates.blanked = self._jumped(fates.ended)
        for row, track in enumerate(self._tracks):
            if self._is_over(track, self._in_view[row] and row not in fates.blanked):
                fates.ended.add(row)
            track.on_trial &= track.age < self._rules.hotstart_delay - 1
            if track.credit <= 0 and not self._rules.suppress_unmatched_only_within_hotstart:
                fates.withheld.add(row)
        fates.anchored = {
            row: found
            for row, found in self._vouched_for().items()
            if object_logits[row] > self._rules.high_conf_thresh and row not in fates.blanked
        }
        self._admit(fates)
        return fates

    def _bear_out(self, row: int, track: Track) -> None:
        if track.prompt == BY_HAND:
            return
        rules, ious = self._rules, self._ious[:, row]
        if (ious >= rules.assoc_iou_thresh).any():
            track.credit = min(track.credit + 1, rules.max_trk_keep_alive)
        if (ious >= rules.trk_assoc_iou_thresh).any():
            track.score = float(self._found.scores[ious.argmax()])
            track.sightings += track.age > 0
        elif self._in_view[row] or rules.decrease_trk_keep_alive_for_empty_masklets:
            track.credit = max(track.credit - 1, rules.min_trk_keep_alive)
            track.unmatched += bool(self._in_view[row])

    def _count_doubles(self) -> None:
        for matches in self._ious >= self._rules.assoc_iou_thresh:
            claimants = sorted(
                (self._tracks[row] for row in matches.nonzero()[0]), key=lambda x: x.id
            )
            for track in (x for x in claimants[1:] if x.on_trial):
                older = claimants[0].id
                track.doubled = track.doubled | {older: track.doubled.get(older, 0) + 1}

    def _is_false(self, track: Track) -> bool:
        rules = self._rules
        flicker = (
            track.gone_frames >= rules.hotstart_unmatch_thresh
            and track.sightings <= _FLICKER_FRAMES
            and track.gone_at - track.born_at < _FLICKER_SECONDS
        )
        doubled = max(track.doubled.values(), default=0) >= rules.hotstart_dup_thresh
        return track.on_trial and (
            flicker or doubled or track.unmatched >= rules.hotstart_unmatch_thresh
        )

    def _jumped(self, false: set[int]) -> set[int]:
        """Of two tracks on one object, the one that was hidden more recently, if both have been."""
        least = self._rules.suppress_overlapping_based_on_recent_occlusion_threshold
        hidden = np.array(
            [_NEVER if row in false else x.last_hidden for row, x in enumerate(self._tracks)]
        )
        later = (hidden[:, None] > hidden) & (hidden > _NEVER)
        return set(
            ((self._among_tracks >= least) & later & (least > 0)).any(1).nonzero()[0].tolist()
        )

    def _is_over(self, track: Track, in_view: bool) -> bool:
        if in_view:
            track.gone_frames = 0
            return False
        track.gone_at = track.gone_at if track.gone_frames else self._time
        track.gone_frames, track.last_hidden = track.gone_frames + 1, self._frame
        long_enough = self._time - track.gone_at >= self._options.gone_seconds
        return long_enough and track.gone_frames >= self._options.gone_frames

    def _vouched_for(self) -> dict[int, int]:
        rules = self._rules
        if (
            rules.recondition_every_nth_frame <= 0
            or self._frame % rules.recondition_every_nth_frame
        ):
            return {}
        sure = self._found.scores >= rules.high_conf_thresh
        sure &= self._ious.max(1, initial=0) >= rules.high_iou_thresh
        return {
            int(self._ious[found].argmax()): found for found in sure.nonzero()[0][::-1].tolist()
        }

    def _admit(self, fates: Fates) -> None:
        """Where room is short, hidden tracks go first, and then the weakest newcomers."""
        new = self._kept & self._solid & ~(self._ious >= self._rules.assoc_iou_thresh).any(1)
        if any(track.prompt != BY_HAND for track in self._tracks):
            new &= self._found.may_start
        born = new.nonzero()[0].tolist()
        going_on = [(row, x) for row, x in enumerate(self._tracks) if row not in fates.ended]
        room = min(self._options.max_objects, self._rules.max_num_objects) - len(going_on)
        fates.dropped = max(len(born) - room, 0)
        hidden = [
            (-x.gone_frames, row) for row, x in going_on if x.gone_frames and x.prompt != BY_HAND
        ]
        evicted = [row for _, row in sorted(hidden)[: fates.dropped]]
        fates.ended.update(evicted)
        fates.born = born[: max(room + len(evicted), 0)]


def _suppress(ious: NDArray[np.float32], most: float) -> NDArray[np.bool_]:
    """Which masks, given best first, overlap no better one that is kept."""
    kept = np.ones(len(ious), bool)
    for row in range(len(ious) if most > 0 else 0):
        if kept[row]:
            kept[row + 1 :] &= ious[row, row + 1 :] <= most
    return kept


def least_to_start(conf: float, rules: TrackerRules) -> float:
    """It stands to `conf` as the checkpoint's two thresholds stand to each other."""
    if conf == rules.score_threshold_detection:
        return rules.new_det_thresh
    return float(
        np.interp(conf, [0, rules.score_threshold_detection, 1], [0, rules.new_det_thresh, 1])
    )
