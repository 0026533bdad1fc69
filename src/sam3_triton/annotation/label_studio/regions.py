"""Label Studio's regions, in percent of the picture: ours as answers, and its own as hints."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sam3_triton.annotation import objects
from sam3_triton.annotation.label_studio.config import Label, Output
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput
from sam3_triton.hints import Hint, Point
from sam3_triton.masks import brush
from sam3_triton.prompts import Box

Result = dict[str, Any]


def results(
    found: Detections, row: int, output: Output, label: Label, item: int | None
) -> list[Result]:
    """One region. Where its labels have a tag of their own, it is two results with one id."""
    value = _value(found, row, output.shape)
    region = {
        "id": secrets.token_hex(5),  # a suggestion would replace a region of the same id
        "from_name": output.name,
        "to_name": output.image,
        "original_width": found.width,
        "original_height": found.height,
        "image_rotation": 0,
        "score": round(float(found.scores[row]), 6),
        **({} if item is None else {"item_index": item}),
    }
    if output.labels_name == output.name:
        kind = f"{output.shape}labels"
        return [region | {"type": kind, "value": value | {kind: [label.stored]}}]
    named = {"from_name": output.labels_name, "value": value | {"labels": [label.stored]}}
    return [region | {"type": output.shape, "value": value}, region | {"type": "labels"} | named]


def _value(found: Detections, row: int, shape: str) -> Result:
    if shape == "brush":
        # `found.mask` lies in columns, and turning a whole picture takes six times as long.
        pixels, (left, top, right, bottom) = objects.cropped(found, row)
        mask = np.zeros((found.height, found.width), bool)
        mask[top:bottom, left:right] = pixels
        return {"format": "rle", "rle": brush.encode(mask)}
    size = np.array([found.width, found.height])
    if shape == "polygon":
        points = objects.outline(found, row) * 100 / size
        return {"points": points.clip(0, 100).round(4).tolist(), "closed": True}
    start, end = (found.boxes[row].reshape(2, 2) / size * 100).clip(0, 100).round(4)
    (x, y), (width, height) = start.tolist(), (end - start).round(4).tolist()
    return {"x": x, "y": y, "width": width, "height": height, "rotation": 0}


@dataclass(frozen=True)
class Marks:
    """What an annotator has drawn with a smart tool, and not yet accepted an answer to."""

    image: str
    item: int | None
    size: tuple[int, int]  # as the browser shows the picture
    label: str | None
    tools: frozenset[str]  # the names of their tags
    objects: list[list[Hint]]

    @classmethod
    def read(cls, drawn: Any) -> "Marks":
        try:
            # Marks on other pictures of the task come along. The newest one is meant.
            place = drawn[-1].get("to_name"), drawn[-1].get("item_index")
            drawn = [x for x in drawn if (x.get("to_name"), x.get("item_index")) == place]
            width, height = (int(drawn[-1][f"original_{side}"]) for side in ("width", "height"))
            shapes = [x for x in drawn if x["type"].startswith(("keypoint", "rectangle"))]
            names = [name for x in drawn if x["type"].endswith("labels") for name in _labels(x)]
            hints = [_hint(x, width, height) for x in shapes]
            tools = frozenset(str(x.get("from_name")) for x in shapes)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise InvalidInput(f"its smart regions cannot be read: {error!r:.100}") from None
        if not hints:
            raise InvalidInput("only the smart keypoint and the smart rectangle get an answer")
        label = str(names[-1]) if names else None
        return cls(*place, (width, height), label, tools, _objects(list(dict.fromkeys(hints))))


def _labels(result: Result) -> list[str]:
    return result["value"].get(result["type"]) or []


def _hint(result: Result, width: int, height: int) -> Hint:
    value = result["value"]
    x, y = float(value["x"]) * width / 100, float(value["y"]) * height / 100
    if result["type"].startswith("keypoint"):
        # 100% lies just outside, and a fraction within the first pixel would be refused.
        x, y = min(max(x, 0), width - 1), min(max(y, 0), height - 1)
        x, y = (0, 0) if max(x, y) <= 1 else (x, y)
        return Point(x, y, result.get("is_positive") not in (False, "false"))
    across, down = float(value["width"]) * width / 100, float(value["height"]) * height / 100
    turn = math.radians(value.get("rotation") or 0)  # about its first corner
    axes = np.array([[math.cos(turn), math.sin(turn)], [-math.sin(turn), math.cos(turn)]])
    corners = np.array([[0, 0], [across, 0], [0, down], [across, down]]) @ axes + (x, y)
    return Box(*corners.min(0), *np.ptp(corners, axis=0))


def _objects(hints: Sequence[Hint]) -> list[list[Hint]]:
    """Each box is an object, with the clicks nearest to it. Clicks alone are one object."""
    boxes = [hint for hint in hints if isinstance(hint, Box)]
    groups: list[list[Hint]] = [[box] for box in boxes] or [[]]
    for click in hints:
        if isinstance(click, Point):
            gaps = [math.hypot(b.x + b.w / 2 - click.x, b.y + b.h / 2 - click.y) for b in boxes]
            groups[int(np.argmin(gaps or [0]))].append(click)
    return groups
