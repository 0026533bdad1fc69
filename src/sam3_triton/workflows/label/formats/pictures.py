"""Outputs that are pictures: PNG masks, overlays and upright copies of the images."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from sam3_triton import draw
from sam3_triton.detections import Detections
from sam3_triton.masks.spans import Spans
from sam3_triton.workflows.label.formats.base import (
    Add,
    Destination,
    Fill,
    Item,
    JsonList,
    Writer,
    to_json,
)
from sam3_triton.workflows.label.labeller import Unusable
from sam3_triton.workflows.label.metadata import without_metadata
from sam3_triton.workflows.label.store import Store

_LOSSLESS = (".png", ".bmp", ".tif", ".tiff", ".gif")
_LARGEST_JPEG = 65_500  # pixels a side


class PngMasks(Writer):
    """Two pictures for each image: every pixel's class, and its object. 0 is the background."""

    owner = "png"
    kinds = (*Writer.kinds, "masks", "instances")

    def __init__(self, dataset: Destination) -> None:
        super().__init__(dataset)
        self.targets = ("masks.json", "masks", "instances", *["images"] * dataset.copy_images)

    def prepare(self, item: Item) -> bytes:
        found = item.labelled.found
        if len(found) >= 2**16:
            raise Unusable(f"it has {len(found):,} objects; a PNG can number {2**16 - 1:,}")
        name = place_image(self, item)
        paths = {
            "mask": self.write(item, "masks", lambda: _saving(_class_map(found), ".png")),
            "instances": self.write(item, "instances", lambda: _saving(_object_map(found), ".png")),
        }
        objects = [
            {"id": row + 1, "class_id": int(index) + 1, "score": round(float(found.scores[row]), 6)}
            for row, index in enumerate(found.prompt_indexes)
        ]
        return to_json({"file_name": name, **paths, "objects": objects})

    @contextmanager
    def collect(self, store: Store) -> Iterator[Add]:
        classes = [{"id": n, "name": name} for n, name in enumerate(self.dataset.class_names, 1)]
        with self.writing(store, "masks.json") as file:
            file.write(b'{"version":1,"classes":%b,\n"images":[' % to_json(classes))
            yield JsonList(file).add
            file.write(b"\n]}\n")


class Overlays(Writer):
    owner = "overlays"
    kinds = ("overlays",)
    targets = ("overlays",)

    def prepare(self, item: Item) -> None:
        def make() -> tuple[str, Fill]:
            return _saving(draw.draw(item.picture(), item.labelled.found, in_place=True), ".jpg")

        self.write(item, "overlays", make)


def place_image(writer: Writer, item: Item) -> str:
    """The path that labels give for an image: from images/ if all are copied, else the input."""
    if writer.dataset.copy_images:
        return copy_upright(writer, item, "images").removeprefix("images/")
    if not item.entry.page:
        return item.entry.name
    # Given the TIFF's name, a reader would show its first page under this one's labels.
    copy = item.written.output.resolve() / copy_upright(writer, item, "pages")
    return Path(os.path.relpath(copy, writer.dataset.folder)).as_posix()


def copy_upright(writer: Writer, item: Item, kind: str) -> str:
    """Write the image so that every reader sees what the model saw. Returns the path."""

    def make() -> tuple[str, Fill]:
        data = item.read().data
        if plain := _plain_suffix(data):
            return plain, lambda file: file.write(without_metadata(data))
        is_lossless = item.entry.name.lower().endswith(_LOSSLESS)
        return _saving(item.picture(), ".png" if is_lossless else ".jpg")

    return writer.write(item, kind, make)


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


def _saving(picture: Image.Image, suffix: str) -> tuple[str, Fill]:
    picture.info = {}  # no metadata, least of all the old rotation
    if suffix == ".png" or max(picture.size) > _LARGEST_JPEG:
        return ".png", lambda file: picture.save(file, "PNG")
    return ".jpg", lambda file: picture.save(file, "JPEG", quality=95, subsampling=0)


def _painted(found: Detections, values: Any, dtype: type) -> Image.Image:
    pixels: Any = np.zeros((found.height, found.width), dtype)
    for row, counts in reversed(list(enumerate(found.rles or ()))):  # the best lie on top
        mask = Spans.from_rle(counts, found.height)
        if bounds := mask.bounds:
            left, top, right, bottom = bounds
            pixels[top:bottom, left:right][mask.painted(bounds)] = values[row]
    return Image.fromarray(pixels)


def _object_map(found: Detections) -> Image.Image:
    return _painted(found, range(1, len(found) + 1), np.uint16)


def _class_map(found: Detections) -> Image.Image:
    count = len(found.prompt_labels)
    picture = _painted(found, found.prompt_indexes + 1, np.uint8 if count < 256 else np.uint16)
    if count < 256:  # as in Pascal VOC: numbers to a program, colours to a person
        picture.putpalette([0, 0, 0, *(part for n in range(255) for part in draw.colour(n))])
    return picture
