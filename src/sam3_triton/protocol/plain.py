"""The tensors of the `pipeline` model, and requests and answers as those tensors.

Every tensor has a leading axis of 1, which `dims` leaves out, as Triton's configs do.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sam3_triton.contract import TensorSpec
from sam3_triton.detections import Answer, Detections
from sam3_triton.errors import InvalidInput
from sam3_triton.exemplars import Exemplar
from sam3_triton.limits import Limits
from sam3_triton.prompts import Box, Prompt, as_prompts
from sam3_triton.request import Request

Tensors = dict[str, NDArray[Any]]

_FLAGS = {
    "group_similar": "group_similar",
    "return_masks": "masks",
    "return_semantic": "semantic",
    "one_label": "one_label",
    "use_cache": "use_cache",
    "return_exemplars": "make_exemplars",
}
INPUTS = (
    TensorSpec("image", "uint8", ("bytes",)),
    TensorSpec("image_shape", "int32", ("two_or_none",), optional=True),
    TensorSpec("prompts", "object", ("prompts",), optional=True),
    TensorSpec("prompt_boxes", "float32", ("boxes", 4), optional=True),
    TensorSpec("prompt_box_labels", "int32", ("boxes",), optional=True),
    TensorSpec("prompt_box_indexes", "int32", ("boxes",), optional=True),
    TensorSpec("prompt_exemplars", "object", ("prompts",), optional=True),
    TensorSpec("conf", "float32", ("one_or_prompts",), optional=True),
    TensorSpec("max_detections", "int32", (1,), optional=True),
    *(TensorSpec(name, "bool", (1,), optional=True) for name in _FLAGS),
)
OUTPUTS = (
    TensorSpec("image_size", "int32", (2,)),
    TensorSpec("boxes", "float32", ("objects", 4)),
    TensorSpec("scores", "float32", ("objects",)),
    TensorSpec("prompt_indexes", "int32", ("objects",)),
    TensorSpec("masks", "object", ("objects",)),
    TensorSpec("prompt_labels", "object", ("prompts",)),
    TensorSpec("best_scores", "float32", ("prompts",)),
    TensorSpec("semantic_masks", "object", ("prompts",)),
    TensorSpec("exemplars", "object", ("prompts",)),
    TensorSpec("warnings", "object", ("warnings",)),
    TensorSpec("timings", "object", (1,)),
)


def encode_request(request: Request) -> Tensors:
    """Every input, empty if unused: Triton only batches requests that have the same set."""
    image: Any = request.image
    encoded = isinstance(image, bytes)
    boxes = [(index, box) for index, prompt in enumerate(request.prompts) for box in prompt.boxes]
    values = {
        "image": np.frombuffer(image, np.uint8) if encoded else image.reshape(-1),
        "image_shape": [] if encoded else image.shape[:2],
        "prompts": _utf8(prompt.text for prompt in request.prompts),
        "prompt_boxes": np.reshape([(box.x, box.y, box.w, box.h) for _, box in boxes], (-1, 4)),
        "prompt_box_labels": [box.positive for _, box in boxes],
        "prompt_box_indexes": [index for index, _ in boxes],
        "prompt_exemplars": _utf8(
            prompt.exemplar.to_json() if prompt.exemplar else "" for prompt in request.prompts
        ),
        "conf": request.thresholds,
        "max_detections": [min(request.max_detections or 0, 2**31 - 1)],
        **{name: [getattr(request, option)] for name, option in _FLAGS.items()},
    }
    return _as_tensors(INPUTS, values)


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
    options: dict[str, Any] = {
        option: bool(given[name][0]) for name, option in _FLAGS.items() if name in given
    }
    if "max_detections" in given:
        options["max_detections"] = int(given["max_detections"][0]) or None
    return Request(_decode_image(given), _decode_prompts(given, limits), **options)


def encode_answer(answer: Answer) -> Tensors:
    return encode_detections(answer.detections())


def encode_detections(found: Detections) -> Tensors:
    values = {
        "image_size": [found.height, found.width],
        "boxes": found.boxes,
        "scores": found.scores,
        "prompt_indexes": found.prompt_indexes,
        "masks": _utf8(found.rles or ()),
        "prompt_labels": _utf8(found.prompt_labels),
        "best_scores": found.best_scores,
        "semantic_masks": _utf8(found.semantic_rles or ()),
        "exemplars": _utf8(exemplar.to_json() for exemplar in found.exemplars),
        "warnings": _utf8(found.warnings),
        "timings": _utf8([json.dumps(found.timings)]),
    }
    return _as_tensors(OUTPUTS, values)


def decode_detections(tensors: Tensors, request: Request) -> Detections:
    given = {name: tensor[0] for name, tensor in tensors.items()}
    height, width = given["image_size"].tolist()
    return Detections(
        width=width,
        height=height,
        boxes=given["boxes"].copy(),  # copied, since views of the reply are read-only
        scores=given["scores"].copy(),
        prompt_indexes=given["prompt_indexes"].copy(),
        prompt_labels=_strings(given["prompt_labels"]),
        best_scores=given["best_scores"].copy(),
        rles=_strings(given["masks"]) if request.masks else None,
        semantic_rles=_strings(given["semantic_masks"]) if request.semantic else None,
        warnings=_strings(given["warnings"]),
        timings=json.loads(given["timings"][0]),
        exemplars=[Exemplar.from_json(text) for text in given["exemplars"]],
    )


def _as_tensors(specs: Iterable[TensorSpec], values: Mapping[str, Any]) -> Tensors:
    with np.errstate(over="ignore"):  # a box of 1e300 becomes inf, which the pipeline refuses
        return {spec.name: np.asarray(values[spec.name], spec.dtype)[None] for spec in specs}


def _utf8(strings: Iterable[str]) -> list[bytes]:
    return [string.encode() for string in strings]


def _strings(values: Iterable[bytes]) -> list[str]:
    return [value.decode() for value in values]


def _decode_image(given: Mapping[str, Any]) -> Any:
    image, shape = given["image"], [int(side) for side in given.get("image_shape", ())]
    if not shape:
        return (image if isinstance(image, np.ndarray) else image.cpu().numpy()).tobytes()
    if len(shape) != 2 or min(shape) < 1 or shape[0] * shape[1] * 3 != len(image):
        raise InvalidInput(
            f"image_shape is {shape[:4]} and image has {len(image)} bytes; raw pixels need "
            "image_shape = [height, width] and height x width x 3 bytes"
        )
    return image.reshape(*shape, 3)


def _decode_prompts(given: Mapping[str, Any], limits: Limits) -> tuple[Prompt, ...]:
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
        texts = _strings(phrases) or [""] * count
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
