"""The backbone's blocks with no pass for a residual sum or a norm, for FP16 on Hopper.

A norm is split between the products around it. The one before adds to the stream and finds each
token's moments. The one after multiplies the scaled stream, and then corrects for those moments.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sam3_triton.kernels import nvrtc, ping_pong
from sam3_triton.kernels.ping_pong import Unfinished
from sam3_triton.network import ops
from sam3_triton.network.layers import Linear
from sam3_triton.network.vision import Block, Rotation

_TALL, _WIDE, _STEP, _STAGES = 160, 256, 64, 4
_THREADS = 384
_SHARED_BYTES = _STAGES * ((_TALL + _WIDE) * _STEP * 2 + 16)


def suits(block: Block, rotation: Rotation) -> bool:
    qkv, widen = block.attention.qkv.whole, block.mlp[0]
    return (
        isinstance(widen, Linear)
        and widen.activation == "gelu"
        and ping_pong.suits(qkv.weight, (rotation.cos, rotation.sin))
        and not (widen.weight.shape[1] % (2 * _WIDE) or len(widen.weight) % _STEP)
        and not block.grid % block.window
    )


def run_blocks(stream: Tensor, blocks: Sequence[Any], rotations: Sequence[Rotation]) -> Tensor:
    """It overwrites the stream."""
    x, unfinished = blocks[0].norm1(stream).value, None
    for block, rotation, following in zip(blocks, rotations, [*blocks[1:], None], strict=True):
        attention, (widen, narrow) = block.attention, block.mlp
        layer, turn = attention.qkv.whole, (rotation.cos, rotation.sin)
        qkv = ping_pong.matmul(x, layer.weight, layer.bias, None, turn, unfinished)
        q, k, v = qkv.view(-1, len(rotation.cos), qkv.shape[-1]).chunk(3, -1)
        mixed = ops.attention(q, k, v, attention.heads)
        x, moments = add_product(stream, mixed, attention.output, block.norm2.weight)
        unfinished = Unfinished(block.norm2, moments)
        hidden = ping_pong.matmul(x, widen.weight, widen.bias, "gelu", None, unfinished)
        gains = following.norm1.weight if following else torch.ones_like(block.norm1.weight)
        x, moments = add_product(stream, hidden, narrow, gains)
        unfinished = following and Unfinished(following.norm1, moments)
    return x


def add_product(stream: Tensor, x: Tensor, layer: Linear, gains: Tensor) -> tuple[Tensor, Tensor]:
    """Adds `layer(x)` in place. Returns the stream times `gains`, and its moments in parts."""
    columns, depth = layer.weight.shape
    flat = x.reshape(-1, depth).contiguous()
    scaled = flat.new_empty(stream.shape)
    moments = stream.new_empty(len(flat), columns // _WIDE, 2)
    dealt = layer.weight.view(-1, 8, 4, depth).transpose(1, 2)
    program(columns, depth).launch(
        "residual",
        -(-len(flat) // _TALL) * (columns // _WIDE),
        _THREADS,
        nvrtc.tensor_map(flat, _TALL // 2, _STEP),
        nvrtc.tensor_map(dealt, _WIDE // 32, 4, 8, _STEP),
        *(layer.bias, gains, stream, scaled, moments, len(flat)),
        shared_bytes=_SHARED_BYTES,
        early=True,
    )
    return scaled, moments


@cache
def program(columns: int, depth: int) -> nvrtc.Program:
    tile = {"TALL": _TALL, "WIDE": _WIDE, "STEP": _STEP, "STAGES": _STAGES}
    return nvrtc.Program("residual", COLUMNS=columns, DEPTH=depth, **tile)
