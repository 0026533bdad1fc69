"""Where a recording ends, by its container. FFmpeg takes a cut for the end, and may even shorten
the duration.

A cut leaves a part that reaches past the file's end, or zeros where a part was promised. Bytes that
are no part, such as padding, end the row and prove nothing.
"""

import re
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from sam3_triton.workflows.video.parts import OPENING, VideoBytes

TS_CELLS = ((188, 0), (192, 4), (204, 16))  # their size, and the "G" from a packet's `pos`
_TS_BACK = 2048  # cells before the last picture, in which a packet of sound may start
_TS_ROW = re.compile(rb"G(?:(?:.{187}G){5}|(?:.{191}G){5}|(?:.{203}G){5})", re.DOTALL)
_TS_ZEROED = re.compile(rb"(?:\A|\xff{4})\0{4,}\Z")  # a packet's header, or a table's filling
_HEAD = 2**16  # bytes in which a header's fields are looked for
_NO_SIZE = 0xFFF00000  # from here up: MEncoder takes the list's place off 0xFFFFFFFF
_AVI_CHUNK = re.compile(rb"LIST|JUNK|idx1|ix\d\d|\d\d[a-z]{2}")
_AVI_INDEXES = re.compile(rb"indx.{4}\x04\0\0\0(.{4}).{16}", re.DOTALL)
_FLV_SIZE = re.compile(rb"\0\x08filesize\0(.{8})", re.DOTALL)
_FLV_LAST_TAG = b"\x17\x02\0\0\0\0\0\0\x10"  # H.264's end of sequence
_FLV_CLOSE = 64  # bytes, at the most, that follow the last packet
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_OGG_PAGE = 2**16  # bytes, at the most
_MP4_BOX = re.compile(rb"ftyp|styp|moov|moof|mdat|sidx|emsg|prft|meta|uuid|free|skip|wide")
_MKV_SEGMENT, _MKV_CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
# The segment and its parts, or a cluster's. 0x1A starts the next recording.
_MKV_ID = re.compile(rb"[\x10-\x19\x1b-\x1f]...|[\xa0\xa3\xa7\xab\xbf\xe7\xec]", re.DOTALL)
_MXF_FOOTER = re.compile(re.escape(bytes.fromhex("060e2b34020501010d0102010104")))
_JPEG_END = re.compile(rb"\xff\xd9")
_DV_BLOCK = 80  # bytes, of which the first is never zero
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class LastRead(NamedTuple):
    start: int  # of the recording
    last: int  # the `pos` of the picture's last packet, which saves reading up to there
    size: int  # of that packet


def end_of(file: VideoBytes, formats: list[str], read: LastRead) -> int | None:
    """None if the recording is cut off."""
    end = next((_ENDS[name](file, read) for name in formats if name in _ENDS), read.last)
    return None if end is None or end > file.size else end


def has_exact_duration(file: VideoBytes | None, formats: list[str]) -> bool:
    """Into a pipe, FFmpeg writes as a Matroska's duration what it expects, and no size."""
    if file is None or "matroska" not in formats:
        return "mp4" in formats or "matroska" in formats
    return _segment(file, 0)[1] is not None


def has_no_more(file: VideoBytes, formats: list[str], last: int, read_to: int) -> bool:
    """Whether only a trailer is left, in the containers where FFmpeg fails on some."""
    if "ogg" in formats:
        end = _ogg(file, LastRead(0, last, 0))
        return end is not None and 0 < end < read_to + _OGG_PAGE
    if "mpegts" in formats:
        return file.find(_TS_ROW, _cells(file, last)[0]) is None
    return "flv" in formats and (
        0 <= _flv_size(file) - read_to <= _FLV_CLOSE
        or _FLV_LAST_TAG in file.read(read_to, _FLV_CLOSE)
    )


def _avi(file: VideoBytes, read: LastRead) -> int | None:
    def length_of(part: bytes) -> int:
        name, size, kind = struct.unpack_from("<4sI4s", part)
        if name == b"RIFF" or (name == b"LIST" and not 0 < size < _NO_SIZE):
            return 12 * (kind != b"AVI ")  # on to its own parts: one that was streamed has no size
        if not part[0]:  # after a chunk of odd length
            return int(bool(_AVI_CHUNK.match(part, 1)))
        return 8 + size if _AVI_CHUNK.match(name) else 0

    # OpenDML has several RIFFs, each whole in itself, and lists their indexes in the first.
    found = _AVI_INDEXES.search(file.read(read.start, _HEAD))
    if found and (count := int.from_bytes(found[1], "little")):
        (place,) = struct.unpack("<Q", file.read(read.start + found.end() + 16 * (count - 1), 8))
        if read.start + place >= file.filled:
            return None
    return file.row(read.start + 12, length_of, lambda part: 12 * (part[8:12] == b"movi"))


