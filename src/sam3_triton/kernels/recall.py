"""Attention to a track's memories. Each memory gets programs of its own, and an empty slot none.

So one object fills the GPU, and one CUDA graph serves pasts of any length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sam3_triton.kernels import runs_hoppers_own
from sam3_triton.kernels.rotary import turn
from sam3_triton.network.layers import Linear
from sam3_triton.network.memory import Past

_QUERIES, _STEP = 64, 32  # with two pipeline stages, within 99 kB of shared memory
_ROWS = 32


def recall(x: Tensor, past: Past, q: Linear, k: Linear, cos: Tensor, sin: Tensor) -> Tensor:
    tracks, slots, tokens, narrow = past.memories.shape
    width = x.shape[-1]
    if x.dtype == torch.float32 or width & (width - 1) or width < 16:
        return NotImplemented
    asking, real = q(x).contiguous(), past.real.contiguous()
    values = past.memories.contiguous().flatten(0, 1)
    blocks = triton.cdiv(tokens, _ROWS)
    _turn_queries[(blocks, len(asking))](asking, cos, sin, tokens, width, _ROWS)
    keys = values.new_empty(tracks * slots, tokens, width)
    _make_keys[(blocks, len(keys))](
        *(values, past.places, past.times.contiguous(), real, k.weight, k.bias, cos, sin, keys),
        *(tokens, narrow, width, _ROWS),
    )

    parts, scales = _each_memory(asking, keys, values, real)
    out, pointers = values.new_empty(tracks, tokens, narrow), past.pointers.shape[1]
    _join[(blocks, tracks)](
        *(asking, k(past.timed_pointers).contiguous(), past.pointers.contiguous()),
        *(past.real_pointers.contiguous(), real, parts, scales, out, len(asking)),
        *(slots, len(parts) // len(keys), pointers, tokens, narrow, width, _ROWS),
    )
    return out


def _each_memory(q: Tensor, k: Tensor, v: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Attention to each part of each memory alone, and log2 of each one's softmax sum."""
    if runs_hoppers_own(q.device):
        from sam3_triton.kernels import flash

        if flash.suits(k, v, 1):
            return flash.each_memory(q, k, v, real)
    (_, tokens, narrow), width = v.shape, k.shape[-1]
    parts = torch.empty_like(v, dtype=torch.float32)
    scales = parts.new_empty(len(parts), tokens)
    _attend[(triton.cdiv(tokens, _QUERIES), len(k))](
        TensorDescriptor.from_tensor(q, [1, _QUERIES, width]),
        TensorDescriptor.from_tensor(k, [1, _STEP, width]),
        TensorDescriptor.from_tensor(v, [1, _STEP, narrow]),
        *(real, parts, scales, len(q), real.shape[1], tokens, narrow, width, _QUERIES, _STEP),
        num_stages=2,
    )
    return parts, scales


