"""The formats that a run can write."""

import logging
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Literal
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from sam3_triton import draw
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidImage, InvalidInput
from sam3_triton.masks import brush, polygons, rle
from sam3_triton.masks.spans import Spans
from sam3_triton.workflows.label.labelled import Labelled
from sam3_triton.workflows.label.layout import SPLITS, YOLO_IMAGES, YOLO_LABELS
from sam3_triton.workflows.label.store import Entry, Store
from sam3_triton.workflows.label.writer import (
    Add,
    Destination,
    Fill,
    Item,
    JsonList,
    Spool,
    Writer,
    saving,
    spooling,
    to_json,
)

log = logging.getLogger(__name__)

CocoImage = tuple[Item, dict[str, Any], list[tuple[dict[str, Any], bytes]]]  # objects, with masks
BOXES, POLYGONS = "_box_lines", "_polygon_lines"  # in the stamps of YOLO's labels
_CORRECTED = {"corrected": True}

# Readers turn corners into pixel indexes, some by rounding (supervision) and some by truncating
# (Ultralytics). From a little before a pixel's centre, both arrive at that pixel.
_WITHIN_PIXEL = 0.4
_NONE_HELD_OUT = (
    "Warning: no image is held out, so data.yaml validates on the training images. "
    "With two pictures or more, --val 0.1 holds out a tenth."
)

_LOCAL_FILES = "/data/local-files/?d="
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")  # even escaped

Format = Literal[
    "coco", "coco-polygons", "yolo", "yolo-seg", "label-studio", "label-studio-boxes", "png"
]
FOR_BOXES = ("coco", "yolo", "label-studio-boxes")  # the formats that can do without masks


class Coco(Writer):
    """COCO's instance format, with masks as run lengths or polygons."""

    owner = "coco"
    targets = ("annotations.json",)

    def prepare(self, item: Item) -> CocoImage:
        labelled, (width, height) = item.labelled, item.labelled.size
        name = self.place_image(item)
        objects = []
        if self.dataset.format == "coco-polygons":
            masks = list(map(str.encode, self.traced(item, _coco_polygons)))
        else:
            masks = [
                _coco_runs(x.mask_or_box(labelled.size), height, width)
                if x.mask or labelled.recipe.has_masks
                else b"[]"
                for x in labelled.things
            ]
        for index, thing, mask in zip(labelled.indexes, labelled.things, masks, strict=True):
            left, top, right, bottom = (round(side, 2) for side in thing.box)
            annotation = {
                "category_id": index + 1,
                "bbox": [left, top, round(right - left, 2), round(bottom - top, 2)],
                "area": thing.area,
                "iscrowd": 0,
                "score": round(thing.score, 6),
                **(_CORRECTED if thing.source else {}),
            }
            objects.append((annotation, mask))
        image = {"id": item.entry.id, "file_name": name, "width": width, "height": height}
        return item, image | (_CORRECTED if labelled.corrected else {}), objects

    @contextmanager
    def collect(self, store: Store) -> Iterator[Add]:
        names: dict[Entry, str] = {}
        with spooling(store) as images, spooling(store) as for_splits:

            def add(prepared: CocoImage) -> None:
                item, image, objects = prepared
                entry, things = item.entry, item.labelled.things
                names[entry] = image["file_name"]
                images.add(entry, to_json(image))
                # Every candidate has its id, so that no threshold changes another object's.
                keys = (thing.key for thing in (*item.labelled.candidates, *things))
                numbers, lines = store.number_objects(entry, keys), []
                for thing, (annotation, segmentation) in zip(things, objects, strict=True):
                    head = to_json({"id": numbers[thing.key], "image_id": entry.id} | annotation)
                    annotations.add(*(line := (head[:-1], b',"segmentation":', segmentation, b"}")))
                    lines.append(line)
                if self.dataset.is_split and lines:
                    for_splits.add(entry, b",\n".join(map(b"".join, lines)))

            with self._file(store, "annotations.json", images) as annotations:
                yield add
            # By which an edit is read: images may have been renamed by then.
            listed = {name: (x.id, x.version, x.split) for x, name in names.items()}
            store.database.set_fact("listed", {"run": store.written.run, "images": listed})
            used = {entry.split for entry in names} if self.dataset.is_split else set()
            for split in filter(used.__contains__, SPLITS):
                with self._file(store, f"{split}.json", images, split) as own:
                    for entry, data in for_splits:
                        if entry.split == split:
                            own.add(data)

    @contextmanager
    def _file(
        self, store: Store, path: str, images: Spool, split: str | None = None
    ) -> Iterator[JsonList]:
        """Yields its list of annotations."""
        about = {"licenses": [], "categories": self.dataset.categories}
        with self.writing(store, path) as file:
            file.write(to_json(about)[:-1] + b',\n"annotations":[')
            yield JsonList(file)
            file.write(b'\n],\n"images":[')
            listed = JsonList(file)
            for entry, image in images:
                if split in (None, entry.split):
                    listed.add(image)
            info = {
                "description": f"Model-labelled by sam3-triton with {self.dataset.model}",
                "settings": self.dataset.settings,
                "images": listed.count,
            }
            file.write(b'\n],\n"info":%b}\n' % to_json(info))


