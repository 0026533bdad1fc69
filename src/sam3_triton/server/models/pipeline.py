"""The `pipeline` model: an image and prompts in, objects out."""

import gc
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import is_tensor

from sam3_triton.errors import DeadlineExceeded, ServerUnavailable
from sam3_triton.pipeline import Pipeline
from sam3_triton.protocol import compact, plain
from sam3_triton.runners import Runner, bls, open_runner
from sam3_triton.runners.base import settle
from sam3_triton.runners.published import adapt
from sam3_triton.server.models import instance
from sam3_triton.server.models.admission import Admission, Workers
from sam3_triton.server.models.instance import Heap
from sam3_triton.server.models.metrics import Metrics
from sam3_triton.server.models.replies import Arrival, Replies
from sam3_triton.server.shared.pulse import waiting_requests
from sam3_triton.server.shared.settings import Supervision


class TritonPythonModel:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        settings, self._device = instance.set_up(arguments)
        self._settings = settings
        self._metrics, self._heap = Metrics(), Heap()
        supervision = Supervision.from_environment()
        self._pipeline = Pipeline(
            self._open_runner(),
            settings.deployment,
            settings.limits,
            split=bool(settings.stages),
            image_cache_mb=settings.image_cache_mb,
            clicked_images=settings.clicked_images,
            secret=supervision.secret.encode() if supervision else b"",
        )
        self._workers = Workers(settings.in_flight, partial(instance.select, self._device))
        self._warm = False
        if not settings.stages:  # other models can only be called once this one has loaded
            self._warm_up()
        self._replies = Replies(self._metrics, supervision)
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

    def _open_runner(self) -> Runner:
        deployment, stages = self._settings.deployment, self._settings.stages
        if not stages:
            return open_runner(deployment)
        runner = bls.BlsRunner(
            stages,
            deployment.spec,
            self._device,
            self._metrics.received,
            lambda: self._replies.calling(),
        )
        # A Python stage adapts published files itself.
        return adapt(runner, deployment) if deployment.runtime == "tensorrt" else runner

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
            if self._replies.closed:
                raise ServerUnavailable("the server is shutting down")
            if not self._warm:
                self._warm_up()
            tensors = {tensor.name(): self._array(tensor) for tensor in request.inputs()}
            arrival.size = sum(
                tensor.nbytes for tensor in tensors.values() if not is_tensor(tensor)
            )
            arrival.form = compact if compact.INPUT.name in tensors else plain
            arrival.request = arrival.form.decode_request(tensors, self._settings.limits)
        except Exception as error:
            self._replies.send(arrival, error)
            return None
        return arrival

    def _array(self, tensor: Any) -> Any:
        if tensor.is_cpu():
            return tensor.as_numpy()
        shared = bls.borrow([tensor])[tensor.name()]  # from CUDA shared memory, until we return
        if tensor.name() != "image":
            return shared.cpu().numpy()
        own = shared.to(self._device, copy=True)
        settle(self._device)
        return own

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
