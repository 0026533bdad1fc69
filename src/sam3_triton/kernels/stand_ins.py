"""Which kernel stands in for which of the network's operations."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sam3_triton import kernels
from sam3_triton.kernels import attention, boxes, branches, matmul, norm, pixels, recall, rotary
from sam3_triton.kernels.fp8 import Fp8Linear
from sam3_triton.kernels.shrink import shrink
from sam3_triton.kernels.small_linear import small_linear
from sam3_triton.network import clicks, masks, memory, ops, queries, vision

_MANY_ROWS = 1024  # below this, cuBLAS has better tiles than ours
_VERY_MANY_ROWS, _SHALLOW = 30_000, 256
_SMALL_FP32 = 2048  # rows
_SMALL_HALF = 2**27  # multiplications


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    if bias is None or activation not in (None, "relu", "gelu"):
        return NotImplemented
    if _is_small(x, weight):
        return small_linear(x, weight, bias, activation)
    # For these, cuBLAS would first clear its workspace, which takes a launch.
    shallow = x.shape[:-1].numel() >= _VERY_MANY_ROWS and weight.shape[1] <= _SHALLOW
    product = _ping_pong(x, weight, bias, activation, None) if activation or shallow else None
    if product is not None:
        return product
    if activation == "gelu" and _worth_fusing(x, weight):
        return matmul.matmul(x, weight, bias, gelu=True)
    return cublas_linear(x, weight, bias, activation)


def cublas_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    if activation == "gelu":
        return F.gelu(F.linear(x, weight, bias))  # which computes in FP32 by itself
    if activation == "relu" and bias is not None:
        flat = torch._addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.T)
        return flat.view(*x.shape[:-1], -1)
    return NotImplemented


def project_rotated(x: Tensor, packed: Any, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    layer = packed.whole
    if isinstance(layer, Fp8Linear):
        qkv = layer(x, (cos, sin))
    elif (product := _ping_pong(x, layer.weight, layer.bias, None, (cos, sin))) is not None:
        qkv = product
    elif _worth_fusing(x, layer.weight):
        qkv = matmul.matmul(x, layer.weight, layer.bias, rotation=(cos, sin))
    else:
        qkv = rotary.rotate(layer(x), cos, sin)
    return tuple(qkv.chunk(3, -1))


def run_blocks(stream: Tensor, blocks: Sequence[Any], rotations: Sequence[Any]) -> Tensor:
    if kernels.runs_hoppers_own(stream.device):
        from sam3_triton.kernels import residual

        if residual.suits(blocks[0], rotations[0]):
            return residual.run_blocks(stream, blocks, rotations)
    return NotImplemented


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, padding: Tensor | None) -> Tensor:
    q, k, v = (x.expand(max(len(q), len(k)), -1, -1) for x in (q, k, v))
    return attention.attention(q, k, v, heads, padding)


def laid_out(x: Tensor) -> Tensor:
    if x.stride(-1) != 1 or x.shape[-1] * x.element_size() % 16:
        return NotImplemented
    return x.view(torch.complex128).contiguous().view(x.dtype)  # moves 16 bytes at a time


def _is_small(x: Tensor, weight: Tensor) -> bool:
    rows = x.shape[:-1].numel()
    if x.dtype == torch.float32:
        return rows < _SMALL_FP32
    return rows * weight.numel() <= _SMALL_HALF


def _ping_pong(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    activation: str | None,
    rotation: tuple[Tensor, Tensor] | None,
) -> Tensor | None:
    if _worth_fusing(x, weight) and kernels.compiles_cuda(x.device):
        from sam3_triton.kernels import ping_pong

        if ping_pong.suits(weight, rotation):
            return ping_pong.matmul(x, weight, bias, activation, rotation)
    return None


def _worth_fusing(x: Tensor, weight: Tensor) -> bool:
    return x.shape[:-1].numel() >= _MANY_ROWS and matmul.suits(x, weight)


_EVERYWHERE: ops.Replacements = {
    ops.linear: cublas_linear,
    ops.add_norm: norm.add_norm,
    ops.project_rotated: project_rotated,
    ops.together: branches.together,
    ops.laid_out: laid_out,
    ops.conv3x3: pixels.conv3x3,
    queries.move_boxes: boxes.move_boxes,
    masks.refine_pixels: pixels.refine_pixels,
}
_FROM_AMPERE: ops.Replacements = {
    ops.linear: linear,
    ops.attention: attention.attention,
    ops.edge_bias: boxes.edge_bias,
    clicks.attend: attend,
    memory.shrink: shrink,
    memory.recall: recall.recall,
    vision.run_blocks: run_blocks,
}


def for_generation(generation: int) -> ops.Replacements:
    return {**_EVERYWHERE, **(_FROM_AMPERE if generation >= kernels.AMPERE else {})}
