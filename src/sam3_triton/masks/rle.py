"""COCO's run-length masks: column by column, starting with a run of zeros."""

import numpy as np
from numpy.typing import NDArray

from sam3_triton.errors import InvalidInput

Runs = NDArray[np.int64]
_MAX_DIGITS = 7  # of 5 bits each: enough for a signed 32-bit difference
_CARRIES = 16 << 5 * np.arange(_MAX_DIGITS)  # the least numbers that need one more digit


def compress(runs: Runs) -> str:
    """Run lengths as COCO's `counts` string."""
    values = np.array(runs, dtype=np.int64)
    values[3:] -= runs[1:-2]
    further = _CARRIES.searchsorted(np.maximum(values, ~values), "right")  # digits after the first
    places = np.arange(len(values)) + further.cumsum() - further
    digits = np.empty(len(values) + further.sum(), np.uint8)
    while len(values):
        digits[places] = (values & 31) + 48
        (longer,) = further.nonzero()
        digits[places[longer]] += 32
        values, places, further = values[longer] >> 5, places[longer] + 1, further[longer] - 1
    return digits.tobytes().decode()


def decompress(counts: str) -> Runs:
    """COCO's `counts` string as run lengths."""
    digits = _digits(counts).astype(np.int64)
    ends = np.flatnonzero(digits & 32 == 0)
    lengths = np.diff(ends, prepend=-1)
    if lengths.max() > _MAX_DIGITS:
        raise _damaged(counts)
    starts = ends - lengths + 1
    places = np.arange(len(digits)) - np.repeat(starts, lengths)
    runs = np.add.reduceat((digits & 31) << 5 * places, starts)
    runs -= (digits[ends] >> 4) << 5 * lengths  # the top bit of the last digit is the sign
    runs[1::2] = np.cumsum(runs[1::2])
    runs[2::2] = np.cumsum(runs[2::2])
    if runs.min() < 0:
        raise _damaged(counts)
    return runs


def as_text(counts: memoryview) -> str:
    # It is ASCII, but Python's ASCII decoder is slow where it starts at an odd address.
    return str(counts, "latin-1")


def from_changes(changes: Runs, pixels: int) -> str:
    """The mask that flips at each of these ascending column-major positions."""
    return compress(np.diff(changes, prepend=0, append=pixels))


def encode(mask: NDArray[np.bool_]) -> str:
    flat = np.asarray(mask, dtype=bool).ravel(order="F")
    return from_changes(np.flatnonzero(np.diff(flat, prepend=False)), flat.size)


def decode(counts: str, height: int, width: int) -> NDArray[np.bool_]:
    runs = decompress(counts)
    if min(height, width) < 0 or runs.max() > height * width or runs.sum() != height * width:
        raise InvalidInput(f"the mask's runs do not add up to {width} x {height} pixels")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T


def area(counts: str) -> int:
    """The pixels in a mask. Reads only the runs of ones: several times faster than `decompress`."""
    digits = _digits(counts)
    places = np.flatnonzero(digits < 32)[1::2]
    steps = ((digits[places] << 3).view(np.int8) >> 3).astype(np.int64)  # signed top digits
    rows = np.arange(len(places))
    for _ in range(_MAX_DIGITS):
        longer = digits[places - 1] >= 32
        rows, places = rows[longer], places[longer] - 1
        steps[rows] = steps[rows] * 32 + (digits[places] - 32)
    runs = steps.cumsum()
    if len(rows) or runs.min(initial=0) < 0:
        raise _damaged(counts)
    return int(runs.sum())


def iou(first: str, second: str) -> float:
    """Intersection over union of two masks of one size, without decoding them."""
    ends = [np.cumsum(decompress(counts)) for counts in (first, second)]
    if ends[0][-1] != ends[1][-1]:
        raise InvalidInput(f"the masks differ in size: {ends[0][-1]:,} and {ends[1][-1]:,} pixels")
    edges = np.union1d(*ends)
    lengths = np.diff(edges, prepend=0)
    in_first, in_second = (np.searchsorted(end, edges) % 2 == 1 for end in ends)
    union = lengths[in_first | in_second].sum()
    return float(lengths[in_first & in_second].sum() / union) if union else 0.0


def _digits(counts: str) -> NDArray[np.uint8]:
    """Five bits of a number each, lowest first. The sixth bit says that more follow."""
    digits = np.frombuffer(counts.encode(errors="replace"), np.uint8) - np.uint8(48)
    if not len(digits) or digits.max() > 63 or digits[-1] & 32:  # those below 48 have wrapped
        raise _damaged(counts)
    return digits


def _damaged(counts: str) -> InvalidInput:
    return InvalidInput(f"not a COCO run-length string: {counts[:40]!r}")
