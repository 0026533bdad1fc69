"""Mask logits to COCO strings on the GPU. `pipeline.mask_rle` has the method and the twin."""

import itertools

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from sam3_triton.protocol.splicing import HEADROOM

_BLOCK = 1024
_CELLS_AT_ONCE = 12_000_000  # columns x bands, over all masks: bounds the memory of one pass
_EARLY_RUNS = 5_000_000  # room for runs, where the host does not wait to learn their number
_USUAL_BYTES = 256_000  # of a mask, at the most


def encode(
    logits: Tensor, columns: Tensor, bands: Tensor, height: int, lend: bool = False
) -> tuple[list[memoryview], NDArray[np.int32]]:
    """The strings, and each mask's xyxy bounds: zeros for an empty one.

    With `lend`, they may stay in pinned memory, from which a reply is made with no copy.
    """
    texts, bounds = [], []
    at_once = max(1, _CELLS_AT_ONCE // (columns.shape[1] * bands.shape[1]))
    parts = logits.split(at_once) if len(logits) > at_once else [logits]
    for part in parts:
        given = (part, columns, bands, height, len(part) * _USUAL_BYTES)
        encoding = Encoding(*given, bounds=True)
        if not any(own := encoding.texts()):
            own = Encoding(*given, early=False).texts()
        bounds.append(encoding.bounds())
        texts += own if lend and len(parts) == 1 else [memoryview(bytes(x)) for x in own]
    return texts, np.concatenate(bounds)


class Encoding:
    """An `early` one only queues work. Skipped masks, and all if its room runs out, come empty."""

    def __init__(
        self,
        logits: Tensor,
        columns: Tensor,
        bands: Tensor,
        height: int,
        expected: int,  # bytes to send to the host unasked, which saves a round trip
        early: bool = True,
        wanted: Tensor | None = None,
        bounds: bool = False,
    ) -> None:
        masks, rows, sources = logits.shape
        width, band_count = columns.shape[1], bands.shape[1]
        blocks = -(-(width * band_count + 1) // _BLOCK)
        self._sides, self._masks = (width, height), masks
        # One buffer, cleared and sent once: where each text stops, then how far each mask reaches.
        marks = logits.new_zeros(masks * 5, dtype=torch.int32)
        by_column = logits.transpose(1, 2).contiguous()
        shared = (by_column, wanted, columns, bands, rows, sources, height, width, band_count)
        counts = marks.new_empty(masks * blocks)
        _find_flips[(blocks, masks)](*shared, counts, counts, 0, None, False, _BLOCK)
        ends = counts.cumsum(0, dtype=torch.int32)
        room = min(_EARLY_RUNS, 2 * _BLOCK * masks * blocks) if early else int(ends[-1])
        positions, reach = ends.new_empty(room), marks if bounds else None
        _find_flips[(blocks, masks)](*shared, ends, positions, room, reach, True, _BLOCK)

        # A run takes at most 7 characters, and where there are many, little more than one.
        text_room = room * (2 if early else 7)
        self._text = logits.new_empty(text_room, dtype=torch.uint8)
        lengths = ends.new_empty(-(-room // _BLOCK))
        spelling = (positions, room, ends, blocks, masks, self._text, text_room, marks)
        _write_digits[lengths.shape](*spelling, lengths, False, _BLOCK)
        _write_digits[lengths.shape](*spelling, lengths.cumsum(0, dtype=torch.int32), True, _BLOCK)
        self._marks = marks.to("cpu", non_blocking=True).numpy()
        self._sent = self._send(expected)

    def texts(self) -> list[memoryview]:
        self._wait()
        stops = list(itertools.accumulate([0, *self._marks[: self._masks].tolist()], max))
        if stops[-1] > len(self._text):
            return [memoryview(b"")] * self._masks
        if stops[-1] > len(self._sent):
            self._sent = self._send(stops[-1])
            self._wait()
        return [self._sent[start:stop] for start, stop in itertools.pairwise(stops)]

    def bounds(self) -> NDArray[np.int32]:
        """Call it after `texts`."""
        reach = self._marks[self._masks :].reshape(-1, 4).copy()
        reach[:, :2] = (self._sides - reach[:, :2]) * (reach[:, 2:3] > 0)
        return reach

    def _send(self, count: int) -> memoryview:
        text = self._text[:count]
        host = torch.empty(HEADROOM + len(text), dtype=text.dtype, pin_memory=text.is_cuda)
        host[HEADROOM:].copy_(text, non_blocking=True)
        return host.numpy().data[HEADROOM:]

    def _wait(self) -> None:
        if self._text.is_cuda:
            torch.accelerator.current_stream().synchronize()


@triton.jit
def _band_ends(
    mask: tl.tensor,
    columns: tl.tensor,
    bands: tl.tensor,
    cell: tl.tensor,
    rows: int,
    width: int,
    band_count: int,
) -> tuple[tl.tensor, tl.tensor]:
    """The upsampled logit at the first and the last pixel of each cell: one band of one column."""
    column, band = columns + cell // band_count, bands + cell % band_count
    left = mask + tl.load(column).to(tl.int32) * rows
    right = mask + tl.load(column + width).to(tl.int32) * rows
    across = tl.load(column + 2 * width)
    upper, lower = tl.load(band).to(tl.int32), tl.load(band + band_count).to(tl.int32)
    above, below = tl.load(left + upper).to(tl.float32), tl.load(left + lower).to(tl.float32)
    # Spelled as fma: a cell and its neighbour must round this value alike.
    above = tl.fma(across, tl.load(right + upper).to(tl.float32) - above, above)
    below = tl.fma(across, tl.load(right + lower).to(tl.float32) - below, below)
    first = tl.fma(tl.load(band + 4 * band_count), below - above, above)
    return first, tl.fma(tl.load(band + 5 * band_count), below - above, above)


@triton.jit(do_not_specialize=["rows", "sources", "height", "width", "band_count", "room"])
def _find_flips(
    logits: tl.tensor,  # [masks, sources, rows]
    wanted: tl.tensor,
    columns: tl.tensor,
    bands: tl.tensor,
    rows: int,
    sources: int,
    height: int,
    width: int,
    band_count: int,
    counts: tl.tensor,  # for each block: written by the first pass, read summed up by the second
    positions: tl.tensor,
    room: int,
    reach: tl.tensor,
    WRITE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = counts + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    if wanted is not None:  # noqa: SIM102 (known when compiling)
        if tl.load(wanted + tl.program_id(1)) == 0:
            if not WRITE:
                tl.store(block, 0)
            return
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cells = width * band_count
    mask = logits + tl.program_id(1).to(tl.int64) * sources * rows
    cell = tl.minimum(index, cells - 1)
    first, last = _band_ends(mask, columns, bands, cell, rows, width, band_count)
    _, before = _band_ends(mask, columns, bands, tl.maximum(cell - 1, 0), rows, width, band_count)
    # One cell past the last stands for the end of the mask.
    at_edge = ((index < cells) & ((first > 0) != ((before > 0) & (index > 0)))) | (index == cells)
    within = (index < cells) & ((first > 0) != (last > 0))
    flips = at_edge.to(tl.int32) + within.to(tl.int32)
    if WRITE:
        slot = positions + tl.load(block) - tl.sum(flips) + tl.cumsum(flips, 0) - flips
        top = tl.load(bands + 2 * band_count + cell % band_count)
        span = tl.load(bands + 3 * band_count + cell % band_count) - top
        edge = cell // band_count * height + top.to(tl.int32)
        steps = tl.minimum(tl.floor(first / tl.where(within, first - last, 1.0) * span) + 1, span)
        fits = tl.load(block) <= room
        tl.store(slot, tl.where(index == cells, height * width, edge), at_edge & fits)
        tl.store(slot + at_edge.to(tl.int32), edge + steps.to(tl.int32), within & fits)
        if reach is not None:
            upper = tl.where(first > 0, top, top + steps).to(tl.int32)
            lower = tl.where(last > 0, top + span + 1, top + steps).to(tl.int32)
            # Each side's distance from the image's opposite edge, so that an empty mask has zeros.
            sides = (width - cell // band_count, height - upper, cell // band_count + 1, lower)
            reach += tl.num_programs(1) + 4 * tl.program_id(1)
            for side in tl.static_range(4):
                farthest = tl.max(tl.where((first > 0) | (last > 0), sides[side], 0))
                tl.atomic_max(reach + side, farthest, sem="relaxed")
    else:
        tl.store(block, tl.sum(flips))


@triton.jit(do_not_specialize=["room", "blocks", "masks", "text_room"])
def _write_digits(
    positions: tl.tensor,
    room: int,
    ends: tl.tensor,  # [masks, blocks]: how many positions lie up to each block's end
    blocks: int,
    masks: int,
    text: tl.tensor,
    text_room: int,
    text_ends: tl.tensor,
    lengths: tl.tensor,  # for each block, like `counts` above
    WRITE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    total = tl.load(ends + masks * blocks - 1)
    if (tl.program_id(0) * BLOCK >= total) | (total > room):
        if not WRITE:
            tl.store(lengths + tl.program_id(0), 0)
        return
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < total
    owner = tl.zeros([BLOCK], tl.int32)
    run = index  # its number within its mask
    closes = index < 0
    for mask in range(masks):
        end = tl.load(ends + (mask + 1) * blocks - 1)
        owner += (index >= end).to(tl.int32)
        run = tl.where(index >= end, index - end, run)
        closes |= index == end - 1

    at = positions + index
    value = tl.load(at, inside, other=0) - tl.load(at - 1, inside & (run > 0), other=0)
    late = inside & (run > 2)  # from the fourth on, a run is stored less the one two before
    value -= tl.load(at - 2, late, other=0) - tl.load(at - 3, late, other=0)
    digits = inside.to(tl.int32)
    for place in tl.static_range(6):
        digits += ((value >> 5 * place < -16) | (value >> 5 * place > 15)).to(tl.int32)

    if WRITE:
        stop = tl.load(lengths + tl.program_id(0)) - tl.sum(digits) + tl.cumsum(digits, 0)
        tl.store(text_ends + owner, stop, closes)
        for place in tl.static_range(7):
            code = ((value >> 5 * place) & 31) + tl.where(place + 1 < digits, 80, 48)
            fits = (place < digits) & (stop <= text_room)
            tl.store(text + stop - digits + place, code.to(tl.uint8), fits)
    else:
        tl.store(lengths + tl.program_id(0), tl.sum(digits))
