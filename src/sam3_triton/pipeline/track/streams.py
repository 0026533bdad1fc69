"""The streams that are open: room for each, its frames in order, and an end to those abandoned."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from sam3_triton.contract import MEMORY_ENCODER, MEMORY_WIDTH
from sam3_triton.deployment import Deployment
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput, OutOfOrder, Overloaded, UnknownStream
from sam3_triton.limits import Limits
from sam3_triton.pipeline.track.fates import Track
from sam3_triton.pipeline.track.finder import Sought
from sam3_triton.request import STREAM_OPTIONS, TrackRequest, options_of

_ANSWERS_KEPT = 2  # as many as a client has frames in flight
_LEAST_BYTES = 16_000_000  # of a stream, for its prompts and last answers


@dataclass(frozen=True)
class Scene:
    """All that one frame leaves to the next."""

    frames: int = 0
    tracks: tuple[Track, ...] = ()
    sought: tuple[Sought, ...] = ()
    next_id: int = 1
    has_clicks: bool = False  # whether any track has been started by hand
    depth: int = 0


@dataclass(eq=False)
class _Stream:
    options: TrackRequest
    room: int  # bytes
    scene: Scene = field(default_factory=Scene)
    answers: dict[int, Detections] = field(default_factory=dict)  # by frame number
    has_prompts: bool = False  # in any frame that has been admitted
    last: "Place | None" = None  # in its line
    idle_since: float = field(default_factory=time.monotonic)


class Place:
    """A frame's place in its stream's line. Frames are seen side by side, and tracked in turn."""

    def __init__(self, stream: _Stream) -> None:
        self._stream, self._ahead, stream.last = stream, stream.last, self
        self.options, self.arrived = stream.options, time.monotonic()
        self.may_detect = stream.has_prompts
        # One that waited for a frame that has yet to get a lane could be holding the last.
        self.has_lane, self.left = threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        if self._ahead:
            self._ahead.has_lane.wait()
        return self

    def __exit__(self, *exception: object) -> None:
        self.has_lane.set()
        self._wait()
        self._stream.idle_since = time.monotonic()
        self.left.set()

    def advance(
        self, number: int | None, track: Callable[[Scene], tuple[Scene, Detections]]
    ) -> Detections:
        """Only the frame that is due changes anything, and only if it succeeds."""
        self._wait()
        stream = self._stream
        due = stream.scene.frames + 1
        if number in stream.answers:
            return replace(stream.answers[number], timings={})
        if number is not None and number != due:
            fault = "has been tracked already" if number < due else "has come too soon"
            raise OutOfOrder(f"frame {number} {fault}: this stream's next is frame {due}")
        stream.scene, found = track(stream.scene)
        stream.answers[due] = found
        stream.answers.pop(due - _ANSWERS_KEPT, None)
        return found

    def _wait(self) -> None:
        if self._ahead:
            self._ahead.left.wait()
            self._ahead = None


class Streams:
    """Each stream has room for all its objects set aside, so that none depends on another."""

    def __init__(self, deployment: Deployment, limits: Limits) -> None:
        spec, exact = deployment.spec, deployment.precisions.get(MEMORY_ENCODER) == "fp32"
        memory = spec.grid**2 * MEMORY_WIDTH * (4 if exact else 2)
        rules = spec.tracker  # a frame's memories are made before the oldest are let go
        self.object_bytes = (rules.most_memories + 1) * memory + (
            rules.most_pointers + 1
        ) * spec.width * 4
        self._budget = limits.max_track_mb * 1_000_000
        self._open: dict[int | str, _Stream] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._open)

    @property
    def objects(self) -> int:
        with self._lock:
            return sum(len(stream.scene.tracks) for stream in self._open.values())

    def admit(self, name: int | str, request: TrackRequest, starts: bool) -> Place:
        """Call it in the frames' order. Each place must then be entered and left."""
        with self._lock:
            if starts:
                self._open.pop(name, None)
                self._open[name] = self._new(request)
            if not (stream := self._open.get(name)):
                raise UnknownStream(
                    "this server does not have the stream, or no longer; start it again"
                )
            for option in STREAM_OPTIONS:
                held, default = (
                    getattr(stream.options, option),
                    options_of(TrackRequest)[option].default,
                )
                if getattr(request, option) not in (held, default):
                    raise InvalidInput(f"{option} is set by a stream's first frame, and was {held}")
            stream.has_prompts |= bool(request.prompts)
            return Place(stream)

    def close(self, name: int | str) -> None:
        with self._lock:
            self._open.pop(name, None)

    def close_idle(self, seconds: float) -> int:
        with self._lock:
            limit = time.monotonic() - seconds
            idle = [
                name
                for name, x in self._open.items()
                if x.idle_since < limit and x.last and x.last.left.is_set()
            ]
            for name in idle:
                del self._open[name]
        return len(idle)

    def _new(self, request: TrackRequest) -> _Stream:
        if request.frame_number not in (None, 1):
            raise InvalidInput(f"a stream starts with frame 1, not {request.frame_number}")
        room = max(request.max_objects * self.object_bytes, min(_LEAST_BYTES, self._budget))
        free = self._budget - sum(stream.room for stream in self._open.values())
        if room > free:
            kind = InvalidInput if room > self._budget else Overloaded
            raise kind(
                f"there is no room for a stream of {request.max_objects} objects: it needs "
                f"{room / 1e6:,.0f} MB, and {len(self._open)} streams leave {free / 1e6:,.0f} of "
                f"{self._budget / 1e6:,.0f}. Lower max_objects, or raise --max-track-mb"
            )
        return _Stream(TrackRequest(b"", **{x: getattr(request, x) for x in STREAM_OPTIONS}), room)
