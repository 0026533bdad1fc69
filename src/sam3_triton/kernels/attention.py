"""Attention with a bias that is never spread out in memory, and with few queries or keys.

Keys are taken a row at a time: an image's row, a whole prompt, or just so many of them. A row is
a wide block and a narrow one, since a little over a power of two is the usual length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sam3_triton.kernels import runs_hoppers_own
from sam3_triton.kernels.early import await_inputs, can_start_early

_LARGE = 256  # queries and keys
_LONGEST_ROW = 128
_LARGE_BATCH = 4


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
        return _self_attention(q, k, v, heads)
    columns = min(keys, _LONGEST_ROW) if bias is None else bias.shape[-1]
    if columns > _LONGEST_ROW:
        return NotImplemented

    # Few queries alone would leave most of the GPU idle, so several programs share the rows.
    rows, head_width = triton.cdiv(keys, columns), width // heads
    roomy = batch >= _LARGE_BATCH and row_bias is not None
    tall, steps = (128, triton.cdiv(rows, 4)) if roomy else (64, max(triton.cdiv(rows, 9), 2))
    blocks, splits = triton.cdiv(queries, tall), triton.cdiv(rows, steps)
    head_block, wide = _block(head_width), max(16, 1 << columns.bit_length() - 1)
    narrow = _block(columns - wide) if columns > wide else 0
    out = q.new_empty(batch, queries, width)
    parts = q.new_empty(splits, *out.shape, dtype=torch.float32) if splits > 1 else out
    scales = q.new_empty(splits, batch, queries, heads, dtype=torch.float32) if splits > 1 else None
    by_query = bias is not None and bias.shape[-2] > 1
    bias, row_bias = (
        x if x is None else x.expand(batch, heads, queries, -1) for x in (bias, row_bias)
    )
    _attend[(blocks, batch * heads, splits)](
        *(q, k, v, bias, row_bias, parts, scales),
        *(x.stride()[:2] for x in (q, k, v)),
        *((0, 0, 0) if x is None else x.stride()[:3] for x in (bias, row_bias)),
        *(queries, steps, keys, columns, wide, narrow, heads, head_width, head_block, tall),
        by_query,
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


def _self_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    if q.shape == k.shape and runs_hoppers_own(q.device):
        from sam3_triton.kernels import flash

        # With one wide head, cuDNN's larger blocks win once there are enough to fill the GPU.
        if flash.suits(k, v, heads) and (heads > 1 or len(q) == 1):
            return flash.self_attention(q, k, v, heads)
    return NotImplemented


def _block(count: int) -> int:
    return int(max(16, triton.next_power_of_2(count)))


@triton.jit
def _column_bias(
    bias: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr, GAIN: tl.constexpr
) -> tl.tensor:
    """In the unit of the products, which start from it. It hides what lies past a row's end."""
    real = column[None, :] < COLUMNS
    if bias is None:
        return tl.where(real, 0.0, -1e30)
    else:
        return tl.where(real, tl.load(bias + column[None, :], real, other=0.0) * GAIN, -1e30)


@triton.jit
def _score(
    asking: tl.tensor, k: tl.tensor, key: tl.tensor, step: int, wanted: tl.tensor, start: tl.tensor
) -> tl.tensor:
    keys = tl.load(k + key[:, None] * step, wanted, 0.0)
    return tl.dot(asking, keys.T, tl.broadcast_to(start, [asking.shape[0], key.shape[0]]))


@triton.jit(do_not_specialize=["queries", "steps"])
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
    steps: int,  # rows for each split
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
    NARROW: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    BY_QUERY: tl.constexpr,  # whether `bias` differs between queries
) -> None:
    LOG2_E: tl.constexpr = 1.4426950408889634
    SCALE: tl.constexpr = LOG2_E * HEAD_WIDTH**-0.5
    ROWS: tl.constexpr = (KEYS + COLUMNS - 1) // COLUMNS
    item, head, split = tl.program_id(1) // HEADS, tl.program_id(1) % HEADS, tl.program_id(2)
    query = tl.program_id(0) * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    asked = tl.minimum(query, queries - 1)
    channel = head * HEAD_WIDTH + tl.arange(0, HEAD_BLOCK)[None, :]
    in_head = tl.arange(0, HEAD_BLOCK)[None, :] < HEAD_WIDTH
    k, v = k + item * k_steps[0] + channel, v + item * v_steps[0] + channel
    await_inputs()
    asking = tl.load(q + item * q_steps[0] + asked[:, None] * q_steps[1] + channel, in_head, 0.0)
    if bias is not None:
        bias += item * bias_steps[0] + head * bias_steps[1]
        if BY_QUERY:
            bias += asked[:, None] * bias_steps[2]
    if row_bias is not None:
        row_bias += item * row_steps[0] + head * row_steps[1] + asked * row_steps[2]
    wide = tl.arange(0, WIDE)
    wide_bias = _column_bias(bias, wide, COLUMNS, HEAD_WIDTH**0.5)
    if NARROW > 0:
        narrow = WIDE + tl.arange(0, NARROW)
        narrow_bias = _column_bias(bias, narrow, COLUMNS, HEAD_WIDTH**0.5)

    top = tl.full([QUERY_BLOCK], -1e30, tl.float32)
    total = tl.zeros([QUERY_BLOCK], tl.float32)
    mixed = tl.zeros([QUERY_BLOCK, HEAD_BLOCK], tl.float32)
    for step in range(1 if ROWS == 1 else tl.minimum(steps, ROWS - split * steps)):
        row = split * steps + step
        key = row * COLUMNS + wide
        wanted = (key < KEYS)[:, None] & in_head
        scores = _score(asking, k, key, k_steps[1], wanted, wide_bias)
        values = tl.load(v + key[:, None] * v_steps[1], wanted, 0.0)
        if KEYS % COLUMNS:  # then rows are a whole wide block
            scores = tl.where(key[None, :] < KEYS, scores, -1e30)
        highest = tl.max(scores, 1)
        if NARROW > 0:
            key = row * COLUMNS + narrow
            wanted = (narrow < COLUMNS)[:, None] & in_head
            more_scores = _score(asking, k, key, k_steps[1], wanted, narrow_bias)
            more_values = tl.load(v + key[:, None] * v_steps[1], wanted, 0.0)
            highest = tl.maximum(highest, tl.max(more_scores, 1))
        lift = tl.zeros([QUERY_BLOCK], tl.float32)
        if row_bias is not None:
            lift = tl.load(row_bias + row) * LOG2_E
        new_top = tl.maximum(top, highest * SCALE + lift)
        fade, shift = tl.exp2(top - new_top), (lift - new_top)[:, None]
        shares = tl.exp2(scores * SCALE + shift)
        total, top = total * fade + tl.sum(shares, 1), new_top
        mixed = tl.dot(shares.to(values.dtype), values, mixed * fade[:, None])
        if NARROW > 0:
            more_shares = tl.exp2(more_scores * SCALE + shift)
            total += tl.sum(more_shares, 1)
            mixed = tl.dot(more_shares.to(values.dtype), more_values, mixed)

    place = (split * (tl.num_programs(1) // HEADS) + item) * queries + query
    result = (mixed / total[:, None]).to(out.dtype.element_ty)
    inside = query < queries
    tl.store(out + place[:, None] * HEADS * HEAD_WIDTH + channel, result, inside[:, None] & in_head)
    if scales is not None:
        tl.store(scales + place * HEADS + head, top + tl.log2(total), inside)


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
