"""What every format is given, and what it must do."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from PIL import Image

from sam3_triton.workflows.label import layout
from sam3_triton.workflows.label.labeller import Unusable
from sam3_triton.workflows.label.sources import Page
from sam3_triton.workflows.label.store import Entry, Labelled, Store
from sam3_triton.workflows.label.written import File, Written

Add = Callable[[Any], None]
Fill = Callable[[BinaryIO], object]


@dataclass(frozen=True)
class Destination:
    class_names: list[str]
    model: str
    folder: Path  # of the input
    copy_images: bool


@dataclass(frozen=True, eq=False)
class Item:
    """One labelled image on its way out."""

    entry: Entry
    stem: str  # its name without the suffix, and like no other
    labelled: Labelled
    written: Written
    read: Callable[[], Page]  # only if a format needs it

    def picture(self) -> Image.Image:
        """Upright, and the caller's to draw on."""
        picture, found = self.read().picture(), self.labelled.found
        if picture.size != (found.width, found.height):
            raise Unusable("its size has changed since it was labelled")
        return picture


class Writer:
    """Writes as the answers arrive, so that little is held in memory or left for the end."""

    owner: ClassVar[str]  # formats with the same owner replace each other's files
    kinds: ClassVar[tuple[str, ...]] = ("images", "pages")  # of the files about one image
    targets: tuple[str, ...]  # the files and folders that it makes at the top of the output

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
        if path := item.written.reuse(file):
            return path
        suffix, fill = make()
        with item.written.writing(file._replace(path=place + suffix)) as out:
            fill(out)
        return place + suffix

    def writing(self, store: Store, path: str) -> AbstractContextManager[BinaryIO]:
        """A file about all the images."""
        return store.written.writing(File(path, self.owner))


class JsonList:
    """The entries of a JSON array, one to a line."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.count = 0

    def add(self, *parts: bytes) -> None:
        self._file.writelines([b",\n" if self.count else b"\n", *parts])
        self.count += 1


def to_json(value: object) -> bytes:
    """In ASCII: pycocotools, among others, reads files in the system's encoding."""
    return json.dumps(value, separators=(",", ":")).encode()
