"""Mask logits at the model's own resolution: cleaned, compared, and kept apart."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sam3_triton import kernels
from sam3_triton.errors import InvalidInput
from sam3_triton.masks import rle
from sam3_triton.request import BY_HAND, Seed
from sam3_triton.runners.base import upload

SURE = 10.0  # a logit
_KEPT_SHARE = 0.3


def cleaned(logits: Tensor, largest: int) -> Tensor:
    """Without holes and specks of up to `largest` pixels. Half of an object is no speck."""
    if largest <= 0 or not len(logits):
        return logits
    logits = torch.where(_piece_sizes(logits <= 0, largest) <= largest, 0.1, logits)
    most = ((logits > 0).sum((1, 2), keepdim=True) // 2).clamp(max=largest)
    return torch.where(_piece_sizes(logits > 0, largest) <= most, -0.1, logits)


def _piece_sizes(marked: Tensor, largest: int) -> Tensor:
    """Each marked pixel's 8-connected piece's size, if at most `largest`; else a higher number.

    Each pixel takes the highest number around it, for as many steps as a small piece needs.
    Pixels that then share a number are a whole piece, unless one has a neighbour with another.
    """
    if largest < 32 and kernels.compiles_cuda(marked.device):
        from sam3_triton.kernels.pieces import piece_sizes

        return piece_sizes(marked, largest)
    pixels = marked[0].numel()
    numbers = torch.arange(1.0, pixels + 1, device=marked.device).view(marked[0].shape) * marked
    for _ in range(largest - 1):
        numbers = _highest_around(numbers) * marked
    lowest = -_highest_around(torch.where(marked, -numbers, -torch.inf))
    votes = torch.where(_highest_around(numbers) == lowest, 1.0, largest + 1.0) * marked
    # Unmarked pixels each get a place of their own, or they would all contend for one.
    places = torch.where(
        marked, numbers.long() - 1, torch.arange(pixels, device=marked.device).view(marked[0].shape)
    ).flatten(1)
    sizes = (
        votes.new_zeros(places.shape).scatter_add_(1, places, votes.flatten(1)).gather(1, places)
    )
    return torch.where(marked, sizes.view(marked.shape), largest + 1.0)


def _highest_around(x: Tensor) -> Tensor:
    return F.max_pool2d(x, 3, 1, 1)


def shared_pixels(logits: Tensor) -> Tensor:
    """[masks, masks], with each mask's own area on the diagonal."""
    inside = (logits > 0).flatten(1).float()
    return inside @ inside.T


def without_crowded_out(logits: Tensor, prompts: Sequence[int]) -> Tensor:
    """A mask is emptied if others of its prompt are surer of most of its pixels."""
    logits = logits.clone()
    for rows in _rivals(range(len(prompts)), prompts, logits.device):
        rivals = logits[rows]
        wins = rivals.argmax(0) == torch.arange(len(rows), device=rows.device)[:, None, None]
        before, after = (x.sum((1, 2), keepdim=True) for x in (rivals > 0, (rivals > 0) & wins))
        logits[rows] = torch.where(
            after >= _KEPT_SHARE * before.clamp(min=1), rivals, rivals.clamp(max=-SURE)
        )
    return logits


def kept_apart(logits: Tensor, prompts: Sequence[int], sureness: Sequence[float]) -> Tensor:
    """A pixel that several masks of one prompt claim goes to the surest track, at any size."""
    logits, order = logits.clone(), np.argsort(-np.array(sureness), kind="stable")
    for rows in _rivals(order.tolist(), prompts, logits.device):
        rivals = logits[rows]
        logits[rows[1:]] = torch.minimum(rivals[1:], -rivals[:-1].cummax(0).values)
    return logits


def _rivals(rows: Iterable[int], prompts: Sequence[int], device: torch.device) -> Iterator[Tensor]:
    groups: dict[int, list[int]] = {}
    for row in rows:
        groups.setdefault(prompts[row], []).append(row)
    groups.pop(BY_HAND, None)  # one may well be a part of another
    return (upload(torch.tensor(group), device) for group in groups.values() if group[1:])


def seed_logits(seed: Seed, width: int, height: int, side: int) -> Tensor:
    try:
        mask = rle.decode(seed.mask, height, width)
    except InvalidInput as error:
        raise InvalidInput(f"the seed of track {seed.id}: {error}") from None
    share = F.adaptive_avg_pool2d(torch.from_numpy(mask.T).float()[None], side)[0].T
    if not share.any():
        raise InvalidInput(f"the seed of track {seed.id} has an empty mask")
    return (share / share.max() - 0.5) * 2 * SURE  # so that the smallest object keeps a pixel
