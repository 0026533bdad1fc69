"""Asking about each frame in turn, and marking what was found."""

import json
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sam3_triton import draw, outputs
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput, Sam3Error
from sam3_triton.prompts import Prompts, as_prompts
from sam3_triton.request import DetectRequest, Segmenter
from sam3_triton.workflows import tiles
from sam3_triton.workflows.video.box_tracker import Tracker
from sam3_triton.workflows.video.opening import Location, input_files, open_source
from sam3_triton.workflows.video.results import Results
from sam3_triton.workflows.video.source import Frame, VideoSource
from sam3_triton.workflows.video.writer import SUFFIXES

VERSION = 1  # of a line of JSON
_MOST_WAITING = 128  # frames and audio packets held back behind a frame that is being analysed


@dataclass(frozen=True)
class Sampling:
    """Which frames the model sees, and how.

    >>> every_fifth_for_a_minute = Sampling(stride=5, seconds=60)
    """

    stride: int = 1  # every so many frames
    seconds: float | None = None  # stop after this much of the video
    tile: int | None = None
    concurrency: int = 4  # frames of a file that are asked about at once
    fps: float | None = None  # of a folder of frames; 25 by default

    def __post_init__(self) -> None:
        for name, most in (("stride", 1_000_000), ("concurrency", 64)):
            if not isinstance(value := getattr(self, name), int) or not 1 <= value <= most:
                raise InvalidInput(f"{name} is {value!r}; it must be from 1 to {most:,}")
        if self.seconds is not None and not self.seconds > 0:
            raise InvalidInput(f"seconds is {self.seconds!r}; it must be more than 0")
        if self.fps is not None and not 0.001 <= self.fps <= 1000:
            raise InvalidInput(f"fps is {self.fps!r}; it must be from 0.001 to 1,000")
        if self.tile is not None:
            tiles.check_tile(self.tile)


@dataclass(frozen=True, eq=False)
class TrackedFrame:
    index: int
    time: float  # seconds from the start
    picture: Image.Image  # upright
    found: Detections
    ids: list[int]  # [objects]
    missing: NDArray[np.float64] = field(repr=False)  # boxes where objects just lost may be

    def to_json(self) -> str:
        answer = self.found.to_dict()
        pairs = zip(self.ids, answer["detections"], strict=True)
        answer["detections"] = [{"id": number, **entry} for number, entry in pairs]
        head = {"version": VERSION, "frame": self.index, "time": round(self.time, 6)}
        return json.dumps(head | answer)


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


def track(
    segmenter: Segmenter,
    source: Location,
    prompts: Prompts,
    sampling: Sampling = Sampling(),
    **options: Any,
) -> Iterator[TrackedFrame]:
    """Each frame that the model saw, in order.

    >>> {label for frame in track(client, "clip.mp4", "circle") for label in frame.found.labels}
    {'circle'}
    """
    ask = _asker(segmenter, prompts, sampling, options)
    with (
        closing(open_source(source, sampling.fps)) as video,
        closing(_follow(video, ask, sampling, threading.Event())) as steps,
    ):
        yield from (tracked for _, tracked in steps if tracked is not None)


def annotate(
    segmenter: Segmenter,
    source: Location,
    prompts: Prompts,
    sampling: Sampling = Sampling(),
    *,
    output: Location | None = None,
    lines: Location | TextIO | None = None,
    blur: bool = False,
    audio: bool = True,
    stop: threading.Event | None = None,
    progress: Callable[[VideoSummary], object] = lambda summary: None,
    **options: Any,
) -> VideoSummary:
    """Write an MP4 to `output` and JSON Lines to `lines`. Setting `stop` ends both cleanly.

    A partial result replaces no file: where `out.mp4` exists, it is left as `out.partial.mp4`.

    >>> annotate(client, "clip.mp4", "circle", output="marked.mp4").whole
    True
    """
    output = None if output is None else Path(output)
    text = Path(lines) if isinstance(lines, str | os.PathLike) else lines
    check_outputs(source, output, text if isinstance(text, Path) else None)
    ask, paint = _asker(segmenter, prompts, sampling, options), _Painter(blur)
    with (
        closing(open_source(source, sampling.fps)) as video,
        closing(_follow(video, ask, sampling, stop or threading.Event())) as steps,
    ):
        summary = VideoSummary(video.live, video.seconds)
        results, whole = Results(video, output, text, audio), False
        try:
            for item, tracked in steps:
                if not isinstance(item, Frame):
                    results.add_sound(item)
                    continue
                picture = paint(item, tracked) if output else None
                results.add_frame(item, picture, tracked.to_json() if tracked and text else None)
                _count(summary, item, tracked, video)
                progress(summary)
            whole = video.finished
        finally:
            try:
                results.close(whole)
                summary.whole = whole
            finally:
                summary.files = results.files
                summary.warnings += results.warnings
    return summary


