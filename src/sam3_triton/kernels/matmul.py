"""The backbone's matrix products, with GELU or the rotary embedding applied before the store.

Both work on the FP32 sums, so they are no less exact than as separate steps. The loads use
Hopper's tensor memory accelerator, and the tiles are sized for its shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sam3_triton.kernels import is_hopper
from sam3_triton.kernels.rotary import turn

# Rows, columns, warps and pipeline stages: the fastest of 16 tried on an H100.
_GELU_TILES = (256, 128, 8, 3)
_ROTARY_TILES = (128, 256, 8, 3)
_PLAIN_TILES = (128, 128, 4, 5)
_STEP_BYTES = 128


def suits(x: Tensor, weight: Tensor) -> bool:
    aligned = all(side * weight.element_size() % 16 == 0 for side in weight.shape)
    return aligned and weight.element_size() <= 2 and is_hopper(x.device)


def matmul(
    x: Tensor,
    weight: Tensor,  # [outputs, inputs]
    bias: Tensor,
    *,
    gelu: bool = False,
    rotation: tuple[Tensor, Tensor] | None = None,  # turns the first two thirds of the outputs
    scale: Tensor | None = None,  # [outputs], for FP8 weights
    dtype: torch.dtype | None = None,
) -> Tensor:
    columns, depth = weight.shape
    flat = x.reshape(-1, depth).contiguous()
    out = flat.new_empty(len(flat), columns, dtype=dtype or x.dtype)
    tall, wide, warps, stages = _GELU_TILES if gelu else _ROTARY_TILES if rotation else _PLAIN_TILES
    step = _STEP_BYTES // weight.element_size()
    tiles = triton.cdiv(len(flat), tall) * triton.cdiv(columns, wide)
    resident = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    cos, sin = rotation or (None, None)
    tokens, pairs = rotation[0].shape if rotation else (1, 1)
    _matmul[(min(tiles, resident),)](
        TensorDescriptor.from_tensor(flat, [tall, step]),
        TensorDescriptor.from_tensor(weight, [wide, step]),
        TensorDescriptor.from_tensor(out, [tall, wide // 2]),
        *(bias, scale, cos, sin, tiles, tokens, pairs, columns, depth, gelu, tall, wide, step),
        num_warps=warps,
        num_stages=stages,
    )
    return out.view(*x.shape[:-1], columns)


@triton.jit
def exact_gelu(x: tl.tensor) -> tl.tensor:
    """The erf form, to 5e-7: the polynomial is a minimax fit to log2 of the normal tail."""
    t = tl.minimum(tl.abs(x), 6.0)
    tail = (-0.00047885428 * t + 0.00712695106) * t - 0.0519446527
    tail = ((tail * t - 0.459848641) * t - 1.15086374) * t - 1.00002448
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL) - t * tl.exp2(tail)


@triton.jit(do_not_specialize=["tiles"])
def _matmul(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    bias: tl.tensor,
    scale: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tiles: int,
    TOKENS: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GELU: tl.constexpr,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (COLUMNS + WIDE - 1) // WIDE
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        top, left = tile // ACROSS * TALL, tile % ACROSS * WIDE
        sums = tl.zeros([TALL, WIDE], tl.float32)
        for start in range(0, DEPTH, STEP):
            sums = tl.dot(x.load([top, start]), weight.load([left, start]).T, sums)
        # Stored in halves, which leaves more shared memory for the loads.
        halves = tl.split(tl.permute(tl.reshape(sums, [TALL, 2, WIDE // 2]), (0, 2, 1)))
        for side in tl.static_range(2):
            half, edge = halves[side], left + side * (WIDE // 2)
            column = edge + tl.arange(0, WIDE // 2)
            if scale is not None:
                half *= tl.load(scale + column, column < COLUMNS, other=0.0)[None, :]
            half += tl.load(bias + column, column < COLUMNS, other=0.0).to(tl.float32)[None, :]
            if GELU:
                half = exact_gelu(half)
            if cos is not None:
                half = turn(half, cos, sin, top, edge, COLUMNS // 3 * 2, TOKENS, PAIRS)
            out.store([top, edge], half.to(out.dtype))