def _flv(file: VideoBytes, read: LastRead) -> int | None:
    def length_of(tag: bytes) -> int:  # from the size before it, as the last may have none after it
        return 15 + int.from_bytes(tag[5:8]) if tag[4] in (8, 9, 18) else 0

    end = file.row(read.last - 4, length_of)
    if end is None or _flv_size(file) > min(file.size, file.filled + 4):
        return None
    return None if file.filled + 4 <= end <= file.size - 4 else end  # that size is never zero


def _flv_size(file: VideoBytes) -> float:
    found = _FLV_SIZE.search(file.read(0, _HEAD))
    return struct.unpack(">d", found[1])[0] if found else 0


def _program_stream(file: VideoBytes, read: LastRead) -> int | None:
    def length_of(part: bytes) -> int:
        if part.startswith(b"\0\0\1\xba"):
            return 14 + (part[13] & 7) if part[4] & 0x40 else 12  # MPEG-2, or MPEG-1
        if part.startswith(b"\0\0\1") and part[3] > 0xBA:
            return 6 + int.from_bytes(part[4:6])
        return 20 if part.startswith(bytes(20) + b"\0\0\1") else 0  # a Video CD's sound is padded

    return file.row(read.last, length_of)


def _cells(file: VideoBytes, last: int) -> tuple[int, int, int]:
    """Where a transport stream's row of cells ends, and which of `TS_CELLS` fits it best."""

    def fit(size: int, lead: int) -> tuple[int, bool, int, int]:
        count = 0
        while file.read(last + lead + count * size, 1) == b"G":
            count += 1
        return count, last + count * size <= file.size, size, lead

    count, _, size, lead = max(fit(*cell) for cell in TS_CELLS)
    return last + count * size, size, lead


