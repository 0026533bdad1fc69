"""The annotations in Label Studio's JSON export."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from sam3_triton.errors import InvalidInput
from sam3_triton.masks import brush, rle
from sam3_triton.workflows.label.corrections import sheets
from sam3_triton.workflows.label.corrections.sheets import Drawn, Sheet
from sam3_triton.workflows.label.sources import SUFFIXES
from sam3_triton.workflows.shapes import Size, coco_size, naming

LINE = "label-studio"  # how its sheets' lines begin
# By a value's keys: a smart click's mask lies in a result of the click's own type too.
_SHAPES = {"brush": "rle", "polygon": "points", "ellipse": "radiusX", "rectangle": "height"}
_LABELLED = ("labels", *(f"{shape}labels" for shape in _SHAPES))
_UNREAD_SHAPES = {"bitmask", "vector"}


def read(tasks: list[Any], source: str) -> list[Sheet]:
    """One sheet for each annotation that was submitted. Drafts and predictions do not count."""
    found = []
    used: dict[str, list[str]] = defaultdict(list)  # by project. Its sheets share the growing list
    for number, task in enumerate(tasks, 1):
        if not isinstance(task, dict) or not isinstance(task.get("data"), dict):
            raise InvalidInput(
                f"{source} is a list, but not of Label Studio's tasks: export as JSON, not "
                "JSON-MIN. COCO needs its images and categories too"
            )
        with naming(f"{source}: task {task.get('id', number)}"):
            done = [x for x in task.get("annotations") or () if not x.get("was_cancelled")]
            picture, settings, *flags = [*str(task["data"].get("sam3") or "").split(), "", ""]
            labels = used[str(task.get("project"))]
            labels += sorted(_labels_used(task).difference(labels))
            for annotation in [x for x in done if x.get("ground_truth")] or done:
                place = (task.get("project"), task.get("id"), annotation.get("id"))
                sheet = Sheet(
                    _address(task["data"]),
                    partial(_objects, annotation["result"]),
                    f"{LINE} {place}",
                    labels,
                    only_used=True,
                    upload=f"{task.get('project')} {settings}",
                    masks_only=not any("rectangle" in x["type"] for x in annotation["result"]),
                    confirmed=True,
                    saved=sheets.seconds(annotation.get("updated_at")),
                    from_browser=True,
                    settings=settings,
                    picture=picture,
                    was_corrected="corrected" in flags if settings else None,
                )
                found.append(sheet)
    if not found:
        raise InvalidInput(f"{source} has no annotation: submit some tasks, and export them again")
    return found


def _labels_used(task: dict[str, Any]) -> set[str]:
    """An export has no labelling configuration, so only these are known to be in it."""
    works = [x for key in ("annotations", "drafts", "predictions") for x in task.get(key) or ()]
    works += [work.get("prediction") for work in works if isinstance(work, dict)]
    results = (x for work in works if isinstance(work, dict) for x in work.get("result") or ())
    return {
        name
        for result in results
        if isinstance(result, dict) and isinstance(result.get("value"), dict)
        if result.get("type") in _LABELLED and result["value"].keys() & _SHAPES.values()
        for name in _labels(result)
    }


def _address(data: dict[str, Any]) -> str:
    texts = [value for value in (data.get("image"), *data.values()) if isinstance(value, str)]
    pictures = (text for text in texts if any(suffix in text.lower() for suffix in SUFFIXES))
    if not (address := next(pictures, data.get("image"))):
        raise ValueError("its data names no image")
    return str(address)


def _objects(results: list[Any], size: Size) -> list[Drawn]:
    regions = defaultdict(list)  # where shape and label are separate controls, they share an id
    for number, result in enumerate(results):
        regions[result.get("id", number)].append(result)
    drawn = []
    for key, parts in regions.items():
        with naming(f"the region {key}"):
            for kind in {part["type"].removesuffix("labels") for part in parts} & _UNREAD_SHAPES:
                raise ValueError(f"a {kind} is not read; use a brush, a polygon or a rectangle")
            shapes = (
                (kind, x) for kind, mark in _SHAPES.items() for x in parts if mark in x["value"]
            )
            if not (first := next(shapes, None)):
                continue
            own = [x for x in parts if x["type"] in (f"{first[0]}labels", "labels")] or parts
            if not (names := [name for part in own for name in _labels(part)]):
                raise ValueError("it has no label")
            shape = _shape(*first, size)
            drawn += [shape._replace(label=name) for name in dict.fromkeys(names)]
    return drawn


def _labels(result: dict[str, Any]) -> list[str]:
    kind = result["type"]
    return list(map(str, result["value"].get(kind) or ())) if kind.endswith("labels") else []


def _shape(kind: str, result: dict[str, Any], size: Size) -> Drawn:
    sheets.check_size(coco_size(result.get("original_width"), result.get("original_height")), size)
    value, scale = result["value"], np.divide(size, 100)
    if kind == "brush":
        return Drawn("", None, rle.encode(brush.decode(value["rle"], size[1], size[0], 2**30)))
    if kind == "polygon":
        return sheets.polygons("", [np.reshape(value["points"], (-1, 2)) * scale], size)
    origin, degrees = scale * (value["x"], value["y"]), float(value.get("rotation") or 0)
    if kind == "ellipse":
        return sheets.ellipse(
            "", origin, scale * (value["radiusX"], value["radiusY"]), degrees, size
        )
    box = sheets.corners(*origin.tolist(), *(scale * (value["width"], value["height"])).tolist())
    return sheets.rectangle("", box, degrees, origin, size)
