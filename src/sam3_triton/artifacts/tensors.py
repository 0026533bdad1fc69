"""The tensors that a stage's file really has: our contract's, or those that others publish."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sam3_triton.artifacts.manifest import BUILD, EXPORT, WHOLE, Manifest
from sam3_triton.artifacts.onnx_header import Port, read_header
from sam3_triton.contract import ModelSpec, Range, StageSpec, TensorSpec, axis_ranges, stage_specs
from sam3_triton.deployment import Deployment
from sam3_triton.errors import CheckpointError


def stage_tensors(deployment: Deployment, stage: str) -> StageSpec:
    """What a runner must send to this stage's file or Triton model, and what comes back."""
    if not deployment.published and stage != WHOLE:
        return stage_specs(deployment.spec, deployment.precisions[stage])[stage]
    path = Path(deployment.files[stage])
    if path.suffix != ".onnx":
        return Manifest.read(path.parents[2] / BUILD).graphs[stage].tensors
    if stage == WHOLE:
        return Manifest.read(path.with_name(EXPORT)).graphs[stage].tensors
    return file_tensors(path, stage, deployment.spec, published=True)


def file_tensors(path: Path, stage: str, spec: ModelSpec, published: bool) -> StageSpec:
    """The contract's tensors with this file's types. Raises unless names and shapes fit."""
    header = read_header(path)
    wanted = stage_specs(spec, header.precision)[stage]
    if published:
        wanted = _as_published(wanted, spec)
    for side, tensors, ports in (
        ("input", wanted.inputs, header.inputs),
        ("output", wanted.outputs, header.outputs),
    ):
        if missing := [tensor.name for tensor in tensors if tensor.name not in ports]:
            raise CheckpointError(f"{path} has no {side} {missing[0]}; it has {', '.join(ports)}")
    needed = {name for name, port in header.inputs.items() if not port.has_default}
    if extra := sorted(needed - set(wanted.input_names)):
        raise CheckpointError(
            f"{path} needs the input {extra[0]}; a {stage} takes {', '.join(wanted.input_names)}"
        )
    single = published and any((header.inputs[n].dims or [0])[0] == 1 for n in wanted.input_names)

    def fit(tensor: TensorSpec, port: Port, is_input: bool) -> TensorSpec:
        dims = (1, *tensor.dims[1:]) if single else tensor.dims
        mistyped = not published and port.dtype != tensor.dtype
        if mistyped or (port.dims is not None and not _fits(dims, port.dims, is_input)):
            raise CheckpointError(
                f"{path}: {tensor.name} is {port.dtype} {_show(port.dims or [])}; "
                f"it must be {port.dtype if published else tensor.dtype} {_show(dims)}"
            )
        return replace(tensor, dtype=port.dtype, dims=dims)

    return replace(
        wanted,
        inputs=tuple(fit(tensor, header.inputs[tensor.name], True) for tensor in wanted.inputs),
        outputs=tuple(fit(tensor, header.outputs[tensor.name], False) for tensor in wanted.outputs),
        batched=wanted.batched and not single,
    )


def shape_of(tensor: TensorSpec, sizes: Mapping[str, int]) -> list[int]:
    return [sizes[dim] if isinstance(dim, str) else dim for dim in tensor.dims]


def output_shapes(
    stage: StageSpec, ranges: Mapping[str, Range], inputs: Mapping[str, Sequence[int]]
) -> dict[str, list[int]]:
    """What the stage gives for inputs of these shapes."""
    sizes: dict[str, int] = {
        dim: size
        for tensor in stage.inputs
        for dim, size in zip(tensor.dims, inputs[tensor.name], strict=True)
        if isinstance(dim, str)
    }
    for name, axis in ranges.items():
        if axis.one_more_than in sizes:
            sizes[name] = sizes[axis.one_more_than] + 1
    return {tensor.name: shape_of(tensor, sizes) for tensor in stage.outputs}


def profiles(stage: StageSpec, ranges: Mapping[str, Range]) -> dict[str, list[list[int]]]:
    """The smallest, usual and largest shape of each input."""
    bounds = [
        {axis: getattr(x, end) for axis, x in ranges.items()} for end in ("min", "opt", "max")
    ]
    return {tensor.name: [shape_of(tensor, sizes) for sizes in bounds] for tensor in stage.inputs}


def _as_published(stage: StageSpec, spec: ModelSpec) -> StageSpec:
    """There, each prompt brings its own copy of the image, and every query gets a mask."""

    whole = {x.dims[0]: axis_ranges(spec)[str(x.dims[0])].max for x in stage.inputs if x.picks}

    def convert(tensor: TensorSpec) -> TensorSpec:
        rest = (whole.get(dim, dim) for dim in tensor.dims[1:])
        return replace(tensor, dims=(tensor.dims[0] if stage.batched else "images", *rest))

    inputs, outputs = (
        tuple(convert(tensor) for tensor in side if not tensor.ours_only)
        for side in (stage.inputs, stage.outputs)
    )
    return replace(stage, inputs=inputs, outputs=outputs)


def _fits(wanted: Sequence[int | str], found: Sequence[int | str], is_input: bool) -> bool:
    # Exporters often note an output's size from their example, so only its fixed axes count.
    return len(wanted) == len(found) and all(
        isinstance(has, str) or has == wants or (isinstance(wants, str) and not is_input)
        for wants, has in zip(wanted, found, strict=True)
    )


def _show(dims: Sequence[int | str]) -> str:
    return f"[{', '.join(str(dim) or '?' for dim in dims)}]"
