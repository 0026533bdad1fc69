"""Timing `sam3 label` on a folder of JPEGs, and on the same pictures as PNGs."""

import io
import tempfile
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sam3_triton import images
from sam3_triton.bench import formats
from sam3_triton.bench.workload import MASKS, UNCACHED, Workload
from sam3_triton.errors import Sam3Error
from sam3_triton.images import Pixels, png
from sam3_triton.request import Segmenter
from sam3_triton.workflows.label import label_folder
from sam3_triton.workflows.label.database import STATE_FOLDER

_MOST_IMAGES = 1000


def measure(client: Segmenter, workload: Workload, count: int) -> dict[str, Any]:
    prompt = workload.prompt
    with tempfile.TemporaryDirectory(prefix="sam3-bench-") as scratch:
        jpegs, pngs = write_folders(Path(scratch), workload, min(count, _MOST_IMAGES))
        client.segment(workload.file(0), prompt, **UNCACHED)  # or the first run would connect
        result = {"jpeg": _run(client, jpegs, prompt), "png": _run(client, pngs, prompt)}
        again = label_folder(client, jpegs, prompt, _output(jpegs), max_detections=MASKS)
    asked = again.images - again.resumed
    return result | {"new_threshold": {"seconds": round(again.seconds, 2), "requests": asked}}


def write_folders(root: Path, workload: Workload, count: int) -> tuple[Path, Path]:
    """Each picture's last row is noise that no server has seen, so that no cache can help."""
    pixels = np.asarray(images.load(workload.at_size(*formats.FRAME)))
    as_png, jpegs, pngs = _png_maker(pixels), root / "jpeg", root / "png"

    def write(number: int) -> None:
        row = np.random.default_rng().integers(0, 256, pixels[-1:].shape, np.uint8)
        Image.fromarray(np.vstack([pixels[:-1], row])).save(jpegs / f"{number}.jpg", quality=90)
        (pngs / f"{number}.png").write_bytes(as_png(row))

    jpegs.mkdir()
    pngs.mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(count)))
    return jpegs, pngs


def _png_maker(pixels: Pixels) -> Callable[[Pixels], bytes]:
    """Pillow's file with another last row. The rest is compressed once, as that takes a second."""
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=0)
    parts = png.split(file.getvalue())
    assert parts is not None
    rows, deflater = zlib.decompress(b"".join(parts.stream)), zlib.compressobj()
    above = deflater.compress(rows[: -1 - pixels[-1].size]) + deflater.flush(zlib.Z_SYNC_FLUSH)
    head = file.getvalue()[:33] + _chunk(b"IDAT", above)

    def make(row: Pixels) -> bytes:
        own = deflater.copy()
        last = own.compress(b"\0" + row.tobytes()) + own.flush()
        return b"".join([head, _chunk(b"IDAT", last), _chunk(b"IEND", b"")])

    return make


def _chunk(name: bytes, content: bytes) -> bytes:
    return len(content).to_bytes(4) + name + content + zlib.crc32(name + content).to_bytes(4)


def _run(client: Segmenter, folder: Path, prompt: str) -> dict[str, Any]:
    """From the walk of the folder to the finished review page."""
    output, times = _output(folder), list[float]()

    def note(done: int, total: int) -> None:
        times.append(time.perf_counter())

    started, cpu = time.perf_counter(), time.process_time()
    summary = label_folder(
        client, folder, prompt, output, conf=0, max_detections=MASKS, progress=note
    )
    ended, cpu = time.perf_counter(), time.process_time() - cpu
    for name, reason in summary.skipped.items():
        raise Sam3Error(f"{name} was skipped: {reason}")
    count = summary.images
    return {
        "images": count,
        "images_per_second": round(count / (ended - started), 2),
        "seconds": round(ended - started, 3),
        "seconds_before_first_request": round(times[0] - started, 3),
        "seconds_after_last_answer": round(ended - times[-1], 3),
        "masks_per_image": sum(summary.objects.values()) / count,
        "file_bytes": _bytes_in(folder) // count,
        "annotation_bytes_per_image": (output / "annotations.json").stat().st_size // count,
        "store_bytes_per_image": _bytes_in(output / STATE_FOLDER) // count,
        "client_cpu_ms_per_image": round(1000 * cpu / count, 1),
    }


def _output(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-labels")


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())
