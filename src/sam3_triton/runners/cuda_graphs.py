"""CUDA graphs that share their memory, and so take turns."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

from sam3_triton.kernels.branches import capture_stream

T = TypeVar("T")


class CudaGraph(Generic[T]):
    def __init__(self, graph: torch.cuda.CUDAGraph, outputs: T) -> None:
        self._graph, self._outputs = graph, outputs

    def __call__(self) -> T:
        """The outputs last until a graph that was captured earlier, or this one, runs again."""
        self._graph.replay()
        return self._outputs


class GraphPool:
    """Capture the largest graph first: the others then fit into its memory."""

    def __init__(self, device: torch.device, urgent: bool) -> None:
        # A graph keeps its capture stream's priority and cuBLAS workspace. Pools run at the same
        # time, so each needs a stream of its own.
        self._stream = capture_stream(device, priority=-2 if urgent else 0)
        self._memory = torch.cuda.graph_pool_handle()
        self._lock = threading.Lock()
        self._free = torch.Event(device)
        self._free.record()

    def capture(self, function: Callable[[], T]) -> CudaGraph[T]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function()  # compiles kernels and makes plans, which a capture must not
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, self._stream, "thread_local"):
            outputs = function()
        # The first launch uploads the graph, and gives later captures real inputs.
        graph.replay()
        return CudaGraph(graph, outputs)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Sole use of the pool, on the caller's stream. The host does not wait for the GPU."""
        with self._lock:
            self._free.wait()
            try:
                yield
            finally:
                self._free.record()
