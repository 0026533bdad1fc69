"""The plain form, for stock Triton clients: a tensor for each field of a request and its answer.

Every tensor has a leading axis of 1, which `dims` leaves out, as Triton's configs do.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

import numpy as np

from sam3_triton.contract import DETECT, MAX_CLICKS, PIPELINE, TASKS, TRACKER, TensorSpec
from sam3_triton.detections import COLUMNS, Detections
from sam3_triton.errors import InvalidInput, Unsupported
from sam3_triton.exemplars import Exemplar
from sam3_triton.hints import Hint, Hints, Point, as_corrections
from sam3_triton.limits import Limits
from sam3_triton.masks import rle
from sam3_triton.prompts import Box, Prompt, as_prompts
from sam3_triton.protocol.kserve import Arrays
from sam3_triton.request import BY_HAND, Request, Seed, options_of, request_type

_TYPES = {bool: "bool", int: "int32", float: "float32"}
_OF_ALL_TASKS = (
    TensorSpec("image", "uint8", ("bytes",), optional=True),
    TensorSpec("image_id", "object", (1,), optional=True),
    TensorSpec("image_shape", "int32", ("two_or_none",), optional=True),
    TensorSpec("task", "object", (1,), optional=True),
)
_OF_FRAMES = ("image", "image_shape")
_PROMPTS = (
    TensorSpec("prompts", "object", ("prompts",), optional=True),
    TensorSpec("prompt_boxes", "float32", ("boxes", 4), optional=True),
    TensorSpec("prompt_box_labels", "int32", ("boxes",), optional=True),
    TensorSpec("prompt_box_indexes", "int32", ("boxes",), optional=True),
    TensorSpec("prompt_exemplars", "object", ("prompts",), optional=True),
    TensorSpec("conf", "float32", ("one_or_prompts",), optional=True),  # in place of the option
)
_OBJECTS = (
    TensorSpec("object_points", "float32", ("points", 2), optional=True),
    TensorSpec("object_point_labels", "int32", ("points",), optional=True),
    TensorSpec("object_point_indexes", "int32", ("points",), optional=True),
    TensorSpec("object_boxes", "float32", ("boxes", 4), optional=True),
    TensorSpec("object_box_indexes", "int32", ("boxes",), optional=True),
)
_SEEDS = (
    TensorSpec("seed_masks", "object", ("seeds",), optional=True),
    TensorSpec("seed_ids", "int32", ("seeds",), optional=True),
    TensorSpec("seed_prompt_indexes", "int32", ("seeds",), optional=True),
    TensorSpec("seed_scores", "float32", ("seeds",), optional=True),
)


def outputs(model: str = PIPELINE) -> list[TensorSpec]:
    own = [x for x in COLUMNS.values() if model == TRACKER or not x.tracked]
    columns = (TensorSpec(x.tensor, x.kind if x.is_array else "object", x.dims) for x in own)
    return [TensorSpec("image_size", "int32", (2,)), *columns]


def inputs(model: str = PIPELINE) -> list[TensorSpec]:
    """Of every task of that Triton model, so that one which lacks a task can say so itself."""
    found = {x.name: x for x in _OF_ALL_TASKS if model == PIPELINE or x.name in _OF_FRAMES}
    for kind in (request_type(name) for name, task in TASKS.items() if task.model == model):
        for item in fields(kind):
            found |= {x.name: x for x in _READERS[item.name][0]} if item.name in _READERS else {}
        for x in options_of(kind).values():
            found.setdefault(x.tensor, TensorSpec(x.tensor, _TYPES[x.kind], (1,), optional=True))
    return list(found.values())


def decode_request(
    tensors: Mapping[str, Any], limits: Limits = Limits(), task: str = DETECT
) -> Request:
    """Read what any client sent. `image` may be a torch tensor on the GPU."""
    if not tensors.keys() & {"image", "image_id"}:
        raise InvalidInput("the request has no input named image, or image_id")
    for name, tensor in tensors.items():
        if tensor.shape[0] != 1:
            raise InvalidInput(
                f"{name} has a leading axis of {tensor.shape[0]}; it must be 1 "
                "(send one request for each image; the server batches them)"
            )
    given = {name: tensor[0] for name, tensor in tensors.items()}
    task = given.pop("task", [task.encode()])[0].decode(errors="replace")
    if task not in TASKS:
        raise Unsupported(f"task is {task[:40]!r}; this server knows {', '.join(TASKS)}")
    data, shape = given.pop("image", np.empty(0, np.uint8)), given.pop("image_shape", ())
    image = read_image(data, [int(side) for side in shape])
    kind = request_type(task)
    values: dict[str, Any] = {"image_id": given.pop("image_id", [b""])[0].decode(errors="replace")}
    parts = {}
    for item in (item for item in fields(kind) if item.name in _READERS):
        own = [x.name for x in _READERS[item.name][0] if x.name in given]
        if item.default is MISSING or any(len(given[name]) for name in own if name != "conf"):
            parts[item.name] = {name: given.pop(name) for name in own}
    for name, option in options_of(kind).items():
        if len(given.get(option.tensor, ())):
            value = given.pop(option.tensor)[0]
            values[name] = (value or option.default) if option.kind is int else value
    if others := [name for name, tensor in given.items() if len(tensor)]:
        raise Unsupported(f"the task {task} takes no {others[0]}; `task` names another")
    return kind(
        image, **values, **{name: _READERS[name][1](x, limits) for name, x in parts.items()}
    )


def encode_answer(found: Detections) -> Arrays:
    tensors: Arrays = {"image_size": np.array([[found.height, found.width]], np.int32)}
    for name, column in COLUMNS.items():
        if (value := getattr(found, name)) is None and column.tracked:
            continue
        if not column.is_array:
            value = [bytes(text) for text in _as_bytes(column.kind, value)]
        tensors[column.tensor] = np.asarray(value, column.kind if column.is_array else object)[None]
    return tensors


def read_image(data: Any, shape: Sequence[int]) -> Any:
    """A file's bytes, or pixels if there is a shape."""
    if not shape:
        return (data if isinstance(data, np.ndarray) else data.cpu().numpy()).tobytes()
    if len(shape) != 2 or min(shape) < 1 or shape[0] * shape[1] * 3 != len(data):
        raise InvalidInput(
            f"image_shape is {shape[:4]} and image has {len(data)} bytes; raw pixels need "
            "image_shape = [height, width] and height x width x 3 bytes"
        )
    return data.reshape(*shape, 3)


