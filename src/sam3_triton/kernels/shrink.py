"""A convolution of very few channels, which cuDNN would pad, with its norm and GELU."""

import triton
import triton.language as tl
from torch import Tensor

from sam3_triton.kernels.matmul import exact_gelu
from sam3_triton.network.layers import Conv, Norm

_PIXELS, _MOST_OUTPUTS, _MOST_DEPTH = 128, 16, 64


def shrink(x: Tensor, conv: Conv, norm: Norm) -> Tensor:
    (outputs, inputs, size, _), (stride, padding, *_) = conv.weight.shape, conv.shape
    depth, side = size * size * inputs, x.shape[1]
    if outputs > _MOST_OUTPUTS or depth > _MOST_DEPTH:
        return NotImplemented
    small = (side + 2 * padding - size) // stride + 1
    out = conv.weight.new_empty(len(x), small, small, outputs)
    _shrink[(triton.cdiv(small * small, _PIXELS), len(x))](
        *(x.contiguous(), conv.weight.permute(0, 2, 3, 1).contiguous(), conv.bias),
        *(norm.weight, norm.bias, out, norm.eps, side, small, size, stride, padding, inputs),
        *(outputs, _PIXELS, max(16, triton.next_power_of_2(depth)), _MOST_OUTPUTS),
    )
    return out


@triton.jit
def _shrink(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    eps: float,
    SIDE: tl.constexpr,
    SMALL: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PIXELS: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = SIZE * SIZE * INPUTS
    item, pixel = tl.program_id(1), tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    tap, channel = tl.arange(0, DEPTH_BLOCK), tl.arange(0, OUTPUT_BLOCK)[None, :]
    row = pixel // SMALL * STRIDE - PADDING + (tap // INPUTS // SIZE)[None, :]
    column = pixel % SMALL * STRIDE - PADDING + (tap // INPUTS % SIZE)[None, :]
    inside = (tap < DEPTH)[None, :] & (row >= 0) & (row < SIDE) & (column >= 0) & (column < SIDE)
    at = ((item * SIDE + row) * SIDE + column) * INPUTS + (tap % INPUTS)[None, :]
    real = channel < OUTPUTS
    weights = tl.load(weight + channel * DEPTH + tap[:, None], real & (tap < DEPTH)[:, None], 0.0)
    patches = tl.load(x + at, inside, other=0.0).to(weights.dtype)
    sums = tl.dot(patches, weights, input_precision="ieee") + tl.load(bias + channel, real, 0.0)
    centred = tl.where(real, sums - tl.sum(sums, 1)[:, None] / OUTPUTS, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / OUTPUTS + eps)
    result = exact_gelu(normed * tl.load(scale + channel, real) + tl.load(shift + channel, real))
    out += (item * SMALL * SMALL + pixel) * OUTPUTS + channel
    tl.store(out, result.to(weights.dtype), real & (pixel < SMALL * SMALL))
