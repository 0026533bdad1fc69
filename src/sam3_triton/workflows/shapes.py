"""Ids, boxes and masks as COCO and YOLO files hold them, checked before pycocotools sees them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from pycocotools import mask as coco

from sam3_triton.errors import InvalidInput
from sam3_triton.masks import rle

Size = tuple[int, int]  # width, height


def mask_box(counts: str, size: Size) -> list[float]:
    return coco.toBbox({"size": size[::-1], "counts": counts}).tolist()


def upright_box(x: float, y: float, w: float, h: float) -> list[float]:
    """Tools give a box that was dragged backwards a negative width or height."""
    return [min(x, x + w), min(y, y + h), abs(w), abs(h)]


@contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InvalidInput(f"{place} has no {error}") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise InvalidInput(f"{place}: {error}") from None


def coco_key(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    whole = re.fullmatch(r"(0|-?[1-9]\d*)(\.0)?", text := str(value).strip())
    return int(whole[1]) if whole else text


def coco_size(width: Any, height: Any) -> Size | None:
    size = int(float(width or 0)), int(float(height or 0))
    if size[0] * size[1] >= 2**32:
        raise ValueError(f"{size[0]} x {size[1]} is not a usable size")
    return size if min(size) > 0 else None


def coco_mask(segmentation: Any, size: Size) -> str | None:
    width, height = size
    if isinstance(segmentation, dict):
        if not (counts := segmentation.get("counts")):
            return None
        runs = rle.decompress(counts) if isinstance(counts, str) else np.array(counts, np.int64)
        fits = coco_size(*reversed(segmentation.get("size") or (height, width))) == size
        if (
            not fits
            or runs.min() < 0
            or runs.max() > width * height
            or runs.sum() != width * height
        ):
            raise ValueError(f"its mask does not fit its {width} x {height} image")
        return counts if isinstance(counts, str) else rle.compress(runs)
    if not (shapes := [shape for shape in segmentation or () if shape is not None]):
        return None
    if np.size(shapes[0]) in (1, 2) and len({np.size(shape) for shape in shapes}) == 1:
        shapes = [shapes]  # one outline, as numbers or as points
    corners = (np.array(shape, float).reshape(-1, 2) for shape in shapes if np.size(shape) >= 6)
    if not (outlines := [outline.ravel() for outline in corners]):
        return None
    if not all((np.abs(outline) <= 4 * max(size)).all() for outline in outlines):
        raise ValueError(f"its polygon lies far outside its {width} x {height} image")
    parts = coco.frPyObjects([outline.tolist() for outline in outlines], height, width)
    return coco.merge(parts)["counts"].decode()


def yolo_shape(numbers: list[float], size: Size) -> tuple[list[float], str | None]:
    if len(numbers) < 4:
        raise ValueError("expected a class, and then a box or a polygon")
    # An odd number at the end is a confidence.
    points = np.reshape(numbers[: len(numbers) // 2 * 2], (-1, 2))
    if not (np.abs(points) <= 2).all():
        raise ValueError("coordinates must be fractions of the image's size, from 0 to 1")
    if len(points) == 2:
        centre, extent = points * size
        return upright_box(*(centre - extent / 2).tolist(), *extent.tolist()), None
    counts = filled(points * size, size)
    return mask_box(counts, size), counts


def filled(corners: NDArray[np.float64], size: Size) -> str:
    """The polygon with its edge, through the pixels that hold its corners, as YOLO trains on it."""
    pixels = corners.astype(np.int64).clip(0, np.subtract(size, 1))
    origin = pixels.min(0)
    crop = Image.new("1", tuple((pixels.max(0) - origin + 1).tolist()))
    ImageDraw.Draw(crop).polygon((pixels - origin).ravel().tolist(), fill=1)
    ImageDraw.Draw(crop).line(np.r_[pixels - origin, pixels[:1] - origin].ravel().tolist(), fill=1)
    x, y = np.nonzero(np.diff(np.asarray(crop).T, prepend=False, append=False))
    return rle.from_changes((x + origin[0]) * size[1] + y + origin[1], size[0] * size[1])
