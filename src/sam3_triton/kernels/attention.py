"""Attention with a bias that is never spread out in memory, and with few queries or keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sam3_triton.kernels import self_attention
from sam3_triton.kernels.early import await_inputs, can_start_early

_LARGE = 256  # queries and keys
_QUERIES = 64
_MOST_STEPS = 4
_STRIP = 8


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    bias: Tensor | None = None,
    row_bias: Tensor | None = None,
) -> Tensor:
    if q.dtype == torch.float32:
        return NotImplemented
    (batch, queries, width), keys = q.shape, k.shape[1]
    if bias is None and min(queries, keys) >= _LARGE:
        fits = self_attention.suits(q, k, heads)
        return self_attention.self_attention(q, k, v, heads) if fits else NotImplemented

    # Where there are many keys, several programs share them, since the queries alone would leave
    # most of the GPU idle. Keys that form a grid are shared out in strips of columns.
    if bias is None or row_bias is None:
        columns, key_block = 0, min(128, max(16, triton.next_power_of_2(keys)))
        steps = min(triton.cdiv(keys, key_block), _MOST_STEPS)
        splits = triton.cdiv(keys, key_block * steps)
    else:
        columns, key_block = bias.shape[-1], _STRIP * _STRIP
        steps, splits = triton.cdiv(row_bias.shape[-1], _STRIP), triton.cdiv(columns, _STRIP)
    head_width = width // heads
    head_block = max(16, triton.next_power_of_2(head_width))
    out = q.new_empty(batch, queries, width)
    parts = q.new_empty(splits, *out.shape, dtype=torch.float32) if splits > 1 else out
    scales = q.new_empty(splits, batch, queries, heads, dtype=torch.float32) if splits > 1 else None
    bias, row_bias = (
        x if x is None else x.expand(batch, heads, queries, -1) for x in (bias, row_bias)
    )
    _attend[(triton.cdiv(queries, _QUERIES), batch * heads, splits)](
        *(q, k, v, bias, row_bias, parts, scales),
        *(x.stride()[:2] for x in (q, k, v)),
        *((0, 0, 0) if x is None else x.stride()[:3] for x in (bias, row_bias)),
        *(
            queries,
            keys,
            columns,
            _STRIP,
            heads,
            head_width,
            head_block,
            _QUERIES,
            key_block,
            steps,
        ),
        num_stages=2,
        launch_pdl=can_start_early(q),
    )
    if splits > 1:
        rows = batch * queries * heads
        _join[(triton.cdiv(rows, 8),)](
            *(parts, scales, out, rows, splits, head_width, head_block, 8),
            launch_pdl=can_start_early(q),
        )
    return out


@triton.jit(do_not_specialize=["queries"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    row_bias: tl.tensor,
    out: tl.tensor,  # [splits, batch, queries, width]
    scales: tl.tensor,  # [splits, batch, queries, heads]: log2 of each split's softmax sum
    q_steps: tl.tuple,
    k_steps: tl.tuple,
    v_steps: tl.tuple,
    bias_steps: tl.tuple,
    row_steps: tl.tuple,
    queries: int,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIP: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    LOG2_E: tl.constexpr = 1.4426950408889634
    item, head, split = tl.program_id(1) // HEADS, tl.program_id(1) % HEADS, tl.program_id(2)
    query = tl.program_id(0) * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    asked = tl.minimum(query, queries - 1)[:, None]
    channel = head * HEAD_WIDTH + tl.arange(0, HEAD_BLOCK)[None, :]
    in_head = tl.arange(0, HEAD_BLOCK)[None, :] < HEAD_WIDTH
    offset = tl.arange(0, KEY_BLOCK)
    await_inputs()
    asking = tl.load(q + item * q_steps[0] + asked * q_steps[1] + channel, in_head, other=0.0)
    if bias is not None:
        bias += item * bias_steps[0] + head * bias_steps[1] + asked * bias_steps[2]
    if row_bias is not None:
        row_bias += item * row_steps[0] + head * row_steps[1] + asked * row_steps[2]
        column = split * STRIP + offset % STRIP
        column_bias = tl.load(bias + column[None, :], column[None, :] < COLUMNS, other=0.0)

    top = tl.full([QUERY_BLOCK], -1e30, tl.float32)
    total = tl.zeros([QUERY_BLOCK], tl.float32)
    mixed = tl.zeros([QUERY_BLOCK, HEAD_BLOCK], tl.float32)
    for step in range(STEPS):
        if row_bias is not None:
            key = (step * STRIP + offset // STRIP) * COLUMNS + column
            real = (column < COLUMNS) & (key < KEYS)
        else:
            key = (split * STEPS + step) * KEY_BLOCK + offset
            real = key < KEYS
        wanted = real[:, None] & in_head
        keys = tl.load(k + item * k_steps[0] + key[:, None] * k_steps[1] + channel, wanted, 0.0)
        values = tl.load(v + item * v_steps[0] + key[:, None] * v_steps[1] + channel, wanted, 0.0)
        scores = tl.dot(asking, keys.T) * HEAD_WIDTH**-0.5
        if row_bias is not None:
            rows = step * STRIP + tl.arange(0, STRIP)[None, :]
            by_row = tl.load(row_bias + rows, rows < KEYS // COLUMNS, other=0.0)[:, :, None]
            by_row = tl.broadcast_to(by_row, [QUERY_BLOCK, STRIP, STRIP])
            scores += column_bias + tl.reshape(by_row, [QUERY_BLOCK, KEY_BLOCK])
        elif bias is not None:
            scores += tl.load(bias + key[None, :], real[None, :], other=0.0)
        scores = tl.where(real[None, :], scores * LOG2_E, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * fade + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(values.dtype), values, mixed * fade[:, None])
        top = new_top

    row = (split * (tl.num_programs(1) // HEADS) + item) * queries + query
    result = (mixed / total[:, None]).to(out.dtype.element_ty)
    inside = query < queries
    tl.store(out + row[:, None] * HEADS * HEAD_WIDTH + channel, result, inside[:, None] & in_head)
    if scales is not None:
        tl.store(scales + row * HEADS + head, top + tl.log2(total), inside)


@triton.jit(do_not_specialize=["rows"])
def _join(
    parts: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: int,
    SPLITS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, HEAD_BLOCK)[None, :]
    inside = (row < rows) & (channel < HEAD_WIDTH)
    top = tl.full([ROWS, 1], -1e30, tl.float32)
    total = tl.zeros([ROWS, 1], tl.float32)
    mixed = tl.zeros([ROWS, HEAD_BLOCK], tl.float32)
    await_inputs()
    for split in tl.static_range(SPLITS):
        scale = tl.load(scales + split * rows + row, row < rows, other=0.0)
        part = tl.load(parts + (split * rows + row) * HEAD_WIDTH + channel, inside, other=0.0)
        new_top = tl.maximum(top, scale)
        share, fade = tl.exp2(scale - new_top), tl.exp2(top - new_top)
        total, mixed, top = total * fade + share, mixed * fade + part * share, new_top
    tl.store(out + row * HEAD_WIDTH + channel, (mixed / total).to(out.dtype.element_ty), inside)
