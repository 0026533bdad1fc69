"""What every format is given, and what it must do."""

import io
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from PIL import ExifTags, Image

from sam3_triton.errors import InvalidImage
from sam3_triton.workflows.label import layout
from sam3_triton.workflows.label.labelled import Labelled
from sam3_triton.workflows.label.metadata import without_metadata
from sam3_triton.workflows.label.sources import Page
from sam3_triton.workflows.label.store import Entry, Store
from sam3_triton.workflows.label.written import File

_LOSSLESS = (".png", ".bmp", ".tif", ".tiff", ".gif")
_NOT_FOR_BROWSERS = (".tif", ".tiff", ".heic", ".heif", ".webp")  # the last is shown unrotated
_LARGEST_JPEG = 65_500  # pixels a side
Add = Callable[[Any], None]
Fill = Callable[[BinaryIO], object]


@dataclass(frozen=True)
class Destination:
    format: str
    class_names: list[str]
    model: str
    settings: str  # their digest, by which a file that comes back says where it started from
    folder: Path  # of the input
    copy_images: bool
    is_split: bool = False

    def copy_kind(self, entry: Entry) -> str | None:
        """None where the labels can refer to the image's own file."""
        if self.copy_images:
            return "images"
        if layout.is_video(entry.name):
            return "frames"
        # Given a TIFF's name, a reader would show its first page under a later one's labels.
        return "pages" if entry.page or cannot_be_shown(self.format, entry.name) else None

    @property
    def categories(self) -> list[dict[str, Any]]:
        return [{"id": n, "name": name} for n, name in enumerate(self.class_names, 1)]


@dataclass(frozen=True, eq=False)
class Item:
    """One labelled image on its way out."""

    entry: Entry
    stem: str  # its name without the suffix, and like no other
    labelled: Labelled
    store: Store
    read: Callable[[], Page]  # only if a format needs it

    def picture(self) -> Image.Image:
        """Upright, and the caller's to draw on."""
        if (picture := self.read().picture()).size != self.labelled.size:
            raise InvalidImage("its size has changed since it was labelled")
        return picture


class JsonList:
    """The entries of a JSON array, one to a line."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.count = 0

    def add(self, *parts: bytes) -> None:
        self._file.writelines([b",\n" if self.count else b"\n", *parts])
        self.count += 1


class Spool:
    """Some bytes for each image, kept on disk until every image's split is certain."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._lengths: list[tuple[Entry, int]] = []

    def add(self, entry: Entry, data: bytes) -> None:
        self._file.write(data)
        self._lengths.append((entry, len(data)))

    def __iter__(self) -> Iterator[tuple[Entry, bytes]]:
        self._file.seek(0)
        return ((entry, self._file.read(length)) for entry, length in self._lengths)


@contextmanager
def spooling(store: Store) -> Iterator[Spool]:
    with tempfile.TemporaryFile(dir=store.database.folder) as file:
        yield Spool(file)


class Writer:
    """Writes as the answers arrive, so that little is held in memory or left for the end."""

    owner: ClassVar[str]  # formats with the same owner replace each other's files
    kinds: ClassVar[tuple[str, ...]] = ("images", "pages", "frames")  # of the files about one image
    targets: ClassVar[tuple[str, ...]]  # what it makes at the top of the output, copies aside

    def __init__(self, dataset: Destination) -> None:
        self.dataset = dataset

    def prepare(self, item: Item) -> Any:
        """The slow part, and any files of this image alone. Runs on many threads, in any order."""
        raise NotImplementedError

    @contextmanager
    def collect(self, store: Store) -> Iterator[Add]:
        """Yields a function that takes what `prepare` returned, image by image, in order."""
        yield lambda prepared: None

    def write(
        self, item: Item, kind: str, make: Callable[[], tuple[str, Fill]], variant: str = ""
    ) -> str:
        """The path of this image's file of that kind. `make` gives its suffix and what fills it,
        unless an earlier run has written it."""
        entry = item.entry
        place = layout.place(kind, item.stem, entry.split)
        file = File(place, self.owner, entry.id, kind, f"{entry.version} {variant}")
        if path := item.store.written.reuse(file):
            return path
        suffix, fill = make()
        with item.store.written.writing(file._replace(path=place + suffix)) as out:
            fill(out)
        return place + suffix

    def writing(self, store: Store, path: str) -> AbstractContextManager[BinaryIO]:
        """A file about all the images."""
        return store.written.writing(File(path, self.owner))

    def traced(self, item: Item, trace: Callable[[str, int, int], str]) -> list[str]:
        """For each object, the text that `trace` makes of its mask, height and width."""
        found = item.labelled.found
        return item.store.traces(
            item.entry,
            self.dataset.format,
            found.rles or (),
            lambda mask: trace(mask, found.height, found.width),
        )

    def split_of(self, entry: Entry) -> bytes:
        """The first member of a JSON object, with its comma, if there are splits."""
        return b'"split":%b,' % to_json(entry.split) if self.dataset.is_split else b""

    def place_image(self, item: Item) -> str:
        """An image's path in the labels: from images/ if all are copied, else the input."""
        if (kind := self.dataset.copy_kind(item.entry)) is None:
            return item.entry.name
        if kind == "images":
            return self.copy_upright(item, kind).removeprefix("images/")
        copy = item.store.written.output.resolve() / self.copy_upright(item, kind)
        return Path(os.path.relpath(copy, self.dataset.folder)).as_posix()

    def copy_upright(self, item: Item, kind: str) -> str:
        """Write the image so that every reader sees what the model saw. Returns the path."""

        def make() -> tuple[str, Fill]:
            data = item.read().data
            if plain := _plain_suffix(data):
                return plain, lambda file: file.write(without_metadata(data))
            is_lossless = item.entry.name.lower().endswith(_LOSSLESS)
            return saving(item.picture(), ".png" if is_lossless else ".jpg")

        return self.write(item, kind, make)


def cannot_be_shown(format: str, name: str) -> bool:
    """Label Studio leaves it to the browser to decode an image."""
    return format.startswith("label-studio") and name.lower().endswith(_NOT_FOR_BROWSERS)


def to_json(value: object) -> bytes:
    """In ASCII: pycocotools, among others, reads files in the system's encoding."""
    return json.dumps(value, separators=(",", ":")).encode()


def _plain_suffix(data: bytes) -> str | None:
    """For an upright, opaque, 8-bit JPEG or PNG. Readers disagree about all other files."""
    try:
        with Image.open(io.BytesIO(data), formats=["JPEG", "PNG"]) as image:
            if image.mode not in ("RGB", "L") or image.has_transparency_data:
                return None
            if image.format == "PNG":
                # Pillow would decode the whole picture to look for a rotation.
                may_turn = any(mark in data for mark in (b"eXIf", b"type exif", b":Orientation"))
                return None if data[24] != 8 or (may_turn and _is_turned(image)) else ".png"
            return None if _is_turned(image) else ".jpg"
    except Exception:
        return None


def _is_turned(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)


def saving(picture: Image.Image, suffix: str) -> tuple[str, Fill]:
    picture.info = {}  # no metadata, least of all the old rotation
    if suffix == ".png" or max(picture.size) > _LARGEST_JPEG:
        return ".png", lambda file: picture.save(file, "PNG")
    return ".jpg", lambda file: picture.save(file, "JPEG", quality=95, subsampling=0)
