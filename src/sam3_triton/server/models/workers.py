"""A few long-lived threads, so that one batch's CPU work overlaps another's GPU work."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Workers:
    """Only one thread may hand out work."""

    def __init__(self, count: int, on_start: Callable[[], None]) -> None:
        self._all = [ThreadPoolExecutor(1, "sam3-worker", on_start) for _ in range(count)]
        self._idle = list(self._all)  # a stack: a lone client keeps the same warm thread
        self._changed = threading.Condition()

    @property
    def all_idle(self) -> bool:
        return len(self._idle) == len(self._all)

    def run_on_each(self, work: Callable[[], object]) -> None:
        for worker in self._all:
            worker.submit(work).result()

    def wait_for_one(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._idle), timeout)

    def start(self, work: Callable[..., object], *arguments: Any) -> None:
        """One must be idle."""
        with self._changed:
            worker = self._idle.pop()

        def rest(done: Future[object]) -> None:
            with self._changed:
                self._idle.append(worker)
                self._changed.notify()
            done.result()  # the executor logs what this raises

        worker.submit(work, *arguments).add_done_callback(rest)

    def close(self) -> None:
        for worker in self._all:
            worker.shutdown()