def check_outputs(source: Location, output: Path | None, lines: Path | None) -> None:
    inputs = input_files(source)
    if output is not None:
        outputs.check_output(output, inputs, SUFFIXES)
    if lines is not None:
        outputs.check_output(lines, inputs)
    if output is not None and lines is not None and output.resolve() == lines.resolve():
        raise InvalidInput(f"cannot write both the video and the JSON Lines to {output}")


def _asker(
    segmenter: Segmenter, prompts: Prompts, sampling: Sampling, options: dict[str, Any]
) -> Callable[[Image.Image], Detections]:
    checked = DetectRequest(b"", as_prompts(prompts), **options).prompts
    if any(prompt.boxes for prompt in checked):
        raise InvalidInput("a box belongs to one frame; for a video, make an exemplar of it")
    if (tile := sampling.tile) is None:
        return lambda picture: segmenter.segment(picture, checked, **options)
    return lambda picture: tiles.segment_tiled(segmenter, picture, checked, tile, **options)


def _follow(
    video: VideoSource,
    ask: Callable[[Image.Image], Detections],
    sampling: Sampling,
    stop: threading.Event,
) -> Generator[tuple[Any, TrackedFrame | None], None, None]:
    """Every frame and audio packet in order, with its objects where the model saw it."""
    tracker = Tracker()
    waiting: deque[tuple[Any, tuple[Image.Image, Future[Detections]] | None]] = deque()
    # Any queue would only make a live source's answers later.
    most_asked = 1 if video.live else sampling.concurrency
    frames = 0

    def release() -> tuple[Any, TrackedFrame | None]:
        frame, asked = waiting.popleft()
        if asked is None:
            return frame, None
        picture, found, time = asked[0], asked[1].result(), float(frame.time)
        ids = tracker.update(found, time)
        return frame, TrackedFrame(frame.index, time, picture, found, ids, tracker.missing())

    with ThreadPoolExecutor(most_asked, "frame") as pool:
        for item in video.read(sampling.stride, sampling.seconds, stop):
            asked = None
            if isinstance(item, Frame):
                frames += 1
                if item.index % sampling.stride == 0:
                    picture = item.picture()
                    asked = picture, pool.submit(ask, picture)
            waiting.append((item, asked))
            while waiting and (
                waiting[0][1] is None
                or len(waiting) > _MOST_WAITING
                or sum(entry[1] is not None for entry in waiting) >= most_asked
            ):
                yield release()
        while waiting:
            yield release()
    if video.faults:
        raise Sam3Error("; ".join(video.faults))
    if not frames and not stop.is_set():
        raise InvalidInput(f"{video.name} has no frames that can be decoded")


class _Painter:
    """A frame that the model did not see takes the marks of the last one that it did."""

    def __init__(self, blur: bool) -> None:
        self._blur = blur
        self._last: TrackedFrame
        self._blurred: Image.Image

    def __call__(self, frame: Frame, tracked: TrackedFrame | None) -> Image.Image:
        if not self._blur:
            self._last = tracked or self._last
            picture = tracked.picture if tracked else frame.picture()
            return draw.draw(picture, self._last.found, semantic=True, ids=self._last.ids)
        # Old masks would let a moving object slip out, so an unseen frame is not shown at all.
        if tracked is not None:
            self._blurred = draw.blur(tracked.picture, tracked.found)
            if len(tracked.missing):
                lost = replace(tracked.found, boxes=tracked.missing.astype(np.float32), rles=None)
                self._blurred = draw.blur(self._blurred, lost)
        return self._blurred


def _count(
    summary: VideoSummary, frame: Frame, tracked: TrackedFrame | None, video: VideoSource
) -> None:
    summary.frames += 1
    summary.seconds, summary.dropped = float(frame.time + frame.duration), video.dropped
    if tracked is None:
        return
    summary.analysed += 1
    summary.with_objects += bool(tracked.ids)
    known = sum(summary.objects.values())  # ids count up from 1
    for number, label in zip(tracked.ids, tracked.found.labels, strict=True):
        if number > known:
            summary.objects[label] = summary.objects.get(label, 0) + 1
    summary.warnings = list(dict.fromkeys(summary.warnings + tracked.found.warnings))
