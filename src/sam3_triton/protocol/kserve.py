"""Arrays as the raw bytes of Triton's inference protocol, and HTTP's JSON around them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2
from tritonclient.utils import (
    deserialize_bytes_tensor,
    np_to_triton_dtype,
    triton_to_np_dtype,
)

JSON_LENGTH = "Inference-Header-Content-Length"


def datatype(array: NDArray[Any]) -> str:
    return _name_of(array.dtype)


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return str(np_to_triton_dtype(dtype))


def to_buffer(array: NDArray[Any]) -> bytes | memoryview:
    """As `to_bytes`, without the copy where none is needed."""
    if array.dtype == object:
        return to_bytes(array)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def to_bytes(array: NDArray[Any]) -> bytes:
    if array.dtype == object:
        return b"".join(len(item).to_bytes(4, "little") + item for item in array.flat)
    return array.tobytes()


def from_bytes(data: bytes | memoryview, datatype: str, shape: Sequence[int]) -> NDArray[Any]:
    if datatype == "BYTES":
        return np.asarray(deserialize_bytes_tensor(data)).reshape(shape)
    return np.frombuffer(data, triton_to_np_dtype(datatype)).reshape(shape)


def write_http(
    inputs: Mapping[str, NDArray[Any]], request_id: str, outputs: Sequence[str] = ()
) -> tuple[bytes, list[bytes | memoryview]]:
    """A request's JSON, and the binary tensors that follow it."""
    contents = [to_buffer(array) for array in inputs.values()]
    described = [
        {
            "name": name,
            "datatype": datatype(array),
            "shape": array.shape,
            "parameters": {"binary_data_size": len(data)},
        }
        for (name, array), data in zip(inputs.items(), contents, strict=True)
    ]
    head = {"id": request_id, "inputs": described, "parameters": {"binary_data_output": True}}
    named = [{"name": name, "parameters": {"binary_data": True}} for name in outputs]
    return json.dumps(head | {"outputs": named} if named else head).encode(), contents


def read_http(headers: Mapping[str, str], body: bytes) -> dict[str, NDArray[Any]]:
    """A reply's tensors. `headers` must answer to names in lower case."""
    offset = int(headers[JSON_LENGTH.lower()])
    tensors = {}
    for output in json.loads(body[:offset])["outputs"]:
        end = offset + output.get("parameters", {}).get("binary_data_size", 0)
        data, offset = memoryview(body)[offset:end], end
        tensors[output["name"]] = from_bytes(data, output["datatype"], output["shape"])
    return tensors


_VARINT, _BYTES = 0, 2  # protobuf's wire types; these messages have no others at their top level
_INPUT_CONTENTS = service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | _BYTES
_OUTPUT_CONTENTS = service_pb2.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER << 3 | _BYTES


def write_request(head: Any, contents: Iterable[bytes | memoryview]) -> bytes:
    parts = [head.SerializeToString()]
    for data in contents:
        parts += [_varint(_INPUT_CONTENTS) + _varint(len(data)), data]
    return b"".join(parts)


def read_reply(data: bytes) -> tuple[Any, list[memoryview]]:
    """The reply without its tensors' contents, and views of those."""
    view, at = memoryview(data), 0
    head, contents = [], []
    while at < len(view):
        start = at
        tag, at = _read_varint(view, at)
        if tag & 7 not in (_VARINT, _BYTES):
            whole = service_pb2.ModelInferResponse.FromString(data)
            return whole, [memoryview(each) for each in whole.raw_output_contents]
        value, at = _read_varint(view, at)
        if tag & 7 == _BYTES:
            at += value
        if tag == _OUTPUT_CONTENTS:
            contents.append(view[at - value : at])
        else:
            head.append(view[start:at])
    return service_pb2.ModelInferResponse.FromString(b"".join(head)), contents


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 127:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes([*digits, value])


def _read_varint(view: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (view[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if view[at - 1] < 128:
            return value, at
