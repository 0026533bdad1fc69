"""The pipeline: checks a batch of requests, runs the stages and fills the caches."""

import copy
import io
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Unpack, cast

import torch
from PIL import Image

from sam3_triton import images, selection, tracebacks
from sam3_triton.contract import VISION
from sam3_triton.deployment import Deployment
from sam3_triton.detections import Answer, Detections
from sam3_triton.errors import InvalidInput, ServerError
from sam3_triton.exemplars import Exemplar
from sam3_triton.limits import Limits
from sam3_triton.pipeline import preprocess, prompting
from sam3_triton.pipeline.caches import Cache, own
from sam3_triton.pipeline.detect import Decoding
from sam3_triton.pipeline.job import ImageFeatures, Job
from sam3_triton.pipeline.lanes import Lane, Lanes
from sam3_triton.pipeline.phrases import Phrases
from sam3_triton.pipeline.stopwatch import Stopwatch
from sam3_triton.pipeline.tokenizer import Tokenizer
from sam3_triton.prompts import BOX_LABEL, Box, Prompt, Prompts
from sam3_triton.request import ModelInfo, Options, Request
from sam3_triton.runners.base import Runner, only_queues

_FEW_PROMPTS = 4


class Pipeline:
    """Has `Client`'s methods. Threads may share one."""

    def __init__(
        self,
        runner: Runner,
        deployment: Deployment,
        limits: Limits = Limits(),
        *,
        split: bool = False,
        image_cache_mb: float = 256,
    ) -> None:
        self.runner, self.deployment, self.limits = runner, deployment, limits
        self._split, self._spec = split, deployment.spec
        self._phrases = Phrases(runner, Tokenizer(deployment.tokenizer, self._spec.text_length))
        # Each call into PyTorch gives up the GIL, so threads that queue GPU work side by side
        # spend their time waking each other. They take turns, but never while they wait.
        self._turn = threading.Lock() if only_queues(runner) else nullcontext()
        self._decoding = Decoding(runner, self._spec, self._turn)
        self._images: Cache[ImageFeatures] = Cache(image_cache_mb)
        self._lanes = Lanes(runner.device)

    @tracebacks.dropped
    def segment(
        self, image: images.ImageLike, prompts: Prompts, **options: Unpack[Options]
    ) -> Detections:
        """Find every object in `image` that matches one of `prompts`."""
        with images.naming(image):
            return self.run(Request.of(image, prompts, **options))

    @tracebacks.dropped
    def exemplar(
        self, image: images.ImageLike, boxes: Box | Sequence[Box], label: str = BOX_LABEL
    ) -> Exemplar:
        """Keep the boxed object as a prompt for other images. Experimental."""
        with images.naming(image):
            return replace(self.run(Request.for_exemplar(image, boxes)).exemplars[0], label=label)

    def info(self) -> ModelInfo:
        return self.deployment.info(self._split)

    def run(self, request: Request) -> Detections:
        answers = list(self.run_batch([request]))
        if isinstance(answers[0], Detections):
            return answers[0]
        raise cast(Exception, answers.pop())  # from no variable, which its traceback would hold

    def run_batch(self, requests: Sequence[Request]) -> Iterator[Detections | Exception]:
        """Each answer in turn, as soon as it is ready. A request that fails, fails alone."""
        for answer in self.answer_batch(requests):
            yield answer if isinstance(answer, Exception) else answer.detections()

    def answer_batch(self, requests: Sequence[Request]) -> Iterator[Answer | Exception]:
        """`run_batch` for a server, which only passes the masks on."""
        with self._lanes.take() as lane:
            for group in prompting.chunks(requests, self.deployment.max_batch):
                jobs = [Job(request, Stopwatch(self.runner.device)) for request in group]
                try:
                    with lane.working():
                        self._encode(jobs, lane)
                    for job in jobs:
                        with lane.working():
                            _attempt(partial(self._answer, lane), job)
                        yield job.outcome[0]
                finally:
                    lane.finish()  # before the jobs' tensors can be reused on another stream
                    for job in jobs:
                        job.outcome.clear()  # an error's traceback holds the job: a cycle

    def is_quick(self, request: Request) -> bool:
        """Whether it should take only milliseconds, and nearly all of them on the GPU."""
        if not only_queues(self.runner) or request.one_label or _passes(request) > _FEW_PROMPTS:
            return False
        return preprocess.is_quick(request.image, self.runner.device)

    def warm_up(self) -> None:
        """Send one request down each path, so that no user's request pays for a first use."""
        jpeg, png = io.BytesIO(), io.BytesIO()
        picture = Image.linear_gradient("L").convert("RGB").resize((96, 64))
        picture.save(jpeg, "JPEG")
        picture.save(png, "PNG")
        boxed = Prompt(boxes=[Box(8, 8, 40, 40)])
        # The limits are for users' requests, and may be lower than these need.
        unlimited = copy.copy(self)
        unlimited.limits = Limits()
        plain = Request.of(jpeg.getvalue(), "ring", conf=0.0, max_detections=2, use_cache=False)
        rich = replace(plain, image=png.getvalue(), prompts=(*plain.prompts, boxed))
        semantic = replace(rich, semantic=not self.deployment.published, max_detections=None)
        for request in (plain, semantic):
            unlimited.run(request)

    def cache_counts(self) -> dict[str, int]:
        return {
            "image_hits": self._images.hits,
            "image_misses": self._images.misses,
            "text_hits": self._phrases.cache.hits,
            "text_misses": self._phrases.cache.misses,
        }

    def _encode(self, jobs: list[Job], lane: Lane) -> None:
        """Leaves each job with its text and image features, or with its error."""
        for job in jobs:
            _attempt(self._look_up, job)
        wordy = [job for job in jobs if job.new_phrases and not job.outcome]
        unseen = [job for job in jobs if not job.pyramid and not job.outcome]
        encode_text = partial(_attempt, self._phrases.encode, *wordy)
        threaded = bool(wordy and unseen) and not only_queues(self.runner)
        turn = self._turn if all(job.jpeg for job in unseen) else nullcontext()  # Pillow is slow
        with turn, lane.meanwhile(encode_text, threaded):
            self._read_and_see(unseen)
        # Asked only now, so that the GPU never waits for the host's verdict on a sound file.
        doubted = [job for job in unseen if job.image and job.image.unsound]
        if unsound := [job for job in doubted if job.image.unsound.wait()]:  # type: ignore[union-attr]
            for job in unsound:
                job.jpeg = None
            self._read_and_see(unsound)

    def _read_and_see(self, jobs: list[Job]) -> None:
        for job in jobs:
            _attempt(self._read_image, job)
        _attempt(self._see, *jobs)

    def _look_up(self, job: Job) -> None:
        request = job.request
        self.limits.check_prompts(request.prompts)
        if (passes := _passes(request)) > self.limits.max_prompts:
            raise InvalidInput(
                f"the request has {passes} prompts, counting each positive box without text as "
                f"one; the limit is {self.limits.max_prompts}"
            )
        for prompt in request.prompts:
            if prompt.exemplar:
                prompting.check_exemplar(prompt.exemplar, self._spec)
        self._phrases.look_up(job)
        if request.use_cache and self._images.capacity:
            key = preprocess.content_key(request.image)
            if key and (seen := self._images.get(key)):
                job.pyramid, job.size, job.geometry = seen.pyramid, seen.size, dict(seen.geometry)
                return _clip_boxes(job)
            job.image_key = key
        job.jpeg = preprocess.inspect(request.image, self.runner.device, self.limits)

    def _read_image(self, job: Job) -> None:
        with job.watch("decode"):
            job.image = preprocess.read_image(
                job.request.image, job.jpeg, self._spec.image_size, self.runner.device, self.limits
            )
        job.size = (job.image.width, job.image.height)
        _clip_boxes(job)

    def _see(self, *jobs: Job) -> None:
        batch = [job.image.pixels for job in jobs if job.image]
        with jobs[0].watch("vision", *(job.watch for job in jobs[1:])):
            out = self.runner.run(VISION, {"images": torch.cat(batch) if jobs[1:] else batch[0]})
        for row, job in enumerate(jobs):
            rows = {name: tensor[row : row + 1] for name, tensor in out.items()}
            job.pyramid = {name: own(x) for name, x in rows.items()} if job.image_key else rows

    def _answer(self, lane: Lane, job: Job) -> None:
        answer = self._decoding.detect(job)
        lane.finish()  # other lanes may read what is cached at once
        self._phrases.remember(job)
        if job.image_key:
            without_boxes = {boxes: x for boxes, x in job.geometry.items() if not boxes}
            features = ImageFeatures(job.pyramid, job.size, without_boxes)
            self._images.put(job.image_key, features, job.pyramid.values())
        answer.found.timings.update(job.watch.read())
        job.outcome.append(answer)


def _passes(request: Request) -> int:
    """How many prompts the decoder is given."""
    return sum(map(len, selection.separate(request.prompts, request.group_similar)))


def _clip_boxes(job: Job) -> None:
    job.prompts = [
        replace(prompt, boxes=[box.clipped(*job.size) for box in prompt.boxes])
        if prompt.boxes
        else prompt
        for prompt in job.request.prompts
    ]


def _attempt(step: Callable[..., None], *jobs: Job) -> None:
    """Run a step on those jobs that have not failed. If it fails on several, try each alone."""
    alive = [job for job in jobs if not job.outcome]
    try:
        return step(*alive) if alive else None
    except Exception as error:
        if len(alive) == 1:
            return alive[0].outcome.append(_explained(error))
    for job in alive:
        _attempt(step, job)


def _explained(error: Exception) -> Exception:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        # A new error, since the traceback would keep the request's tensors alive.
        place = "the host" if isinstance(error, MemoryError) else "the GPU"
        return ServerError(f"{place} ran out of memory; try a smaller image or fewer prompts")
    return error
