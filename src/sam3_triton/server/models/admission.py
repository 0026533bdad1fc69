"""Holding Triton back while every worker is busy, and refusing what its queue has no room for.

The oldest requests are the ones refused, since only they are within a model's reach.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from sam3_triton.errors import Overloaded

T = TypeVar("T")
_LOOK_EVERY = 0.05  # seconds; a server that keeps up never looks at the queue
_AT_ONCE = 0.003  # seconds
_NO_ROUND_TRIP = 0.001  # a request that follows an answer sooner than this was already waiting
_BYTES_PER_SECOND = 1e9  # Triton hands a request over faster, and a client sends it slower
_CALM = 0.1  # seconds without two requests at once


class Workers:
    """A few long-lived threads, so that one batch's CPU work overlaps another's GPU work.

    Only one thread may hand out work.
    """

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


class Admission:
    def __init__(self, workers: Workers, max_queue: int, waiting: Callable[[], int]) -> None:
        self._workers, self._max_queue, self._waiting = workers, max_queue, waiting
        self._shedding = False
        self._returned_at = self._held_at = self._crowded_at = 0.0

    def may_have_queued(self, began: float) -> bool:
        """Whether the batch whose `execute` began then can have waited for its turn."""
        slow = time.monotonic() - began > _AT_ONCE
        return slow or began - self._returned_at < _AT_ONCE or began - self._held_at < 1

    def is_alone(self, began: float, sizes: Sequence[int]) -> bool:
        """Whether this batch, of requests of so many bytes, is of one, as all have been of late."""
        waited = began - self._returned_at < _NO_ROUND_TRIP + sum(sizes) / _BYTES_PER_SECOND
        if len(sizes) > 1 or waited or not self._workers.all_idle:
            self._crowded_at = began
        return began - self._crowded_at > _CALM

    def ran_alone(self) -> None:
        """In place of `admit` and `hold`."""
        self._returned_at = time.monotonic()

    def admit(self, jobs: list[T], refuse: Callable[[T, Exception], None]) -> list[T]:
        """The jobs to run. If there are any, a worker is idle."""
        pause = 0.0
        while jobs and not self._workers.wait_for_one(pause):
            length = self._waiting() + len(jobs)
            excess = max(length - self._max_queue, 0)
            message = (
                f"the server is overloaded: {length} requests are waiting; "
                f"the limit is {self._max_queue}"
            )
            for job in jobs[:excess]:
                refuse(job, Overloaded(message))
            jobs, pause = jobs[excess:], _LOOK_EVERY
        self._shedding = pause > 0 and not jobs
        return jobs

    def hold(self, began: float) -> None:
        """Wait until a worker is idle, or until some of the queue must be refused.

        Meanwhile requests gather in Triton, which batches them and counts their wait.
        """
        pause = 0.0 if self._shedding else _LOOK_EVERY
        while not self._workers.wait_for_one(pause if self._max_queue else None):
            if self._waiting() > self._max_queue:
                break
            pause = _LOOK_EVERY
        self._returned_at = time.monotonic()
        if self._returned_at - began > _AT_ONCE:
            self._held_at = self._returned_at
