"""The plain form, for stock Triton clients: a tensor for each field of a request and its answer.

Every tensor has a leading axis of 1, which `dims` leaves out, as Triton's configs do.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from sam3_triton.contract import DETECT, TASKS, TensorSpec
from sam3_triton.detections import COLUMNS, Detections
from sam3_triton.errors import InvalidInput, Unsupported
from sam3_triton.exemplars import Exemplar
from sam3_triton.limits import Limits
from sam3_triton.masks import rle
from sam3_triton.prompts import Box, Prompt, as_prompts
from sam3_triton.protocol.kserve import Arrays
from sam3_triton.request import Request, options_of, request_type

_TYPES = {bool: "bool", int: "int32", float: "float32"}
_OF_ALL_TASKS = (
    TensorSpec("image", "uint8", ("bytes",)),
    TensorSpec("image_shape", "int32", ("two_or_none",), optional=True),
    TensorSpec("task", "object", (1,), optional=True),
)
_PROMPTS = (
    TensorSpec("prompts", "object", ("prompts",), optional=True),
    TensorSpec("prompt_boxes", "float32", ("boxes", 4), optional=True),
    TensorSpec("prompt_box_labels", "int32", ("boxes",), optional=True),
    TensorSpec("prompt_box_indexes", "int32", ("boxes",), optional=True),
    TensorSpec("prompt_exemplars", "object", ("prompts",), optional=True),
    TensorSpec("conf", "float32", ("one_or_prompts",), optional=True),  # in place of the option
)
OUTPUTS = (
    TensorSpec("image_size", "int32", (2,)),
    *(TensorSpec(x.tensor, x.kind if x.is_array else "object", x.dims) for x in COLUMNS.values()),
)


def inputs(tasks: Iterable[str] = (DETECT,)) -> list[TensorSpec]:
    found = {tensor.name: tensor for tensor in _OF_ALL_TASKS}
    for kind in map(request_type, tasks):
        for item in fields(kind):
            found |= {x.name: x for x in _READERS[item.name][0]} if item.name in _READERS else {}
        for x in options_of(kind).values():
            found.setdefault(x.tensor, TensorSpec(x.tensor, _TYPES[x.kind], (1,), optional=True))
    return list(found.values())


def decode_request(tensors: Mapping[str, Any], limits: Limits = Limits()) -> Request:
    """Read what any client sent. `image` may be a torch tensor on the GPU."""
    if "image" not in tensors:  # Triton only counts the inputs, where some are optional
        raise InvalidInput("the request has no input named image")
    for name, tensor in tensors.items():
        if tensor.shape[0] != 1:
            raise InvalidInput(
                f"{name} has a leading axis of {tensor.shape[0]}; it must be 1 "
                "(send one request for each image; the server batches them)"
            )
    given = {name: tensor[0] for name, tensor in tensors.items()}
    task = given.pop("task", [DETECT.encode()])[0].decode(errors="replace")
    if task not in TASKS:
        raise Unsupported(f"task is {task[:40]!r}; this server knows {', '.join(TASKS)}")
    image = read_image(given.pop("image"), [int(side) for side in given.pop("image_shape", ())])
    kind = request_type(task)
    values: dict[str, Any] = {}
    for name in _READERS.keys() & {item.name for item in fields(kind)}:
        specs, read = _READERS[name]
        values[name] = read({x.name: given.pop(x.name) for x in specs if x.name in given}, limits)
    for name, option in options_of(kind).items():
        if option.tensor in given:
            value = given.pop(option.tensor)[0]
            values[name] = (value or None) if option.kind is int else value
    if given:
        raise Unsupported(f"the task {task} takes no {next(iter(given))}")
    return kind(image, **values)


def encode_answer(found: Detections) -> Arrays:
    tensors: Arrays = {"image_size": np.array([[found.height, found.width]], np.int32)}
    for name, column in COLUMNS.items():
        value = getattr(found, name)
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


def _one_each(given: Mapping[str, Any], name: str, count: int, noun: str, default: Any) -> Any:
    values = given[name].tolist() if name in given else []
    if len(values) <= 1:
        return (values or [default]) * count
    if len(values) != count:
        raise InvalidInput(
            f"{name} has {len(values)} values; give 1, or 1 for each {noun} ({count})"
        )
    return values


_READERS = {"prompts": (_PROMPTS, _read_prompts)}  # for each field that is no option
