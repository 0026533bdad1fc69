"""Mask logits as run lengths at the image's size, without ever making a full-size mask.

Bilinear upsampling is linear between two rows of logits. So within one such band, a column of
the full-size mask flips at most once, at a row that the band's two ends give. The work grows
with the image's width, not with its area.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sam3_triton import kernels
from sam3_triton.masks import rle
from sam3_triton.runners.base import upload

_MOST_EARLY = 32


def encode_masks(logits: Tensor, height: int, width: int) -> list[str]:
    """[masks, rows, columns] logits, upsampled bilinearly and tested > 0, as COCO `counts`.

    >>> encode_masks(torch.ones(1, 2, 2), height=3, width=3)
    ['09']
    """
    return list(rle.Packed(encode_as_bytes(logits, height, width)))


def encode_as_bytes(
    logits: Tensor, height: int, width: int, lend: bool = False
) -> list[memoryview]:
    return outline(logits, height, width, lend)[0]


def outline(
    logits: Tensor, height: int, width: int, lend: bool = False
) -> tuple[list[memoryview], NDArray[np.float32]]:
    """Each mask's `counts`, and its xyxy bounds: zeros for an empty one.

    `lend` saves a copy, for `counts` that will not be kept: they may lie in pinned memory.
    """
    if not len(logits):
        return [], np.empty((0, 4), np.float32)
    columns, bands = tables(logits.shape[1:], height, width, logits.device)
    if has_kernel(logits, height, width):
        from sam3_triton.kernels.run_lengths import encode

        encoded, bounds = encode(logits, columns, bands, height, lend)
        return encoded, bounds.astype(np.float32)
    changes = (_changes(mask.float(), columns, bands, height) for mask in logits)
    texts = [rle.from_changes(x.cpu().numpy(), height * width).encode() for x in changes]
    return [memoryview(text) for text in texts], rle.bounds(texts, height, width)


def has_kernel(logits: Tensor, height: int, width: int) -> bool:
    return logits.is_cuda and kernels.available() and height * width < 2**31


def tables(
    shape: Sequence[int], height: int, width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """How logits of this shape map to the image's columns, and to its bands of rows."""
    return upload(_columns(shape[1], width), device), upload(_bands(shape[0], height), device)


def _sources(inputs: int, outputs: int) -> tuple[NDArray[np.float64], ...]:
    """For each output pixel: the two input pixels that it lies between, and how far along."""
    place = (np.arange(outputs) + 0.5) * inputs / outputs - 0.5
    low = np.floor(place)
    return low.clip(min=0), (low + 1).clip(max=inputs - 1), place - low


@lru_cache(64)
def _columns(inputs: int, outputs: int) -> Tensor:
    """[3, width]: left column, right column, share of the right one."""
    return torch.from_numpy(np.stack(_sources(inputs, outputs))).float()


@lru_cache(64)
def _bands(inputs: int, outputs: int) -> Tensor:
    """[6, bands]: upper row, lower row, first and last output row, the lower's share at each."""
    upper, lower, share = _sources(inputs, outputs)
    first = np.flatnonzero(np.diff(upper + lower, prepend=-1))
    last = np.append(first[1:], outputs) - 1
    rows = [upper[first], lower[first], first, last, share[first], share[last]]
    return torch.from_numpy(np.stack(rows)).float()


def _changes(logits: Tensor, columns: Tensor, bands: Tensor, height: int) -> Tensor:
    """The column-major positions at which one mask flips."""
    left, right = columns[:2].long()
    upper, lower, first, last = bands[:4].long()
    stretched = torch.lerp(logits.T[left], logits.T[right], columns[2, :, None])
    above, below = stretched.index_select(1, upper), stretched.index_select(1, lower)
    ends = torch.stack([torch.lerp(above, below, share) for share in bands[4:]], -1).flatten()
    inside = ends > 0
    (flips,) = torch.diff(inside, prepend=inside.new_zeros(1)).nonzero(as_tuple=True)
    column, band = flips // 2 // len(first), flips // 2 % len(first)
    start, end, span = ends[flips & ~1], ends[flips | 1], (last - first)[band]
    steps = ((start / (start - end)).nan_to_num(0, 0, 0).clamp(0, 1) * span).long() + 1
    return column * height + first[band] + (flips & 1) * torch.minimum(steps, span)


class EarlyMasks:
    """The likely masks, encoded straight after the decoder, before the host has seen the scores.

    That saves a few round trips. The host still chooses the objects, and encodes any others.
    """

    def __init__(
        self,
        decoded: Mapping[str, Tensor],
        thresholds: Sequence[float],
        most: int | None,
        size: tuple[int, int],
        expected_bytes: int,
    ) -> None:
        from sam3_triton.kernels.run_lengths import Encoding

        logits, (width, height) = decoded["pred_masks"], size
        self._painted = logits.shape[1]
        scores = decoded["pred_logits"][:, : self._painted].sigmoid()
        scores = scores * decoded["presence_logits"].sigmoid()
        floor = upload(torch.tensor(thresholds)[:, None], logits.device)
        count = min(most or _MOST_EARLY, _MOST_EARLY, scores.numel())
        # In the answer's order, so that their text can go into the reply as it is.
        ranked = (scores * (scores > floor)).flatten().sort(descending=True, stable=True)
        best, places = ranked.values[:count], ranked.indices[:count]
        mapping = tables(logits.shape[2:], height, width, logits.device)
        likely = logits.flatten(0, 1)[places]
        self._places = places.to("cpu", non_blocking=True)
        self._encoding = Encoding(likely, *mapping, height, expected_bytes, wanted=best > 0)

    def texts(self) -> dict[tuple[int, int], memoryview]:
        """By prompt row and query rank."""
        texts = self._encoding.texts()  # first, since it waits for the GPU
        pairs = zip(self._places.tolist(), texts, strict=True)
        return {divmod(place, self._painted): counts for place, counts in pairs if counts}
