"""The `pipeline` model's compact form, which our clients use: two tensors in, one out.

Every tensor costs time in the client, in Triton and in its Python backend, and a tensor of strings
is copied four more times. `wire` has the same request and answer as plain tensors.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from sam3_triton.contract import TensorSpec
from sam3_triton.detections import Answer, Detections
from sam3_triton.errors import InvalidInput
from sam3_triton.exemplars import Exemplar
from sam3_triton.limits import Limits
from sam3_triton.masks import rle
from sam3_triton.prompts import Box, Prompt, as_prompts
from sam3_triton.protocol.plain import Tensors
from sam3_triton.request import Request
from sam3_triton.splicing import splice

VERSION = 1
INPUT = TensorSpec("compact_request", "uint8", ("bytes",), optional=True)  # JSON, beside `image`
OUTPUT = TensorSpec("compact_answer", "uint8", ("bytes",))  # a length, JSON, then the masks
MAX_BYTES = 16_000_000
_FLAGS = ("group_similar", "masks", "semantic", "one_label", "use_cache", "make_exemplars")


def encode_request(request: Request, with_image: bool = True) -> Tensors:
    """`with_image=False` leaves out an image that travels through shared memory."""
    image: Any = request.image
    encoded = isinstance(image, bytes)
    fields = {
        "version": VERSION,
        "shape": None if encoded else tuple(image.shape[:2]),
        "prompts": [
            {
                "text": prompt.text,
                "boxes": [(box.x, box.y, box.w, box.h, box.positive) for box in prompt.boxes],
                "conf": float(threshold),
                "exemplar": prompt.exemplar and prompt.exemplar.to_json(),
            }
            for prompt, threshold in zip(request.prompts, request.thresholds, strict=True)
        ],
        "max_detections": request.max_detections and int(request.max_detections),
        **{flag: bool(getattr(request, flag)) for flag in _FLAGS},
    }
    tensors = {INPUT.name: _tensor(json.dumps(fields).encode())}
    if with_image:
        tensors["image"] = _tensor(image) if encoded else image.reshape(1, -1)
    return tensors


def decode_request(tensors: Mapping[str, Any], limits: Limits = Limits()) -> Request:
    """`image` may be a torch tensor on the GPU."""
    if tensors.keys() != {"image", INPUT.name} or any(len(x) != 1 for x in tensors.values()):
        raise InvalidInput(f"{INPUT.name} goes with image alone, each with a leading axis of 1")
    if (size := tensors[INPUT.name].size) > MAX_BYTES:
        raise InvalidInput(f"the prompts take {size:,} bytes; the limit is {MAX_BYTES:,}")
    try:
        fields = json.loads(tensors[INPUT.name].tobytes())
        if fields["version"] != VERSION:
            raise ValueError(f"it is not of version {VERSION}; upgrade the server")
        limits.check_prompt_count(len(fields["prompts"]))
        prompts = [_prompt(raw, n, limits) for n, raw in enumerate(fields["prompts"], 1)]
        flags: dict[str, Any] = {flag: bool(fields[flag]) for flag in _FLAGS}
        image = _image(tensors["image"][0], fields["shape"])
        return Request(image, as_prompts(prompts), max_detections=fields["max_detections"], **flags)
    except InvalidInput:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise InvalidInput(f"cannot read {INPUT.name}: {error!r:.200}") from None


def encode_answer(answer: Answer) -> Tensors:
    found, masks = answer
    groups = (_encoded(found.rles) if masks is None else masks, _encoded(found.semantic_rles))
    fields = {
        "size": (found.width, found.height),
        "boxes": found.boxes.tolist(),
        "scores": found.scores.tolist(),
        "prompt_indexes": found.prompt_indexes.tolist(),
        "prompt_labels": found.prompt_labels,
        "best_scores": found.best_scores.tolist(),
        "lengths": [group if group is None else list(map(len, group)) for group in groups],
        "warnings": found.warnings,
        "timings": found.timings,
        "exemplars": [exemplar.to_json() for exemplar in found.exemplars],
    }
    head = json.dumps(fields).encode()
    texts = [counts for group in groups for counts in group or ()]
    return {OUTPUT.name: splice(len(head).to_bytes(4, "little") + head, texts)[None]}


def decode_detections(tensors: Tensors) -> Detections:
    view = tensors[OUTPUT.name][0].data
    at = 4 + int.from_bytes(view[:4], "little")
    fields = json.loads(bytes(view[4:at]))
    rles, semantic_rles = [
        lengths and [rle.as_text(view[at : (at := at + length)]) for length in lengths]
        for lengths in fields["lengths"]
    ]
    return Detections(
        width=fields["size"][0],
        height=fields["size"][1],
        boxes=np.array(fields["boxes"], np.float32).reshape(-1, 4),
        scores=np.array(fields["scores"], np.float32),
        prompt_indexes=np.array(fields["prompt_indexes"], np.int32),
        prompt_labels=fields["prompt_labels"],
        best_scores=np.array(fields["best_scores"], np.float32),
        rles=rles,
        semantic_rles=semantic_rles,
        warnings=fields["warnings"],
        timings=fields["timings"],
        exemplars=[Exemplar.from_json(text) for text in fields["exemplars"]],
    )


def _encoded(rles: list[str] | None) -> list[memoryview] | None:
    return None if rles is None else [memoryview(counts.encode()) for counts in rles]


def _tensor(data: bytes) -> Any:
    return np.frombuffer(data, np.uint8)[None]


def _prompt(raw: dict[str, Any], number: int, limits: Limits) -> Prompt:
    limits.check_box_count(number, len(raw["boxes"]))
    exemplar = Exemplar.from_json(raw["exemplar"]) if raw["exemplar"] else None
    return Prompt(raw["text"], [Box(*box) for box in raw["boxes"]], raw["conf"], exemplar)


def _image(data: Any, shape: list[int] | None) -> Any:
    if shape is None:
        return (data if isinstance(data, np.ndarray) else data.cpu().numpy()).tobytes()
    height, width = shape
    if min(shape) < 1 or height * width * 3 != len(data):
        raise ValueError(f"{len(data)} bytes are not {height} x {width} x 3 pixels")
    return data.reshape(height, width, 3)
