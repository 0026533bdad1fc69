"""The sizes of a mask's small pieces, in one launch. `pipeline.track.masks` has the twin."""

from functools import cache

import torch
from torch import Tensor

from sam3_triton.kernels import nvrtc

_THREADS = 128


def piece_sizes(marked: Tensor, largest: int) -> Tensor:
    sizes, count = marked.new_empty(marked.shape, dtype=torch.float32), marked.numel()
    arguments = (marked.contiguous(), sizes, count, marked.shape[-1])
    program(largest).launch("piece_sizes", -(-count // _THREADS), _THREADS, *arguments)
    return sizes


@cache
def program(largest: int) -> nvrtc.Program:
    return nvrtc.Program("pieces", THREADS=_THREADS, LARGEST=largest)
