"""The `pipeline` model: an image and prompts in, objects out."""

import gc
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from sam3_triton.contract import DETECT
from sam3_triton.errors import DeadlineExceeded
from sam3_triton.pipeline import Pipeline
from sam3_triton.runners import open_runner
from sam3_triton.server.models import instance
from sam3_triton.server.models.admission import Admission, Workers
from sam3_triton.server.models.reception import Reception
from sam3_triton.server.models.replies import Arrival
from sam3_triton.server.shared.pulse import waiting_requests


class TritonPythonModel:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        self._reception = reception = Reception(arguments)
        settings, supervision = reception.settings, reception.supervision
        self._metrics, self._replies = reception.metrics, reception.replies
        self._heap = instance.Heap()
        self._pipeline = Pipeline(
            reception.runner(partial(open_runner, settings.deployment)),
            settings.deployment,
            settings.limits,
            split=bool(settings.stages),
            image_cache_mb=settings.image_cache_mb,
            clicked_images=settings.clicked_images,
            secret=supervision.secret.encode() if supervision else b"",
        )
        self._workers = Workers(settings.in_flight, partial(instance.select, reception.device))
        self._warm = False
        if not settings.stages:  # other models can only be called once this one has loaded
            self._warm_up()
        self._admission = Admission(
            self._workers,
            supervision.max_queue if supervision else 0,
            partial(waiting_requests, supervision.triton_metrics_port if supervision else 0),
        )

    def execute(self, requests: Sequence[Any]) -> None:
        """Answers leave through the requests' senders, mostly after this has returned."""
        began = time.monotonic()
        self._replies.expect(len(requests))
        arrivals = [arrival for request in requests if (arrival := self._read(request))]
        alone = self._admission.is_alone(began, [arrival.size for arrival in arrivals])
        if alone and arrivals and self._pipeline.is_quick(arrivals[0].request):
            self._run(arrivals, queued=False)  # waking a worker would cost it half a millisecond
            return self._admission.ran_alone()
        if arrivals := self._admission.admit(arrivals, self._replies.send):
            self._workers.start(self._run, arrivals, self._admission.may_have_queued(began))
        self._admission.hold(began)

    def finalize(self) -> None:
        self._workers.close()

    def _warm_up(self) -> None:
        self._workers.run_on_each(self._pipeline.warm_up)  # CUDA libraries keep state by thread
        if self._pipeline.runner.only_queues:
            self._pipeline.warm_up()
        self._metrics.cache_counts(self._pipeline.cache_counts(), record=False)
        gc.collect()
        self._heap.trim()
        gc.freeze()  # a full collection over torch's objects would stall a request for 100 ms
        self._warm = True

    def _read(self, request: Any) -> Arrival | None:
        arrival = Arrival.of(request)
        try:
            self._reception.check_open()
            if not self._warm:
                self._warm_up()
            self._reception.read(request, arrival, DETECT)
        except Exception as error:
            self._replies.send(arrival, error)
            return None
        return arrival

    def _run(self, arrivals: list[Arrival], queued: bool) -> None:
        waiting = []
        for arrival in arrivals:
            if self._replies.is_wanted(arrival, queued):
                waiting.append(arrival)
            else:
                self._replies.send(arrival, DeadlineExceeded("its caller had stopped waiting"))
        if not waiting:
            return
        try:
            for result in self._pipeline.run_batch([arrival.request for arrival in waiting]):
                self._replies.send(waiting.pop(0), result)
        except Exception as error:
            for arrival in waiting:
                self._replies.send(arrival, error)
        self._metrics.cache_counts(self._pipeline.cache_counts())
        self._heap.used()
