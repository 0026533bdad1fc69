"""Reading COCO files as tools really write them, and checking them before pycocotools' C does."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.classes.tree import tidy
from sam3_triton.workflows.evaluate.dataset import ANY_SIZE, Annotation, Dataset, Key, ScoredImage
from sam3_triton.workflows.shapes import (
    coco_key,
    coco_mask,
    coco_size,
    mask_box,
    naming,
    upright_box,
)

_NAME_FIELDS = ("file_name", "filename", "path", "coco_url")


def read_coco(path: Path, truth: Dataset | None = None) -> Dataset:
    """The truth or, given that, predictions: with scores, and perhaps only a list of results."""
    raw = _read_json(path)
    if truth is not None and isinstance(raw, list):
        images, labels, entries = truth.images, truth.labels, raw
    else:
        for key in ("images", "categories", "annotations"):
            if not isinstance(raw, dict) or not isinstance(raw.get(key), list):
                raise InvalidInput(f"{path} is not a COCO data set: it has no list {key!r}")
        images, labels = _images(raw["images"], path), _labels(raw["categories"], path)
        entries = raw["annotations"]
    for number, entry in enumerate(entries, 1):
        with naming(f"{path}: annotation {number}"):
            image, mask = images[_listed(entry, "image_id", images)], entry.get("segmentation")
            if image.size is None and isinstance(mask, dict) and mask.get("size"):
                image.size = coco_size(*reversed(mask["size"]))
    return Dataset(images, labels, _objects(entries, images, labels, path, truth is not None))


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # from bytes, it tells UTF-8 from UTF-16
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{path}, line {line}: this is not UTF-8; save it as that") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not JSON: {error}") from None


def _field(entry: dict[str, Any], *keys: str) -> Any:
    """The first of `keys` that has a value. Null is the same as absent."""
    for key in keys:
        if entry.get(key) not in (None, ""):
            return entry[key]
    raise KeyError(keys[0])


def _new_key(entry: dict[str, Any], known: Mapping[Key, object]) -> Key:
    if (key := coco_key(_field(entry, "id"))) in known:
        raise ValueError(f"the id {key!r} is used twice")
    return key


def _listed(entry: dict[str, Any], name: str, known: Mapping[Key, object]) -> Key:
    if entry.get(name) is None and len(known) == 1:
        return next(iter(known))
    if (key := coco_key(_field(entry, name))) not in known:
        raise ValueError(f"its {name} {key!r} is not listed")
    return key


def _images(entries: list[Any], path: Path) -> dict[Key, ScoredImage]:
    images: dict[Key, ScoredImage] = {}
    for number, entry in enumerate(entries, 1):
        with naming(f"{path}: image {number}"):
            size = coco_size(entry.get("width"), entry.get("height"))
            images[_new_key(entry, images)] = ScoredImage(str(_field(entry, *_NAME_FIELDS)), size)
    return images


def _labels(entries: list[Any], path: Path) -> dict[Key, str]:
    labels: dict[Key, str] = {}
    for number, entry in enumerate(entries, 1):
        with naming(f"{path}: category {number}"):
            labels[_new_key(entry, labels)] = tidy(str(_field(entry, "name")))
    return labels


def _objects(
    entries: list[Any],
    images: dict[Key, ScoredImage],
    labels: dict[Key, str],
    path: Path,
    scored: bool,
) -> Iterator[Annotation]:
    largest = 0.0
    for number, entry in enumerate(entries, 1):
        with naming(f"{path}: annotation {number}"):
            image = _listed(entry, "image_id", images)
            size = images[image].size or ANY_SIZE
            counts = coco_mask(entry.get("segmentation"), size)
            given = entry.get("bbox") or []
            if counts is not None and (None in given or not any(given)):
                box = mask_box(counts, size)
            else:
                box = [math.nan if n is None else float(n) for n in _field(entry, "bbox")]
            score = float(_field(entry, "score")) if scored else 1.0
            if len(box) != 4 or not all(map(math.isfinite, [*box, score])):
                raise ValueError("its bbox must be 4 finite numbers, and its score finite")
            label = labels[_listed(entry, "category_id", labels)]
            crowd = _is_crowd(entry.get("iscrowd") or 0)
        largest = max(largest, *box)
        yield Annotation(image, label, upright_box(*box), counts, score, crowd)
    if 0 < largest <= 1:
        raise InvalidInput(f"{path}: no bbox has a number above 1; give pixels, not fractions")


def _is_crowd(value: Any) -> bool:
    if (word := str(coco_key(value)).lower()) not in ("0", "1", "false", "true"):
        raise ValueError(f"its iscrowd is {value!r}; it must be 0 or 1")
    return word in ("1", "true")