def _coco_polygons(counts: str, height: int, width: int) -> str:
    pieces = polygons.from_rle(counts, height, width)
    flat = [polygons.for_rounding(piece).ravel().tolist() for piece in pieces]
    # pycocotools fails on an empty list of polygons, so an empty mask gets a point.
    return to_json(flat or [[0.0] * 6]).decode()


def _coco_runs(counts: str, height: int, width: int) -> bytes:
    # Of the characters in `counts`, JSON escapes only this one. `json` takes 4 times as long.
    escaped = counts.encode().replace(b"\\", b"\\\\")
    return b'{"size":[%d,%d],"counts":"%b"}' % (height, width, escaped)


class Yolo(Writer):
    """Ultralytics' layout: images/, labels/ and data.yaml, with boxes or polygons."""

    owner = "yolo"
    kinds = (YOLO_IMAGES, YOLO_LABELS)
    targets = ("data.yaml", "images", "labels")

    def prepare(self, item: Item) -> Entry:
        as_polygons = self.dataset.format == "yolo-seg"

        def fill(file: BinaryIO) -> None:
            found = item.labelled.found
            shapes = self.traced(item, _yolo_polygon) if as_polygons else _yolo_boxes(found)
            for index, numbers in zip(item.labelled.indexes, shapes, strict=True):
                file.write(f"{index} {numbers}\n".encode() if numbers else b"")

        # A copy, never a link: Ultralytics saves over a JPEG that it takes for damaged.
        self.copy_upright(item, YOLO_IMAGES)
        self.write(
            item, YOLO_LABELS, lambda: (".txt", fill), yolo_variant(item.labelled, as_polygons)
        )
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


def yolo_variant(labelled: Labelled | None, as_polygons: bool) -> str:
    """What a label file is made from. None is for one that must be written again."""
    digest = labelled.digest(boxes=not as_polygons, masks=as_polygons) if labelled else "?"
    return f"{POLYGONS if as_polygons else BOXES} {digest}"


def _yolo_boxes(found: Detections) -> list[str]:
    corners = (found.boxes.astype(float) / ([found.width, found.height] * 2)).clip(0, 1)
    return [_numbers([*(box[:2] + box[2:]) / 2, *box[2:] - box[:2]]) for box in corners]


def _yolo_polygon(counts: str, height: int, width: int) -> str:
    """Empty for an empty mask, which has no outline."""
    pixels = np.floor(polygons.single_from_rle(counts, height, width))
    distinct = pixels[(pixels != np.roll(pixels, 1, 0)).any(1)]
    corners = distinct if len(distinct) >= 3 else pixels  # fewer would read as a box
    return _numbers(((corners + _WITHIN_PIXEL) / (width, height)).ravel().tolist())


def _numbers(numbers: list[float]) -> str:
    return " ".join(f"{number:.6f}" for number in numbers)


class LabelStudio(Writer):
    """Tasks with predictions, and the labelling interface that matches them."""

    owner = "label-studio"
    targets = ("tasks.json", "label_config.xml")

    def __init__(self, dataset: Destination) -> None:
        super().__init__(dataset)
        for name in dataset.class_names:
            if wrong := _NOT_IN_XML.search(name):
                raise InvalidInput(
                    f"the class {name!r} holds U+{ord(wrong[0]):04X}, which label_config.xml cannot"
                )
        self._as_masks = dataset.format == "label-studio"
        self._tag = "BrushLabels" if self._as_masks else "RectangleLabels"

    def prepare(self, item: Item) -> tuple[Entry, bytes]:
        found, is_corrected = item.labelled.found, item.labelled.corrected
        folder = "images" if self.dataset.copy_images else self.dataset.folder.name
        path = posixpath.normpath(posixpath.join(folder, self.place_image(item)))
        address = _LOCAL_FILES + quote(os.fsencode(path))
        brushes = self.traced(item, _brush) if self._as_masks else [""] * len(found)
        prediction: dict[str, Any] = {
            "model_version": "corrected" if is_corrected else self.dataset.model,
            "result": [self._region(found, *numbered) for numbered in enumerate(brushes)],
        }
        if len(found):  # sorting tasks by it puts the least confident first
            prediction["score"] = round(float(found.scores.min()), 6)
        # It comes back in the export, and says which picture and labels the person was given.
        origin = f"{item.entry.picture} {self.dataset.settings}{' corrected' * is_corrected}"
        task = {"data": {"image": address, "sam3": origin}, "predictions": [prediction]}
        return item.entry, to_json(task)

    @contextmanager
    def collect(self, store: Store) -> Iterator[Add]:
        with spooling(store) as spool:
            yield lambda prepared: spool.add(*prepared)
            with self.writing(store, "tasks.json") as file:
                file.write(b"[")
                tasks = JsonList(file)
                for entry, task in spool:
                    tasks.add(task.replace(b'"sam3":', self.split_of(entry) + b'"sam3":', 1))
                file.write(b"\n]\n")
        with self.writing(store, "label_config.xml") as file:
            file.write(self._interface())

    def _region(self, found: Detections, row: int, runs: str) -> dict[str, Any]:
        if self._as_masks:
            value: dict[str, Any] = {"format": "rle", "rle": list(bytes.fromhex(runs))}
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


