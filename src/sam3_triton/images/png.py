"""Plain PNG files, inflated on one thread while another undoes the rows' filters.

Each half takes about as long as the other, and no library does them side by side. So zlib-ng
inflates a band of rows at a time, and libspng is given each band as an uncompressed PNG.
Several files in bands would fight over the GIL and the heap, so the others go to libspng whole.
"""

import io
import struct
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, cast

import numpy as np
from imagecodecs import spng_decode
from numpy.typing import NDArray
from zlib_ng import zlib_ng

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">IIBB3x")  # width, height, depth and colour type; not interlaced
_CHANNELS = {0: 1, 2: 3, 6: 4}  # by colour type
_COLOUR_TYPES = {channels: kind for kind, channels in _CHANNELS.items()}
_NOT_PLAIN = (b"IHDR", b"acTL", b"fcTL", b"fdAT", b"DDAT")
_BAND_BYTES = 2**18
_one_in_bands = threading.Lock()
_ZlibError = cast(type[Exception], zlib_ng.error)  # its stubs call it an instance


class Png(NamedTuple):
    shape: tuple[int, int, int]
    stream: list[memoryview]  # the compressed rows
    stub: bytes  # a PNG of one pixel, with all of this one's metadata


def split(data: bytes) -> Png | None:
    """None unless it is one whole picture of 8-bit grey, RGB or RGBA, and not interlaced."""
    if data[:16] != _SIGNATURE + b"\0\0\0\rIHDR" or data[26:29] != bytes(3):
        return None
    width, height, depth, colour_type = _HEADER.unpack_from(data, 16)
    if depth != 8 or not (channels := _CHANNELS.get(colour_type)):
        return None
    view, stream = memoryview(data), list[memoryview]()
    at = first = last = 33
    while at + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        start, at = at, at + 12 + length
        if name in _NOT_PLAIN or (name == b"IDAT" and stream and start != last):
            return None
        if name == b"IDAT":
            first, last = first if stream else start, at
            stream.append(view[start + 8 : at - 4])
        elif name == b"IEND" and stream:
            pixel = _file((1, 1, channels), zlib_ng.compress(bytes(1 + channels), 0))
            stub = b"".join([pixel[:33], view[33:first], pixel[33:-12], view[last:at]])
            return Png((height, width, channels), stream, stub)
    return None


def decode(png: Png, out: NDArray[np.uint8]) -> bool:
    """Whether the file was sound. If not, `out` holds nothing of use."""
    in_bands = _one_in_bands.acquire(blocking=False)
    try:
        if not in_bands:
            _through_libspng(b"".join(png.stream), out)
            return True
        with ThreadPoolExecutor(1, "sam3-png") as helper:
            for done in [helper.submit(_unfilter, *band, out) for band in _bands(png)]:
                done.result()
    except (_ZlibError, RuntimeError):  # libspng's are of the second kind
        return False
    finally:
        if in_bands:
            _one_in_bands.release()
    return True


def _bands(png: Png) -> Iterator[tuple[int, bytes]]:
    """The number of each band's first row, and its rows. Each starts with its filter's number."""
    height, width, channels = png.shape
    row_bytes = 1 + width * channels
    rows = max(_BAND_BYTES // row_bytes, 16)
    inflater, source = zlib_ng.decompressobj(), io.BytesIO(b"".join(png.stream))

    def inflate(count: int) -> bytes:
        parts = []
        while count and not inflater.eof:
            given = inflater.unconsumed_tail or source.read(_BAND_BYTES)
            parts.append(inflater.decompress(given, count))
            if not given and not parts[-1]:
                break
            count -= len(parts[-1])
        return b"".join(parts)

    for top in range(0, height, rows):
        wanted = min(rows, height - top) * row_bytes
        if len(band := inflate(wanted)) < wanted:
            raise _ZlibError("too few rows")
        yield top, band
    if inflate(1) or not inflater.eof:  # only at its end is the checksum compared
        raise _ZlibError("no end after the last row")


def _unfilter(top: int, band: bytes, out: NDArray[np.uint8]) -> None:
    bottom = top + len(band) // (1 + out[0].size)
    if top:  # filters refer to the row above, so it goes first, with none of its own
        top, band = top - 1, b"".join([b"\0", out[top - 1].data, band])
    _through_libspng(zlib_ng.compress(band, 0), out[top:bottom])


def _through_libspng(stream: bytes, out: NDArray[np.uint8]) -> None:
    spng_decode(_file(out.shape, stream), out=out[..., 0] if out.shape[2] == 1 else out)


def _file(shape: tuple[int, ...], stream: bytes) -> bytes:
    header = _HEADER.pack(shape[1], shape[0], 8, _COLOUR_TYPES[shape[2]])
    parts = [_SIGNATURE]
    for name, content in (b"IHDR", header), (b"IDAT", stream), (b"IEND", b""):
        checksum = zlib_ng.crc32(content, zlib_ng.crc32(name))
        parts += [len(content).to_bytes(4), name, content, checksum.to_bytes(4)]
    return b"".join(parts)
