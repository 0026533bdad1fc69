"""What a run is asked to do, checked before any frame is sent."""

import threading
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args

from sam3_triton.errors import InvalidInput, Unsupported
from sam3_triton.hints import Objects, as_objects, within
from sam3_triton.prompts import Prompts, as_prompts
from sam3_triton.request import DetectRequest, Segmenter
from sam3_triton.workflows import tiles
from sam3_triton.workflows.video.opening import Location, is_file, open_source
from sam3_triton.workflows.video.source import Frame, VideoSource

TrackerChoice = Literal["auto", "sam3", "boxes"]
_NEVER = 2**30  # frames


@dataclass(frozen=True)
class Sampling:
    """Which frames the model sees, and how.

    >>> every_fifth_for_a_minute = Sampling(stride=5, seconds=60)
    """

    stride: int = 1  # every so many frames
    seconds: float | None = None  # stop after this much of the video
    tile: int | None = None
    concurrency: int = 4  # frames of a file that the box tracker asks about at once
    fps: float | None = None  # of a folder of frames; 25 by default
    reconnect: float = 30.0  # seconds for which a live source that drops out is tried again

    def __post_init__(self) -> None:
        for name, most in (("stride", 1_000_000), ("concurrency", 64)):
            if not isinstance(value := getattr(self, name), int) or not 1 <= value <= most:
                raise InvalidInput(f"{name} is {value!r}; it must be from 1 to {most:,}")
        if self.seconds is not None and not self.seconds > 0:
            raise InvalidInput(f"seconds is {self.seconds!r}; it must be more than 0")
        if self.fps is not None and not 0.001 <= self.fps <= 1000:
            raise InvalidInput(f"fps is {self.fps!r}; it must be from 0.001 to 1,000")
        if not self.reconnect >= 0:
            raise InvalidInput(f"reconnect is {self.reconnect!r}; it must be 0 or more seconds")
        if self.tile is not None:
            tiles.check_tile(self.tile)


class VideoPlan:
    def __init__(
        self,
        prompts: Prompts,
        sampling: Sampling,
        objects: Objects | None = None,
        at: int = 0,
        tracker: TrackerChoice = "auto",
        redacts: bool = False,
        *,
        max_objects: int | None = None,
        conf: float | None = None,
        **options: Any,
    ) -> None:
        self.sampling, self.at, self.redacts = sampling, at, redacts
        self.max_objects, self.conf, self._choice = max_objects, conf, tracker
        hints, phrases = _listed(objects), _listed(prompts)
        if not (hints or phrases):
            raise InvalidInput("give at least 1 prompt or object to follow")
        self.objects = as_objects(hints) if hints else ()
        self.prompts = as_prompts(phrases) if phrases else ()
        self.options = options if conf is None else options | {"conf": conf}
        self.request = DetectRequest(b"", self.prompts, **self.options)
        if any(prompt.boxes for prompt in self.prompts):
            raise InvalidInput(
                "a box belongs to one frame; follow it as an object, or make an exemplar of it"
            )
        if not isinstance(at, Integral) or at < 0:
            raise InvalidInput(f"at is {at!r}; it must be a frame's number, from 0")
        if at and not self.objects:
            raise InvalidInput("at names the frame that the objects are in, but none is given")
        if max_objects is not None and not (isinstance(max_objects, Integral) and max_objects > 0):
            raise InvalidInput(f"max_objects is {max_objects!r}; it must be a whole number from 1")
        if max_objects is not None and len(self.objects) > max_objects:
            raise InvalidInput(
                f"{len(self.objects)} objects are given, but max_objects is {max_objects}"
            )
        if tracker not in (choices := get_args(TrackerChoice)):
            raise InvalidInput(f"tracker is {tracker!r}; it must be one of {', '.join(choices)}")
        self._for_sam3: str = _first(
            (self.objects, "following an object by clicks or a box"),
            (max_objects, "max_objects"),
            (tracker == "sam3", "the tracker 'sam3'"),
        )
        self._for_boxes: str = _first(
            (sampling.tile, "tiling"),
            (self.request.semantic, "semantic"),
            (tracker == "boxes", "the tracker 'boxes'"),
        )
        if self._for_sam3 and self._for_boxes:
            raise InvalidInput(
                f"{self._for_sam3} needs SAM 3's tracker, and {self._for_boxes} the box tracker; "
                "leave one out"
            )

    @property
    def track_limits(self) -> dict[str, int]:
        """A model sets memory aside for `max_objects`, so it is no more than can be used."""
        most = self.max_objects if self.prompts else len(self.objects)
        limits = {} if most is None else {"max_objects": most}
        # No prompt would find a clicked object again, and so it would come back uncovered.
        return limits | {"gone_frames": _NEVER} if self.redacts and self.objects else limits

    def tracker(self, segmenter: Segmenter) -> str:
        if self._for_boxes:
            return "boxes"
        if "track" in segmenter.info().tasks:
            return "sam3"
        if self._for_sam3:
            raise Unsupported(
                f"{self._for_sam3} needs the weights of SAM 3's tracker, which this model lacks. "
                "Load a checkpoint that has them, such as facebook/sam3, or export and build "
                "again from one"
            )
        return "boxes"

    def analyses(self, frame: Frame) -> bool:
        return frame.index % self.sampling.stride == 0 or frame.index == self.at

    def sends(self, frame: Frame) -> bool:
        """Without a prompt, there is nothing to look for before the objects' frame."""
        return self.analyses(frame) and (bool(self.prompts) or frame.index >= self.at)

    def check_file(self, source: str) -> None:
        """Refuse a bad file, or hints that miss it, without a model."""
        if is_file(source, self.sampling.fps):
            with closing(open_source(source, self.sampling.fps)) as video:
                self.check_at(source, video, threading.Event())
                for item in video.read(1, None, threading.Event()):
                    if isinstance(item, Frame):
                        return self.check_hints(item)

    def check_at(self, source: Location, video: VideoSource, stop: threading.Event) -> None:
        """Refuse an `at` that `video`, which stays unread, does not reach."""
        if not self.at:
            return
        if video.live:
            raise InvalidInput(
                f"at is {self.at}, but {video.name} is live: objects go with its first frame"
            )
        if not video.repeatable:
            if self.redacts:
                raise InvalidInput(
                    f"to hide the objects before frame {self.at}, {video.name} must be read "
                    "twice; save it as a file"
                )
            return
        length = min(video.seconds or 0, self.sampling.seconds or float("inf"))
        if self.at + 1 < 0.9 * length * video.rate:  # reading that far would only cost time
            return
        frames = 0
        with closing(open_source(source, self.sampling.fps)) as again:
            for item in again.read(1, self.sampling.seconds, stop):
                if isinstance(item, Frame) and (frames := frames + 1) > self.at:
                    return
        if not stop.is_set():
            self.check_reached(video, frames)

    def check_reached(self, video: VideoSource, frames: int) -> None:
        if not frames:
            raise InvalidInput(f"{video.name} has no frames that can be decoded")
        if frames <= self.at:
            part = f" in its first {self.sampling.seconds:g} s" if self.sampling.seconds else ""
            raise InvalidInput(
                f"at is {self.at}, but the last frame of {video.name}{part} is {frames - 1}"
            )

    def check_hints(self, first: Frame) -> None:
        within(self.objects, *first.layout.upright_size)


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def _first(*reasons: tuple[object, str]) -> str:
    return next((name for applies, name in reasons if applies), "")
