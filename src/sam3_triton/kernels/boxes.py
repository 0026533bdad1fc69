"""The query decoder's box arithmetic, in FP32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sam3_triton.kernels.early import await_inputs, can_start_early

_PLACES, _PARTS = 64, 8  # of a program; lanes that share one place's hidden units


def move_boxes(
    boxes: Tensor, change: Tensor, width: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    moved, corners = boxes.new_empty(boxes.shape), boxes.new_empty(boxes.shape)
    codes = boxes.new_empty(len(boxes), 2 * width, dtype=dtype)
    code = width // 2
    _move[(len(boxes),)](
        boxes.contiguous(),
        change.contiguous(),
        *(moved, corners, codes, code, triton.next_power_of_2(code)),
        launch_pdl=can_start_early(boxes),
    )
    return moved, corners, codes


def edge_bias(edges: Tensor, grid: int, weights: tuple[Tensor, Tensor, Tensor, Tensor]) -> Tensor:
    (prompts, queries, _), (heads, hidden) = edges.shape, weights[2].shape
    if hidden % _PARTS:
        return NotImplemented
    out = edges.new_empty(prompts, heads, queries, grid)
    _edge_bias[(triton.cdiv(queries * grid, _PLACES), prompts)](
        *(edges, *weights, out, *edges.stride(), queries, grid, hidden, heads, _PLACES, _PARTS),
    )
    return out


@triton.jit
def _shifted(boxes: tl.tensor, change: tl.tensor, at: tl.tensor) -> tl.tensor:
    value = tl.load(boxes + at)
    logit = tl.log(tl.maximum(value, 1e-3) / tl.maximum(1 - value, 1e-3))
    return tl.sigmoid(logit + tl.load(change + at))


@triton.jit
def _move(
    boxes: tl.tensor,
    change: tl.tensor,
    moved: tl.tensor,
    corners: tl.tensor,
    codes: tl.tensor,
    CODE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    box, part = tl.program_id(0) * 4, tl.arange(0, 4)
    await_inputs()
    tl.store(moved + box + part, _shifted(boxes, change, box + part))
    centre = _shifted(boxes, change, box + part % 2)
    side = _shifted(boxes, change, box + part % 2 + 2)
    tl.store(corners + box + part, centre + tl.where(part < 2, -0.5, 0.5) * side)

    value = _shifted(boxes, change, box + tl.where(part < 2, 1 - part, part))  # y before x
    index = tl.arange(0, BLOCK)[None, :]
    LOG2_10000: tl.constexpr = 13.287712379549449
    angle = value[:, None] * 6.283185307179586 * tl.exp2(index // 2 * (-2 * LOG2_10000 / CODE))
    code = tl.where(index % 2 == 0, tl.sin(angle), tl.cos(angle)).to(codes.dtype.element_ty)
    tl.store(codes + (box + part[:, None]) * CODE + index, code, index < CODE)


@triton.jit
def _squashed(distance: tl.tensor) -> tl.tensor:
    return tl.where(distance < 0, -1.0, 1.0) * tl.log2(tl.abs(distance * 8) + 1) / 3


@triton.jit
def _edge_bias(
    edges: tl.tensor,
    first_weight: tl.tensor,  # [HIDDEN, 2]
    first_bias: tl.tensor,
    second_weight: tl.tensor,  # [HEADS, HIDDEN]
    second_bias: tl.tensor,
    out: tl.tensor,
    prompt_step: int,
    query_step: int,
    edge_step: int,
    QUERIES: tl.constexpr,
    GRID: tl.constexpr,
    HIDDEN: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    prompt = tl.program_id(1)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    inside, query = index < QUERIES * GRID, index // GRID
    place = (index % GRID).to(tl.float32) / GRID
    edge = edges + prompt * prompt_step + query * query_step
    low = _squashed(place - tl.load(edge, inside, other=0.0))
    high = _squashed(place - tl.load(edge + edge_step, inside, other=0.0))
    # With so few heads, plain arithmetic beats the tensor cores, which need three passes for FP32.
    sums = (tl.zeros([BLOCK, PARTS], tl.float32),) * HEADS
    for start in tl.range(0, HIDDEN, PARTS, loop_unroll_factor=8):
        unit = start + tl.arange(0, PARTS)[None, :]
        hidden = tl.load(first_bias + unit) + low * tl.load(first_weight + 2 * unit)
        hidden = tl.maximum(hidden + high * tl.load(first_weight + 2 * unit + 1), 0.0)
        for head in tl.static_range(HEADS):  # each goes to the end of the line in its turn
            more = hidden * tl.load(second_weight + head * HIDDEN + unit)
            sums = sums[1:] + (sums[0] + more,)  # noqa: RUF005
    for head in tl.static_range(HEADS):
        bias = tl.sum(sums[head], 1, keep_dims=True) + tl.load(second_bias + head)
        at = (prompt * HEADS + head) * QUERIES * GRID + index
        tl.store(out + at, tl.where(query > 0, bias, 0.0), inside)
