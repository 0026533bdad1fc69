"""Triton's `config.pbtxt`: for `pipeline` and `tracker`, for a stage, or for any ONNX file."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig, ModelInstanceGroup

from sam3_triton.artifacts.onnx_header import Port, read_header
from sam3_triton.artifacts.tensors import shape_of, stage_tensors
from sam3_triton.contract import (
    MAX_IMAGES,
    MAX_PROMPTS,
    PIPELINE,
    TRACKER,
    Range,
    StageSpec,
    TensorSpec,
    axis_ranges,
    stage_specs,
)
from sam3_triton.deployment import Deployment
from sam3_triton.errors import InvalidInput
from sam3_triton.protocol import compact, plain

GPU_GROUP = "gpu"  # followed by the GPU's index
# More would wait in silence. The model refuses streams long before, by its memory budget.
_SEQUENCES = 16_384
_SLOWEST_FRAME = 900.0  # seconds. Triton counts a sequence idle while it waits for its answer
_PLATFORMS = {"tensorrt": "tensorrt_plan", "onnxruntime": "onnxruntime_onnx", "python": ""}
_TYPES = {
    "bool": "BOOL",
    "object": "STRING",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{n}": f"{kind.upper()}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
}
_NUMBERS = {name: int(DataType.Value(f"TYPE_{theirs}")) for name, theirs in _TYPES.items()}


@dataclass(frozen=True)
class Signature:
    """What a stage takes and gives: each tensor's type, by torch's name for it."""

    inputs: dict[str, str]
    outputs: dict[str, str]

    @classmethod
    def of(cls, config: Any) -> "Signature":
        names = {number: name for name, number in _NUMBERS.items()}
        sides = (config.input, config.output)
        return cls(*({tensor.name: names[tensor.data_type] for tensor in side} for side in sides))


def pipeline_config(deployment: Deployment, split: bool, hidden_gpus: int = 0) -> Any:
    """`hidden_gpus` counts GPUs that the instances use and tritonserver itself does not see."""
    config = _request_config(PIPELINE, deployment.max_batch)
    config.parameters["model_info"].string_value = json.dumps(asdict(deployment.info(split)))
    return _placed(config, deployment.device, hidden_gpus)


def tracker_config(deployment: Deployment, stream_timeout: float, hidden_gpus: int = 0) -> Any:
    config = _request_config(TRACKER, 1)
    batching = config.sequence_batching  # in place of the dynamic batcher
    batching.max_sequence_idle_microseconds = int(min(stream_timeout + _SLOWEST_FRAME, 1e8) * 1e6)
    batching.oldest.max_candidate_sequences = _SEQUENCES
    return _placed(config, deployment.device, hidden_gpus)


def _request_config(model: str, max_batch: int) -> Any:
    sides = (*plain.inputs(model), compact.INPUT), (*plain.outputs(model), compact.OUTPUT)
    inputs, outputs = (tuple(replace(x, dims=(1, *x.dims)) for x in side) for side in sides)
    config = _config(StageSpec(model, inputs, outputs, True), "python", max_batch)
    for entry in config.input:
        entry.allow_ragged_batch = -1 in entry.dims
    return config


def python_stage_config(deployment: Deployment, name: str) -> Any:
    stage = stage_specs(deployment.spec, deployment.precisions[name])[name]
    if deployment.published:  # the model adapts those files, but cannot give what they lack
        stage = replace(stage, outputs=tuple(x for x in stage.outputs if not x.ours_only))
    ranges = axis_ranges(deployment.spec, deployment.max_batch)
    return _placed(_config(stage, "python", _largest_batch(stage, ranges)), deployment.device)


def stage_config(deployment: Deployment, stage: str) -> Any:
    """For the TensorRT backend, which finds the plan at 1/model.plan."""
    ranges = axis_ranges(deployment.spec, deployment.max_batch)
    return plan_config(stage_tensors(deployment, stage), ranges)


def plan_config(stage: StageSpec, ranges: Mapping[str, Range]) -> Any:
    config = _placed(_config(stage, "tensorrt", _largest_batch(stage, ranges)), "cuda")
    warm_up = config.model_warmup.add(name="zeros", batch_size=1)
    usual = {axis: sizes.opt for axis, sizes in ranges.items()}
    for tensor, entry in zip(stage.inputs, config.input, strict=True):
        sample = warm_up.inputs[tensor.name]
        sample.data_type, sample.zero_data = entry.data_type, True
        sample.dims.extend(shape_of(tensor, usual)[stage.batched :])
    return config


def onnx_config(
    path: Path, name: str | None = None, backend: str = "tensorrt", max_batch: int | None = None
) -> Any:
    """From the file alone. Triton batches if every tensor starts with one axis that varies."""
    header = read_header(path)

    def tensor(name: str, port: Port) -> TensorSpec:
        if not port.dims:
            raise InvalidInput(f"{path}: Triton needs a shape for {name}, and the file gives none")
        if port.dtype not in _TYPES:
            raise InvalidInput(f"Triton has no type for {name}, a {port.dtype}")
        return TensorSpec(name, port.dtype, tuple(port.dims), port.has_default)

    # Old exporters list every weight as an input with a default; a real input's size varies.
    inputs = tuple(
        tensor(name, port)
        for name, port in header.inputs.items()
        if not port.has_default or any(isinstance(dim, str) for dim in port.dims or [])
    )
    outputs = tuple(tensor(*item) for item in header.outputs.items())
    unbatched = [t.name for t in (*inputs, *outputs) if isinstance(t.dims[0], int) or t.optional]
    if max_batch is None:
        is_text = "input_ids" in header.inputs
        max_batch = 0 if unbatched else MAX_PROMPTS if is_text else MAX_IMAGES
    if max_batch < 0:
        raise InvalidInput(f"the batch size is {max_batch}; it must be 0 (no batching) or more")
    if max_batch and unbatched:
        raise InvalidInput(f"{path} cannot be batched: {unbatched[0]} has no batch axis")
    stage = StageSpec(name or path.stem, inputs, outputs, max_batch > 0)
    config = _config(stage, backend, max_batch)
    return _placed(config, "cuda") if backend == "tensorrt" else config


def to_text(config: Any) -> str:
    return str(text_format.MessageToString(config, use_short_repeated_primitives=True))


def _largest_batch(stage: StageSpec, ranges: Mapping[str, Range]) -> int:
    return ranges[str(stage.inputs[0].dims[0])].max if stage.batched else 0


def _config(stage: StageSpec, backend: str, max_batch: int) -> Any:
    config = ModelConfig(name=stage.name, backend=backend, max_batch_size=max_batch)
    config.platform = _PLATFORMS[backend]
    for tensors, listed in ((stage.inputs, config.input), (stage.outputs, config.output)):
        for tensor in tensors:
            dims = [-1 if isinstance(dim, str) else dim for dim in tensor.dims[stage.batched :]]
            entry = listed.add(name=tensor.name, data_type=_NUMBERS[tensor.dtype], dims=dims or [1])
            if not dims:  # one number for each row of the batch
                entry.reshape.SetInParent()
            if tensor.optional and backend != "tensorrt":  # a plan needs all of its inputs
                entry.optional = True
    if stage.batched:
        # No delay, so a lone request never waits. And no queue policy: with one, the batcher
        # misses wake-ups and stalls for 500 ms. `models.admission` limits the queue instead.
        config.dynamic_batching.SetInParent()
    return config


def _placed(config: Any, device: str, hidden_gpus: int = 0) -> Any:
    """With one instance on the CPU, or one on each GPU."""
    if device == "cpu" or hidden_gpus:
        for name in [f"{GPU_GROUP}{index}" for index in range(hidden_gpus)] or [""]:
            config.instance_group.add(name=name, count=1, kind=ModelInstanceGroup.KIND_CPU)
        return config
    config.instance_group.add(count=1, kind=ModelInstanceGroup.KIND_GPU)
    if config.backend == "python":
        config.parameters["FORCE_CPU_ONLY_INPUT_TENSORS"].string_value = "no"
    return config
