"""A COCO file's images: our own after an edit, or another tool's."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.label.corrections.sheets import Drawn, Sheet, check_size, corners
from sam3_triton.workflows.shapes import Size, coco_key, coco_mask, coco_size, naming

_STUDIO = "Label Studio"
_OUR_FIELDS = {
    "images": {"id", "file_name", "width", "height", "corrected"},
    "annotations": {
        *("id", "image_id", "category_id", "bbox", "area", "iscrowd", "score"),
        *("segmentation", "corrected"),
    },
    "categories": {"id", "name"},
}


def read(raw: Any, source: str, line: str, names: list[str] | None = None) -> list[Sheet]:
    """`names` are the classes that a run wrote this very file with."""
    for key in _OUR_FIELDS:
        if not isinstance(raw, dict) or not isinstance(raw.get(key), list):
            raise InvalidInput(f"{source} is not a COCO data set: it has no list {key!r}")
    with naming(f"{source}: a category"):
        labels = _by_id(raw["categories"], lambda entry: str(entry["name"]))
    for number, name in enumerate(names or (), 1):  # renamed here, though the classes were not
        if name not in labels.values() and number in labels and labels[number] not in (names or ()):
            labels[number] = name
    with naming(f"{source}: an image"):
        images = _by_id(raw["images"], lambda entry: entry)
    objects = defaultdict(list)
    for number, entry in enumerate(raw["annotations"], 1):
        with naming(f"{source}: {_title(number, entry)}"):
            image = coco_key(entry["image_id"])
            if image not in images and names is None:  # in our file, it went with its image
                raise ValueError(f"its image_id {image!r} is not listed")
            objects[image].append((number, entry))
    info = raw["info"] if isinstance(raw.get("info"), dict) else {}
    settings, tool = str(info.get("settings") or ""), info.get("contributor")
    if tool == f"{_STUDIO} Converter" or (tool == _STUDIO and not objects):
        raise InvalidInput(
            f"{source} has lost what was brushed: {_STUDIO}'s COCO exports leave brushes out, or "
            "fill their holes and split their pieces. Export as JSON"
        )
    listed = None if names else list(labels.values())
    with naming(f"{source}: an image"):
        return [
            Sheet(
                str(image["file_name"]),
                partial(_objects, image, objects[key], labels, tool == _STUDIO),
                line,
                listed,
                upload=source,
                derives_boxes=names is None and not settings,
                fills_holes=names is None and not settings and tool != _STUDIO,
                confirmed=tool == _STUDIO and bool(objects[key]),
                from_browser=tool == _STUDIO,
                settings=settings,
                image=key if settings else 0,
                was_corrected=bool(image.get("corrected")) if settings else None,
            )
            for key, image in images.items()
        ]


def images_written(raw: dict[str, Any]) -> Any:
    """How many it had when a run wrote it, if it still says."""
    return raw["info"].get("images") if isinstance(raw.get("info"), dict) else None


def has_more(raw: dict[str, Any], names: list[str]) -> bool:
    """Whether it holds anything that writing it anew would lose."""
    return [entry["name"] for entry in raw["categories"]] != names or any(
        entry.keys() - fields or entry.get("iscrowd")
        for key, fields in _OUR_FIELDS.items()
        for entry in raw[key]
    )


def _title(number: int, entry: Any) -> str:
    has_id = isinstance(entry, dict) and "id" in entry
    return f"the annotation with id {entry['id']!r:.40}" if has_id else f"annotation {number}"


def _by_id(entries: list[Any], value: Any) -> dict[int | str, Any]:
    known = {}
    for entry in entries:
        if (key := coco_key(entry["id"])) in known:
            raise ValueError(f"the id {key!r} is used twice")
        known[key] = value(entry)
    return known


def _objects(
    image: dict[str, Any],
    entries: list[tuple[int, Any]],
    labels: dict[Any, str],
    is_studios: bool,
    size: Size,
) -> list[Drawn]:
    stated = coco_size(image.get("width"), image.get("height"))
    # Of a rotated photograph, Label Studio gives the stored size, and stretches polygons to it.
    is_stretched = is_studios and stated != size and stated == size[::-1]
    check_size(None if is_stretched else stated, size)
    drawn = []
    for number, entry in entries:
        with naming(_title(number, entry)):
            if (category := coco_key(entry["category_id"])) not in labels:
                raise ValueError(f"its category_id {category!r} is not listed")
            shape, given = entry.get("segmentation"), entry.get("bbox") or [None]
            if is_stretched and shape:
                shape = [(np.reshape(one, (-1, 2)) * size / stated).ravel() for one in shape]
                given = [None]
            box = None if None in given else corners(*map(float, given))
            if (mask := coco_mask(shape, size)) is None and box is None:
                raise ValueError("it has neither a bbox nor a segmentation")
            drawn.append(Drawn(labels[category], box, mask, traced=isinstance(shape, list)))
    return drawn
