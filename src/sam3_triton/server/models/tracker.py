"""The `tracker` model: the frames of streams in, their objects out.

It has a process of its own, so the GPU's driver shares time between streams and images, and
Triton's sequence batcher gives the streams a frame each in turn.
"""

import gc
import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import triton_python_backend_utils as pb_utils

from sam3_triton.contract import PIPELINE, TRACK
from sam3_triton.errors import Unsupported
from sam3_triton.pipeline import Pipeline
from sam3_triton.pipeline.track.streams import Place
from sam3_triton.runners import Runner, open_runner
from sam3_triton.server.models import instance
from sam3_triton.server.models.admission import Workers
from sam3_triton.server.models.reception import Reception
from sam3_triton.server.models.replies import Arrival

log = logging.getLogger(__name__)
# One frame is decoded and seen while another is tracked. A third thread would seldom run, and
# would take its own share of the GPU's memory whenever it first did.
_WORKERS = 2
_SWEEP_SECONDS = 1.0


class TritonPythonModel:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        self._reception = reception = Reception(arguments)
        self._settings, self._replies = reception.settings, reception.replies
        on_start = partial(instance.select, reception.device)
        self._workers = Workers(_WORKERS, on_start)
        self._heap, self._stopping = instance.Heap(), threading.Event()
        self._pipeline: Pipeline | None = None

    def execute(self, requests: Sequence[Any]) -> None:
        """Returning lets Triton hand over the stream's next frame, before this one is answered."""
        for request in requests:
            arrival = Arrival.of(request)
            loaded = self._load()  # first, or a long load would pass for a hang
            self._replies.expect(1)
            if isinstance(loaded, Exception):
                self._replies.send(arrival, loaded)
                continue
            try:
                self._admit(loaded, request, arrival)
            except Exception as error:
                self._replies.send(arrival, error)
            if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                loaded.streams.close(request.correlation_id())
        self._workers.wait_for_one(None)

    def finalize(self) -> None:
        self._stopping.set()
        self._workers.close()

    def _admit(self, pipeline: Pipeline, request: Any, arrival: Arrival) -> None:
        flags = request.flags()
        ends = flags & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END
        if ends and not any(x.name() == "image" and all(x.shape()) for x in request.inputs()):
            return self._replies.send(arrival, None)
        self._reception.check_open()
        self._reception.read(request, arrival, TRACK)
        if arrival.request.task != TRACK:
            raise Unsupported(f"this model takes frames; {PIPELINE} can {arrival.request.task}")
        starts = bool(flags & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START)
        self._workers.wait_for_one(None)
        place = pipeline.streams.admit(request.correlation_id(), arrival.request, starts)
        self._workers.start(self._run, pipeline, arrival, place)

    def _run(self, pipeline: Pipeline, arrival: Arrival, place: Place) -> None:
        try:
            found = pipeline.run_frame(arrival.request, place)
        except Exception as error:
            return self._replies.send(arrival, error)
        self._replies.send(arrival, found)
        self._heap.used()

    def _load(self) -> Pipeline | Exception:
        """A load that fails, as for want of memory, is tried again at the next frame."""
        if self._pipeline is None:
            deployment = self._settings.deployment.only(TRACK)
            try:
                runner = self._reception.runner(self._open_runner)
                self._pipeline = Pipeline(
                    runner, deployment, self._settings.limits, image_cache_mb=0, clicked_images=0
                )
            except Exception as error:
                return error
            gc.collect()
            gc.freeze()  # a full collection over torch's objects would stall a frame for 100 ms
            threading.Thread(target=self._sweep, args=(self._pipeline,), daemon=True).start()
        return self._pipeline

    def _open_runner(self) -> Runner:
        deployment = self._settings.deployment.only(TRACK)
        if deployment.runtime == "torch":  # frames are never batched, so no graph for that is made
            deployment = replace(deployment, max_batch=1)
        return open_runner(deployment, deployment.stages)

    def _sweep(self, pipeline: Pipeline) -> None:
        """Triton never tells a model that a sequence has expired."""
        streams, seconds = pipeline.streams, self._settings.stream_timeout
        instance.select(self._reception.device)
        while not self._stopping.wait(_SWEEP_SECONDS):
            if count := streams.close_idle(seconds):
                log.info("Freed %d streams that had sent no frame for %g s.", count, seconds)
            self._reception.metrics.streams(len(streams), streams.objects)
