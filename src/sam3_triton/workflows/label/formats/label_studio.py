"""Label Studio tasks with predictions, and the labelling interface that matches them."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from sam3_triton import draw
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.label.formats.base import (
    Add,
    Destination,
    Item,
    JsonList,
    Writer,
    to_json,
)
from sam3_triton.workflows.label.formats.pictures import place_image
from sam3_triton.workflows.label.store import Store

_LOCAL_FILES = "/data/local-files/?d="
_LENGTH_BITS = 16
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")  # even escaped


class LabelStudio(Writer):
    owner = "label-studio"

    def __init__(self, dataset: Destination, as_masks: bool) -> None:
        super().__init__(dataset)
        for name in dataset.class_names:
            if wrong := _NOT_IN_XML.search(name):
                raise InvalidInput(
                    f"the class {name!r} holds U+{ord(wrong[0]):04X}, which label_config.xml cannot"
                )
        self._as_masks = as_masks
        self._tag = "BrushLabels" if as_masks else "RectangleLabels"
        self.targets = ("tasks.json", "label_config.xml", *["images"] * dataset.copy_images)

    def prepare(self, item: Item) -> bytes:
        found = item.labelled.found
        folder = "images" if self.dataset.copy_images else self.dataset.folder.name
        path = posixpath.normpath(posixpath.join(folder, place_image(self, item)))
        address = _LOCAL_FILES + quote(os.fsencode(path))
        prediction: dict[str, Any] = {
            "model_version": self.dataset.model,
            "result": [self._region(found, row) for row in range(len(found))],
        }
        if len(found):  # sorting tasks by it puts the least confident first
            prediction["score"] = round(float(found.scores.min()), 6)
        return to_json({"data": {"image": address}, "predictions": [prediction]})

    @contextmanager
    def collect(self, store: Store) -> Iterator[Add]:
        with self.writing(store, "tasks.json") as file:
            file.write(b"[")
            yield JsonList(file).add
            file.write(b"\n]\n")
        with self.writing(store, "label_config.xml") as file:
            file.write(self._interface())

    def _region(self, found: Detections, row: int) -> dict[str, Any]:
        if self._as_masks:
            value: dict[str, Any] = {"format": "rle", "rle": brush_rle(found.mask(row))}
        else:
            percent = found.boxes[row].astype(float) * 100 / ([found.width, found.height] * 2)
            percent[2:] -= percent[:2]
            value = dict(zip(("x", "y", "width", "height"), percent.round(4).tolist(), strict=True))
            value["rotation"] = 0
        kind = self._tag.lower()
        return {
            "id": f"object{row + 1}",
            "type": kind,
            "from_name": "label",
            "to_name": "image",
            "original_width": found.width,
            "original_height": found.height,
            "image_rotation": 0,
            "score": round(float(found.scores[row]), 6),
            "value": {**value, kind: [found.prompt_labels[found.prompt_indexes[row]]]},
        }

    def _interface(self) -> bytes:
        view = ElementTree.Element("View")
        ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
        labels = ElementTree.SubElement(view, self._tag, name="label", toName="image")
        for index, name in enumerate(self.dataset.class_names):
            colour = f"#{bytes(draw.colour(index)).hex()}"
            ElementTree.SubElement(labels, "Label", value=name, background=colour)
        ElementTree.indent(view)
        return f"{ElementTree.tostring(view, 'unicode')}\n".encode()


def brush_rle(mask: NDArray[np.bool_]) -> list[int]:
    """Label Studio's bit-packed runs over the RGBA bytes of a mask, row by row."""
    flat = mask.ravel()
    total = 4 * flat.size
    changes = 4 * (np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    starts = np.union1d(changes, np.arange(0, total, 2**_LENGTH_BITS))
    lengths = np.diff(starts, append=total)
    # The count of bytes; then, each less 1, a byte's width and the four widths of a length.
    header = [_bits(total, 32), _bits(7, 5), *[_bits(_LENGTH_BITS - 1, 4)] * 4]
    # A flag for "one value, repeated", which width of length (the first), the length, the value.
    runs = 0b100 << _LENGTH_BITS + 8 | (lengths - 1) << 8 | flat[starts // 4] * 255
    return np.packbits(np.concatenate([*header, _bits(runs, 3 + _LENGTH_BITS + 8)])).tolist()


def _bits(values: int | NDArray[np.int64], width: int) -> NDArray[np.uint8]:
    return (np.reshape(values, (-1, 1)) >> np.arange(width)[::-1] & 1).astype(np.uint8).ravel()
