"""Tensors as a graph, a plan or a Triton model wants them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from sam3_triton.artifacts.configs import Signature
from sam3_triton.artifacts.tensors import output_shapes
from sam3_triton.contract import PLANNED_TRACKS, STAGES, TRACKING, ModelSpec, StageSpec, axis_ranges
from sam3_triton.errors import InvalidInput
from sam3_triton.runners.base import Tensors

Run = TypeVar("Run", bound=Callable[..., Tensors])


def call_of(
    stage: str,
    signature: Signature,
    spec: ModelSpec,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str] | None,
) -> tuple[Tensors, list[str]]:
    """Every input, since a plan has no optional ones, and the outputs to ask for."""
    given, wanted = dict(inputs), list(outputs or usual_outputs(stage, signature.outputs))
    check_outputs(wanted, signature.outputs)
    for tensor in STAGES[stage].inputs if stage in STAGES else ():
        if tensor.picks and tensor.picks not in wanted:  # a graph computes at least one
            given[tensor.name] = torch.arange(1)
        elif tensor.picks and tensor.name not in given:
            given[tensor.name] = torch.arange(axis_ranges(spec)[str(tensor.dims[0])].max)
    return typed(given, signature.inputs), wanted


def usual_outputs(stage: str, there: Collection[str]) -> list[str]:
    return [name for name in there if stage not in STAGES or name in STAGES[stage].output_names]


def check_outputs(wanted: Sequence[str], there: Collection[str]) -> None:
    if lacking := [name for name in wanted if name not in there]:
        what = "semantic mask" if lacking[0] == "semantic_seg" else lacking[0]
        raise InvalidInput(
            f"this model's files have no {what}: ask without it, "
            "or export the checkpoint with `sam3 export`"
        )


def typed(tensors: Mapping[str, Tensor], types: Mapping[str, str]) -> Tensors:
    """Dense and in C order. Through a flat view, so that axes of size 1 get plain strides too."""
    dense = {name: tensors[name].to(getattr(torch, x)).contiguous() for name, x in types.items()}
    return {name: tensor.view(-1).view(tensor.shape) for name, tensor in dense.items()}


def buffers_for(
    stage: StageSpec,
    spec: ModelSpec,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str] | None,
    device: torch.device,
) -> tuple[Tensors, Tensors]:
    """A file's inputs, and room for all its outputs, for a runtime that works on raw memory."""
    types = Signature(*({x.name: x.dtype for x in side} for side in (stage.inputs, stage.outputs)))
    given = call_of(stage.name, types, spec, inputs, outputs)[0]
    shapes = output_shapes(stage, axis_ranges(spec), {name: x.shape for name, x in given.items()})
    return {name: tensor.to(device) for name, tensor in given.items()}, {
        name: torch.empty(shapes[name], dtype=getattr(torch, dtype), device=device)
        for name, dtype in types.outputs.items()
    }


def few_tracks_at_a_time(run: Run) -> Run:
    """For the `run` of a runner whose stages may be plans."""

    @wraps(run)
    def sliced(
        self: Any, stage: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> Tensors:
        if stage not in TRACKING:
            return run(self, stage, inputs, outputs)
        return in_slices(
            lambda some: run(self, stage, some, outputs), stage, inputs, PLANNED_TRACKS
        )

    return cast(Run, sliced)


def in_slices(
    run: Callable[[Tensors], Tensors], stage: str, inputs: Mapping[str, Tensor], rows: int
) -> Tensors:
    """Call `run` on at most `rows` images or prompts at a time."""
    own = STAGES[stage].row_inputs
    parts = [
        run({**inputs, **{name: inputs[name][start : start + rows] for name in own}})
        for start in range(0, len(inputs[own[0]]), rows)
    ]
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
