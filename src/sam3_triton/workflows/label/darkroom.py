"""Where work on whole pictures waits its turn, so that memory does not grow with the threads."""

import ctypes
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

R = TypeVar("R")

PIXELS = 25_000_000  # at once. A larger picture is worked on alone
_LARGE = PIXELS // 8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USUAL_BLOCK = 32 << 20  # bytes: where glibc's own limit ends up in a process with large blocks


class Darkroom:
    def __init__(self) -> None:
        self._free = PIXELS
        self._freed = threading.Condition()
        self._is_thrifty = False

    def close(self) -> None:
        if self._is_thrifty:
            _keep_freed_blocks_below(_USUAL_BLOCK)

    def run(self, size: tuple[int, int], job: Callable[[], R]) -> R:
        """`job` works on a picture of this size, and must not return it."""
        pixels = min(size[0] * size[1], PIXELS)
        with self._freed:
            self._freed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
            if pixels > _LARGE and not self._is_thrifty:
                self._is_thrifty = True
                _keep_freed_blocks_below(1 << 20)
        try:
            return job()
        finally:
            with self._freed:
                self._free += pixels
                self._freed.notify_all()


def _keep_freed_blocks_below(size: int) -> None:
    """Left alone, glibc keeps tens of megabytes for each thread that has held a large picture."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, size)
        mallopt(_M_TRIM_THRESHOLD, 2 * size)
