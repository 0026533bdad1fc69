"""Arrays as the raw bytes of Triton's inference protocol, and HTTP's JSON around them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tritonclient.utils import deserialize_bytes_tensor, np_to_triton_dtype, triton_to_np_dtype

Arrays = dict[str, NDArray[Any]]
JSON_LENGTH = "Inference-Header-Content-Length"


class Sequenced(NamedTuple):
    """A request's place in a sequence, by Triton's names."""

    sequence_id: int
    sequence_start: bool
    sequence_end: bool


def datatype(array: NDArray[Any]) -> str:
    return str(np_to_triton_dtype(array.dtype))


def to_buffer(array: NDArray[Any]) -> bytes | memoryview:
    if array.dtype == object:
        return b"".join(len(item).to_bytes(4, "little") + item for item in array.flat)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def from_bytes(data: bytes | memoryview, datatype: str, shape: Sequence[int]) -> NDArray[Any]:
    if datatype == "BYTES":
        return np.asarray(deserialize_bytes_tensor(data)).reshape(shape)
    return np.frombuffer(data, triton_to_np_dtype(datatype)).reshape(shape)


def write_http(
    inputs: Mapping[str, NDArray[Any]],
    request_id: str,
    outputs: Sequence[str] = (),
    sequence: Sequenced | None = None,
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
    parameters = {"binary_data_output": True, **(sequence._asdict() if sequence else {})}
    head = {"id": request_id, "inputs": described, "parameters": parameters}
    named = [{"name": name, "parameters": {"binary_data": True}} for name in outputs]
    return json.dumps(head | {"outputs": named} if named else head).encode(), contents


def read_http(headers: Mapping[str, str], body: bytes) -> dict[str, NDArray[Any]]:
    """A reply's tensors. `headers` must answer to names in lower case."""
    offset = int(headers.get(JSON_LENGTH.lower(), len(body)))
    tensors = {}
    for output in json.loads(body[:offset]).get("outputs", ()):
        end = offset + output.get("parameters", {}).get("binary_data_size", 0)
        data, offset = memoryview(body)[offset:end], end
        tensors[output["name"]] = from_bytes(data, output["datatype"], output["shape"])
    return tensors
