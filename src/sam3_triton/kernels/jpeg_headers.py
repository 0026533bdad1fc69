"""Whether the GPU can decode a JPEG, and where its tables lie. The kernels rely on these checks."""

import io
import struct
from collections.abc import Iterator
from ctypes import Structure, c_int
from functools import cache, lru_cache
from typing import NamedTuple

from PIL import Image

_BASELINE, _HUFFMAN, _SCAN, _QUANTISATION, _RESTARTS = (0xC0, 0xC1), 0xC4, 0xDA, 0xDB, 0xDD
_JFIF, _JFIF_BYTES, _COMMENT, _METADATA = 0xE0, 14, 0xFE, range(0xE0, 0xF0)
_LUMA_BLOCKS = {b"\x11\x11\x11": (1, 1), b"\x21\x11\x11": (2, 1), b"\x22\x11\x11": (2, 2)}
_NARROWEST = 5  # below this, libjpeg upsamples in another way
_LONGEST = 65_500  # and above this it refuses
_MOST_SEGMENTS = 256
_MOST_BYTES = _MOST_PIXELS = 2**30  # the kernels count in 32 bits


class JpegFrame(Structure):
    _fields_ = (
        *((name, c_int) for name in ("width", "height", "across", "down")),
        ("quantisation", c_int * 3),
    )


class Scan(Structure):
    _fields_ = (
        *((name, c_int) for name in ("start", "end", "mcus", "interval", "luma_blocks")),
        ("huffman", c_int * 6),  # DC and AC, for each channel
    )


class Jpeg(NamedTuple):
    data: bytes
    frame: JpegFrame
    scan: Scan
    bare: bool  # no metadata can change how it is shown


def read_jpeg(data: bytes) -> Jpeg | None:
    """None unless it is a baseline colour file of one scan, in 4:4:4, 4:2:2 or 4:2:0."""
    if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")) or len(data) > _MOST_BYTES:
        return None
    try:
        segments = list(_segments(data))
        if all(marker != _HUFFMAN for marker, _, _ in segments):  # as webcams send them
            return read_jpeg(b"".join([data[:2], _usual_tables(), memoryview(data)[2:]]))
        return _describe(data, segments)
    except (struct.error, LookupError, ValueError):
        return None


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each marker up to the scan's, with the start and the end of its content."""
    end = 2
    for _ in range(_MOST_SEGMENTS):
        lead, marker, length = struct.unpack_from(">BBH", data, end)
        start, end = end + 4, end + 2 + length
        _require(lead == 0xFF and start <= end < len(data) - 2)
        yield marker, start, end
        if marker == _SCAN:
            return
    raise ValueError


def _describe(data: bytes, segments: list[tuple[int, int, int]]) -> Jpeg:
    frames, interval, bare = [], 0, True
    huffman: dict[int, int] = {}
    steps: dict[int, int] = {}
    for marker, start, end in segments[:-1]:
        if marker in _BASELINE:
            frames.append(struct.unpack(">BHHB9s", data[start:end]))
        elif marker == _HUFFMAN:
            huffman |= {name: start + at for name, at in _huffman_tables(data[start:end])}
        elif marker == _QUANTISATION:  # only those of 8 bits
            _require((end - start) % 65 == 0 and max(data[start:end:65]) < 4)
            steps |= {data[at]: at + 1 for at in range(start, end, 65)}
        elif marker == _RESTARTS:
            (interval,) = struct.unpack(">H", data[start:end])
        elif marker != _COMMENT and (marker != _JFIF or end - start < _JFIF_BYTES):
            _require(marker in _METADATA)
            bare = False

    ((bits, height, width, count, channels),) = frames
    _require((bits, count) == (8, 3) and width >= _NARROWEST and 0 < width * height <= _MOST_PIXELS)
    _require(max(width, height) <= _LONGEST)
    _, start, first = segments[-1]
    count, uses, band = struct.unpack(">B6s3s", data[start:first])
    _require((count, uses[::2], band) == (3, channels[::3], b"\0\x3f\0"))
    _require(len(set(channels[::3])) == 3 and (data[first] != 0xFF or data[first + 1] == 0))

    across, down = _LUMA_BLOCKS[channels[1::3]]
    mcus = -(-width // (8 * across)) * -(-height // (8 * down))
    # A block takes 2 bits at least. So a tiny file cannot claim gigabytes of the GPU's memory.
    _require(mcus * (across * down + 2) <= 4 * (len(data) - first))
    tables = tuple(huffman[name] for use in uses[1::2] for name in (use >> 4, 16 | use & 15))
    _require(max(uses[1::2]) < 0x40)
    return Jpeg(
        data,
        JpegFrame(width, height, across, down, tuple(steps[name] for name in channels[2::3])),
        Scan(first, len(data) - 2, mcus, interval or mcus, across * down, tables),
        bare and channels[::3] == b"\x01\x02\x03",
    )


@lru_cache(64)
def _huffman_tables(segment: bytes) -> list[tuple[int, int]]:
    """Each table's name, and the place of its 16 counts, which its symbols follow."""
    tables, at = [], 0
    while at < len(segment):
        name, counts = struct.unpack_from("B16s", segment, at)
        tables.append((name, at + 1))
        symbols = segment[at + 17 : (at := at + 17 + sum(counts))]
        # Less than all the room, so that no code is all ones.
        room = sum(count << 15 - length for length, count in enumerate(counts))
        _require(not name & ~0x13 and room < 2**16 and len(symbols) == sum(counts) <= 256)
        _require(name >= 16 or max(symbols) < 16)
    return tables


@cache
def _usual_tables() -> bytes:
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG")
    data = file.getvalue()
    found = (data[start - 4 : end] for marker, start, end in _segments(data) if marker == _HUFFMAN)
    return b"".join(found)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
