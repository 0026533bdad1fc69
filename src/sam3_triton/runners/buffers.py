"""Tensors laid out for a runtime that reads and writes raw memory."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from sam3_triton.artifacts.tensors import output_shapes
from sam3_triton.contract import ModelSpec, StageSpec

Tensors = dict[str, Tensor]


def input_buffers(
    stage: StageSpec,
    spec: ModelSpec,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str] | None,
    device: torch.device,
) -> Tensors:
    """Every input of the file, dense and in its type."""
    given = dict(inputs)
    if "mask_ranks" in stage.input_names:
        if outputs is not None and "pred_masks" not in outputs:  # a graph paints at least one
            given["mask_ranks"] = torch.zeros(1, device=device)
        elif "mask_ranks" not in given:
            given["mask_ranks"] = torch.arange(spec.queries, device=device)
    return {
        tensor.name: given[tensor.name].to(device, getattr(torch, tensor.dtype)).contiguous()
        for tensor in stage.inputs
    }


def output_buffers(stage: StageSpec, inputs: Tensors, device: torch.device) -> Tensors:
    shapes = output_shapes(stage, {name: tensor.shape for name, tensor in inputs.items()})
    return {
        out.name: torch.empty(shapes[out.name], dtype=getattr(torch, out.dtype), device=device)
        for out in stage.outputs
    }


def in_slices(
    run: Callable[[Tensors], Tensors], inputs: Mapping[str, Tensor], rows: int
) -> Tensors:
    """Call `run` on at most `rows` images or prompts at a time. They share what is not theirs."""
    own = [name for name in inputs if not name.startswith("fpn_") and name != "mask_ranks"]
    parts = [
        run({**inputs, **{name: inputs[name][start : start + rows] for name in own}})
        for start in range(0, len(inputs[own[0]]), rows)
    ]
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
