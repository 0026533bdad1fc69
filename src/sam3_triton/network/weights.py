"""Strict, lazy access to a checkpoint's tensors: each layer asks for what it needs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sam3_triton.errors import CheckpointError
from sam3_triton.network.config import TIED, tensor_name

Source = Callable[[str, tuple[int, ...]], Tensor]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix. `weights / "mlp"` descends."""

    source: Source
    device: torch.device
    dtype: torch.dtype  # of matrix products; whatever must stay FP32 asks for `exact`
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def exact(self) -> "Weights":
        return replace(self, dtype=torch.float32)

    def read(self, name: str, *shape: int) -> Tensor:
        # Copied, so that no tensor keeps the file mapped.
        return self.source(self.prefix + name, shape).to(self.device, copy=True).to(self.dtype)


def safetensors_source(files: Iterable[Path]) -> Source:
    """Reads plain and sharded files, with or without the Hub's `detector_model.` prefix."""
    places = {}
    for path in files:
        try:
            file = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from None
        for key in file.keys():  # noqa: SIM118 (not a dict)
            places[tensor_name(key)] = (file, key)
    for name, twin in (TIED, TIED[::-1]):
        if twin in places:
            places.setdefault(name, places[twin])

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in places:
            raise CheckpointError(f"the checkpoint has no tensor {name}")
        file, key = places[name]
        tensor: Tensor = file.get_tensor(key)
        if tensor.shape != shape:
            raise CheckpointError(
                f"tensor {key} has shape {list(tensor.shape)}; config.json implies {list(shape)}"
            )
        return tensor

    return read
