import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from sam3_triton.cli import options
from sam3_triton.errors import InvalidInput, require_extra
from sam3_triton.outputs import check_output
from sam3_triton.request import DetectRequest

if TYPE_CHECKING:
    from sam3_triton.workflows.video import VideoSummary

log = logging.getLogger(__name__)


def video(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="A file, a folder of numbered frames, a camera's number, or rtsp://HOST/PATH.",
        ),
    ],
    phrases: options.Phrases = None,
    exemplars: options.Exemplars = None,
    output: Annotated[Path | None, Option(help="Write the marked video to this MP4.")] = None,
    jsonl: Annotated[Path | None, Option(help="Write a line of JSON for each frame here.")] = None,
    as_json: options.Json = False,
    blur: options.Blur = False,
    stride: Annotated[int, Option(help="Analyse one frame in so many.")] = 1,
    seconds: Annotated[float | None, Option(help="Stop after this much of the video.")] = None,
    fps: Annotated[
        float | None, Option(help="Frames a second in a folder of frames.  [default: 25]")
    ] = None,
    no_audio: Annotated[bool, Option("--no-audio", help="Leave the sound out.")] = False,
    conf: options.Conf = 0.5,
    max_detections: options.MaxDetections = None,
    one_label: options.OneLabel = False,
    no_masks: options.NoMasks = False,
    tile: options.Tile = None,
    concurrency: Annotated[int, Option(help="Frames of a file to ask about at once.")] = 4,
    model: options.Model = options.Model(),
) -> None:
    """Find and follow objects in a video file, a camera or a stream.

    Ids come from a small tracker of boxes, not from SAM 3's own video tracker.
    """
    require_extra("video", "sam3 video", "av", "scipy")
    from sam3_triton.workflows.video import opening
    from sam3_triton.workflows.video import run as workflow

    prompts = options.read_prompts(phrases, None, exemplars)
    asked: dict[str, Any] = {
        "conf": conf,
        "masks": not no_masks,
        "max_detections": max_detections,
        "one_label": one_label,
    }
    DetectRequest(b"", prompts, **asked)
    sampling = workflow.Sampling(stride, seconds, tile, concurrency, fps)
    if blur and output is None:
        raise InvalidInput("--blur needs --output, the video to write")
    if not (output or jsonl or as_json):
        raise InvalidInput("give --output VIDEO.mp4, --jsonl FILE or --json")
    if jsonl and as_json:
        raise InvalidInput("give --jsonl or --json, not both")
    workflow.check_outputs(source, output, jsonl)
    if jsonl:
        check_output(jsonl, exemplars or ())
    opening.check(source, fps)

    with (
        model.open() as segmenter,
        _stop_on_signal() as stop,
        _reporting([path for path in (output, jsonl) if path], seconds, as_json, blur) as progress,
    ):
        summary = workflow.annotate(
            segmenter,
            source,
            prompts,
            sampling,
            output=output,
            lines=sys.stdout if as_json else jsonl,
            blur=blur,
            audio=not no_audio,
            stop=stop,
            progress=progress,
            **asked,
        )
    if not (summary.whole or summary.live):
        log.warning("Stopped before the end of the video.")
        raise Exit(130)


@contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """The first Ctrl-C lets the files be finished. A second one acts as usual."""
    stop = threading.Event()

    def on_signal(*_: object) -> None:
        stop.set()
        handlers.close()

    with ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM):
            usual = signal.signal(number, on_signal)
            handlers.callback(signal.signal, number, usual)
        yield stop


@contextmanager
def _reporting(
    paths: list[Path], seconds: float | None, as_json: bool, blur: bool
) -> Iterator[Callable[["VideoSummary"], None]]:
    """A progress bar, and then what was done, also when the run fails part of the way."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    hidden = not console.is_terminal or (as_json and sys.stdout.isatty())
    bar = Progress(console=console, transient=True, redirect_stdout=False, disable=hidden)
    task = bar.add_task("Opening", total=None)
    latest: VideoSummary | None = None
    started = time.perf_counter()

    def update(summary: "VideoSummary") -> None:
        nonlocal latest
        latest = summary
        total = min(filter(None, (summary.length, seconds)), default=None)
        text = f"{summary.frames} frames" + "; Ctrl-C stops" * summary.live
        bar.update(task, description=text, completed=summary.seconds, total=total)

    try:
        with bar:
            yield update
    finally:
        if latest is not None:
            _report(latest, time.perf_counter() - started)
            _report_files(latest, paths, blur)


def _report(summary: "VideoSummary", took: float) -> None:
    for warning in summary.warnings:
        log.warning("Warning: %s", warning)
    dropped = f", {summary.dropped} dropped as late" * summary.live
    log.info(
        f"{summary.frames} frames ({summary.seconds:.2f} s): {summary.analysed} analysed, "
        f"{summary.analysed / took:.1f} a second{dropped}."
    )
    counts = (f"{label} {count}" for label, count in summary.objects.items())
    log.info("Objects followed: %s.", ", ".join(counts) or "none")


def _report_files(summary: "VideoSummary", asked: list[Path], blur: bool) -> None:
    if not summary.files:
        return
    count = sum(summary.objects.values())
    if blur and not count:
        log.warning("Warning: nothing was found, so nothing is blurred.")
    blurred = (
        f", with {count} object{'s' * (count != 1)} blurred "
        f"in {summary.with_objects} of {summary.analysed} analysed frames"
        if count
        else ", with nothing blurred"
    )
    names = " and ".join(map(str, summary.files))
    if summary.whole or (summary.live and summary.files == asked):
        log.info("Wrote %s%s", names, blurred * blur)
        return
    log.warning("The frames so far are in %s%s", names, blurred * blur)
    if kept := [str(path) for path in asked if path not in summary.files and path.is_file()]:
        log.warning("Not replaced: %s", " and ".join(kept))
