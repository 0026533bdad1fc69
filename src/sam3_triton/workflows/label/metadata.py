"""A JPEG or PNG with only what it takes to show it. The compressed pixels stay as they are."""

import re
from collections.abc import Iterator

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"gAMA", b"cHRM", b"sRGB", b"iCCP"}
_JPEG = b"\xff\xd8"
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # not a restart, and not in compressed data
_END, _SCAN, _JFIF, _PROFILE, _ADOBE = 0xD9, 0xDA, 0xE0, 0xE2, 0xEE


def without_metadata(data: bytes) -> bytes:
    """No EXIF, XMP, IPTC, text or thumbnail, and nothing that was appended, such as a video."""
    return b"".join(_png_parts(data) if data.startswith(_PNG) else _jpeg_parts(data))


def _png_parts(data: bytes) -> Iterator[bytes]:
    yield _PNG
    start, name = len(_PNG), b""
    while start < len(data) and name != b"IEND":
        name = data[start + 4 : start + 8]
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if name in _PNG_CHUNKS:
            yield data[start:end]
        start = end


def _jpeg_parts(data: bytes) -> Iterator[bytes]:
    yield _JPEG
    end, kind = len(_JPEG), 0
    while True:
        marker = _MARKER.search(data, end)
        start = marker.start() if marker else len(data)
        if kind == _SCAN:
            yield data[end:start]
        if not marker or (kind := data[start + 1]) == _END:
            break
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        body = data[start + 4 : end]
        if kind == _JFIF and body.startswith(b"JFIF\0") and len(body) >= 14:
            yield b"\xff\xe0\0\x10" + body[:12] + b"\0\0"  # with a thumbnail of 0 x 0
        elif (
            kind < _JFIF
            or (kind == _PROFILE and body.startswith(b"ICC_PROFILE\0"))
            or (kind == _ADOBE and body.startswith(b"Adobe"))  # says whether it is RGB or YCbCr
        ):
            yield data[start:end]
    yield b"\xff\xd9"
