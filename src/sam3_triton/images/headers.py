"""Sizes that must be known before Pillow opens a file, because opening it already allocates."""

import struct


def declared_size(data: bytes) -> tuple[int, int]:
    """The width and height of a PNG, GIF or animated WebP; zeros for anything else."""
    try:
        if data.startswith(b"\x89PNG") and data[12:16] == b"IHDR":
            width, height = struct.unpack_from(">II", data, 16)
            return width, height
        if data.startswith(b"RIFF") and data[8:16] == b"WEBPVP8X":
            width, height = (int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
            return width, height
        if data.startswith((b"GIF87a", b"GIF89a")):
            return _gif_size(data)
    except (struct.error, IndexError):
        pass  # truncated, which Pillow reports
    return 0, 0


def _gif_size(data: bytes) -> tuple[int, int]:
    """The first frame may reach past the screen that the header states."""
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    at = 13 + (3 << (flags & 7) + 1 if flags & 128 else 0)
    while data[at] != ord(","):
        if data[at] == ord("!"):  # an extension: a label, then blocks that start with their length
            at += 2
            while data[at]:
                at += data[at] + 1
        at += 1
    left, top, frame_width, frame_height = struct.unpack_from("<4H", data, at + 1)
    return max(width, left + frame_width), max(height, top + frame_height)
