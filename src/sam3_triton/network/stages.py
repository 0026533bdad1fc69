"""The stage modules by name."""

from collections.abc import Callable, Iterable
from pkgutil import resolve_name

import torch
from torch import nn

from sam3_triton.contract import STAGES, Precision
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.network.config import Config
from sam3_triton.network.weights import DTYPES, Weights, safetensors_source

STAGE_MODULES: dict[str, Callable[[Config, Weights], nn.Module]] = {
    name: resolve_name(stage.module) for name, stage in STAGES.items()
}


def load_stages(
    checkpoint: Checkpoint,
    stages: Iterable[str] | None = None,
    device: torch.device | str = "cpu",
    precision: Precision = "fp32",
) -> dict[str, nn.Module]:
    """By default, all that the checkpoint has. Call each with the contract's inputs, by name.

    >>> list(load_stages(Checkpoint.open("demo"), ["text-encoder"]))
    ['text-encoder']
    """
    source = safetensors_source(checkpoint.weight_files)
    weights = Weights(source, torch.device(device), DTYPES[precision])
    names = checkpoint.stages if stages is None else stages
    return {x: resolve_name(STAGES[x].module)(checkpoint.config, weights).eval() for x in names}
