"""`matmul` for FP16, in CUDA C++: triton-lang can neither give warps roles nor share loads."""

from functools import cache
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sam3_triton.kernels import nvrtc
from sam3_triton.network.layers import Norm

Rotation = tuple[Tensor, Tensor]

# At 1008 px, the backbone's tiles fill about 95% of their rounds on 132 multiprocessors.
_TALL, _WIDE, _STEP, _STAGES = 192, 128, 64, 5
_OUTBOX_COLUMNS = 64  # what one warp stores at a time, for 16 rows
_THREADS = 384
# The stages and their two barriers, and an outbox for each of 8 warps.
_SHARED_BYTES = _STAGES * ((_TALL + _WIDE) * _STEP * 2 + 16) + 8 * 16 * _OUTBOX_COLUMNS * 2
_arrangements, _corrections = WeakIdKeyDictionary(), WeakIdKeyDictionary()


class Unfinished(NamedTuple):
    """A norm of which only the gains have been applied."""

    norm: Norm
    moments: Tensor  # [rows, parts, 2]: sums and sums of squares


def suits(weight: Tensor, rotation: Rotation | None) -> bool:
    """Beyond what `matmul.suits` asks."""
    head = 2 * rotation[0].shape[1] if rotation else 0
    if head and (_OUTBOX_COLUMNS % head or len(weight) % (3 * _OUTBOX_COLUMNS)):
        return False  # each outbox must hold whole heads, of one of q, k and v
    return weight.dtype == torch.float16


def matmul(
    x: Tensor,
    weight: Tensor,  # [outputs, inputs]
    bias: Tensor,
    activation: str | None = None,  # "gelu" or "relu"
    rotation: Rotation | None = None,  # turns the first two thirds of the outputs
    unfinished: Unfinished | None = None,  # of x
) -> Tensor:
    flat = x.reshape(-1, weight.shape[1]).contiguous()
    out = flat.new_empty(len(flat), len(weight))
    pairs = -(-len(flat) // _TALL) * -(-len(weight) // (2 * _WIDE))
    resident = torch.cuda.get_device_properties(x.device).multi_processor_count // 2
    norm, moments = unfinished or (None, None)
    parts = 0 if moments is None else moments.shape[1]
    program(*weight.shape, activation, len(rotation[0]) if rotation else 0, parts).launch(
        "ping_pong",
        2 * min(pairs, resident),
        _THREADS,
        nvrtc.tensor_map(flat, _TALL // 2, _STEP),
        nvrtc.tensor_map(weight, _WIDE, _STEP),
        *(bias, rotation and _arranged(*rotation), out, len(flat)),
        *((moments, _correction(weight, bias, norm), norm.eps) if norm else (None, None, 0.0)),
        shared_bytes=_SHARED_BYTES,
        early=True,
    )
    return out.view(*x.shape[:-1], len(weight))


@cache
def program(
    columns: int, depth: int, activation: str | None, turned_tokens: int, moments: int = 0
) -> nvrtc.Program:
    tile = {"TALL": _TALL, "WIDE": _WIDE, "STEP": _STEP, "STAGES": _STAGES}
    ending = {"GELU": activation == "gelu", "RELU": activation == "relu", "MOMENTS": moments}
    turn = {"TURNED": columns // 3 * 2 if turned_tokens else 0, "TOKENS": turned_tokens or 1}
    return nvrtc.Program("ping_pong", COLUMNS=columns, DEPTH=depth, **tile, **ending, **turn)


def _arranged(cos: Tensor, sin: Tensor) -> Tensor:
    """So that a warp reads neighbouring addresses: [16 columns, token, lane, 8 columns, 2]."""
    if cos not in _arrangements:
        both = torch.stack([cos, sin], -1).repeat(1, _OUTBOX_COLUMNS // 2 // cos.shape[1], 1)
        _arrangements[cos] = both.view(-1, 4, 2, 4, 2).permute(1, 0, 3, 2, 4).contiguous()
    return cast(Tensor, _arrangements[cos])


def _correction(weight: Tensor, bias: Tensor, norm: Norm) -> Tensor:
    """[outputs, 2]: what a mean of 1 adds to each output, and the output for a level token."""
    if weight not in _corrections:
        both = weight.double() @ torch.stack([norm.weight, norm.bias], 1).double()
        both[:, 1] += bias
        _corrections[weight] = both.float()
    return cast(Tensor, _corrections[weight])
