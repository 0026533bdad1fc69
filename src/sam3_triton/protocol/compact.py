"""The compact form, which all our own callers use: two tensors in, one out.

Every tensor costs time in the client, in Triton and in its Python backend, and a tensor of strings
is copied four more times.
"""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from sam3_triton.contract import DETECT, TASKS, TensorSpec
from sam3_triton.detections import COLUMNS, Detections
from sam3_triton.errors import InvalidInput, Unsupported
from sam3_triton.exemplars import Exemplar
from sam3_triton.hints import Hints, Point, as_corrections, check_click_count
from sam3_triton.limits import Limits
from sam3_triton.masks import rle
from sam3_triton.prompts import Box, Prompt, as_prompts
from sam3_triton.protocol.kserve import Arrays
from sam3_triton.protocol.plain import read_image
from sam3_triton.protocol.splicing import splice
from sam3_triton.request import VERSION, Request, Seed, options_of, request_type

INPUT = TensorSpec("compact_request", "uint8", ("bytes",), optional=True)  # JSON, beside `image`
OUTPUT = TensorSpec("compact_answer", "uint8", ("bytes",))  # a length, JSON, then the masks
MAX_BYTES = 16_000_000
_MASKS = [name for name, column in COLUMNS.items() if column.kind == "masks"]


def encode_request(request: Request) -> Arrays:
    """An image on a GPU stays there."""
    image: Any = request.image
    message: dict[str, Any] = {"version": VERSION, "task": request.task}
    for item in fields(request)[1:]:
        if (value := getattr(request, item.name)) != item.default:
            message[item.name] = value
    if not isinstance(image, bytes):
        message["shape"] = tuple(image.shape[:2])
    return {
        INPUT.name: _tensor(json.dumps(message, default=_as_json).encode()),
        "image": _tensor(image) if isinstance(image, bytes) else image.reshape(1, -1),
    }


def decode_request(tensors: Mapping[str, Any], limits: Limits = Limits()) -> Request:
    """`image` may be a torch tensor on the GPU."""
    if tensors.keys() != {"image", INPUT.name} or any(len(x) != 1 for x in tensors.values()):
        raise InvalidInput(f"{INPUT.name} goes with image alone, each with a leading axis of 1")
    if (size := tensors[INPUT.name].size) > MAX_BYTES:
        raise InvalidInput(f"the prompts take {size:,} bytes; the limit is {MAX_BYTES:,}")
    try:
        message = dict(json.loads(tensors[INPUT.name].tobytes()))
        version, task = message.pop("version"), message.pop("task", DETECT)
        image = read_image(tensors["image"][0], message.pop("shape", None) or ())
        _check_known("task", [task], TASKS, version)
        kind = request_type(task)
        _check_known("field", message, [item.name for item in fields(kind)[1:]], version)
        for name in message.keys() - options_of(kind).keys():
            message[name] = _READERS[name](message[name], limits, version)
        return kind(image, **message)
    except InvalidInput:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise InvalidInput(f"cannot read {INPUT.name}: {error!r:.200}") from None


def encode_answer(found: Detections) -> Arrays:
    own = [name for name, x in COLUMNS.items() if found.ids is not None or not x.tracked]
    message = {name: getattr(found, name) for name in own}
    groups = [None if (x := message.pop(name)) is None else rle.as_bytes(x) for name in _MASKS]
    message["size"] = (found.width, found.height)
    message["lengths"] = [group and list(map(len, group)) for group in groups]
    head = json.dumps(message, default=_as_json).encode()
    masks = [memoryview(counts) for group in groups for counts in group or ()]
    return {OUTPUT.name: splice(len(head).to_bytes(4, "little") + head, masks)[None]}


def decode_answer(tensors: Arrays) -> Detections:
    """What a later server adds is passed over."""
    view = tensors[OUTPUT.name][0].data
    at = 4 + int.from_bytes(view[:4], "little")
    message = json.loads(bytes(view[4:at]))
    values = {name: message[name] for name in COLUMNS.keys() & message.keys()}
    for name, value in values.items():
        if (column := COLUMNS[name]).is_array:
            values[name] = np.array(value, column.kind).reshape(-1, *column.dims[1:])  # type: ignore[arg-type]
        elif column.kind == "exemplars":
            values[name] = list(map(Exemplar.from_json, value))
    for name, lengths in zip(_MASKS, message["lengths"], strict=False):
        values[name] = lengths and list(rle.Packed([view[at : (at := at + n)] for n in lengths]))
    return Detections(*message["size"], **values)


def _tensor(data: bytes) -> Any:
    return np.frombuffer(data, np.uint8)[None]


def _as_json(value: Any) -> Any:
    if isinstance(value, Prompt):
        return vars(value)
    if isinstance(value, Box | Point):
        return list(vars(value).values())
    if isinstance(value, Exemplar):
        return value.to_json()
    return value.tolist() if hasattr(value, "tolist") else float(value)


def _check_known(what: str, given: Collection[str], known: Collection[str], version: Any) -> None:
    if unknown := [name for name in given if name not in known]:
        raise Unsupported(
            f"this server does not know the {what} {unknown[0]!r:.40}: it speaks version {VERSION} "
            f"of the protocol, and the client {version!r:.10}. Upgrade the server"
        )


def _read_prompts(given: list[Any], limits: Limits, version: Any) -> tuple[Prompt, ...]:
    limits.check_prompt_count(len(given))
    prompts, known = [], [item.name for item in fields(Prompt)]
    for number, raw in enumerate(map(dict, given), 1):
        _check_known("field", raw, known, version)
        limits.check_box_count(number, len(boxes := raw.pop("boxes", ())))
        exemplar = Exemplar.from_json(saved) if (saved := raw.pop("exemplar", None)) else None
        prompts.append(Prompt(boxes=[Box(*box) for box in boxes], exemplar=exemplar, **raw))
    return as_prompts(prompts)


def _read_objects(given: list[Any], limits: Limits, version: Any) -> tuple[Hints, ...]:
    limits.check_object_count(len(given))
    for number, own in enumerate(given, 1):
        check_click_count(number, sum(len(hint) == 3 for hint in own))
    return as_corrections([[(Point if len(x) == 3 else Box)(*x) for x in own] for own in given])


def _read_seeds(given: list[Any], limits: Limits, version: Any) -> tuple[Seed, ...]:
    return tuple(
        Seed(int(number), str(mask), int(prompt), float(score), tuple(map(int, trial)))
        for number, mask, prompt, score, trial in given
    )


_READERS: dict[str, Callable[[Any, Limits, Any], Any]] = {  # for each field that is no option
    "prompts": _read_prompts,
    "objects": _read_objects,
    "object_ids": lambda given, *_: tuple(given),
    "remove_ids": lambda given, *_: tuple(given),
    "seeds": _read_seeds,
    "image_id": lambda given, *_: given,
}
