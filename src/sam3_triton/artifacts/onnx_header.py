"""What an ONNX file says about itself."""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sam3_triton.contract import Precision
from sam3_triton.errors import CheckpointError, require_extra
from sam3_triton.host import files
from sam3_triton.host.cache import cache_dir
from sam3_triton.outputs import write_text

_PRECISIONS: dict[str, Precision] = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Port:
    dtype: str  # NumPy's name for it
    dims: list[int | str] | None  # a string is an axis that varies; None is an unknown rank
    has_default: bool = False


@dataclass(frozen=True)
class OnnxHeader:
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    precision: Precision  # of its weight matrices
    weight_files: list[str]  # external data, relative to the file's folder


def read_header(path: Path) -> OnnxHeader:
    """Remembered by content, since parsing a file means reading gigabytes of weights."""
    if not path.is_file():
        raise CheckpointError(f"{path} is not a file")
    memo = cache_dir("headers", f"{files.digest(path)}-1.json")
    if not memo.exists():
        write_text(memo, json.dumps(asdict(_parse(path))))
    raw = json.loads(memo.read_bytes())
    for side in ("inputs", "outputs"):
        raw[side] = {name: Port(**port) for name, port in raw[side].items()}
    return OnnxHeader(**raw)


def _parse(path: Path) -> OnnxHeader:
    require_extra("build", "Reading ONNX files", "onnx")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except DecodeError:
        graph = onnx.GraphProto()
    if not graph.output:
        with path.open("rb") as file:
            is_pointer = file.read(23) == b"version https://git-lfs"
        cause = "a Git LFS pointer: run `git lfs pull`" if is_pointer else "cut short, or not ONNX"
        raise CheckpointError(f"{path} is {cause}")

    def type_name(code: int) -> str:
        return str(onnx.helper.tensor_dtype_to_np_dtype(code))

    def port(value: Any) -> Port:
        if not value.type.HasField("tensor_type"):
            raise CheckpointError(f"{path}: {value.name} is not a tensor")
        kind = value.type.tensor_type
        dims = [d.dim_value if d.dim_value > 0 else d.dim_param for d in kind.shape.dim]
        known = dims if kind.HasField("shape") else None
        return Port(type_name(kind.elem_type), known, value.name in defaults)

    defaults = {tensor.name for tensor in graph.initializer}
    constants = [a.t for node in graph.node for a in node.attribute if a.HasField("t")]
    counts: Counter[Precision] = Counter()
    weight_files = set()
    for tensor in (*graph.initializer, *constants):
        weight_files |= {item.value for item in tensor.external_data if item.key == "location"}
        if len(tensor.dims) > 1 and (name := _PRECISIONS.get(type_name(tensor.data_type))):
            counts[name] += math.prod(tensor.dims)
    # A mixed graph keeps some matrices in FP32. Its narrow ones decide how far to trust it.
    narrow = [name for name, _ in counts.most_common() if name != "fp32"]
    return OnnxHeader(
        {value.name: port(value) for value in graph.input},
        {value.name: port(value) for value in graph.output},
        narrow[0] if narrow else "fp32",
        sorted(weight_files),
    )
