import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Exit, Option

from sam3_triton.cli import options
from sam3_triton.errors import InvalidInput, require_extra
from sam3_triton.hints import parse_objects
from sam3_triton.outputs import check_output

if TYPE_CHECKING:
    from sam3_triton.workflows.video import VideoSummary

log = logging.getLogger(__name__)

_OBJECT = (
    'One object to follow, in pixels: "x,y" is a click on it, "neg:x,y" one outside it and '
    '"x,y,w,h" its box, with spaces between them. Repeat for more objects.'
)
_TRACKERS = {"sam3": "SAM 3's tracker", "boxes": "the box tracker"}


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
    objects: Annotated[list[str] | None, Option("--object", help=_OBJECT)] = None,
    at: Annotated[
        int, Option(metavar="FRAME", help="The frame, from 0, that --object points into.")
    ] = 0,
    tracker: Annotated[
        Literal["auto", "sam3", "boxes"],
        Option(help="auto is SAM 3's own where the model has it, and boxes with --tile."),
    ] = "auto",
    output: Annotated[Path | None, Option(help="Write the marked video to this MP4.")] = None,
    jsonl: Annotated[Path | None, Option(help="Write a line of JSON for each frame here.")] = None,
    mot: Annotated[
        Path | None, Option(metavar="FILE", help="Write the tracks here, as MOTChallenge text.")
    ] = None,
    as_json: options.Json = False,
    blur: options.Blur = False,
    fill: Annotated[bool, Option("--fill", help="As --blur, but with solid black.")] = False,
    stride: Annotated[int, Option(help="Analyse one frame in so many.")] = 1,
    seconds: Annotated[float | None, Option(help="Stop after this much of the video.")] = None,
    fps: Annotated[
        float | None, Option(help="Frames a second in a folder of frames.  [default: 25]")
    ] = None,
    reconnect: Annotated[
        float, Option(metavar="SECONDS", help="How long to try a live source that drops out.")
    ] = 30,
    no_audio: Annotated[bool, Option("--no-audio", help="Leave the sound out.")] = False,
    conf: Annotated[
        float | None, Option(help=f"{options.ASKED['conf'].help}  [default: 0.5]")
    ] = None,
    max_objects: Annotated[
        int | None, Option(help="The most that SAM 3's tracker follows at once.  [default: 64]")
    ] = None,
    max_detections: options.MaxDetections = None,
    one_label: options.OneLabel = False,
    no_masks: options.NoMasks = False,
    tile: options.Tile = None,
    concurrency: Annotated[
        int, Option(help="Frames of a file that the box tracker asks about at once.")
    ] = 4,
    model: options.Model = options.Model(),
) -> None:
    """Follow, mark or hide objects in a video file, a camera or a stream."""
    require_extra("video", "sam3 video", "av", "scipy")
    from sam3_triton.workflows.video import plan, run

    if not (phrases or exemplars or objects):
        raise InvalidInput("give --prompt, --exemplar or --object")
    prompts = options.read_prompts(phrases, None, exemplars) if phrases or exemplars else ()
    sampling = plan.Sampling(stride, seconds, tile, concurrency, fps, reconnect)
    asked: dict[str, Any] = {
        "objects": parse_objects(objects) if objects else None,
        "at": at,
        "tracker": tracker,
        "conf": conf,
        "masks": not no_masks,
        "max_objects": max_objects,
        "max_detections": max_detections,
        "one_label": one_label,
    }
    hidden = "filled" if fill else "blurred" if blur else ""
    planned = plan.VideoPlan(prompts, sampling, redacts=bool(hidden), **asked)
    paths = [path for path in (output, jsonl, mot) if path]
    if hidden and output is None:
        raise InvalidInput(f"{'--fill' if fill else '--blur'} needs --output, the video to write")
    if not (paths or as_json):
        raise InvalidInput("give --output VIDEO.mp4, --jsonl FILE, --mot FILE or --json")
    if jsonl and as_json:
        raise InvalidInput("give --jsonl or --json, not both")
    run.check_outputs(source, output, jsonl, mot)
    for path in paths:
        check_output(path, exemplars or ())
    planned.check_file(source)

    with (
        model.open() as segmenter,
        _stop_on_signal() as stop,
        _reporting(paths, seconds, as_json, hidden) as progress,
    ):
        summary = run.annotate(
            segmenter,
            source,
            prompts,
            sampling,
            output=output,
            lines=sys.stdout if as_json else jsonl,
            mot=mot,
            blur=blur,
            fill=fill,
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
        log.warning("Finishing the files. Another Ctrl-C gives up the frames not yet written.")

    with ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM):
            usual = signal.signal(number, on_signal)
            handlers.callback(signal.signal, number, usual)
        yield stop


