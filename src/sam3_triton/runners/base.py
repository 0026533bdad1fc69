"""The one interface that the pipeline has to the stages."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sam3_triton.contract import MAX_PROMPTS

Tensors = dict[str, Tensor]
# What the decoder has before any work at the masks' resolution: coarse features, and filters.
SKETCH = ("features", "filters")
_INLINE = 65_536  # the driver sends up to this many bytes with the command itself
_ONE_THREAD = 2_000_000  # bytes that are copied sooner than the threads of PyTorch wake
_LARGEST_PINNED = 32_000_000  # pinned memory is kept for reuse, never given back


class Runner(ABC):
    device: torch.device  # where outputs appear, and where inputs are best left
    only_queues = False  # whether `run` returns long before the GPU has done the work
    most_phrases = MAX_PROMPTS  # in one call of the text encoder
    paints_apart = False  # whether the decoder can give `SKETCH`, for `paint`

    @abstractmethod
    def run(
        self, stage: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        """Run one stage on the contract's tensors, at any size within `axis_ranges`.

        Inputs may have any float type, strides and device. The result holds at least `outputs`
        (by default, its `output_names`), belongs to the caller and is valid on the caller's
        current CUDA stream. Threads may call this at the same time.
        """

    def paint(self, pyramid: Mapping[str, Tensor], sketches: Sequence[Sequence[Tensor]]) -> Tensor:
        """Logits [masks, side, side], from each of these prompts' features and chosen filters."""
        raise NotImplementedError


def current_device(kind: str) -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
    )


def settle(device: torch.device) -> None:
    """Wait for this thread's work, before what pays no heed to its stream reads or frees memory."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without making the host wait for the work already queued on the GPU."""
    if tensor.is_cuda or device.type != "cuda" or tensor.nbytes > _LARGEST_PINNED:
        return tensor.to(device)
    source = tensor if tensor.nbytes <= _INLINE else _pinned(tensor)
    return source.to(device, non_blocking=True)


def staging(shape: Sequence[int], device: torch.device) -> Tensor:
    """Room for bytes on the host, which `upload` can send without copying them first."""
    pinned = device.type == "cuda" and math.prod(shape) <= _LARGEST_PINNED
    return torch.empty(shape, dtype=torch.uint8, pin_memory=pinned)


def _pinned(tensor: Tensor) -> Tensor:
    if tensor.dtype != torch.uint8 or tensor.nbytes > _ONE_THREAD:
        return tensor.pin_memory()
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[...] = tensor.numpy()
    return pinned


class Download:
    """A tensor on its way to the host, ahead of any work that is queued later."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=True)
        self._arrived = torch.Event(tensor.device) if tensor.is_cuda else None
        if self._arrived:
            self._arrived.record()

    def wait(self) -> Tensor:
        if self._arrived:
            self._arrived.synchronize()
        return self._tensor