def _as_bytes(kind: str, value: Any) -> Sequence[bytes | memoryview]:
    if kind == "masks":
        return rle.as_bytes(value or ())
    if kind == "name":
        return [value.encode()]
    if kind == "json":
        return [json.dumps(value).encode()]
    return [(item.to_json() if kind == "exemplars" else item).encode() for item in value]


def _read_prompts(given: Mapping[str, Any], limits: Limits) -> tuple[Prompt, ...]:
    rows = given.get("prompt_boxes", np.empty((0, 4)))
    phrases = given.get("prompts", ())
    count = len(phrases) or len(given.get("prompt_exemplars", ())) or min(len(rows), 1)
    # Counted before anything is built: boxes for all prompts multiply.
    limits.check_prompt_count(count)
    if len(rows) > count * limits.max_boxes:
        raise InvalidInput(
            f"the request has {len(rows)} boxes; the limit is {limits.max_boxes} for each prompt"
        )
    try:
        texts = [phrase.decode() for phrase in phrases] or [""] * count
    except UnicodeDecodeError as error:
        raise InvalidInput(f"prompts must be UTF-8: {error}") from None
    labels = _one_each(given, "prompt_box_labels", len(rows), "box", default=1)
    indexes = _one_each(given, "prompt_box_indexes", len(rows), "box", default=-1)
    boxes: list[list[Box]] = [[] for _ in texts]
    for (x, y, w, h), label, index in zip(rows.tolist(), labels, indexes, strict=True):
        if label not in (0, 1):
            raise InvalidInput(f"prompt_box_labels has {label}; use 1 (positive) or 0 (negative)")
        if not -1 <= index < len(texts):
            raise InvalidInput(
                f"prompt_box_indexes has {index}; use 0 to {len(texts) - 1}, or -1 for all prompts"
            )
        box = Box(x, y, w, h, bool(label))
        for owner in boxes if index == -1 else [boxes[index]]:
            owner.append(box)
    for number, owned in enumerate(boxes, 1):
        limits.check_box_count(number, len(owned))
    thresholds = _one_each(given, "conf", len(texts), "prompt", default=None)
    saved = _one_each(given, "prompt_exemplars", len(texts), "prompt", default=b"")
    exemplars = [Exemplar.from_json(text) if text else None for text in saved]
    return as_prompts(map(Prompt, texts, boxes, thresholds, exemplars))