@contextmanager
def _reporting(
    paths: list[Path], seconds: float | None, as_json: bool, hidden: str
) -> Iterator[Callable[["VideoSummary"], None]]:
    """A progress bar, and then what was done, also when the run fails part of the way."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    quiet = not console.is_terminal or (as_json and sys.stdout.isatty())
    bar = Progress(console=console, transient=True, redirect_stdout=False, disable=quiet)
    task = bar.add_task("Opening", total=None)
    latest: VideoSummary | None = None
    started = time.perf_counter()

    def update(summary: "VideoSummary") -> None:
        nonlocal latest
        latest = summary
        total = min(filter(None, (summary.length, seconds)), default=None)
        text = f"{summary.frames} frames" + "; Ctrl-C stops" * summary.live
        bar.update(task, description=text, completed=summary.seconds, total=total)

    is_refused = False
    try:
        with bar:
            yield update
    except InvalidInput:
        is_refused = True
        raise
    finally:
        if latest is not None:
            _report(latest, time.perf_counter() - started)
            _report_files(latest, paths, hidden)
            _report_doubts(latest)
        elif hidden and not is_refused:
            log.warning("No file was written: the run ended before any frame was %s.", hidden)


def _report(summary: "VideoSummary", took: float) -> None:
    for warning in summary.warnings:
        log.warning("Warning: %s", warning)
    dropped = f", {summary.dropped} dropped as late" * summary.live
    if count := summary.reconnections:
        dropped += f", {count} reconnection{'s' * (count != 1)}"
    log.info(
        f"{summary.frames} frames ({summary.seconds:.2f} s): {summary.analysed} analysed, "
        f"{summary.analysed / took:.1f} a second{dropped}."
    )
    counts = (f"{label} {count}" for label, count in summary.objects.items())
    log.info("Objects followed by %s: %s.", _TRACKERS[summary.tracker], ", ".join(counts) or "none")


def _report_files(summary: "VideoSummary", asked: list[Path], hidden: str) -> None:
    if not summary.files:
        if asked:
            log.warning("No file was written.")
        return
    count, note = sum(summary.objects.values()), ""
    if hidden and summary.covered:
        what = f"{count} object{'s' * (count != 1)}" if count else "passing detections"
        note = f", with {what} {hidden} in {summary.covered} of {summary.analysed} analysed frames"
    elif hidden:
        log.warning("Warning: nothing was found, so nothing is %s.", hidden)
        note = f", with nothing {hidden}"
    names = " and ".join(map(str, summary.files))
    if summary.whole or (summary.live and summary.files == asked):
        log.info("Wrote %s%s", names, note)
        return
    log.warning("The frames so far are in %s%s", names, note)
    if kept := [str(path) for path in asked if path not in summary.files and path.is_file()]:
        log.warning("Not replaced: %s", " and ".join(kept))


def _report_doubts(summary: "VideoSummary") -> None:
    if summary.files and summary.doubts:
        log.warning("Review these moments, where something may still show:")
        for doubt in summary.doubts:
            log.warning("  %s", doubt)
