"""Attention among an image's own tokens, on Hopper.

Heads here are only 32 or 64 wide. Small blocks, several to a multiprocessor, let one block's
exponentials overlap another's products, which makes this faster than cuDNN's kernel.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sam3_triton.kernels import is_hopper
from sam3_triton.kernels.early import await_inputs, can_start_early

_QUERIES = 64
_LONG = 1024  # tokens from which wider steps pay
_LONG_LAUNCH = {"num_stages": 3}
_SHORT_LAUNCH = {"num_stages": 2, "maxnreg": 96}  # five blocks to a multiprocessor


def suits(q: Tensor, k: Tensor, heads: int) -> bool:
    return is_hopper(q.device) and q.shape == k.shape and q.shape[-1] // heads in (16, 32, 64)


def self_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    batch, tokens, width = q.shape
    head_width, step = width // heads, 128 if tokens >= _LONG else 64
    out = q.new_empty(batch, tokens, width)
    _attend[(triton.cdiv(tokens, _QUERIES), batch * heads)](
        TensorDescriptor.from_tensor(q, [1, _QUERIES, head_width]),
        *(TensorDescriptor.from_tensor(x, [1, step, head_width]) for x in (k, v)),
        *(out, tokens, heads, head_width, _QUERIES, step),
        **(_LONG_LAUNCH if tokens >= _LONG else _SHORT_LAUNCH),
        launch_pdl=can_start_early(q),
    )
    return out


@triton.jit
def mix(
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


@triton.jit
def _attend(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    out: tl.tensor,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,  # of one head
    QUERIES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    SCALE: tl.constexpr = 1.4426950408889634 * WIDTH**-0.5  # for powers of 2
    WHOLE: tl.constexpr = TOKENS // STEP * STEP
    item, channel = tl.program_id(1) // HEADS, tl.program_id(1) % HEADS * WIDTH
    first = tl.program_id(0) * QUERIES
    await_inputs()
    asking = q.load([item, first, channel]).reshape(QUERIES, WIDTH)
    top = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, WIDTH], tl.float32)
    for start in range(0, WHOLE, STEP):
        scores = tl.dot(asking, k.load([item, start, channel]).reshape(STEP, WIDTH).T)
        values = v.load([item, start, channel]).reshape(STEP, WIDTH)
        top, total, mixed = mix(scores, values, top, total, mixed, SCALE)
    if WHOLE < TOKENS:
        last = tl.dot(asking, k.load([item, WHOLE, channel]).reshape(STEP, WIDTH).T)
        last = tl.where(tl.arange(0, STEP)[None, :] < TOKENS - WHOLE, last, -1e30)
        rest = v.load([item, WHOLE, channel]).reshape(STEP, WIDTH)
        top, total, mixed = mix(last, rest, top, total, mixed, SCALE)

    query = first + tl.arange(0, QUERIES)[:, None]
    out += (item * TOKENS + query) * HEADS * WIDTH + channel + tl.arange(0, WIDTH)[None, :]
    tl.store(out, (mixed / total[:, None]).to(asking.dtype), query < TOKENS)
