"""What a run has done so far."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from sam3_triton.workflows.video.moment import Moment
from sam3_triton.workflows.video.source import Frame

_MOST_DOUBTS = 100
_MOST_WARNINGS = 50
_TOGETHER = 0.5  # seconds between two doubts that are reviewed as one


@dataclass
class Doubt:
    """A stretch of a redacted video that someone should watch."""

    first: int  # frames
    last: int
    start: float  # seconds
    end: float
    reasons: list[str]

    def __str__(self) -> str:
        frames = f"frames {self.first} to {self.last}"
        frames = f"frame {self.first}" if self.first == self.last else frames
        return f"{self.start:.2f} to {self.end:.2f} s ({frames}): {'; '.join(self.reasons)}"


@dataclass
class VideoSummary:
    live: bool
    length: float | None  # seconds in the source, if it says
    seconds: float = 0.0  # done so far
    frames: int = 0
    analysed: int = 0
    with_objects: int = 0  # analysed frames in which something was found
    dropped: int = 0
    objects: dict[str, int] = field(default_factory=dict)  # ids, by their first label
    warnings: list[str] = field(default_factory=list)
    whole: bool = False  # all that was asked for is done
    files: list[Path] = field(default_factory=list)  # where the results are, once the run ends
    tracker: str = ""  # "sam3" or "boxes"
    covered: int = 0  # analysed frames in which something was hidden
    doubts: list[Doubt] = field(default_factory=list)  # when redacting
    reconnections: int = 0
    followed: int = 0  # objects that still have their id, in the latest analysed frame
    in_view: int = 0  # and those that it shows


class Tallying:
    """Keeps a summary up to date, in constant memory."""

    def __init__(self, summary: VideoSummary) -> None:
        self._summary = summary
        self._newest = 0  # id
        self._on_trial: dict[int, str] = {}  # their labels

    def add(self, frame: Frame, moment: Moment | None) -> None:
        summary = self._summary
        summary.frames += 1
        summary.seconds = float(frame.time + frame.duration)
        if moment is None:
            return
        summary.analysed += 1
        summary.with_objects += bool(moment.ids)
        summary.followed, summary.in_view = len(moment.live), len(moment.ids)
        summary.covered += bool(moment.cover)
        self._count(moment)
        self.warn([*moment.found.warnings, *moment.warnings])
        if moment.doubts:
            span = frame.index, frame.index, moment.time, summary.seconds
            self._doubt(Doubt(*span, sorted(moment.doubts)))

    def warn(self, warnings: Iterable[str]) -> None:
        known = self._summary.warnings
        known[:] = list(dict.fromkeys([*known, *warnings]))[:_MOST_WARNINGS]

    def _count(self, moment: Moment) -> None:
        counts = self._summary.objects
        for id, label in sorted(zip(moment.ids, moment.found.labels, strict=True)):
            if id > self._newest:
                self._newest, self._on_trial[id] = id, label
                counts[label] = counts.get(label, 0) + 1
        for id in moment.false:  # a live source has shown them already
            counts[label := self._on_trial[id]] -= 1
            if not counts[label]:
                del counts[label]
        self._on_trial = {id: self._on_trial[id] for id in moment.trial}

    def _doubt(self, doubt: Doubt) -> None:
        """Past the limit the nearest two become one, so that none goes unlisted."""
        doubts = self._summary.doubts
        doubts.append(doubt)
        gaps = [(doubts[n].start - doubts[n - 1].end, n) for n in range(1, len(doubts))]
        if gaps and (min(gaps)[0] <= _TOGETHER or len(doubts) > _MOST_DOUBTS):
            place = min(gaps)[1]
            kept, later = doubts[place - 1], doubts.pop(place)
            kept.last, kept.end = later.last, later.end
            kept.reasons = sorted({*kept.reasons, *later.reasons})
