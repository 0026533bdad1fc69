"""The two ways to go through a video: frame by frame, or into files."""

import os
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sam3_triton import outputs
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput
from sam3_triton.hints import Objects
from sam3_triton.prompts import Prompts
from sam3_triton.request import Segmenter
from sam3_triton.workflows.video.analysis import Analysis
from sam3_triton.workflows.video.lines import as_json
from sam3_triton.workflows.video.opening import Location, input_files
from sam3_triton.workflows.video.painting import Analysed, filmed
from sam3_triton.workflows.video.plan import Sampling, TrackerChoice, VideoPlan
from sam3_triton.workflows.video.results import Results
from sam3_triton.workflows.video.source import Frame
from sam3_triton.workflows.video.summary import Tallying, VideoSummary
from sam3_triton.workflows.video.trails import Trails
from sam3_triton.workflows.video.writer import SUFFIXES

_EVERY_FRAME = Sampling()


@dataclass(frozen=True, eq=False)
class TrackedFrame:
    index: int
    time: float  # seconds from the start
    picture: Image.Image  # upright
    found: Detections
    ids: list[int]  # [objects]
    missing: NDArray[np.float64] = field(repr=False)  # boxes where objects just lost may be

    def to_json(self) -> str:
        return as_json(self.index, self.time, self.found)


def track(
    segmenter: Segmenter,
    source: Location,
    prompts: Prompts = (),
    sampling: Sampling = _EVERY_FRAME,
    *,
    objects: Objects | None = None,
    at: int = 0,
    tracker: TrackerChoice = "auto",
    **options: Any,
) -> Iterator[TrackedFrame]:
    """Each frame that the model saw, in order. `objects` are clicks or boxes in frame `at`.

    >>> {label for frame in track(client, "clip.mp4", "circle") for label in frame.found.labels}
    {'circle'}
    """
    plan, trails = VideoPlan(prompts, sampling, objects, at, tracker, False, **options), Trails()
    with closing(Analysis(segmenter, source, plan, threading.Event())) as analysis:
        for _, moment in analysis:
            if moment is None:
                continue
            index, found, ids = moment.frame.index, moment.found, moment.ids
            boxes = dict(zip(ids, found.boxes.astype(float), strict=True))
            missing = [guess.box for guess in trails.update(moment.time, boxes) if guess.lost]
            picture = Image.fromarray(moment.pixels())
            yield TrackedFrame(
                index, moment.time, picture, found, ids, np.reshape(missing, (-1, 4))
            )
        analysis.check()


def annotate(
    segmenter: Segmenter,
    source: Location,
    prompts: Prompts = (),
    sampling: Sampling = _EVERY_FRAME,
    *,
    objects: Objects | None = None,
    at: int = 0,
    tracker: TrackerChoice = "auto",
    output: Location | None = None,
    lines: Location | TextIO | None = None,
    mot: Location | None = None,
    blur: bool = False,
    fill: bool = False,
    audio: bool = True,
    stop: threading.Event | None = None,
    progress: Callable[[VideoSummary], object] = lambda summary: None,
    **options: Any,
) -> VideoSummary:
    """Write an MP4 to `output`, JSON Lines to `lines` and MOTChallenge text to `mot`.

    `blur` hides the objects instead of marking them, and `fill` does so with solid black.
    Setting `stop` ends the run cleanly. A partial result replaces no file: where `out.mp4` exists,
    it is left as `out.partial.mp4`.

    >>> annotate(client, "clip.mp4", "circle", output="marked.mp4").whole
    True
    """
    output, mot = (None if path is None else Path(path) for path in (output, mot))
    text = Path(lines) if isinstance(lines, str | os.PathLike) else lines
    check_outputs(source, output, text if isinstance(text, Path) else None, mot)
    redacts = bool(output and (blur or fill))
    plan = VideoPlan(prompts, sampling, objects, at, tracker, redacts, **options)
    marks = output is not None and not redacts
    with closing(Analysis(segmenter, source, plan, stop or threading.Event(), marks)) as analysis:
        video = analysis.video
        summary = VideoSummary(video.live, video.seconds, tracker=analysis.tracker)
        results, tally, whole = Results(video, output, text, mot, audio), Tallying(summary), False
        items: Generator[Analysed, None, None] = (
            filmed(analysis, results, redacts, fill, video.live)
            if output
            else (analysed for analysed in analysis)
        )

        def count() -> None:
            tally.add(*results.added.popleft())
            summary.dropped, summary.reconnections = video.dropped, video.reconnections

        try:
            for item, moment in items:
                if not isinstance(item, Frame):
                    continue
                if not output:
                    results.add_frame(item, moment)
                count()
                progress(summary)
            analysis.check()
            whole = video.finished
        finally:
            items.close()
            try:
                _close(results, whole)
                summary.whole = whole
            finally:
                summary.files = results.files
                is_unreported = bool(results.added) and not summary.frames
                while results.added:  # written while the run was being interrupted
                    count()
                summary.warnings += analysis.warnings + results.warnings
                if is_unreported:
                    progress(summary)
    return summary


def _close(results: Results, whole: bool) -> None:
    """Out of Ctrl-C's reach: the encoder still holds frames whose lines are written."""
    if threading.current_thread() is not threading.main_thread():
        results.close(whole)  # it may outlive the main one, and then no executor starts
        return
    with ThreadPoolExecutor(1, "close") as closer:
        closer.submit(results.close, whole).result()


def check_outputs(
    source: Location, output: Path | None, lines: Path | None, mot: Path | None
) -> None:
    named = {"the video": output, "the JSON Lines": lines, "the MOT text": mot}
    paths = {name: path for name, path in named.items() if path is not None}
    inputs = input_files(source)
    for path in paths.values():
        outputs.check_output(path, inputs, SUFFIXES if path is output else ())
    for one, other in combinations(paths, 2):
        if paths[one].resolve() == paths[other].resolve():
            raise InvalidInput(f"cannot write both {one} and {other} to {paths[one]}")
