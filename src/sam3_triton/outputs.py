"""Files that commands write: checked before the work starts, and never left half written."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from sam3_triton.errors import InvalidInput

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
_OPEN_FILES = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_LONGEST_SIDES = {".jpg": 65_500, ".jpeg": 65_500, ".webp": 16_383}


def check_output(path: Path, inputs: Iterable[str | Path], suffixes: Iterable[str] = ()) -> None:
    """Refuse a path that cannot be written, or that is one of `inputs` under any name."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise InvalidInput(f"cannot write {path}: its name must end in {', '.join(suffixes)}")
    if path.is_dir():
        raise InvalidInput(f"cannot write {path}: it is a folder")
    for source in map(Path, inputs):
        if path.exists() and source.exists() and path.samefile(source):
            raise InvalidInput(f"cannot write {path}: it is the input {source}")
    if not is_stream(path):  # a file is replaced, so its folder is written to
        _check_place(path, Path(os.path.realpath(path)).parent)
    if path.exists() and not os.access(path, os.W_OK):
        raise InvalidInput(f"cannot write {path}: permission denied")


def check_folder(path: Path) -> None:
    """Refuse a folder that cannot be made or written to."""
    _check_place(path, path.absolute())


def _check_place(path: Path, folder: Path) -> None:
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if not nearest.is_dir():
        raise InvalidInput(f"cannot write {path}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK):
        raise InvalidInput(f"cannot write {path}: permission denied")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only if the block succeeds."""
    if is_stream(path):
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield partial
        put_in_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def put_in_place(whole: Path, path: Path) -> None:
    """The one step in which any file is replaced. Both are in one folder."""
    if path.exists():
        with whole.open("rb") as file:
            os.fsync(file.fileno())  # a network disk may only now say that it is full
        mode = whole.stat().st_mode
        if opened := mode & ~path.stat().st_mode & 0o077:
            whole.chmod(mode & ~opened)  # a private file stays private
    whole.replace(path)


def is_stream(path: Path) -> bool:
    """A pipe, a device or a file that the shell has opened: written to, and never replaced."""
    return str(path).startswith(_OPEN_FILES) or (path.exists() and not path.is_file())


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def save_picture(picture: Image.Image, path: Path) -> None:
    suffix = path.suffix.lower()
    if max(picture.size) > _LONGEST_SIDES.get(suffix, max(picture.size)):
        raise InvalidInput(
            f"cannot write {path}: the picture is {picture.width} x {picture.height}, and the "
            f"format's limit is {_LONGEST_SIDES[suffix]} a side; use .png"
        )
    quality = {"quality": 92} if suffix in _LONGEST_SIDES else {}
    with replacing(path) as partial:
        picture.save(partial, Image.registered_extensions()[suffix], **quality)
