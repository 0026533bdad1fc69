"""Where work on whole pictures waits its turn, so that memory does not grow with the threads."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

R = TypeVar("R")

PIXELS = 25_000_000  # at once. A larger picture is worked on alone
_LARGE = PIXELS // 8


class Darkroom:
    def __init__(self) -> None:
        self._free = PIXELS
        self._freed = threading.Condition()
        # glibc keeps tens of megabytes for each thread that has ever held a large picture.
        self._few_threads = ThreadPoolExecutor(2, "darkroom")

    def close(self) -> None:
        self._few_threads.shutdown()

    def run(self, size: tuple[int, int], job: Callable[[], R]) -> R:
        """`job` works on a picture of this size, and must not return it."""
        pixels = min(size[0] * size[1], PIXELS)
        with self._freed:
            self._freed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            return self._few_threads.submit(job).result() if pixels > _LARGE else job()
        finally:
            with self._freed:
                self._free += pixels
                self._freed.notify_all()