@triton.jit
def _turn_queries(
    q: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    top = tl.program_id(0) * ROWS
    token = top + tl.arange(0, ROWS)[:, None]
    q += (tl.program_id(1) * TOKENS + token) * WIDTH + tl.arange(0, WIDTH)[None, :]
    tile = turn(
        tl.load(q, token < TOKENS).to(tl.float32),
        cos,
        sin,
        top,
        tl.zeros([], tl.int32),
        WIDTH,
        TOKENS,
        WIDTH // 2,
    )
    tl.store(q, tile.to(q.dtype.element_ty), token < TOKENS)


@triton.jit
def _make_keys(
    memories: tl.tensor,
    places: tl.tensor,
    times: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    TOKENS: tl.constexpr,
    NARROW: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    slot, top = tl.program_id(1), tl.program_id(0) * ROWS
    if tl.load(real + slot):
        token = top + tl.arange(0, ROWS)[:, None]
        inner, outer, inside = tl.arange(0, NARROW), tl.arange(0, WIDTH)[None, :], token < TOKENS
        at = token * NARROW + inner[None, :]
        placed = tl.load(memories + slot * TOKENS * NARROW + at, inside, other=0.0).to(tl.float32)
        placed += tl.load(places + at, inside, other=0.0)
        placed += tl.load(times + slot * NARROW + inner)[None, :]
        projection = tl.load(weight + outer * NARROW + inner[:, None])
        tile = tl.dot(placed.to(projection.dtype), projection) + tl.load(bias + outer)
        tile = turn(tile, cos, sin, top, tl.zeros([], tl.int32), WIDTH, TOKENS, WIDTH // 2)
        tl.store(keys + (slot * TOKENS + token) * WIDTH + outer, tile.to(projection.dtype), inside)


@triton.jit
def _mix(
    scores: tl.tensor,
    values: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
    shares, fade = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
    total = total * fade + tl.sum(shares, 1)
    return new_top, total, tl.dot(shares.to(values.dtype), values, mixed * fade[:, None])


@triton.jit(do_not_specialize=["askers"])
def _attend(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    real: tl.tensor,
    parts: tl.tensor,
    scales: tl.tensor,  # log2 of each part's softmax sum
    askers: int,  # 1 where one row of queries serves every track
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    NARROW: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    SCALE: tl.constexpr = 1.4426950408889634 * WIDTH**-0.5  # for powers of 2
    WHOLE: tl.constexpr = TOKENS // STEP * STEP
    slot, first = tl.program_id(1), tl.program_id(0) * QUERIES
    if tl.load(real + slot):
        asking = q.load([slot // SLOTS % askers, first, 0]).reshape(QUERIES, WIDTH)
        top = tl.full([QUERIES], -1e30, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        mixed = tl.zeros([QUERIES, NARROW], tl.float32)
        for start in range(0, WHOLE, STEP):
            scores = tl.dot(asking, k.load([slot, start, 0]).reshape(STEP, WIDTH).T)
            values = v.load([slot, start, 0]).reshape(STEP, NARROW)
            top, total, mixed = _mix(scores, values, top, total, mixed, SCALE)
        if WHOLE < TOKENS:
            last = tl.dot(asking, k.load([slot, WHOLE, 0]).reshape(STEP, WIDTH).T)
            last = tl.where(tl.arange(0, STEP)[None, :] < TOKENS - WHOLE, last, -1e30)
            rest = v.load([slot, WHOLE, 0]).reshape(STEP, NARROW)
            top, total, mixed = _mix(last, rest, top, total, mixed, SCALE)
        query = first + tl.arange(0, QUERIES)
        row, inside = slot * TOKENS + query, query < TOKENS
        at = row[:, None] * NARROW + tl.arange(0, NARROW)[None, :]
        tl.store(parts + at, mixed / total[:, None], inside[:, None])
        tl.store(scales + row, top + tl.log2(total), inside)


@triton.jit(do_not_specialize=["askers"])
def _join(
    q: tl.tensor,
    pointer_keys: tl.tensor,
    pointers: tl.tensor,
    real_pointers: tl.tensor,
    real: tl.tensor,
    parts: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    askers: int,
    SLOTS: tl.constexpr,
    SPLITS: tl.constexpr,
    POINTERS: tl.constexpr,
    TOKENS: tl.constexpr,
    NARROW: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The memories' parts, and attention to the few pointers."""
    SCALE: tl.constexpr = 1.4426950408889634 * WIDTH**-0.5
    track, inner, outer = tl.program_id(1), tl.arange(0, NARROW)[None, :], tl.arange(0, WIDTH)
    query = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    asked = tl.minimum(query, TOKENS - 1)
    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, NARROW], tl.float32)
    for split in tl.static_range(SLOTS * SPLITS):
        filled = tl.load(real + track * SLOTS + split // SPLITS)
        row = (track * SLOTS * SPLITS + split) * TOKENS + asked
        scale = tl.load(scales + row, filled, other=float("-inf"))
        part = tl.load(parts + row[:, None] * NARROW + inner, filled, other=0.0)
        new_top = tl.maximum(top, scale)
        share, fade = tl.exp2(scale - new_top), tl.exp2(top - new_top)
        total, top = total * fade + share, new_top
        mixed = mixed * fade[:, None] + part * share[:, None]

    asking = tl.load(q + (track % askers * TOKENS + asked[:, None]) * WIDTH + outer[None, :])
    for start in range(0, POINTERS, 32):
        index = start + tl.arange(0, 32)
        at = track * POINTERS + index
        held = tl.load(real_pointers + at, index < POINTERS, other=0)
        keys = tl.load(pointer_keys + at[:, None] * WIDTH + outer[None, :], held[:, None], 0.0)
        values = tl.load(pointers + at[:, None] * NARROW + inner, held[:, None], 0.0)
        scores = tl.where(held[None, :], tl.dot(asking, keys.T), float("-inf"))
        top, total, mixed = _mix(scores, values, top, total, mixed, SCALE)
    out += (track * TOKENS + query[:, None]) * NARROW + inner
    tl.store(out, (mixed / total[:, None]).to(asking.dtype), query[:, None] < TOKENS)
