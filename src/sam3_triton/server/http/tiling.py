"""Lets the blocking tile code, on its own threads, send requests through the event loop."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import Unpack, cast

from sam3_triton import images, tracebacks
from sam3_triton.detections import Detections
from sam3_triton.exemplars import Exemplar
from sam3_triton.limits import Limits
from sam3_triton.prompts import BOX_LABEL, Box, Prompts
from sam3_triton.request import Options, Request, Segmenter
from sam3_triton.server.http.upstream import Upstream
from sam3_triton.workflows.tiles import segment_tiled


class TiledCall:
    """Make it on the event loop, and `run` it on a thread."""

    def __init__(self, upstream: Upstream, request_id: str) -> None:
        self._segment = partial(upstream.segment, request_id=request_id)
        self._loop = asyncio.get_running_loop()
        self._lock = Lock()
        self._pending: set[Future[Detections]] = set()
        self._cancelled = False

    def run(self, question: Request, tile: int, limits: Limits, options: Options) -> Detections:
        segmenter = cast(Segmenter, self)
        return segment_tiled(
            segmenter, question.image, question.prompts, tile, limits=limits, **options
        )

    def cancel(self) -> None:
        """Drop the tiles in flight, and those still to come."""
        with self._lock:
            self._cancelled = True
            for future in self._pending:
                future.cancel()

    def segment(
        self, image: images.ImageLike, prompts: Prompts, **options: Unpack[Options]
    ) -> Detections:
        return self._ask(Request.of(image, prompts, **options))

    def exemplar(
        self, image: images.ImageLike, boxes: Box | Sequence[Box], label: str = BOX_LABEL
    ) -> Exemplar:
        return replace(self._ask(Request.for_exemplar(image, boxes)).exemplars[0], label=label)

    @tracebacks.dropped
    def _ask(self, request: Request) -> Detections:
        with self._lock:
            if self._cancelled:
                raise CancelledError
            future = asyncio.run_coroutine_threadsafe(self._segment(request), self._loop)
            self._pending.add(future)
        try:
            return future.result()
        finally:
            with self._lock:
                self._pending.remove(future)
