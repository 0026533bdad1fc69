"""A video file as a row of parts that state their lengths, read by seeking."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

# How a recording starts. A photograph may be a trailer, though HEIF and AVIF have MP4's boxes.
OPENING = re.compile(
    rb"\0\0\0.ftyp(?!hei|avif|mif1)|\x1a\x45\xdf\xa3.{4,48}(?:matroska|webm)|RIFF.{4}AVI LIST"
    rb"|FLV\x01.\0\0\0\x09|\x30\x26\xb2\x75\x8e\x66\xcf\x11|OggS\0\x02\0{8}|YUV4MPEG2 W",
    re.DOTALL,
)
BLOCK = 2**18  # bytes that are searched at once
_LONGEST_MATCH = 1024

Measure = Callable[[bytes], int]  # of a part, from its first bytes


class VideoBytes:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, file.seek(0, 2)

    @cached_property
    def filled(self) -> int:
        """Its size without the zeros at its end, which an interrupted copy may have left."""
        for end in range(self.size, 0, -BLOCK):
            start = max(end - BLOCK, 0)
            if (block := self.read(start, end - start)) != bytes(len(block)):
                return start + len(block.rstrip(b"\0"))
        return 0

    def read(self, place: int, count: int) -> bytes:
        """With zeros past the end, so that half a header still has a length."""
        self._file.seek(min(max(place, 0), self.size))
        return self._file.read(count).ljust(count, b"\0")

    def find(self, pattern: re.Pattern[bytes], start: int, end: int | None = None) -> int | None:
        end = self.filled if end is None else min(end, self.filled)
        for place in range(start, end, BLOCK):
            if found := pattern.search(self.read(place, BLOCK + _LONGEST_MATCH)):
                return place + found.start() if place + found.start() < end else None
        return None

    def row(
        self, place: int, length_of: Measure, header_of: Measure = lambda part: 0
    ) -> int | None:
        """Where the row ends, or None if it is cut off.

        `length_of` gives 0 for what is no part, and `header_of` for a part that holds no others.
        A part may end in zeros, but none starts in them.
        """
        stated = 0
        while place < self.filled and (length := length_of(part := self.read(place, 32))):
            if self.filled < place + length <= self.size and (header := header_of(part)):
                stated, length = max(stated, place + length), header
            place += length
        is_short = self.filled <= place < stated - 1  # a byte may be padding
        return None if is_short or place > self.size else max(place, stated)


@contextmanager
def opened(path: Path | None) -> Iterator[VideoBytes | None]:
    """None for a source that is no file, or one that has been moved since FFmpeg opened it."""
    if path is None or not path.exists():
        yield None
        return
    with path.open("rb") as file:
        yield VideoBytes(file)
