"""How much of a server's throughput does `sam3 label` reach?

Makes distinct JPEGs from one picture. Times plain `Client.segment` calls on them, from memory,
and then the labelling of the files, from the walk of the folder to the finished review sheet.
Then labels them again at another threshold, which must ask the model nothing.
"""

import argparse
import io
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from sam3_triton import Client, images
from sam3_triton.client import DEFAULT_URL
from sam3_triton.workflows.label import label_folder
from sam3_triton.workflows.label.database import STATE_FOLDER

CLIENTS = 8
MASKS = 10


def make_files(picture: Path, folder: Path, count: int) -> list[Path]:
    """Each is the picture shifted round by another distance, so that no cache can help."""
    pixels = np.asarray(images.load(picture))
    width = pixels.shape[1]

    def make(number: int) -> Path:
        data = io.BytesIO()
        shifted = np.roll(pixels, (number // width, number % width), (0, 1))
        Image.fromarray(shifted).save(data, "JPEG", quality=90)
        path = folder / f"{number:06}.jpg"
        path.write_bytes(data.getvalue())
        return path

    folder.mkdir()
    with ThreadPoolExecutor() as pool:
        return list(pool.map(make, range(count)))


def plain_rate(client: Client, encoded: list[bytes], prompt: str) -> float:
    def ask(data: bytes) -> None:
        client.segment(data, prompt, conf=0, max_detections=MASKS, use_cache=False)

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(ask, encoded[: 4 * CLIENTS]))  # connections and batch sizes warm up
        started = time.perf_counter()
        list(pool.map(ask, encoded))
        return len(encoded) / (time.perf_counter() - started)


def measure(url: str, picture: Path, count: int, prompt: str) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch, Client(url) as client:
        folder, output = Path(scratch, "images"), Path(scratch, "labels")
        files = make_files(picture, folder, count)
        plain = plain_rate(client, [path.read_bytes() for path in files], prompt)
        answered = 0.0

        def progress(done: int, total: int) -> None:
            nonlocal answered
            answered = time.perf_counter()

        started, cpu = time.perf_counter(), time.process_time()
        summary = label_folder(
            client, folder, prompt, output, conf=0, max_detections=MASKS, progress=progress
        )
        ended, cpu = time.perf_counter(), time.process_time() - cpu
        if summary.skipped:
            raise SystemExit(f"Files were skipped: {summary.skipped}")
        rate = summary.images / (ended - started)
        model = client.info()
        stored = sum(path.stat().st_size for path in (output / STATE_FOLDER).iterdir())
        annotations = (output / "annotations.json").stat().st_size
        again = label_folder(client, folder, prompt, output, conf=0.5, max_detections=MASKS)
        return {
            "model": f"{model.checkpoint}, {model.runtime}, {model.precision}, {model.device}",
            "images": summary.images,
            "masks_per_image": sum(summary.objects.values()) / summary.images,
            "annotations_mb": round(annotations / 1e6, 1),
            "segment_per_second": round(plain, 2),
            "label_per_second": round(rate, 2),
            "ratio": round(rate / plain, 3),
            "label_seconds": round(ended - started, 2),
            "of_which_after_last_image": round(ended - answered, 2),
            "client_cpu_ms_per_image": round(1000 * cpu / summary.images, 1),
            "store_kb_per_image": round(stored / 1000 / summary.images, 1),
            "rethreshold_seconds": round(again.seconds, 2),
            "rethreshold_requests": again.images - again.resumed,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default=DEFAULT_URL)
    parser.add_argument("--image", type=Path, required=True)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--prompt", default="circle", help="one phrase")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    if given.count < 1:
        parser.error("--count must be at least 1")
    result = measure(given.url, given.image, given.count, given.prompt)
    lines = (f"{name.replace('_', ' ')}: {value}" for name, value in result.items())
    print(json.dumps(result) if given.json else "\n".join(lines))


if __name__ == "__main__":
    main()
