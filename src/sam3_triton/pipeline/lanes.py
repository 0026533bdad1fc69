"""Where a batch runs and is timed: CUDA streams of its own, so that batches overlap on one GPU."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from queue import LifoQueue
from typing import Any

import torch

LANES = 8


class Lane:
    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        # High priority: the short steps of one batch go ahead of the next one's vision pass.
        self._work, self._side = (
            torch.cuda.Stream(device, priority=-1) if on_gpu else None for _ in range(2)
        )
        self._helper = ThreadPoolExecutor(1, "sam3-lane") if on_gpu else None

    def working(self) -> AbstractContextManager[None]:
        return _on(self._work)

    @contextmanager
    def meanwhile(self, step: Callable[[], None], threaded: bool) -> Iterator[None]:
        """Do `step` on a second stream: on another thread during the block, or else before it."""
        step = _on(self._side)(step)
        done = self._helper.submit(step) if threaded and self._helper else None
        if not done:
            step()
        try:
            yield
        finally:
            if done:
                done.result()
        if self._work and self._side:
            self._work.wait_stream(self._side)

    def finish(self) -> None:
        for stream in filter(None, (self._side, self._work)):
            stream.synchronize()


@contextmanager
def _on(stream: torch.cuda.Stream | None) -> Iterator[None]:
    with torch.no_grad(), stream or nullcontext():
        yield


class Lanes:
    """A fixed number, which bounds the memory of requests in progress."""

    def __init__(self, device: torch.device) -> None:
        self._free: LifoQueue[Lane] = LifoQueue()
        for _ in range(LANES):
            self._free.put(Lane(device))

    @contextmanager
    def take(self) -> Iterator[Lane]:
        lane = self._free.get()
        try:
            yield lane
        finally:
            self._free.put(lane)


class Stopwatch:
    """Stage timings that never make the host wait for the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._started = time.perf_counter()
        self._spans: list[tuple[str, Any, Any]] = []

    @contextmanager
    def __call__(self, name: str, *others: "Stopwatch") -> Iterator[None]:
        """`others` belong to requests that share the step."""
        start = self._mark()
        yield
        span = (name, start, self._mark())
        for watch in (self, *others):
            watch._spans.append(span)

    def read(self) -> dict[str, float]:
        """Milliseconds. Call it once the streams have finished. Spans may overlap."""
        timings: dict[str, float] = {}
        for name, start, end in self._spans:
            elapsed = start.elapsed_time(end) if self._on_gpu else (end - start) * 1000
            timings[name] = timings.get(name, 0) + elapsed
        timings["total"] = (time.perf_counter() - self._started) * 1000
        return {name: round(value, 3) for name, value in timings.items()}

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.Event("cuda", enable_timing=True)
        event.record()
        return event
