"""The input folder: finding its images, reading them, and telling which are the same picture."""

import hashlib
import io
import math
import os
import threading
from collections.abc import Callable, Set
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from sam3_triton import images
from sam3_triton.errors import InvalidImage, InvalidInput
from sam3_triton.images import direct
from sam3_triton.images.samples import orientation, upright_rgb
from sam3_triton.limits import Limits
from sam3_triton.workflows.label.darkroom import Darkroom
from sam3_triton.workflows.label.database import STATE_FOLDER
from sam3_triton.workflows.label.labeller import LOCAL_LIMITS
from sam3_triton.workflows.label.layout import is_run_folder, is_video
from sam3_triton.workflows.label.metadata import without_metadata

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp"),
    *(".tif", ".tiff", ".gif", ".avif", ".heic", ".heif"),
)

R = TypeVar("R")

_UNDECODED = "jpeg"
_HASHED_AT_ONCE = 1 << 18  # pixels
_DIRECT = Limits(max_pixels=4096 * 2160)  # the quicker decoder needs a second copy


class Walk(NamedTuple):
    """Paths within the folder."""

    names: list[str]  # of the images, sorted
    unlisted: dict[str, str]  # why a subfolder could not be listed
    ignored: dict[str, str]  # why a file or a subfolder was left out
    in_output: list[str]  # images in the run's own output folder, where a run puts none

    def with_known(self, known: Set[str]) -> "Walk":
        """Of those in the output folder, the ones that a run has labelled stay inputs."""
        names = sorted([*self.names, *known & set(self.in_output)])
        others = {name: "in the output folder" for name in self.in_output if name not in known}
        return Walk(names, self.unlisted, dict(sorted((self.ignored | others).items())), [])


class Source(NamedTuple):
    """A file of the input folder, or one of its pages or frames."""

    name: str  # its path within the folder
    page: int  # from 0; of a video, the frame's number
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
        if self.data.startswith(b"\x89PNG") and (
            stored := direct.decode(self.data, _DIRECT, lambda shape: np.empty(shape, np.uint8))
        ):
            return stored.upright()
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
            raise InvalidImage(f"the image is truncated or damaged: {error}") from None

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
        except InvalidImage:
            return None

    def _size(self) -> tuple[int, int]:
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


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise InvalidInput(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}")


def find_images(
    folder: Path, output: Path | None = None, no_videos: str | None = "not named as an image"
) -> Walk:
    """`no_videos` says why videos are ignored. Without it, they are among the names."""
    check_folder(folder)
    walk = Walk([], {}, {}, [])
    visited = set()
    own = output.resolve() if output else None
    if own and folder.resolve().is_relative_to(own):
        own = None

    def note(error: OSError) -> None:
        name = Path(error.filename).relative_to(folder).as_posix()
        walk.unlisted[name] = f"cannot list the folder: {error.strerror}"

    for root, subfolders, files in os.walk(folder, onerror=note, followlinks=True):
        place, real = Path(root).relative_to(folder), Path(root).resolve()
        is_output = bool(place.parts) and STATE_FOLDER in subfolders
        is_own = own is not None and real.is_relative_to(own)
        ignored = {} if is_own else walk.ignored
        if real in visited or (is_output and real != own):
            why = "the output of a labelling run" if is_output else "a folder met already"
            ignored[place.as_posix()] = why
            subfolders.clear()
            continue
        visited.add(real)
        prefix = "".join(f"{part}/" for part in place.parts)
        hidden = {name for name in (*subfolders, *files) if name[0] == "." or name == "__MACOSX"}
        ignored |= {prefix + name: "hidden" for name in hidden}
        written = set(filter(is_run_folder, subfolders)) if is_output else set()
        # Links come last, so that a folder with a link beside it keeps its own name.
        subfolders[:] = sorted(
            set(subfolders) - hidden - written,
            key=lambda name: (Path(root, name).is_symlink(), name),
        )
        for name in set(files) - hidden:
            if name.lower().endswith(SUFFIXES):
                (walk.in_output if is_own else walk.names).append(prefix + name)
            elif not is_video(name) or is_own:
                ignored[prefix + name] = "not named as an image"
            elif no_videos:
                ignored[prefix + name] = no_videos
            else:
                walk.names.append(prefix + name)
    return walk._replace(names=sorted(walk.names), in_output=sorted(walk.in_output))


def no_images(folder: Path, walk: Walk) -> InvalidInput:
    cause = next(iter(walk.unlisted.values()), f"no file ends in {', '.join(SUFFIXES)}")
    return InvalidInput(f"{folder} has no images: {cause}")


def read_file(path: Path) -> bytes:
    try:
        size = path.stat().st_size
        if not path.is_file():  # reading a pipe would never end
            raise InvalidImage("it is not a regular file")
        if size > LOCAL_LIMITS.max_bytes:
            raise InvalidImage(f"it has {size:,} bytes; the limit is {LOCAL_LIMITS.max_bytes:,}")
        return path.read_bytes()
    except OSError as error:
        raise InvalidImage(f"cannot read it: {error.strerror}") from None


def stamp_of(path: Path) -> str:
    try:
        status = path.stat()
    except OSError as error:
        raise InvalidImage(f"cannot read it: {error.strerror}") from None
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
        raise InvalidImage("it changed during the run")
    numbers = images.pages(data)
    return [Page(data, number if len(numbers) > 1 else None) for number in numbers]
