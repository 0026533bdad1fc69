"""Count how many objects of a 4 x 4 mosaic of the test scenes come back exactly once.

python scripts/measure_tiles.py [TILE ...]
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from sam3_triton import Detections, images, local
from sam3_triton.masks import rle
from sam3_triton.masks.spans import Spans
from sam3_triton.workflows.tiles import segment_tiled, tile_rects

SCENES = Path(__file__).parents[1] / "tests" / "scenes"
SHAPES = ["circle", "square", "triangle", "ring"]


@dataclass
class Tally:
    objects: int
    once: int
    on_seams: int  # objects that the edge of some tile runs through
    once_on_seams: int
    extra: int  # detections beyond one for each object
    mask_iou: float  # the mean, over those found once


def mosaic(cell: tuple[int, int] = (640, 480)) -> tuple[Image.Image, list[tuple[str, str]]]:
    """The picture, and each object's shape and run-length mask."""
    truth = json.loads((SCENES / "truth.json").read_text())
    names = {category["id"]: category["name"] for category in truth["categories"]}
    picture = Image.new("RGB", (4 * cell[0], 4 * cell[1]))
    objects = []
    for place in range(16):
        scene = truth["images"][place % len(truth["images"])]
        corner = (place % 4 * cell[0], place // 4 * cell[1])
        picture.paste(images.load(SCENES / scene["file_name"]).resize(cell), corner)
        for note in (note for note in truth["annotations"] if note["image_id"] == scene["id"]):
            drawn = rle.decode(note["segmentation"]["counts"], scene["height"], scene["width"])
            resized = np.asarray(Image.fromarray(drawn).resize(cell))
            mask = Spans.from_rle(rle.encode(resized), cell[1]).moved(*corner)
            objects.append((names[note["category_id"]], mask.to_rle(picture.height, picture.width)))
    return picture, objects


def tally(found: Detections, objects: list[tuple[str, str]], tile: int) -> Tally:
    """Once: one detection lies on the object, with its label and a mask IoU of 0.5 or more."""
    size = [found.height, found.width]
    got = [{"size": size, "counts": counts} for counts in found.rles or ()]
    wanted = [{"size": size, "counts": counts} for _, counts in objects]
    iou, inside = (
        np.reshape(coco_mask.iou(got, wanted, [crowd] * len(wanted)), (len(got), len(wanted)))
        for crowd in (0, 1)  # against a crowd, it is the share of the detection that lies inside
    )
    right = (iou >= 0.5) & (np.array(found.labels, str)[:, None] == [name for name, _ in objects])
    once = right.any(0) & ((right | (inside >= 0.5)).sum(0) == 1)

    boxes = coco_mask.toBbox(wanted)[:, None]
    low, high = boxes[..., :2], boxes[..., :2] + boxes[..., 2:]
    rects = np.array(tile_rects(found.width, found.height, tile))
    touched = ((low < rects[:, 2:]) & (high > rects[:, :2])).all(-1)
    held = ((low >= rects[:, :2]) & (high <= rects[:, 2:])).all(-1)
    on_seams = (touched & ~held).any(1)
    return Tally(
        objects=len(objects),
        once=int(once.sum()),
        on_seams=int(on_seams.sum()),
        once_on_seams=int((once & on_seams).sum()),
        extra=len(found) - int(right.any(0).sum()),
        mask_iou=round(float(iou.max(0)[once].mean()), 3) if once.any() else 0.0,
    )


if __name__ == "__main__":
    model = local.load("demo", device="cpu")
    picture, objects = mosaic()
    for tile in [int(word) for word in sys.argv[1:]] or (2560, 1024, 800, 640, 512, 400):
        found = segment_tiled(model, picture, SHAPES, tile)
        print(f"tile {tile} ({len(tile_rects(*picture.size, tile))}):", tally(found, objects, tile))
