"""Two steps at once, as branches of a CUDA graph."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import torch

A = TypeVar("A")
B = TypeVar("B")

# By the stream that they branch from: graphs of different streams run at the same time, and each
# stream has its own cuBLAS workspace.
_spare: dict[tuple[torch.cuda.Stream, bool], list[torch.cuda.Stream]] = defaultdict(list)


def capture_stream(device: torch.device, priority: int) -> torch.cuda.Stream:
    stream = torch.cuda.Stream(device, priority=priority)
    with torch.cuda.stream(stream):
        # Its cuBLAS workspace lasts. Placed among passing tensors, it would hold more pages.
        torch.cuda.current_blas_handle()  # type: ignore[no-untyped-call]
    return stream


def together(main: Callable[[], A], aside: Callable[[], B], filler: bool = False) -> tuple[A, B]:
    """A `filler` gets only the multiprocessors that `main` leaves idle."""
    trunk = torch.cuda.current_stream()
    spare = _spare[trunk, filler]
    branch = spare.pop() if spare else capture_stream(trunk.device, trunk.priority + filler)
    branch.wait_stream(trunk)
    try:
        with torch.cuda.stream(branch):
            second = aside()
        return main(), second
    finally:
        trunk.wait_stream(branch)
        spare.append(branch)