def _transport_stream(file: VideoBytes, read: LastRead) -> int | None:
    end, size, lead = _cells(file, read.last)
    if lead == 4 and file.size - end <= 4 and file.read(end, 4).strip(b"\0\xff\r\n"):
        return None  # in the time stamp before a "G": no trailer is that short
    owed: dict[int, int] = {}  # bytes of each track's latest packet, if that states its length
    for place in range(read.last - size * min(_TS_BACK, read.last // size), end, size):
        if (cell := file.read(place + lead, 188)).startswith(b"G") and cell[3] & 0x10:
            track = int.from_bytes(cell[1:3]) & 0x1FFF
            data = cell[5 + cell[4] :] if cell[3] & 0x20 else cell[4:]
            if cell[1] & 0x40:
                is_table = not data.startswith(b"\0\0\1")
                if is_table and place + size == end and _TS_ZEROED.search(data):
                    return None
                owed[track] = 0 if is_table else 6 + int.from_bytes(data[4:6])
            owed[track] = owed.get(track, 0) - len(data)
    return None if any(rest > 0 for rest in owed.values()) else end


def _asf(file: VideoBytes, read: LastRead) -> int | None:
    if (properties := file.read(read.start, _HEAD).find(_ASF_PROPERTIES)) < 0:
        return read.last
    size, flags, packet = struct.unpack("<Q40xII", file.read(read.start + properties + 40, 56))
    data = read.start + int.from_bytes(file.read(read.start + 16, 8), "little")
    if flags & 1:  # streamed
        return file.row(data + 50, lambda part: packet * (part[0] == 0x82))
    end = data + int.from_bytes(file.read(data + 16, 8), "little")
    lacks_index = file.filled <= end < read.start + size <= file.size
    return None if lacks_index or file.filled <= end - packet else end


def _ogg(file: VideoBytes, read: LastRead) -> int | None:
    """A track's last page says that it is. FFmpeg drops a page whose checksum is wrong."""
    place, track = read.last, file.read(read.last + 14, 4)
    if file.read(place + 5, 1)[0] & 2:  # the next recording's header, which was taken for a picture
        return place
    while (head := file.read(place, 27 + 255)).startswith(b"OggS"):
        length = 27 + head[26] + sum(head[27 : 27 + head[26]])
        if head[5] & 4 and head[14:18] == track:
            page = file.read(place, length).translate(_MIRRORED)  # zlib's bits run the other way
            checksum = zlib.crc32(page[:22] + bytes(4) + page[26:], 0xFFFFFFFF) ^ 0xFFFFFFFF
            return place + length if checksum == int.from_bytes(page[22:26]) else None
        place += length
    return None


def _mp4(file: VideoBytes, read: LastRead) -> int | None:
    place, latest = read.start, b""
    while place < file.filled:
        size, name, large = struct.unpack(">I4sQ", file.read(place, 16))
        size = {0: file.size - place, 1: large}.get(size, size)
        # A maker's own box is passed too: it may hold a preview, which is no further recording.
        is_box = _MP4_BOX.match(name) or (name.isalnum() and place + size <= file.size)
        if not is_box or size < 8 or (name == b"ftyp" and place > read.start):
            break
        place, latest = place + size, name
    return None if latest == b"moof" else place  # whose data must follow


def _matroska(file: VideoBytes, read: LastRead) -> int | None:
    def length_of(part: bytes) -> int:
        header, size = _element(part)
        return header + (size or 0)  # without a size, on to its own parts

    def header_of(part: bytes) -> int:
        return _element(part)[0] if part.startswith((_MKV_SEGMENT, _MKV_CLUSTER)) else 0

    start, end = _segment(file, read.start)
    if end is None or end > file.filled:
        return file.row(start, length_of, header_of)
    # Pictures past its end are the next recording's, which starts too early if this one is cut.
    return None if end < read.last and file.find(OPENING, end) is None else end


def _segment(file: VideoBytes, start: int) -> tuple[int, int | None]:
    """Where it starts, and where it ends if it says."""
    start += max(file.read(start, _HEAD).find(_MKV_SEGMENT), 0)
    header, size = _element(file.read(start, 12))
    return start, None if size is None else start + header + size


def _element(part: bytes) -> tuple[int, int | None]:
    """The lengths of a Matroska element's header and content."""
    if not (name := _MKV_ID.match(part)):
        return 0, None
    width = 9 - part[name.end()].bit_length()
    header, unknown = name.end() + width, 2 ** (7 * width) - 1
    size = int.from_bytes(part[name.end() : header]) & unknown
    return header, None if size == unknown else size


def _gif(file: VideoBytes, read: LastRead) -> int | None:
    """It ends with a ";" after its last block. Joined ones play in turn."""

    def palette(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    place = read.start
    while file.read(place, 4) == b"GIF8":
        place += 13 + palette(file.read(place + 10, 1)[0])
        while (block := file.read(place, 10))[0] in b"!,":
            place += 2 if block.startswith(b"!") else 11 + palette(block[9])
            while length := file.read(place, 1)[0]:
                place += 1 + length
            place += 1
        place += 1
    return None if place > file.filled else place


def _dv(file: VideoBytes, read: LastRead) -> int | None:
    """Its frames are of one size, and FFmpeg makes a short one up from the one before."""
    place = min(read.last, file.filled - 1 - (file.filled - 1 - read.last) % read.size)
    if file.read(place, 1) != b"\x1f":  # a trailer
        return place
    return place + read.size if file.filled > place + read.size - _DV_BLOCK else None


def _y4m(file: VideoBytes, read: LastRead) -> int | None:
    end = read.last + read.size
    return None if file.read(end, 1) == b"F" else end


def _jpegs(file: VideoBytes, read: LastRead) -> int | None:
    return file.find(_JPEG_END, file.size - read.size)


_ENDS: dict[str, Callable[[VideoBytes, LastRead], int | None]] = {
    "avi": _avi,
    "flv": _flv,
    "mpeg": _program_stream,
    "mpegts": _transport_stream,
    "asf": _asf,
    "ogg": _ogg,
    "mp4": _mp4,
    "matroska": _matroska,
    "gif": _gif,
    "dv": _dv,
    "yuv4mpegpipe": _y4m,
    "mjpeg": _jpegs,
    "jpeg_pipe": _jpegs,
    "ivf": lambda file, read: read.last + 12 + read.size,
    "mxf": lambda file, read: file.find(_MXF_FOOTER, read.last),
}
