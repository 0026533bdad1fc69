"""COCO's run-length masks: column by column, starting with a run of zeros."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco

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
    digits = _digits(counts)
    ends = np.flatnonzero(digits < 32)
    runs = (digits[ends] ^ 16).astype(np.int64) - 16  # the top bit of the last digit is the sign
    rows = np.flatnonzero(digits[ends - 1] >= 32)
    places = ends[rows] - 1
    while len(rows):  # `repeat` and `reduceat` would need no loop, but they hold the GIL
        runs[rows] = runs[rows] * 32 + (digits[places] & 31)
        longer = np.flatnonzero(digits[places - 1] >= 32)
        rows, places = rows[longer], places[longer] - 1
    runs[1::2] = np.cumsum(runs[1::2])
    runs[2::2] = np.cumsum(runs[2::2])
    if runs.min() < 0:
        raise _damaged(counts)
    return runs


class Packed(Sequence[str]):
    """Masks that are still bytes. A server only passes them on, and strings would be copies."""

    def __init__(self, parts: Sequence[bytes | memoryview]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, index: Any) -> Any:
        # It is ASCII, but Python's ASCII decoder is slow where it starts at an odd address.
        return str(self.parts[index], "latin-1")


def as_bytes(masks: Sequence[str]) -> Sequence[bytes | memoryview]:
    return masks.parts if isinstance(masks, Packed) else [counts.encode() for counts in masks]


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
    """The pixels in a mask."""
    # pycocotools would hold the GIL, for 1 ms with a ragged mask of a 1080p picture.
    if (pixels := int(decompress(counts)[1::2].sum())) >= 2**31:
        raise _damaged(counts)
    return pixels


def bounds(masks: Sequence[bytes], height: int, width: int) -> NDArray[np.float32]:
    """The xyxy box of each of our own masks; zeros for an empty one."""
    boxes = coco.toBbox([{"size": [height, width], "counts": counts} for counts in masks])
    boxes[:, 2:] += boxes[:, :2]
    return np.asarray(boxes, np.float32)


def _digits(counts: str) -> NDArray[np.uint8]:
    """Five bits of a number each, lowest first. The sixth bit says that more follow."""
    digits = np.frombuffer(counts.encode(errors="replace"), np.uint8) - np.uint8(48)
    if not len(digits) or digits.max() > 63 or digits[-1] & 32:  # those below 48 have wrapped
        raise _damaged(counts)
    if bytes([32] * _MAX_DIGITS) in (digits & 32).tobytes():
        raise _damaged(counts)
    return digits


def _damaged(counts: str) -> InvalidInput:
    return InvalidInput(f"not a COCO run-length string: {counts[:40]!r}")
