"""The operations that a GPU kernel may replace, in their plain, exportable form.

In half precision only matrix products and attention are narrow. The residual stream, norms,
activations and rotary embeddings are computed in FP32.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
Replacements = Mapping[Callable[..., Any], Callable[..., Any]]

MASKED = -10000.0  # added to the attention score of padding; finite in FP16
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": lambda x: F.gelu(x.float()).to(x.dtype),
    "quick_gelu": lambda x: (x.float() * torch.sigmoid(1.702 * x.float())).to(x.dtype),
}

_replacements: ContextVar[Replacements | None] = ContextVar("replacements", default=None)


def replaceable(plain: Callable[P, T]) -> Callable[P, T]:
    """Let `replaced` swap this function. A stand-in declines by returning NotImplemented."""

    @wraps(plain)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        fast = (_replacements.get() or {}).get(call)
        result = NotImplemented if fast is None else fast(*args, **kwargs)
        return plain(*args, **kwargs) if result is NotImplemented else result

    return call


@contextmanager
def replaced(replacements: Replacements) -> Iterator[None]:
    token = _replacements.set(replacements)
    try:
        yield
    finally:
        _replacements.reset(token)


@replaceable
def together(main: Callable[[], T], aside: Callable[[], U], filler: bool = False) -> tuple[T, U]:
    """Two steps that do not need each other. A `filler` is long, and must not hold `main` up."""
    return main(), aside()


@replaceable
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    y = F.linear(x, weight, bias)
    return y if activation is None else ACTIVATIONS[activation](y)


@replaceable
def conv3x3(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(x, weight, bias, padding=1)


@replaceable
def laid_out(x: Tensor) -> Tensor:
    return x.contiguous()


class Normed(NamedTuple):
    stream: Tensor  # the residual stream, in FP32
    value: Tensor  # the normalised stream, in the type of matrix products
    placed: Tensor  # the same plus the position, if one was given


@replaceable
def add_norm(
    stream: Tensor,  # [batch or 1, tokens, width]
    update: Tensor | None,  # [batch, tokens, width]
    position: Tensor | None,  # [batch or 1, tokens, width]
    weight: Tensor | None,  # without it, the stream is only summed and narrowed
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    post: bool,  # whether the stream itself goes on normalised
) -> Normed:
    stream = stream.float() if update is None else stream.float() + update.float()
    normed = stream if weight is None else F.layer_norm(stream, weight.shape, weight, bias, eps)
    value = normed.to(dtype)
    placed = value if position is None else (normed + position.float()).to(dtype)
    return Normed(normed if post else stream, value, placed)


def add(
    stream: Tensor, update: Tensor | None, position: Tensor | None, dtype: torch.dtype
) -> Normed:
    return add_norm(stream, update, position, None, None, 0.0, dtype, False)


@replaceable
def project_rotated(
    x: Tensor,  # [batch, tokens, width]
    packed: Callable[[Tensor], tuple[Tensor, ...]],  # a `layers.PackedLinear` of q, k and v
    cos: Tensor,  # [tokens, head width / 2]
    sin: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, the first two turned by the rotary embedding."""
    q, k, v = packed(x)
    return turned(q, cos, sin), turned(k, cos, sin), v


def turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[..., tokens, width], with the rotary embedding in each head."""
    even, odd = x.float().unflatten(-1, (-1, cos.shape[-1], 2)).unbind(-1)
    c, s = cos[:, None], sin[:, None]
    return torch.stack([even * c - odd * s, odd * c + even * s], -1).flatten(-3).to(x.dtype)


def spelled_out_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Over heads already split. With q scaled first, TensorRT fuses it and FP16 cannot overflow."""
    scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
    return (scores if bias is None else scores + bias).softmax(-1) @ v


@replaceable
def attention(
    q: Tensor,  # [batch, queries, width]
    k: Tensor,  # [batch, keys, width]
    v: Tensor,
    heads: int,
    bias: Tensor | None = None,  # [batch or 1, heads or 1, queries or 1, keys or columns]
    row_bias: Tensor | None = None,  # [batch or 1, heads, queries, rows], where keys form a grid
) -> Tensor:
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    if bias is not None:
        if row_bias is not None:
            bias = (row_bias[..., :, None] + bias[..., None, :]).flatten(-2)
        bias = bias.to(q.dtype)
    if torch.compiler.is_exporting():
        mixed = spelled_out_attention(q, k, v, bias)
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=bias)
    return mixed.transpose(1, 2).flatten(2)


@replaceable
def edge_bias(
    edges: Tensor,  # [prompts, queries, 2]: each box's two edges along one axis, 0 to 1
    grid: int,
    weights: tuple[Tensor, Tensor, Tensor, Tensor],  # weight and bias of two layers
) -> Tensor:
    """Each query's attention bias along one axis of the image: [prompts, heads, queries, grid].

    The first query is the presence token, which has no box and no bias.
    """
    places = torch.arange(grid, device=edges.device).float() / grid
    distance = (places[:, None] - edges[:, :, None]) * 8
    distance = distance.sign() * torch.log(distance.abs() + 1) / math.log(8)
    bias = F.linear(F.linear(distance, *weights[:2]).relu(), *weights[2:])
    has_box = torch.arange(edges.shape[1], device=edges.device) > 0
    return bias.permute(0, 3, 1, 2) * has_box[:, None].float()


def padding_bias(mask: Tensor) -> Tensor:
    """[batch, keys], true for real tokens, as an attention bias."""
    return ((1.0 - mask.float()) * MASKED)[:, None, None]


def sine_embedding(values: Tensor, width: int) -> Tensor:
    """[...] from 0 to 1 gives [..., width], sines and cosines in turn."""
    index = torch.arange(width, device=values.device)
    rate = 2 * math.pi / 10000 ** ((index // 2 * 2).float() / width)
    angles = values[..., None] * rate
    return torch.where(index % 2 == 0, angles.sin(), angles.cos())


def grid_embedding(grid: int, width: int) -> Tensor:
    """The place of each token of an image: [grid², width]."""
    places = torch.arange(1, grid + 1) / (grid + 1e-6)
    return sine_embedding(torch.cartesian_prod(places, places), width // 2).flatten(1)


def corners(boxes: Tensor) -> Tensor:
    """cxcywh to xyxy."""
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centre - half, centre + half], -1)


def tokens(feature_map: Tensor) -> Tensor:
    """[batch, width, rows, columns] to [batch, rows x columns, width]."""
    return feature_map.flatten(2).transpose(1, 2)
