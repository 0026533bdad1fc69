"""Frames that Pillow reads: numbered pictures, and animated WebP, which FFmpeg cannot decode."""

import re
import threading
from collections.abc import Generator, Iterator
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import av
from PIL import Image, ImageSequence

from sam3_triton import images
from sam3_triton.errors import InvalidInput
from sam3_triton.limits import Limits
from sam3_triton.outputs import PICTURE_SUFFIXES
from sam3_triton.workflows.video.source import USUAL_RATE, Frame, Layout, VideoSource

_SUFFIXES = (*PICTURE_SUFFIXES, ".gif", ".avif", ".heic", ".heif")
_PLACEHOLDER = re.compile(r"%\d*d")  # as in FFmpeg's `frames/%04d.jpg`
_NUMBER = re.compile(r"\d+")

Pictures = Generator[tuple[Image.Image, Fraction], None, None]  # each with its duration


class Stills(VideoSource):
    def __init__(
        self, name: str, pictures: Pictures, rate: Fraction, seconds: float | None
    ) -> None:
        super().__init__(name, rate, seconds)
        self._pictures = pictures

    def close(self) -> None:
        self._pictures.close()

    def _items(self, stride: int, stop: threading.Event) -> Iterator[Frame]:
        time = Fraction(0)
        try:
            for index, (picture, duration) in enumerate(self._pictures):
                decoded = av.VideoFrame.from_image(picture)
                yield Frame(index, time, duration, Layout(picture.size, None), decoded)
                time += duration
        except InvalidInput as error:
            if not time:
                raise
            self.faults.append(str(error))


def numbered_files(path: Path) -> list[Path] | None:
    """The frames of a folder or a pattern, in numerical order. None if `path` is neither."""
    if path.is_dir():
        files = [file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES]
    elif not path.exists() and path.parent.is_dir() and _PLACEHOLDER.search(path.name):
        pattern = _NUMBER.pattern.join(map(re.escape, _PLACEHOLDER.split(path.name)))
        files = [file for file in path.parent.iterdir() if re.fullmatch(pattern, file.name)]
    else:
        return None
    files = sorted((f for f in files if not f.name.startswith(".")), key=lambda f: (_numbers(f), f))
    if not files:
        raise InvalidInput(f"cannot open {path}: it has no pictures")
    for one, other in pairwise(files):
        alike = _NUMBER.split(one.stem) == _NUMBER.split(other.stem)
        if not alike or _numbers(one) == _numbers(other):
            raise InvalidInput(
                f"cannot open {path}: {one.name} and {other.name} are not frames of one numbered "
                f"series; choose one with a pattern, such as {Path('frames', '%d.jpg')}"
            )
    return files


def open_files(name: str, files: list[Path], fps: float | None) -> Stills:
    rate = Fraction(fps).limit_denominator(1001) if fps else USUAL_RATE

    def pictures() -> Pictures:
        size = None
        for file in files:
            picture = images.load(file)
            if picture.size != (size := size or picture.size):
                raise InvalidInput(
                    f"{file} is {picture.width} x {picture.height}, and the frames before it are "
                    f"{size[0]} x {size[1]}"
                )
            yield picture, 1 / rate

    return Stills(name, pictures(), rate, float(len(files) / rate))


def open_webp(path: Path) -> Stills | None:
    """None unless it is a WebP of the kind that can be animated."""
    with path.open("rb") as file:
        head = file.read(30)
    if head[8:16] != b"WEBPVP8X":
        return None
    Limits().check_pixels(*images.declared_size(head))

    def pictures() -> Pictures:
        try:
            with Image.open(path, formats=["WEBP"]) as animation:
                for frame in ImageSequence.Iterator(animation):
                    picture = images.load(frame.copy())
                    # Browsers show a frame that states no duration for a tenth of a second.
                    yield picture, Fraction(frame.info.get("duration") or 100, 1000)
        except (OSError, EOFError):
            raise InvalidInput(f"cannot read {path}: it is truncated or damaged") from None

    return Stills(str(path), pictures(), USUAL_RATE, None)


def _numbers(file: Path) -> list[int]:
    return [int(digits) for digits in _NUMBER.findall(file.stem)]