def _read_objects(given: Mapping[str, Any], limits: Limits) -> tuple[Hints, ...]:
    points = given.get("object_points", np.empty((0, 2)))
    boxes = given.get("object_boxes", np.empty((0, 4)))
    if (count := len(points) + len(boxes)) > limits.max_prompts * (MAX_CLICKS + 1):
        raise InvalidInput(
            f"the request has {count:,} hints; the limit is {limits.max_prompts} objects, "
            f"each with {MAX_CLICKS} clicks and a box"
        )
    labels = _one_each(given, "object_point_labels", len(points), "point", default=1)
    if wrong := set(labels) - {0, 1}:
        raise InvalidInput(
            f"object_point_labels has {min(wrong)}; use 1 (positive) or 0 (negative)"
        )
    owners = _one_each(given, "object_point_indexes", len(points), "point", default=0)
    owners += _one_each(given, "object_box_indexes", len(boxes), "box", default=0)
    if min(owners, default=0) < 0:
        raise InvalidInput(f"an object's index is {min(owners)}; they count from 0")
    limits.check_object_count(count := max(owners, default=-1) + 1)
    hints: list[Hint] = [Point(x, y, z) for (x, y), z in zip(points.tolist(), labels, strict=True)]
    hints += [Box(*box) for box in boxes.tolist()]
    objects: list[list[Hint]] = [[] for _ in range(count)]
    for owner, hint in zip(owners, hints, strict=True):
        objects[owner].append(hint)
    return as_corrections(objects)


def _read_seeds(given: Mapping[str, Any], limits: Limits) -> tuple[Seed, ...]:
    masks, ids = (
        [x.decode("latin-1") for x in given.get("seed_masks", ())],
        given.get("seed_ids", ()),
    )
    if len(ids) != len(masks):
        raise InvalidInput(f"seed_ids has {len(ids)} ids for {len(masks)} seed_masks")
    prompts = _one_each(given, "seed_prompt_indexes", len(masks), "seed", default=BY_HAND)
    scores = _one_each(given, "seed_scores", len(masks), "seed", default=1.0)
    return tuple(map(Seed, map(int, ids), masks, prompts, scores))


def _id_list(name: str) -> tuple[Sequence[TensorSpec], Callable[..., tuple[int, ...]]]:
    tensor = TensorSpec(name, "int32", ("ids",), optional=True)
    return (tensor,), lambda given, _: tuple(given[name].tolist())


def _one_each(given: Mapping[str, Any], name: str, count: int, noun: str, default: Any) -> Any:
    values = given[name].tolist() if name in given else []
    if len(values) <= 1:
        return (values or [default]) * count
    if len(values) != count:
        raise InvalidInput(
            f"{name} has {len(values)} values; give 1, or 1 for each {noun} ({count})"
        )
    return values


_READERS: dict[str, tuple[Sequence[TensorSpec], Callable[[Mapping[str, Any], Limits], Any]]] = {
    "prompts": (_PROMPTS, _read_prompts),  # one for each of a task's fields that is no option
    "objects": (_OBJECTS, _read_objects),
    "object_ids": _id_list("object_ids"),
    "remove_ids": _id_list("remove_ids"),
    "seeds": (_SEEDS, _read_seeds),
}
