"""Timing `sam3 video`, from an H.264 file to a finished result."""

import tempfile
import time
from pathlib import Path
from typing import Any

import av
import numpy as np

from sam3_triton import images
from sam3_triton.bench import formats, tracking
from sam3_triton.bench.workload import Workload, row_of_spots
from sam3_triton.hints import Point
from sam3_triton.request import Segmenter
from sam3_triton.workflows.video import VideoSummary, annotate
from sam3_triton.workflows.video.colour import to_bt709

_OBJECTS = 4
_RATE = 30
_MOST_FRAMES = 150  # under five seconds, after which a hidden object would be given up
_BITS_A_PIXEL = 0.13  # 8 Mbit/s at 1080p, which x264 overshoots in so short a clip


def measure(client: Segmenter, workload: Workload, count: int) -> dict[str, Any]:
    frames = min(tracking.FILLING + count, _MOST_FRAMES)
    with tempfile.TemporaryDirectory(prefix="sam3-bench-") as scratch:
        clip = Path(scratch, "clip.mp4")
        write_pan(clip, workload, frames)
        return {
            "clip_bytes": clip.stat().st_size,
            "jsonl": _run(client, clip, workload.prompt, lines=Path(scratch, "objects.jsonl")),
            "mp4": _run(client, clip, workload.prompt, output=Path(scratch, "marked.mp4")),
        }


def write_pan(path: Path, workload: Workload, frames: int) -> None:
    """Each frame has grain of its own, or it would decode faster than a camera's."""
    width, height = formats.FRAME
    still = to_bt709(np.asarray(images.load(workload.at_size(width, height)))).to_ndarray()
    luma, chroma = still[:height].clip(8, 247) - 8, still[height:].reshape(height, width // 2)
    grain = np.random.default_rng(0).integers(0, 17, (height + frames * 7, width), np.uint8)
    with av.open(f"file:{path}", "w") as container:
        stream: Any = container.add_stream("libx264", _RATE, {"preset": "superfast"})
        stream.width, stream.height, stream.thread_type = width, height, "FRAME"
        stream.bit_rate = round(width * height * _RATE * _BITS_A_PIXEL)
        for number in range(frames):
            moved = np.roll(luma, 2 * number, 1) + grain[7 * number :][:height]
            planes = np.vstack([moved, np.roll(chroma, number, 1).reshape(-1, width)])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode(None))


def _run(client: Segmenter, clip: Path, phrase: str, **target: Any) -> dict[str, Any]:
    """The sustained rate runs from when the memories are full until the file is closed."""
    times, live, in_view = [], [], []

    def note(summary: VideoSummary) -> None:
        times.append(time.perf_counter())
        live.append(summary.followed)
        in_view.append(summary.in_view)

    clicks = [[Point(*spot)] for spot in row_of_spots(_OBJECTS, *formats.FRAME)]
    # Nothing scores above 1, so the detector does all its work and the objects stay the same.
    options: dict[str, Any] = {"objects": clicks, "conf": 1.0, "max_objects": _OBJECTS}
    started, cpu = time.perf_counter(), time.process_time()
    summary = annotate(client, clip, phrase, progress=note, **options, **target)
    ended, cpu = time.perf_counter(), time.process_time() - cpu
    sustained = (summary.frames - tracking.FILLING) / (ended - times[tracking.FILLING - 1])
    return {
        "frames": summary.frames,
        "frames_per_second": round(sustained, 2),
        "seconds": round(ended - started, 2),
        "fewest_objects": min(live),
        "mean_in_view": round(float(np.mean(in_view)), 2),
        "output_bytes": summary.files[0].stat().st_size,
        "client_cpu_ms_per_frame": round(1000 * cpu / summary.frames, 1),
    }
