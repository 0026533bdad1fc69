"""Whether the GPU can decode a JPEG, and where its tables lie. The kernels rely on these checks."""

import io
import struct
from collections.abc import Callable, Iterator
from ctypes import Structure, c_int
from functools import cache, lru_cache
from typing import NamedTuple

from PIL import Image

from sam3_triton.images.jpeg import END, START, only_scan_end

_BASELINE, _HUFFMAN, _SCAN, _QUANTISATION, _RESTARTS = (0xC0, 0xC1), 0xC4, 0xDA, 0xDB, 0xDD
_JFIF, _JFIF_BYTES, _COMMENT, _METADATA = 0xE0, 14, 0xFE, range(0xE0, 0xF0)
_LUMA_BLOCKS = {b"\x11\x11\x11": (1, 1), b"\x21\x11\x11": (2, 1), b"\x22\x11\x11": (2, 2)}
# A lone channel is stored block by block, whatever sampling it states.
_LUMA_BLOCKS |= dict.fromkeys((b"\x11", b"\x21", b"\x12", b"\x22"), (1, 1))
_NARROWEST = 5  # below this, libjpeg upsamples in another way
_LONGEST = 65_500  # and above this it refuses
_MOST_SEGMENTS = 256
_MOST_BYTES = _MOST_PIXELS = 2**30  # the kernels count in 32 bits
_FindEnd = Callable[[bytes, int], int | None]


class JpegFrame(Structure):
    _fields_ = (
        *((name, c_int) for name in ("width", "height", "across", "down", "mcu_blocks")),
        ("quantisation", c_int * 3),
    )


class Scan(Structure):
    _fields_ = (
        *((name, c_int) for name in ("start", "end", "mcus", "interval")),
        *((name, c_int) for name in ("luma_blocks", "mcu_blocks")),
        ("huffman", c_int * 6),  # DC and AC, for each channel
    )


class Jpeg(NamedTuple):
    data: memoryview  # up to the first picture's end
    frame: JpegFrame
    scan: Scan
    bare: bool  # no metadata can change how it is shown


def read_jpeg(data: bytes) -> Jpeg | None:
    """None unless its first picture is baseline, of one scan, in grey, 4:4:4, 4:2:2 or 4:2:0."""
    return _read(data, only_scan_end)


def read_frame(data: bytes) -> JpegFrame | None:
    """As `read_jpeg`, from the headers alone: the picture may yet turn out to have no end."""
    jpeg = _read(data, lambda whole, _: len(whole))
    return jpeg.frame if jpeg else None


def _read(data: bytes, find_end: _FindEnd) -> Jpeg | None:
    if not data.startswith(START) or len(data) > _MOST_BYTES:
        return None
    try:
        segments = list(_segments(data))
        if all(marker != _HUFFMAN for marker, _, _ in segments):  # as webcams send them
            return _read(b"".join([START, _usual_tables(), memoryview(data)[2:]]), find_end)
        return _describe(data, segments, find_end)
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


def _describe(data: bytes, segments: list[tuple[int, int, int]], find_end: _FindEnd) -> Jpeg:
    frames, interval, bare = [], 0, True
    huffman: dict[int, int] = {}
    steps: dict[int, int] = {}
    for marker, start, end in segments[:-1]:
        if marker in _BASELINE:
            frames.append(struct.unpack(f">BHHB{max(end - start - 6, 0)}s", data[start:end]))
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
    _require(bits == 8 and len(channels) == 3 * count and 0 < width * height <= _MOST_PIXELS)
    _require(width >= _NARROWEST and max(width, height) <= _LONGEST)
    _, start, first = segments[-1]
    scanned, uses, band = struct.unpack(f">B{2 * count}s3s", data[start:first])
    _require((scanned, uses[::2], band) == (count, channels[::3], b"\0\x3f\0"))
    _require(len(set(channels[::3])) == count and (data[first] != 0xFF or data[first + 1] == 0))

    across, down = _LUMA_BLOCKS[channels[1::3]]
    mcus = -(-width // (8 * across)) * -(-height // (8 * down))
    mcu_blocks, last = across * down + count - 1, (find_end(data, first) or 0) - len(END)
    # A block takes 2 bits at least. So a tiny file cannot claim gigabytes of the GPU's memory.
    _require(last > first and mcus * mcu_blocks <= 4 * (last + len(END) - first))
    tables = tuple(huffman[name] for use in uses[1::2] for name in (use >> 4, 16 | use & 15))
    _require(max(uses[1::2]) < 0x40)
    quantisation = tuple(steps[name] for name in channels[2::3])
    return Jpeg(
        memoryview(data)[: last + len(END)],
        JpegFrame(width, height, across, down, mcu_blocks, quantisation),
        # The kernel builds six tables, so grey repeats its two.
        Scan(first, last, mcus, interval or mcus, across * down, mcu_blocks, (tables * 3)[:6]),
        bare and channels[::3] in (b"\x01", b"\x01\x02\x03"),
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
