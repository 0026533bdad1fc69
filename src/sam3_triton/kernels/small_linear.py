"""Products with few rows, whose time is latency. In FP32, three TF32 passes lose nothing."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sam3_triton.kernels.early import await_inputs, can_start_early, prefetch
from sam3_triton.kernels.matmul import exact_gelu

_TALL = 64
_splits = WeakIdKeyDictionary()


def _tile(x: Tensor, columns: int) -> tuple[int, int, int, int]:
    """Rows, columns, warps that share the depth, and each one's step. Chosen on an H100."""
    (rows, depth), size = x.shape, x.element_size()
    if rows * columns >= 256_000:
        return (_TALL, 64, 1, 32) if size == 4 and depth < 1024 else (_TALL, 32, 1, 256 // size)
    if depth < 1024:
        return (16, 32, 1, 512 // size)
    if columns > 2048:
        return (32, 32, 1, 512 // size)
    room = x.is_cuda and torch.cuda.get_device_properties(x.device).shared_memory_per_multiprocessor
    return (16, 16, 4, (512 if room > 150_000 else 256) // size)


def small_linear(x: Tensor, weight: Tensor, bias: Tensor, activation: str | None) -> Tensor:
    columns, depth = weight.shape
    flat = x.reshape(-1, depth).contiguous()
    out = flat.new_empty(len(flat), columns)
    tile, rest = _tile(flat, columns), None
    if x.dtype == torch.float32 and tile[0] >= _TALL:  # the kernel would split them for every tile
        weight, rest = _split(weight)
    _linear[(triton.cdiv(len(flat), tile[0]), triton.cdiv(columns, tile[1]))](
        *(flat, weight.contiguous(), rest, bias, out, len(flat), columns, depth, activation, *tile),
        launch_pdl=can_start_early(x),
    )
    return out.view(*x.shape[:-1], columns)


def _split(weight: Tensor) -> tuple[Tensor, ...]:
    """What TF32 can hold of each weight, and the rest."""
    if weight not in _splits:
        most = ((weight.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
        _splits[weight] = most, (weight - most).contiguous()
    return tuple(_splits[weight])


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    rest: tl.tensor,  # if `weight` has been split
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    column = tl.program_id(1) * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK)[None, :]
    if tl.program_id(0) == 0:
        LINE: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth
        first = tl.program_id(1) * COLUMN_BLOCK * DEPTH
        for start in range(0, COLUMN_BLOCK * DEPTH, 128 * LINE):
            line = first + start + tl.arange(0, 128) * LINE
            prefetch(weight + tl.minimum(line, COLUMNS * DEPTH - 1))
    shift = tl.load(bias + column, column < COLUMNS, other=0.0).to(tl.float32)
    await_inputs()

    if PARTS == 1:
        sums = tl.zeros([ROW_BLOCK, COLUMN_BLOCK], tl.float32)
        along, down = tl.arange(0, STEP)[None, :], tl.arange(0, STEP)[:, None]
    else:
        sums = tl.zeros([PARTS, ROW_BLOCK, COLUMN_BLOCK], tl.float32)
        part = tl.arange(0, PARTS)[:, None, None] * STEP
        along, down = part + tl.arange(0, STEP)[None, :], part + tl.arange(0, STEP)[:, None]
    for start in range(0, DEPTH, PARTS * STEP):
        wanted = (row < rows) & (start + along < DEPTH)
        a = tl.load(x + row * DEPTH + start + along, wanted, other=0.0)
        used = (column < COLUMNS) & (start + down < DEPTH)
        b = tl.load(weight + column * DEPTH + start + down, used, other=0.0)
        if rest is None:
            sums = tl.dot(a, b, sums, input_precision="tf32x3")
        else:
            most = (a.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
            less = tl.load(rest + column * DEPTH + start + down, used, other=0.0)
            # Summed apart, since the tensor cores round towards zero.
            sums += tl.dot(most, b, tl.dot(a - most, b, tl.dot(most, less)))
    result = (sums if PARTS == 1 else tl.sum(sums, 0)) + shift
    if ACTIVATION == "relu":
        result = tl.where(result < 0, 0.0, result)  # keeps a NaN
    elif ACTIVATION == "gelu":
        result = exact_gelu(result)
    inside = (row < rows) & (column < COLUMNS)
    tl.store(out + row * COLUMNS + column, result.to(out.dtype.element_ty), inside)
