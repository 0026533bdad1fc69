"""Label Studio's brush masks: bit-packed runs over a picture's RGBA bytes, row by row.

The header holds the count of bytes and then, each less 1, a byte's width and the four widths of a
length. A run holds a flag for "one value, repeated", which width its length has, that length less
1, and then its value or values.
"""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sam3_triton.errors import InvalidInput

MAX_PIXELS = 120_000_000  # as for images. Four bytes of runs can stand for 16,384 pixels
_LENGTH_BITS = 16
_HEADER_BITS = 32 + 5 + 4 * 4


def encode(mask: NDArray[np.bool_]) -> list[int]:
    flat = np.asarray(mask, bool).ravel()
    total = 4 * flat.size
    changes = 4 * (np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    starts = np.union1d(changes, np.arange(0, total, 2**_LENGTH_BITS))
    lengths = np.diff(starts, append=total)
    header = [_bits(total, 32), _bits(7, 5), *[_bits(_LENGTH_BITS - 1, 4)] * 4]
    runs = 0b100 << _LENGTH_BITS + 8 | (lengths - 1) << 8 | flat[starts // 4] * 255
    return np.packbits(np.concatenate([*header, _bits(runs, 3 + _LENGTH_BITS + 8)])).tolist()


def decode(
    rle: Sequence[int], height: int, width: int, max_pixels: int = MAX_PIXELS
) -> NDArray[np.bool_]:
    """A painted stroke has a soft edge, so the mask is where it has over half its full opacity."""
    if min(height, width) < 1 or height * width > max_pixels:
        raise InvalidInput(
            f"the brush mask is {width} x {height}; it must have 1 to {max_pixels:,} pixels"
        )
    alphas, pixels = _alpha_runs(_as_bytes(rle), height, width)
    return np.repeat(alphas > alphas.max() // 2, pixels).reshape(height, width)


def _bits(values: int | NDArray[np.int64], width: int) -> NDArray[np.uint8]:
    return (np.reshape(values, (-1, 1)) >> np.arange(width)[::-1] & 1).astype(np.uint8).ravel()


def _as_bytes(rle: object) -> bytes:
    try:
        if isinstance(rle, list | tuple | bytes):  # `bytes` would take a number for a length
            return bytes(rle)
    except (TypeError, ValueError):
        pass
    raise InvalidInput("the brush mask is not a list of numbers from 0 to 255")


def _alpha_runs(data: bytes, height: int, width: int) -> tuple[NDArray, NDArray]:
    """Every fourth byte of the picture, as values and how often each repeats."""
    end = 8 * len(data)

    def field(at: int, size: int) -> int:
        if at + size > end:
            raise InvalidInput("the brush mask is damaged: its runs end too early")
        return int.from_bytes(data[at >> 3 : at + size + 7 >> 3]) >> -(at + size) % 8 & ~(
            -1 << size
        )

    total, word = field(0, 32), field(32, 5) + 1
    if total != 4 * height * width:
        raise InvalidInput(f"the brush mask has {total // 4:,} pixels, not {width} x {height}")
    if word > 8:
        raise InvalidInput(f"the brush mask is damaged: its bytes have {word} bits")
    length_bits = [field(37 + 4 * index, 4) + 1 for index in range(4)]
    alphas, pixels = bytearray(), array("H")
    at, done = _HEADER_BITS, 0
    while done < total:
        repeated, choice = divmod(field(at, 3), 4)
        length = min(field(at + 3, length_bits[choice]) + 1, total - done)
        at += 3 + length_bits[choice]
        count = (done + length) // 4 - done // 4
        if not repeated:
            alphas.extend(field(at + n * word, word) for n in range(3 - done % 4, length, 4))
            pixels.extend([1] * count)
        elif count:
            alphas.append(field(at, word))
            pixels.append(count)
        at += word if repeated else word * length
        done += length
    return np.frombuffer(alphas, np.uint8), np.frombuffer(pixels, np.uint16)
