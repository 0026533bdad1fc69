"""Whether a file is cut off. FFmpeg takes that for its end, and may even shorten its duration.

A container is a row of parts that state their lengths, and a cut leaves one that reaches past the
end. Bytes that are no part, such as padding, end the row and prove nothing.
"""

import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

TS_CELLS = ((188, 0), (192, 4), (204, 16))  # their size, and the "G" from a packet's `pos`
_HEAD = 2**16  # bytes in which a header's fields are looked for
_NO_SIZE = 0xFFF00000  # from here up: MEncoder takes the list's place off 0xFFFFFFFF
_AVI_CHUNK = re.compile(rb"LIST|JUNK|idx1|ix\d\d|\d\d[a-z]{2}")
_AVI_INDEXES = re.compile(rb"indx.{4}\x04\0\0\0(.{4}).{16}", re.DOTALL)
_FLV_SIZE = re.compile(rb"\0\x08filesize\0(.{8})", re.DOTALL)
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MP4_BOX = re.compile(rb"ftyp|styp|moov|moof|mdat|sidx|emsg|prft|meta|uuid|free|skip|wide")
_MKV_SEGMENT = b"\x18\x53\x80\x67"
# The segment and its parts, or a cluster's.
_MKV_ID = re.compile(rb"[\x10-\x1f]...|[\xa0\xa3\xa7\xab\xbf\xe7\xec]", re.DOTALL)


class _File:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.head, self.size = file, file.read(_HEAD), file.seek(0, 2)

    def read(self, place: int, count: int) -> bytes:
        """With zeros past the end, so that half a header still has a length."""
        self._file.seek(min(place, self.size))
        return self._file.read(count).ljust(count, b"\0")

    def overruns(self, place: int, length_of: Callable[[bytes], int]) -> bool:
        """`length_of` takes a part's first bytes. It gives 0 for what is no part."""
        while place < self.size and (length := length_of(self.read(place, 32))):
            place += length
        return place > self.size


def is_cut_off(path: Path, formats: list[str], last: int) -> bool:
    """`last` is the `pos` of the picture's last packet, which saves reading up to there."""
    with path.open("rb") as file:
        return any(_CHECKS[name](_File(file), last) for name in formats if name in _CHECKS)


def has_exact_duration(path: Path | None, formats: list[str]) -> bool:
    """Into a pipe, FFmpeg writes as a Matroska's duration what it expects, and no size."""
    if path is None or "matroska" not in formats:
        return "mp4" in formats or "matroska" in formats
    with path.open("rb") as file:
        return _segment(_File(file))[1] is not None


def _avi(file: _File, last: int) -> bool:
    def length_of(part: bytes) -> int:
        name, size = struct.unpack_from("<4sI", part)
        if name == b"RIFF" or (name == b"LIST" and not 0 < size < _NO_SIZE):
            return 12  # on to its own parts: one that was streamed has no size
        if not part[0]:  # after a chunk of odd length
            return int(bool(_AVI_CHUNK.match(part, 1)))
        return 8 + size if _AVI_CHUNK.match(name) else 0

    # OpenDML has several RIFFs, each whole in itself, and lists their indexes in the first.
    if (found := _AVI_INDEXES.search(file.head)) and (count := int.from_bytes(found[1], "little")):
        (place,) = struct.unpack("<Q", file.read(found.end() + 16 * (count - 1), 8))
        if place >= file.size:
            return True
    return file.overruns(0, length_of)


def _flv(file: _File, last: int) -> bool:
    def length_of(tag: bytes) -> int:  # from the size before it, as the last may have none after it
        return 15 + int.from_bytes(tag[5:8]) if tag[4] in (8, 9, 18) else 0

    if (found := _FLV_SIZE.search(file.head)) and struct.unpack(">d", found[1])[0] > file.size:
        return True
    return file.overruns(last - 4, length_of)


def _program_stream(file: _File, last: int) -> bool:
    def length_of(part: bytes) -> int:
        if part.startswith(b"\0\0\1\xba"):
            return 14 + (part[13] & 7) if part[4] & 0x40 else 12  # MPEG-2, or MPEG-1
        if part.startswith(b"\0\0\1") and part[3] > 0xBA:
            return 6 + int.from_bytes(part[4:6])
        return 20 if part.startswith(bytes(20) + b"\0\0\1") else 0  # a Video CD's sound is padded

    return file.overruns(last, length_of)


def _transport_stream(file: _File, last: int) -> bool:
    def row(size: int, start: int) -> tuple[int, bool]:
        count = 0
        while file.read(last + start + count * size, 1) == b"G":
            count += 1
        return count, last + count * size <= file.size

    count, whole = max(row(*cell) for cell in TS_CELLS)  # the size that fits best
    return count > 0 and not whole


def _asf(file: _File, last: int) -> bool:
    if (properties := file.head.find(_ASF_PROPERTIES)) < 0:
        return False
    is_streamed, packet = struct.unpack("<II", file.read(properties + 88, 8))
    (data,) = struct.unpack("<Q", file.read(16, 8))
    if is_streamed & 1:
        return file.overruns(data + 50, lambda part: packet * (part[0] == 0x82))
    return data + int.from_bytes(file.read(data + 16, 8), "little") > file.size


def _ogg(file: _File, place: int) -> bool:
    """A track's last page says that it is."""
    track = file.read(place + 14, 4)
    while (page := file.read(place, 27 + 255)).startswith(b"OggS"):
        place += 27 + page[26] + sum(page[27 : 27 + page[26]])
        if page[5] & 4 and page[14:18] == track:
            return place > file.size
    return True


def _mp4(file: _File, last: int) -> bool:
    names = []

    def length_of(part: bytes) -> int:
        size, name, large = struct.unpack_from(">I4sQ", part)
        if not _MP4_BOX.match(name):
            return 0
        names.append(name)
        return large if size == 1 else size

    return file.overruns(0, length_of) or names[-1:] == [b"moof"]  # whose data must follow


def _matroska(file: _File, last: int) -> bool:
    def length_of(part: bytes) -> int:
        header, size = _element(part)
        return header + (size or 0)  # without a size, on to its own parts

    start, size = _segment(file)
    return file.overruns(start, length_of) if size is None else start + size > file.size


def _segment(file: _File) -> tuple[int, int | None]:
    """Where its content starts, and how long that is."""
    place = max(file.head.find(_MKV_SEGMENT), 0)
    header, size = _element(file.read(place, 12))
    return place + header, size


def _element(part: bytes) -> tuple[int, int | None]:
    """The lengths of a Matroska element's header and content."""
    if not (name := _MKV_ID.match(part)):
        return 0, None
    width = 9 - part[name.end()].bit_length()
    header, unknown = name.end() + width, 2 ** (7 * width) - 1
    size = int.from_bytes(part[name.end() : header]) & unknown
    return header, None if size == unknown else size


def _gif(file: _File, last: int) -> bool:
    """It ends with a ";" after its last block."""

    def palette(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    place = 13 + palette(file.read(10, 1)[0])
    while (block := file.read(place, 10))[0] in b"!,":
        place += 2 if block.startswith(b"!") else 11 + palette(block[9])
        while length := file.read(place, 1)[0]:
            place += 1 + length
        place += 1
    return place >= file.size


_CHECKS: dict[str, Callable[[_File, int], bool]] = {
    "avi": _avi,
    "flv": _flv,
    "mpeg": _program_stream,
    "mpegts": _transport_stream,
    "asf": _asf,
    "ogg": _ogg,
    "mp4": _mp4,
    "matroska": _matroska,
    "gif": _gif,
}
