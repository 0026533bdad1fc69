"""What is asked, of the server and of the baselines alike."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sam3_triton import demo, images
from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.label.sources import find_images

MASKS = 10
# The best masks whatever their score, so that random weights do the same work as real ones.
UNCACHED: dict[str, Any] = {"conf": 0.0, "max_detections": MASKS, "use_cache": False}
CACHED: dict[str, Any] = {"conf": 0.0, "max_detections": MASKS}
_MOST_FILES = 64
_STEM_BYTES = 16  # a token is at least a byte, so this leaves room for a tag


@dataclass(frozen=True)
class Workload:
    name: str
    files: list[bytes]  # used in turn
    prompt: str

    @classmethod
    def of(cls, path: Path | None, prompt: str) -> "Workload":
        if path is None:
            return cls("a drawn 1080p JPEG with grain", [_grainy_scene()], prompt)
        if not path.is_dir():
            images.load(path)
            return cls(path.name, [path.read_bytes()], prompt)
        known = Image.registered_extensions()
        named = (path / name for name in find_images(path)[0])
        found = [file for file in named if known.get(file.suffix.lower()) in images.FORMATS]
        if not (found := found[:_MOST_FILES]):
            raise InvalidInput(f"there are no images in {path}")
        for file in found:
            images.load(file)
        return cls(f"{len(found)} images in {path.name}", [f.read_bytes() for f in found], prompt)

    def file(self, index: int) -> bytes:
        return self.files[index % len(self.files)]

    def whole_passes(self, count: int) -> int:
        """At least `count`, with every file as often as the others, so that medians compare."""
        return -(-count // len(self.files)) * len(self.files)

    def phrase(self, tag: object) -> str:
        """Another phrase, within the token limit however long the prompt is."""
        return f"{self.prompt.encode()[:_STEM_BYTES].decode(errors='ignore')} {tag}"

    def at_size(self, width: int, height: int) -> bytes:
        """The first image as a JPEG of this size, compressed as the original is."""
        original = Image.open(io.BytesIO(self.files[0]))
        picture = images.load(self.files[0])
        if original.format == "JPEG" and picture.size == (width, height):
            return self.files[0]
        tables = getattr(original, "quantization", None)
        resized = picture.resize((width, height), Image.Resampling.LANCZOS)
        return _jpeg(resized, **({"qtables": tables} if tables else {"quality": 90}))


def spot(number: int, width: int, height: int) -> tuple[int, int]:
    """Where to click: somewhere else each time."""
    return width * (3 + number % 5) // 10, height * (3 + number % 7) // 12


def row_of_spots(count: int, width: int, height: int) -> list[tuple[int, int]]:
    return [(width * (n + 1) // (count + 1), height * 2 // 5) for n in range(count)]


def _grainy_scene() -> bytes:
    """The grain gives it the size, and so the decoding time, of a photograph."""
    scene = np.asarray(images.load(demo.SAMPLE).resize((1920, 1080)), np.float32)
    grain = np.random.default_rng(0).normal(0, 4, (1080, 1920, 1))
    return _jpeg(Image.fromarray((scene + grain).clip(0, 255).astype(np.uint8)), quality=90)


def _jpeg(image: Image.Image, **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()
