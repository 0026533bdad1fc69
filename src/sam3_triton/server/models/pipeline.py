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
from sam3_triton.runners.base import only_queues
from sam3_triton.runners.published import adapt
from sam3_triton.server.models import instance
from sam3_triton.server.models.admission import Admission
from sam3_triton.server.models.heap import Heap
from sam3_triton.server.models.metrics import Metrics
from sam3_triton.server.models.replies import Job, Replies
from sam3_triton.server.models.workers import Workers
from sam3_triton.server.shared.backlog import waiting_requests
from sam3_triton.server.shared.settings import Supervision


class TritonPythonModel:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        settings, self._device = instance.set_up(arguments)
        self._settings = settings
        self._metrics, self._heap = Metrics(), Heap()
        self._pipeline = Pipeline(
            self._open_runner(),
            settings.deployment,
            settings.limits,
            split=bool(settings.stages),
            image_cache_mb=settings.image_cache_mb,
        )
        self._workers = Workers(settings.in_flight, partial(instance.select, self._device))
        self._warm = False
        if not settings.stages:  # other models can only be called once this one has loaded
            self._warm_up()
        supervision = Supervision.from_environment()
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
        jobs = [job for request in requests if (job := self._read(request))]
        alone = self._admission.is_alone(began, [job.size for job in jobs])
        if alone and jobs and self._pipeline.is_quick(jobs[0].request):
            self._run(jobs, queued=False)  # waking a worker would cost it half a millisecond
            return self._admission.ran_alone()
        if jobs := self._admission.admit(jobs, self._replies.send):
            self._workers.start(self._run, jobs, self._admission.may_have_queued(began))
        self._admission.hold(began)

    def finalize(self) -> None:
        self._workers.close()

    def _open_runner(self) -> Runner:
        deployment, stages = self._settings.deployment, self._settings.stages
        if not stages:
            return open_runner(deployment)
        queries = deployment.spec.queries
        runner = bls.BlsRunner(
            stages, queries, self._device, self._metrics.received, lambda: self._replies.calling()
        )
        # A Python stage adapts published files itself.
        return adapt(runner, deployment) if deployment.runtime == "tensorrt" else runner

    def _warm_up(self) -> None:
        self._workers.run_on_each(self._pipeline.warm_up)  # CUDA libraries keep state by thread
        if only_queues(self._pipeline.runner):
            self._pipeline.warm_up()
        self._metrics.cache_counts(self._pipeline.cache_counts(), record=False)
        gc.collect()
        self._heap.trim()
        gc.freeze()  # a full collection over torch's objects would stall a request for 100 ms
        self._warm = True

    def _read(self, request: Any) -> Job | None:
        job = Job.of(request)
        try:
            if self._replies.closed:
                raise ServerUnavailable("the server is shutting down")
            if not self._warm:
                self._warm_up()
            tensors = {tensor.name(): self._array(tensor) for tensor in request.inputs()}
            job.size = sum(tensor.nbytes for tensor in tensors.values() if not is_tensor(tensor))
            job.form = compact if compact.INPUT.name in tensors else plain
            job.request = job.form.decode_request(tensors, self._settings.limits)
        except Exception as error:
            self._replies.send(job, error)
            return None
        return job

    def _array(self, tensor: Any) -> Any:
        if tensor.is_cpu():
            return tensor.as_numpy()
        shared = bls.borrow([tensor])[tensor.name()]  # from CUDA shared memory, until we return
        if tensor.name() != "image":
            return shared.cpu().numpy()
        own = shared.to(self._device, copy=True)
        bls.settle(self._device)
        return own

    def _run(self, jobs: list[Job], queued: bool) -> None:
        waiting = []
        for job in jobs:
            if self._replies.is_wanted(job, queued):
                waiting.append(job)
            else:
                self._replies.send(job, DeadlineExceeded("its caller had stopped waiting"))
        if not waiting:
            return
        try:
            for result in self._pipeline.answer_batch([job.request for job in waiting]):
                self._replies.send(waiting.pop(0), result)
        except Exception as error:
            for job in waiting:
                self._replies.send(job, error)
        self._metrics.cache_counts(self._pipeline.cache_counts())
        self._heap.used()
