"""The residual sum, layer norm, position sum and narrowing, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sam3_triton.kernels.early import await_inputs, can_start_early
from sam3_triton.network.ops import Normed


def add_norm(
    stream: Tensor,
    update: Tensor | None,
    position: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    post: bool,
) -> Normed:
    shape = stream.shape if update is None else update.shape
    width, rows = shape[-1], shape[:-1].numel()
    summed = stream.new_empty(shape, dtype=torch.float32)
    value = stream.new_empty(shape, dtype=dtype)
    placed = value if position is None else torch.empty_like(value)
    block = triton.next_power_of_2(width)
    rows_each = max(1, 1024 // block)
    _add_norm[(triton.cdiv(rows, rows_each),)](
        stream.contiguous(),
        None if update is None else update.contiguous(),
        None if position is None else position.contiguous(),
        *(weight, bias, summed, value, placed),
        rows,
        stream.numel() // width,
        rows if position is None else position.numel() // width,
        *(eps, post, width, block, rows_each),
        launch_pdl=can_start_early(stream),
    )
    return Normed(summed, value, placed)


@triton.jit(do_not_specialize=["rows", "stream_rows", "position_rows"])
def _add_norm(
    stream: tl.tensor,
    update: tl.tensor,
    position: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    summed: tl.tensor,
    value: tl.tensor,
    placed: tl.tensor,
    rows: int,
    stream_rows: int,  # fewer than `rows` where one item serves the whole batch
    position_rows: int,
    eps: float,
    POST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    at = row * WIDTH + column
    if weight is not None:
        scale = tl.load(weight + column, column < WIDTH)
        shift = tl.load(bias + column, column < WIDTH)
    await_inputs()
    x = tl.load(stream + row % stream_rows * WIDTH + column, inside, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + at, inside, other=0.0).to(tl.float32)
    normed = x
    if weight is not None:
        centred = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
        normed = centred * tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + eps)
        normed = normed * scale + shift
    tl.store(summed + at, normed if POST else x, inside)
    tl.store(value + at, normed.to(value.dtype.element_ty), inside)
    if position is not None:
        normed += tl.load(position + row % position_rows * WIDTH + column, inside).to(tl.float32)
        tl.store(placed + at, normed.to(placed.dtype.element_ty), inside)
