"""Reading the input files, and telling whether two of them hold the same picture."""

import hashlib
import io
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from PIL import Image

from sam3_triton import images
from sam3_triton.errors import InvalidInput
from sam3_triton.images.samples import orientation, upright_rgb
from sam3_triton.workflows.label.darkroom import Darkroom
from sam3_triton.workflows.label.labeller import LOCAL_LIMITS, Unusable, read_file
from sam3_triton.workflows.label.metadata import without_metadata

R = TypeVar("R")

_UNDECODED = "jpeg"
_HASHED_AT_ONCE = 1 << 18  # pixels


class Source(NamedTuple):
    """A file of the input folder, or one of its pages."""

    name: str  # its path within the folder
    page: int  # from 0
    stamp: str  # the file's size and time
    content: str  # a hash of the file
    pixels: str | None  # see `Page.identity`

    @property
    def version(self) -> str:
        return self.content


class Page(NamedTuple):
    data: bytes  # the whole file
    number: int | None  # for `images.load`, if the file has several pages

    def picture(self) -> Image.Image:
        with _unusable():
            return images.decode(self.data, LOCAL_LIMITS, self.number)

    def at_least(self, scale: float) -> Image.Image:
        """The picture, at no less than this share of its size. A JPEG decodes faster so."""
        if not self.jpeg_orientation():
            return self.picture()
        image = Image.open(io.BytesIO(self.data))
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        try:
            return upright_rgb(image)
        except OSError as error:
            raise Unusable(f"the image is truncated or damaged: {error}") from None

    def jpeg_orientation(self) -> int | None:
        """From the header alone. None for any other kind of file."""
        try:
            with Image.open(io.BytesIO(self.data), formats=["JPEG"]) as image:
                return orientation(image)
        except Exception:  # Pillow raises almost any type on a damaged file
            return None

    def for_model(self, darkroom: Darkroom) -> bytes:
        """A server reads only a file's first page."""

        def as_png(picture: Image.Image) -> bytes:
            picture.save(file := io.BytesIO(), "PNG", compress_level=1)
            return file.getvalue()

        return self.data if self.number is None else self._develop(darkroom, as_png)

    def identity(self, darkroom: Darkroom, decode: bool = False) -> str | None:
        """The size and a hash of the picture, whatever its metadata. None if it is damaged.

        Decoding a JPEG takes longer than labelling it, so its compressed pixels stand for it,
        unless `decode`. Only then can it equal a picture in another format.
        """
        try:
            if decode or not (turn := self.jpeg_orientation()):
                return self._develop(darkroom, _decoded_identity)
            digest = hashlib.sha256(b"%d" % turn + without_metadata(self.data))
            return f"{_shape(self._size())} {_UNDECODED} {digest.hexdigest()[:32]}"
        except Unusable:
            return None

    def _size(self) -> tuple[int, int]:
        with _unusable():
            return images.inspect(self.data, LOCAL_LIMITS).size

    def _develop(self, darkroom: Darkroom, job: Callable[[Image.Image], R]) -> R:
        return darkroom.run(self._size(), lambda: job(self.picture()))


class Reader:
    """Keeps the last two files of several pages, which would else be read again for each page."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stacks: dict[tuple[Path, str], list[Page]] = {}

    def pages(self, path: Path, stamp: str) -> list[Page]:
        if not path.name.lower().endswith((".tif", ".tiff")):
            return _read_pages(path, stamp)
        with self._lock:
            pages = self._stacks.get((path, stamp)) or _read_pages(path, stamp)
            if len(pages) > 1:
                self._stacks[path, stamp] = pages
                self._stacks = dict(list(self._stacks.items())[-2:])
            return pages


def stamp_of(path: Path) -> str:
    try:
        status = path.stat()
    except OSError as error:
        raise Unusable(f"cannot read it: {error.strerror}") from None
    return f"{status.st_size} {status.st_mtime_ns}"


def content_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def is_decoded(identity: str) -> bool:
    return _UNDECODED not in identity


def shape_in(identity: str) -> str:
    return identity.partition(" ")[0]


def _shape(size: tuple[int, int]) -> str:
    return f"{max(size)}x{min(size)}"  # the same before and after a rotation


def _decoded_identity(picture: Image.Image) -> str:
    width, height = picture.size
    digest, rows = hashlib.sha256(b"%d" % width), _HASHED_AT_ONCE // width + 1
    for top in range(0, height, rows):
        digest.update(picture.crop((0, top, width, min(top + rows, height))).tobytes())
    return f"{_shape(picture.size)} {digest.hexdigest()[:32]}"


def _read_pages(path: Path, stamp: str) -> list[Page]:
    data = read_file(path)
    if stamp_of(path) != stamp:
        raise Unusable("it changed during the run")
    with _unusable():
        numbers = images.pages(data)
    return [Page(data, number if len(numbers) > 1 else None) for number in numbers]


@contextmanager
def _unusable() -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise Unusable(str(error)) from None
