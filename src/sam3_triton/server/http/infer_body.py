"""A `/v2` inference request, checked and written anew.

Triton trusts what a request states: it allocates by the shape before it sees the data, and wraps
numbers that do not fit their type.
"""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException
from tritonclient.utils import triton_to_np_dtype

from sam3_triton.errors import InvalidInput
from sam3_triton.limits import Limits
from sam3_triton.protocol.kserve import JSON_LENGTH

MAX_JSON_BYTES = 16_000_000
LONGEST_WAIT = 3600.0  # seconds; most callers set their deadline by hanging up

Name = Annotated[str, Field(min_length=1, max_length=128, pattern=r"^[A-Za-z0-9_.-]+$")]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "FP32", "FP64", "BYTES",
]  # fmt: skip


class InputParameters(BaseModel):
    model_config = ConfigDict(extra="forbid")  # such as shared memory, which is for gRPC
    binary_data_size: Count | None = None


class InputTensor(BaseModel):
    name: Name
    datatype: Datatype
    shape: list[Count] = Field(max_length=8)
    data: list[Any] | None = None
    parameters: InputParameters | None = None


class OutputParameters(BaseModel):
    model_config = ConfigDict(extra="forbid")
    binary_data: bool | None = None


class OutputTensor(BaseModel):
    name: Name
    parameters: OutputParameters | None = None


class InferParameters(BaseModel):
    binary_data_output: bool | None = None
    timeout: Annotated[int, Field(ge=0, lt=2**53)] | None = None  # microseconds
    sequence_id: Annotated[int, Field(ge=0, lt=2**63)] | Name | None = None
    sequence_start: bool | None = None
    sequence_end: bool | None = None


class InferRequest(BaseModel):
    id: Annotated[str, Field(max_length=128, pattern=r"^[ -~]*$")] | None = None
    inputs: list[InputTensor] = Field(min_length=1, max_length=64)
    outputs: Annotated[list[OutputTensor], Field(max_length=64)] | None = None
    parameters: InferParameters | None = None


def size_limit(limits: Limits) -> int:
    return max(limits.max_bytes, 3 * limits.max_pixels) + MAX_JSON_BYTES


def split(body: bytes, json_length: str | None) -> tuple[bytes, memoryview]:
    """The JSON, and the binary tensors that follow it."""
    length = len(body)
    if json_length is not None:
        if not (json_length.isdecimal() and len(json_length) < 12 and int(json_length) <= length):
            raise InvalidInput(
                f"{JSON_LENGTH} is {json_length[:40]!r}; the body has {length:,} bytes"
            )
        length = int(json_length) or length
    if length > MAX_JSON_BYTES:
        raise HTTPException(
            413,
            f"the JSON has {length:,} bytes; the limit is {MAX_JSON_BYTES:,}. "
            "Send large tensors as binary data, or use /v1/segment",
        )
    return body[:length], memoryview(body)[length:]


def checked(head: bytes, binary_bytes: int, request_id: str) -> tuple[bytes, float]:
    """The JSON to give Triton, with `request_id` unless it has an id, and the seconds to wait."""
    try:
        request = InferRequest.model_validate_json(head.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"]))[:80] or "the body"
        raise InvalidInput(f"cannot read {place}: {first['msg']}") from None
    stated = sum(_check_tensor(tensor) for tensor in request.inputs)
    if stated != binary_bytes:
        raise InvalidInput(
            f"the inputs' binary_data_size adds up to {stated:,}, "
            f"but {binary_bytes:,} bytes follow the JSON"
        )
    request.id = request.id or request_id
    microseconds = request.parameters.timeout if request.parameters else None
    seconds = min(microseconds / 1e6, LONGEST_WAIT) if microseconds else LONGEST_WAIT
    return request.model_dump_json(exclude_none=True).encode(), seconds


def _check_tensor(tensor: InputTensor) -> int:
    """Returns how many of the binary bytes are this tensor's."""
    size = tensor.parameters.binary_data_size if tensor.parameters else None
    count = math.prod(tensor.shape)
    described = f"{tensor.name} is {tensor.datatype} of shape {tensor.shape}"
    if tensor.shape[:1] == [0]:
        raise InvalidInput(f"{described}; its leading axis cannot be 0")
    if math.prod(filter(None, tensor.shape)) >= 2**31:
        raise InvalidInput(f"{described}, which is too large")
    if size is not None and tensor.data is None:
        if tensor.datatype == "BYTES":
            fits = size >= 4 * count  # each string starts with its length
        else:
            fits = size == count * np.dtype(triton_to_np_dtype(tensor.datatype)).itemsize
        if not fits:
            raise InvalidInput(f"{described}, but its binary_data_size is {size:,}")
        return size
    if size is not None or tensor.data is None:
        raise InvalidInput(f"{tensor.name} needs either data or parameters.binary_data_size")
    values = tensor.data
    for _ in tensor.shape[1:]:
        if set(map(type, values)) == {list}:
            values = [value for row in values for value in row]
    if len(values) != count:
        raise InvalidInput(f"{described}, but its data has {len(values):,} values")
    if not _all_of_type(values, tensor.datatype):
        raise InvalidInput(f"{described}, but its data has a value that is not {tensor.datatype}")
    tensor.data = values
    return 0


def _all_of_type(values: list[Any], datatype: str) -> bool:
    types = set(map(type, values))
    if not values or datatype in ("BOOL", "BYTES"):
        return types <= {bool if datatype == "BOOL" else str}
    dtype = triton_to_np_dtype(datatype)
    if datatype.startswith("FP"):
        largest = float(np.finfo(dtype).max)
        return types <= {int, float} and all(abs(value) <= largest for value in values)
    bounds = np.iinfo(dtype)
    return types == {int} and bounds.min <= min(values) and max(values) <= bounds.max
