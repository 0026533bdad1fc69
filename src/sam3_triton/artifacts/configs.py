"""The `config.pbtxt` of each model that runs in Triton's Python backend."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from sam3_triton.artifacts.onnx_header import Port, read_header
from sam3_triton.artifacts.signature import TRITON_TYPES
from sam3_triton.artifacts.tensors import stage_tensors
from sam3_triton.contract import (
    MAX_IMAGES,
    MAX_PROMPTS,
    PIPELINE,
    VISION,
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


def pipeline_config(deployment: Deployment, split: bool, hidden_gpus: int = 0) -> Any:
    """`hidden_gpus` counts GPUs that the instances use and tritonserver itself does not see."""
    config = _python_model(PIPELINE, deployment, deployment.max_batch, hidden_gpus)
    for tensor in (*plain.INPUTS, compact.INPUT):
        entry = config.input.add(**_fields(tensor), optional=tensor.optional)
        entry.allow_ragged_batch = -1 in entry.dims
    for tensor in (*plain.OUTPUTS, compact.OUTPUT):
        config.output.add(**_fields(tensor))
    config.parameters["model_info"].string_value = json.dumps(asdict(deployment.info(split)))
    return config


def python_stage_config(deployment: Deployment, stage: str) -> Any:
    spec = stage_specs(deployment.spec, deployment.precisions[stage])[stage]
    largest = deployment.max_batch if stage == VISION else MAX_PROMPTS
    config = _python_model(stage, deployment, largest if spec.batched else 0)
    for tensor in spec.inputs:
        config.input.add(**_fields(tensor, skip=spec.batched), optional=tensor.optional)
    for tensor in spec.outputs:
        if not (deployment.published and tensor.name == "semantic_seg"):
            config.output.add(**_fields(tensor, skip=spec.batched))
    return config


def _python_model(name: str, deployment: Deployment, max_batch: int, hidden_gpus: int = 0) -> Any:
    config = ModelConfig(name=name, backend="python", max_batch_size=max_batch)
    if max_batch:
        # No delay, so a lone request never waits. And no queue policy: with one, the batcher
        # misses wake-ups and stalls for 500 ms. `models.admission` limits the queue instead.
        config.dynamic_batching.SetInParent()
    if deployment.device == "cpu":
        config.instance_group.add(count=1, kind=ModelInstanceGroup.KIND_CPU)
    elif hidden_gpus:
        for index in range(hidden_gpus):
            config.instance_group.add(
                name=f"{GPU_GROUP}{index}", count=1, kind=ModelInstanceGroup.KIND_CPU
            )
    else:
        config.instance_group.add(count=1, kind=ModelInstanceGroup.KIND_GPU)  # on each GPU
        config.parameters["FORCE_CPU_ONLY_INPUT_TENSORS"].string_value = "no"
    return config


def _fields(tensor: TensorSpec, skip: int = 0) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "data_type": TRITON_TYPES[tensor.dtype],
        "dims": [size if isinstance(size, int) else -1 for size in tensor.dims[skip:]],
    }


_TYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"}
_PLATFORMS = {"tensorrt": "tensorrt_plan", "onnxruntime": "onnxruntime_onnx"}


def stage_config(deployment: Deployment, stage: str) -> schema.ModelConfig:
    """For the TensorRT backend, which finds the plan at 1/model.plan."""
    ranges = axis_ranges(deployment.spec, deployment.max_batch)
    return plan_config(stage_tensors(deployment, stage), ranges)


def plan_config(stage: StageSpec, ranges: Mapping[str, Range]) -> schema.ModelConfig:
    batch = ranges[str(stage.inputs[0].dims[0])].max if stage.batched else 0
    config = _config(stage, "tensorrt", batch)
    warm_up = config.model_warmup.add(name="zeros", batch_size=1)
    for tensor in stage.inputs:
        dims = [ranges[dim].opt if isinstance(dim, str) else dim for dim in tensor.dims]
        sample = warm_up.inputs[tensor.name]
        sample.data_type, sample.zero_data = _data_type(tensor), True
        sample.dims.extend(dims[stage.batched :])
    return config


def onnx_config(
    path: Path, name: str | None = None, backend: str = "tensorrt", max_batch: int | None = None
) -> schema.ModelConfig:
    """From the file alone. Triton batches if every tensor starts with one axis that varies."""
    header = read_header(path)

    def tensor(name: str, port: Port) -> TensorSpec:
        if not port.dims:
            raise InvalidInput(f"{path}: Triton needs a shape for {name}, and the file gives none")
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
    return _config(StageSpec(name or path.stem, inputs, outputs, max_batch > 0), backend, max_batch)


def to_text(config: schema.ModelConfig) -> str:
    return str(text_format.MessageToString(config, use_short_repeated_primitives=True))


def _config(stage: StageSpec, backend: str, max_batch: int) -> schema.ModelConfig:
    config = schema.ModelConfig(name=stage.name, backend=backend, max_batch_size=max_batch)
    config.platform = _PLATFORMS[backend]
    for tensors, listed in ((stage.inputs, config.input), (stage.outputs, config.output)):
        for tensor in tensors:
            dims = [-1 if isinstance(dim, str) else dim for dim in tensor.dims[stage.batched :]]
            entry = listed.add(name=tensor.name, data_type=_data_type(tensor), dims=dims or [1])
            if not dims:  # one number for each row of the batch
                entry.reshape.SetInParent()
            if tensor.optional and backend == "onnxruntime":  # a plan needs all of its inputs
                entry.optional = True
    if stage.batched:
        config.dynamic_batching.SetInParent()  # with no delay: it joins what is already waiting
    if backend == "tensorrt":  # with no list of GPUs, each of them gets an instance
        config.instance_group.add(count=1, kind=schema.ModelInstanceGroup.KIND_GPU)
    return config


def _data_type(tensor: TensorSpec) -> int:
    name = "STRING" if tensor.dtype == "object" else _TYPES.get(tensor.dtype, tensor.dtype.upper())
    try:
        return int(schema.DataType.Value(f"TYPE_{name}"))
    except ValueError:
        raise InvalidInput(f"Triton has no type for {tensor.name}, a {tensor.dtype}") from None
