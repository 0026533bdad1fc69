"""What is on screen, as files at the picture's full size."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import IO

from sam3_triton import draw, images
from sam3_triton.app.answers import Shown
from sam3_triton.app.pictures import Picture
from sam3_triton.cutouts import cut_out, safe_stem, write_zip
from sam3_triton.limits import Limits
from sam3_triton.masks import rle


@dataclass(frozen=True)
class Attachment:
    ending: str
    media_type: str
    write: Callable[[IO[bytes], Picture, Shown, Limits], None]

    def file_name(self, picture: Picture) -> str:
        return f"{safe_stem(PurePosixPath(picture.name).stem)}-{self.ending}"


def _write_picture(file: IO[bytes], picture: Picture, shown: Shown, limits: Limits) -> None:
    semantic = shown.view == "semantic"
    drawn = draw.draw(
        images.load(picture.data, limits),
        replace(shown.found, semantic_rles=shown.regions()) if semantic else shown.found,
        masks=shown.view == "masks",
        boxes=not semantic,
        semantic=semantic,
    )
    drawn.save(file, "PNG", compress_level=1)


def _write_coco(file: IO[bytes], picture: Picture, shown: Shown, limits: Limits) -> None:
    found = shown.found
    annotations = []
    for row, counts in enumerate(found.rles or ()):
        x1, y1, x2, y2 = found.boxes[row].tolist()
        annotations.append(
            {
                "id": row + 1,
                "image_id": 1,
                "category_id": int(found.prompt_indexes[row]) + 1,
                "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
                "area": rle.area(counts),
                "segmentation": {"size": [found.height, found.width], "counts": counts},
                "iscrowd": 0,
                "score": round(float(found.scores[row]), 5),
            }
        )
    image = {"id": 1, "file_name": picture.name, "width": found.width, "height": found.height}
    coco = {
        "info": {"description": "Predicted by SAM 3, through sam3-triton"},
        "images": [image],
        "categories": [{"id": n, "name": name} for n, name in enumerate(found.prompt_labels, 1)],
        "annotations": annotations,
    }
    file.write(json.dumps(coco).encode())


def _write_cutouts(file: IO[bytes], picture: Picture, shown: Shown, limits: Limits) -> None:
    """One transparent PNG for each object, numbered as in the table."""
    image, found = images.load_with_alpha(picture.data, limits), shown.found
    write_zip(file, found.labels, (cut_out(counts, image) for counts in found.rles or ()))


DOWNLOADS = {
    "picture": Attachment("segmented.png", "image/png", _write_picture),
    "coco": Attachment("coco.json", "application/json", _write_coco),
    "cutouts": Attachment("cutouts.zip", "application/zip", _write_cutouts),
}