def _brush(counts: str, height: int, width: int) -> str:
    return bytes(brush.encode(rle.decode(counts, height, width))).hex()


class PngMasks(Writer):
    """Two pictures for each image: every pixel's class, and its object. 0 is the background."""

    owner = "png"
    kinds = (*Writer.kinds, "masks", "instances")
    targets = ("masks.json", "masks", "instances")

    def prepare(self, item: Item) -> tuple[Entry, bytes]:
        labelled, found = item.labelled, item.labelled.found
        if len(found) >= 2**16:
            raise InvalidImage(f"it has {len(found):,} objects; a PNG can number {2**16 - 1:,}")
        name = self.place_image(item)
        variant = map_variant(labelled)
        paths = {
            "mask": self.write(item, "masks", lambda: saving(_class_map(found), ".png"), variant),
            "instances": self.write(
                item, "instances", lambda: saving(_object_map(found), ".png"), variant
            ),
        }
        objects = [
            {"id": row + 1, "class_id": labelled.indexes[row] + 1, "score": round(thing.score, 6)}
            | (_CORRECTED if thing.source else {})
            for row, thing in enumerate(labelled.things)
        ]
        marks = _CORRECTED if labelled.corrected else {}
        return item.entry, to_json({"file_name": name, **paths, **marks, "objects": objects})

    @contextmanager
    def collect(self, store: Store) -> Iterator[Add]:
        with spooling(store) as spool:
            yield lambda prepared: spool.add(*prepared)
            with self.writing(store, "masks.json") as file:
                classes = to_json(self.dataset.categories)
                file.write(b'{"version":1,"classes":%b,\n"images":[' % classes)
                images = JsonList(file)
                for entry, image in spool:
                    images.add(b"{", self.split_of(entry), image[1:])
                file.write(b"\n]}\n")


def map_variant(labelled: Labelled) -> str:
    """What an image's two PNG files are made from."""
    return labelled.digest(masks=True, more=len(labelled.recipe.names) < 256)


class Overlays(Writer):
    owner = "overlays"
    kinds = ("overlays",)
    targets = ("overlays",)

    def prepare(self, item: Item) -> None:
        def make() -> tuple[str, Fill]:
            return saving(draw.draw(item.picture(), found, masks=masks, in_place=True), ".jpg")

        found, masks = item.labelled.found, item.labelled.recipe.has_masks
        variant = item.labelled.digest(True, True, (found.labels, found.scores.tobytes()))
        self.write(item, "overlays", make, variant)


def painted(found: Detections, values: Any, dtype: type) -> Any:
    """An array with each object's value in its pixels."""
    pixels: Any = np.zeros((found.height, found.width), dtype)
    for row, counts in reversed(list(enumerate(found.rles or ()))):  # the best lie on top
        mask = Spans.from_rle(counts, found.height)
        if bounds := mask.bounds:
            left, top, right, bottom = bounds
            pixels[top:bottom, left:right][mask.painted(bounds)] = values[row]
    return pixels


def _object_map(found: Detections) -> Image.Image:
    return Image.fromarray(painted(found, range(1, len(found) + 1), np.uint16))


def _class_map(found: Detections) -> Image.Image:
    count = len(found.prompt_labels)
    picture = Image.fromarray(
        painted(found, found.prompt_indexes + 1, np.uint8 if count < 256 else np.uint16)
    )
    if count < 256:  # as in Pascal VOC: numbers to a program, colours to a person
        picture.putpalette([0, 0, 0, *(part for n in range(255) for part in draw.colour(n))])
    return picture


WRITERS: dict[str, type[Writer]] = {
    "coco": Coco,
    "coco-polygons": Coco,
    "yolo": Yolo,
    "yolo-seg": Yolo,
    "label-studio": LabelStudio,
    "label-studio-boxes": LabelStudio,
    "png": PngMasks,
}
