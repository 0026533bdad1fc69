"""Everything between a request and its answer, written once for every runner and task."""

import copy
import io
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any, cast

from PIL import Image

from sam3_triton import images
from sam3_triton.contract import TASKS, TRACK
from sam3_triton.deployment import CLICKED_IMAGES, IMAGE_CACHE_MB, Deployment
from sam3_triton.detections import Detections, unpacked
from sam3_triton.errors import Unsupported
from sam3_triton.limits import Limits
from sam3_triton.pipeline import preprocess, prompting
from sam3_triton.pipeline.encoder import ImageEncoder
from sam3_triton.pipeline.job import Handler, Job, attempt
from sam3_triton.pipeline.lanes import Lane, Lanes, Stopwatch
from sam3_triton.pipeline.track import TrackJob
from sam3_triton.pipeline.track.local import LocalChannel
from sam3_triton.pipeline.track.streams import Place, Streams
from sam3_triton.prompts import Prompts
from sam3_triton.request import ModelInfo, Request, Segmenter, TrackRequest
from sam3_triton.runners.base import Runner
from sam3_triton.streams import Stream
from sam3_triton.workflows.tiles import segment_tiled


class Pipeline(Segmenter):
    """Has `Client`'s methods. Threads may share one."""

    def __init__(
        self,
        runner: Runner,
        deployment: Deployment,
        limits: Limits = Limits(),
        *,
        split: bool = False,
        image_cache_mb: float = IMAGE_CACHE_MB,
        clicked_images: int = CLICKED_IMAGES,
        secret: bytes = b"",
    ) -> None:
        """Pipelines that share a `secret` give an image the same id."""
        self.runner, self.deployment, self.limits, self._split = runner, deployment, limits, split
        # Each call into PyTorch gives up the GIL, so threads that queue GPU work side by side
        # spend their time waking each other. They take turns, but never while they wait.
        self._turn = threading.Lock() if runner.only_queues else nullcontext()
        self._handlers: dict[str, Handler] = {
            task: resolve_name(TASKS[task].handler)(runner, deployment, self._turn, clicked_images)
            for task in deployment.tasks
        }
        backbone = any(handler.needs_backbone for handler in self._handlers.values())
        self._images = ImageEncoder(
            runner, deployment.spec.image_size, image_cache_mb, secret or os.urandom(32), backbone
        )
        self._lanes = Lanes(runner.device)
        self.streams = Streams(deployment, limits)

    def segment(
        self, image: images.ImageLike, prompts: Prompts, *, tile: int | None = None, **options: Any
    ) -> Detections:
        if tile is None:
            return super().segment(image, prompts, **options)
        return segment_tiled(self, image, prompts, tile, limits=self.limits, **options)

    def info(self) -> ModelInfo:
        return self.deployment.info(self._split)

    def track(self, prompts: Prompts = (), **options: Any) -> Stream:
        self._handler(TRACK)
        return Stream(LocalChannel(self.streams, self.run_frame), prompts, options)

    def run_frame(self, request: TrackRequest, place: Place) -> Detections:
        """The masks may be `rle.Packed`."""
        with place:
            return _only(
                list(
                    self._run_jobs(
                        [TrackJob(request, self._watch(), needs_backbone=True, place=place)]
                    )
                )
            )

    def run(self, request: Request) -> Detections:
        return unpacked(_only(list(self.run_batch([request]))))

    def run_batch(self, requests: Sequence[Request]) -> Iterator[Detections | Exception]:
        """Each answer in turn, as soon as it is ready. A request that fails, fails alone.

        The masks may be `rle.Packed`.
        """
        for group in prompting.chunks(requests, self.deployment.max_batch):
            yield from self._run_jobs(list(map(self._job, group)))

    def is_quick(self, request: Request) -> bool:
        handler = self._handlers.get(request.task)
        if not (self.runner.only_queues and handler and handler.is_quick(request)):
            return False
        return bool(request.image_id) or preprocess.is_quick(request.image, self.runner.device)

    def warm_up(self) -> None:
        """Send one request down each path, so that no user's request pays for a first use."""
        jpeg, png = io.BytesIO(), io.BytesIO()
        picture = Image.linear_gradient("L").convert("RGB").resize((96, 64))
        picture.save(jpeg, "JPEG")
        picture.save(png, "PNG")
        # The limits are for users' requests, and may be lower than these need.
        unlimited = copy.copy(self)
        unlimited.limits = Limits()
        for handler in self._handlers.values():
            for request in handler.examples(jpeg.getvalue(), png.getvalue()):
                unlimited.run(request)

    def cache_counts(self) -> dict[str, int]:
        caches = [("image", self._images.cache)]
        caches += [item for handler in self._handlers.values() for item in handler.caches.items()]
        return {
            f"{name}_{x}": getattr(cache, x) for name, cache in caches for x in ("hits", "misses")
        }

    def _run_jobs(self, jobs: list[Job]) -> Iterator[Detections | Exception]:
        with self._lanes.take() as lane:
            try:
                with lane.working():
                    self._encode(jobs, lane)
                for job in jobs:
                    with lane.working():
                        attempt(partial(self._answer, lane), job)
                    yield job.outcome[0]
            finally:
                lane.finish()  # before the jobs' tensors can be reused on another stream
                for job in jobs:
                    job.outcome.clear()  # an error's traceback holds the job: a cycle

    def _watch(self) -> Stopwatch:
        return Stopwatch(self.runner.device)

    def _handler(self, task: str) -> Handler:
        if handler := self._handlers.get(task):
            return handler
        lacking = [x for x in TASKS[task].stages if x not in self.deployment.stages]
        raise Unsupported(
            f"this model cannot {task}: it lacks {' and '.join(lacking)}. "
            "Load a checkpoint that has their weights, such as facebook/sam3 or "
            "facebook/sam3+your-fine-tune, or export and build again from one"
        )

    def _job(self, request: Request) -> Job:
        try:
            handler = self._handler(request.task)
        except Unsupported as error:
            return Job(request, self._watch(), [error.with_traceback(None)])
        return handler.job_type(request, self._watch(), needs_backbone=handler.needs_backbone)

    def _look_up(self, job: Job) -> None:
        handler = self._handlers[job.request.task]
        handler.look_up(job, self.limits)
        self._images.name(job)
        if job.image_id:
            handler.recall(job)
        if not job.features:
            self._images.look_up(job, self.limits)

    def _encode(self, jobs: list[Job], lane: Lane) -> None:
        """Leaves each job with its features, or with its error."""
        for job in jobs:
            attempt(self._look_up, job)
        unencoded = [job for job in jobs if job.unencoded and not job.outcome]
        unseen = [job for job in jobs if not job.features and not job.outcome]

        def encode_prompts() -> None:
            for task, handler in self._handlers.items():
                attempt(handler.encode, *(job for job in unencoded if job.request.task == task))

        threaded = bool(unencoded and unseen) and not self.runner.only_queues
        turn = self._turn if all(job.jpeg for job in unseen) else nullcontext()  # Pillow is slow
        with turn, lane.meanwhile(encode_prompts, threaded):
            self._images.encode(unseen, self.limits)
        # Asked only now, so that the GPU never waits for the host's verdict on a sound file.
        self._images.encode_unsound(unseen, self.limits)

    def _answer(self, lane: Lane, job: Job) -> None:
        handler = self._handlers[job.request.task]
        found = handler.answer(job)
        lane.finish()  # other lanes may read what is cached at once
        handler.remember(job)
        self._images.remember(job)
        found.timings.update(job.watch.read())
        job.outcome.append(replace(found, image_id=job.image_id) if job.kept else found)


def _only(answers: list[Detections | Exception]) -> Detections:
    if isinstance(answers[0], Exception):
        raise cast(Exception, answers.pop())  # from no variable, which its traceback would hold
    return answers[0]
