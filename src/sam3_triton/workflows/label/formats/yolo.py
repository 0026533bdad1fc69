"""Ultralytics' layout: images/, labels/ and data.yaml, with boxes or polygons."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from sam3_triton.detections import Detections
from sam3_triton.masks import polygons
from sam3_triton.workflows.label.formats.base import Add, Destination, Item, Writer
from sam3_triton.workflows.label.formats.pictures import copy_upright
from sam3_triton.workflows.label.layout import YOLO_IMAGES, YOLO_LABELS
from sam3_triton.workflows.label.store import Entry, Store

log = logging.getLogger(__name__)

# Readers turn corners into pixel indexes, some by rounding (supervision) and some by truncating
# (Ultralytics). From a little before a pixel's centre, both arrive at that pixel.
_WITHIN_PIXEL = 0.4
_NONE_HELD_OUT = (
    "Warning: no image is held out, so data.yaml validates on the training images. "
    "With two pictures or more, --val 0.1 holds out a tenth."
)


class Yolo(Writer):
    owner = "yolo"
    kinds = (YOLO_IMAGES, YOLO_LABELS)
    targets = ("data.yaml", "images", "labels")

    def __init__(self, dataset: Destination, as_polygons: bool) -> None:
        super().__init__(dataset)
        self._lines = _polygon_lines if as_polygons else _box_lines

    def prepare(self, item: Item) -> Entry:
        def fill(file: BinaryIO) -> None:
            file.writelines(map(str.encode, self._lines(item.labelled.found)))

        # A copy, never a link: Ultralytics saves over a JPEG that it takes for damaged.
        copy_upright(self, item, YOLO_IMAGES)
        self.write(item, YOLO_LABELS, lambda: (".txt", fill), variant=self._lines.__name__)
        return item.entry

    @contextmanager
    def collect(self, store: Store) -> Iterator[Add]:
        import yaml

        entries: list[Entry] = []
        yield entries.append
        splits = {entry.split for entry in entries}
        if "val" not in splits:
            log.warning(_NONE_HELD_OUT)
        description = {  # no `path`: the others are then relative to this file, wherever it moves
            "train": "images/train",
            "val": "images/val" if "val" in splits else "images/train",  # readers demand one
            **({"test": "images/test"} if "test" in splits else {}),
            "nc": len(self.dataset.class_names),
            "names": dict(enumerate(self.dataset.class_names)),
        }
        with self.writing(store, "data.yaml") as file:
            file.write(yaml.safe_dump(description, sort_keys=False, allow_unicode=True).encode())


def _box_lines(found: Detections) -> Iterator[str]:
    corners = (found.boxes.astype(float) / ([found.width, found.height] * 2)).clip(0, 1)
    for index, box in zip(found.prompt_indexes, corners, strict=True):
        yield _line(index, [*(box[:2] + box[2:]) / 2, *box[2:] - box[:2]])


def _polygon_lines(found: Detections) -> Iterator[str]:
    size = (found.width, found.height)
    for row, counts in enumerate(found.rles or ()):
        pixels = np.floor(polygons.single_from_rle(counts, found.height, found.width))
        if not len(pixels):
            continue  # an empty mask has no outline
        distinct = pixels[(pixels != np.roll(pixels, 1, 0)).any(1)]
        corners = distinct if len(distinct) >= 3 else pixels  # fewer would read as a box
        yield _line(found.prompt_indexes[row], ((corners + _WITHIN_PIXEL) / size).ravel().tolist())


def _line(index: int, numbers: list[float]) -> str:
    return f"{index} {' '.join(f'{number:.6f}' for number in numbers)}\n"
