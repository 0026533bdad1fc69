"""Attention among an image's tokens, or to a track's memories, on Hopper."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sam3_triton.kernels import nvrtc

_GROUP = _BOX = 64  # queries that four warps take; columns that one load brings


class Tiles(NamedTuple):
    groups: int  # in a block
    resident: int  # blocks on a multiprocessor
    step: int  # keys in a stage
    stages: int


# By the widths of a head's keys and values. Chosen on an H100.
_TILES = {
    (32, 32): Tiles(5, 1, 192, 4),
    (64, 64): Tiles(2, 2, 192, 2),
    (256, 64): Tiles(3, 1, 64, 5),
    (256, 256): Tiles(1, 1, 64, 3),
}


def suits(k: Tensor, v: Tensor, heads: int) -> bool:
    return (k.shape[-1] / heads, v.shape[-1] / heads) in _TILES


def self_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    out = v.new_empty(v.shape)
    _launch(q, k, v, heads, 0, 1, None, out, None)
    return out


def each_memory(q: Tensor, k: Tensor, v: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """As in `recall.py`. `real` is [tracks, slots]."""
    (tracks, slots), (memories, tokens, width) = real.shape, v.shape
    # Whole memories of one or two tracks would leave the GPU's last round half empty.
    splits = 2 if tracks <= 2 and tokens > 2 * _GROUP else 1
    parts = v.new_empty(memories * splits, tokens, width, dtype=torch.float32)
    scales = parts.new_empty(len(parts), tokens)
    _launch(q, k, v, 1, slots, splits, real, parts, scales)
    return parts, scales


def _launch(
    q: Tensor, k: Tensor, v: Tensor, heads: int, slots: int, splits: int, *rest: Tensor | None
) -> None:
    items, tokens, _ = k.shape
    widths = k.shape[-1] // heads, v.shape[-1] // heads
    key_box, value_box = (min(width, _BOX) for width in widths)
    tiles, parts = _TILES[widths], items * heads * splits
    stage_bytes = tiles.step * sum(widths) * 2 + 16  # with a barrier and a count
    program(tokens, heads, widths, slots, splits, q.dtype == torch.bfloat16).launch(
        "flash",
        parts * -(-tokens // (_GROUP * tiles.groups)),
        128 * tiles.groups,
        *(q, len(q), *q.stride()[:2]),
        nvrtc.tensor_map(q, 1, _GROUP, key_box),
        nvrtc.tensor_map(k, 1, tiles.step, key_box),
        nvrtc.tensor_map(v, 1, tiles.step, value_box),
        *(parts, *rest),
        shared_bytes=tiles.stages * stage_bytes + tiles.groups * _GROUP * key_box * 2,
        early=True,
    )


@cache
def program(
    tokens: int, heads: int, widths: tuple[int, int], slots: int, splits: int, bf16: bool
) -> nvrtc.Program:
    sizes = {"TOKENS": tokens, "HEADS": heads, "KEY_WIDTH": widths[0], "VALUE_WIDTH": widths[1]}
    tiles = {name.upper(): value for name, value in _TILES[widths]._asdict().items()}
    return nvrtc.Program("flash", **sizes, **tiles, SLOTS=slots, SPLITS=splits, BF16=bf16)
