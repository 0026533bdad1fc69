"""The checksums by which a run knows its own output files from edited ones."""

import io
import zlib
from pathlib import Path
from typing import Any


def checksum(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


def file_checksum(path: Path) -> str:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 16):
            total = zlib.crc32(block, total)
    return f"{total:08x}"


class Summing(io.RawIOBase):
    """Sums what is written, so that a run does not end by reading all its output again.

    It cannot seek and has no `fileno`: either would let a writer get past the sum.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._sum = 0

    @property
    def checksum(self) -> str:
        return f"{self._sum:08x}"

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        count = self._file.write(data)
        self._sum = zlib.crc32(data[:count], self._sum)
        return count
