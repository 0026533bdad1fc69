"""An answer as the body that a form asked for: JSON, a drawn picture or a zip file."""

import io
import json
from collections.abc import Iterator

import numpy as np
from PIL import Image

from sam3_triton import cutouts, draw, images
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput
from sam3_triton.limits import Limits
from sam3_triton.masks import rle
from sam3_triton.server.http.schema import Form

MEDIA_TYPES = {
    "json": "application/json",
    "png": "image/png",
    "jpeg": "image/jpeg",
    "cutouts": "application/zip",
    "masks": "application/zip",
}
_LONGEST_JPEG_SIDE = 65_500  # that libjpeg writes
_ZIPPED_PIXELS = {"cutouts": 250_000_000, "masks": 2_500_000_000}  # it is made in memory


def check(asked: Form) -> None:
    if asked.blur and asked.format not in ("png", "jpeg"):
        raise InvalidInput("blur needs a picture to blur: add format=png or format=jpeg")
    if asked.format in _ZIPPED_PIXELS and not asked.masks:
        raise InvalidInput(f"format={asked.format} needs masks: leave out masks=false")
    if asked.image_id and asked.format not in ("json", "masks"):
        raise InvalidInput(
            f"format={asked.format} needs the image itself: an image_id keeps no pixels"
        )


def body(image: bytes, found: Detections, asked: Form, limits: Limits) -> str | bytes:
    if asked.format == "json":
        return _json(found, asked)
    file = io.BytesIO()
    if asked.format in _ZIPPED_PIXELS:
        cutouts.write_zip(file, found.labels, _pieces(image, found, asked.format, limits))
        return file.getvalue()
    if asked.format == "jpeg" and max(found.width, found.height) > _LONGEST_JPEG_SIDE:
        raise InvalidInput(f"a JPEG's side is at most {_LONGEST_JPEG_SIDE:,} pixels; ask for png")
    picture = images.decode(image, limits)
    if asked.blur:
        drawn = draw.blur(picture, found)
    else:
        drawn = draw.draw(picture, found, masks=asked.masks, semantic=True)
    drawn.save(file, asked.format, quality=90, compress_level=1)
    return file.getvalue()


def _pieces(image: bytes, found: Detections, kind: str, limits: Limits) -> Iterator[Image.Image]:
    size, masks = (found.width, found.height), found.rles or []
    pixels = len(masks) * found.width * found.height
    if kind == "cutouts" and masks:
        boxes = rle.bounds([counts.encode() for counts in masks], found.height, found.width)
        pixels = int((boxes[:, 2:] - boxes[:, :2]).astype(np.int64).prod(1).sum())
    if pixels > _ZIPPED_PIXELS[kind]:
        raise InvalidInput(
            f"the {len(masks)} {kind} have {pixels:,} pixels; the limit is "
            f"{_ZIPPED_PIXELS[kind]:,}. Ask for fewer objects, or for JSON"
        )
    if kind == "masks":
        return (cutouts.mask_picture(counts, size) for counts in masks)
    source = images.load_with_alpha(image, limits)
    return (cutouts.cut_out(counts, source) for counts in masks)


def _json(found: Detections, asked: Form) -> str:
    result = found.to_dict()
    if found.image_id:
        result["image_id"] = found.image_id
    if asked.polygons:
        from sam3_triton.masks.polygons import from_rle

        for entry in (*result["detections"], *result.get("semantic", ())):
            pieces = from_rle(entry["mask"]["counts"], found.height, found.width)
            entry["polygons"] = [piece.astype(float).round(2).ravel().tolist() for piece in pieces]
        for entry in () if asked.masks else result["detections"]:
            del entry["mask"]
    return json.dumps(result)
