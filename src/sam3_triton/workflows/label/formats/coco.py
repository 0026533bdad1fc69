"""COCO's instance format, with masks as run lengths or polygons."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sam3_triton.masks import polygons
from sam3_triton.workflows.label.formats.base import (
    Add,
    Destination,
    Item,
    JsonList,
    Writer,
    to_json,
)
from sam3_triton.workflows.label.formats.pictures import place_image
from sam3_triton.workflows.label.store import Entry, Store

Prepared = tuple[Entry, dict[str, Any], list[tuple[dict[str, Any], bytes]]]  # objects, with masks


class Coco(Writer):
    owner = "coco"

    def __init__(self, dataset: Destination, as_polygons: bool) -> None:
        super().__init__(dataset)
        self._as_polygons = as_polygons
        self.targets = ("annotations.json", *["images"] * dataset.copy_images)

    def prepare(self, item: Item) -> Prepared:
        found = item.labelled.found
        name = place_image(self, item)
        objects = []
        for row, counts in enumerate(found.rles or ()):
            left, top, right, bottom = (round(side, 2) for side in found.boxes[row].tolist())
            annotation = {
                "category_id": int(found.prompt_indexes[row]) + 1,
                "bbox": [left, top, round(right - left, 2), round(bottom - top, 2)],
                "area": item.labelled.areas[row],
                "iscrowd": 0,
                "score": round(float(found.scores[row]), 6),
            }
            objects.append((annotation, self._segmentation(counts, found.height, found.width)))
        size = {"width": found.width, "height": found.height}
        return item.entry, {"id": item.entry.id, "file_name": name, **size}, objects

    @contextmanager
    def collect(self, store: Store) -> Iterator[Add]:
        info = {"description": f"Model-labelled by sam3-triton with {self.dataset.model}"}
        categories = [{"id": n, "name": name} for n, name in enumerate(self.dataset.class_names, 1)]
        with (
            self.writing(store, "annotations.json") as file,
            tempfile.TemporaryFile(dir=store.database.folder) as spool,
        ):
            annotations, images = JsonList(file), JsonList(spool)

            def add(prepared: Prepared) -> None:
                entry, image, objects = prepared
                images.add(to_json(image))
                first = store.number_objects(entry, len(objects))
                for number, (annotation, segmentation) in enumerate(objects, first):
                    ids = {"id": number, "image_id": entry.id}
                    head = to_json(ids | annotation)[:-1]
                    annotations.add(head, b',"segmentation":', segmentation, b"}")

            head = to_json({"info": info, "licenses": [], "categories": categories})[:-1]
            file.write(head + b',\n"annotations":[')
            yield add
            file.write(b'\n],\n"images":[')
            spool.seek(0)
            shutil.copyfileobj(spool, file)
            file.write(b"\n]}\n")

    def _segmentation(self, counts: str, height: int, width: int) -> bytes:
        if self._as_polygons:
            # pycocotools fails on an empty list of polygons, so an empty mask gets a point.
            pieces = polygons.from_rle(counts, height, width)
            flat = [polygons.for_rounding(piece).ravel().tolist() for piece in pieces]
            return to_json(flat or [[0.0] * 6])
        # Of the characters in `counts`, JSON escapes only this one. `json` takes 4 times as long.
        escaped = counts.encode().replace(b"\\", b"\\\\")
        return b'{"size":[%d,%d],"counts":"%b"}' % (height, width, escaped)
