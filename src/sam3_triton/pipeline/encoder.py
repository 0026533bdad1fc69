"""From requests' images to their features: one pass and one cache, whatever the task."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sam3_triton.contract import VISION
from sam3_triton.limits import Limits
from sam3_triton.pipeline import preprocess
from sam3_triton.pipeline.caches import Cache, own
from sam3_triton.pipeline.job import Job, attempt
from sam3_triton.runners.base import Runner


class _Seen(NamedTuple):
    pyramid: dict[str, Tensor]
    size: tuple[int, int]
    derived: dict[str, Any]


class ImageEncoder:
    def __init__(self, runner: Runner, size: int, cache_mb: float) -> None:
        self._runner, self._size = runner, size
        self.cache: Cache[_Seen] = Cache(cache_mb)

    def look_up(self, job: Job, limits: Limits) -> None:
        image = job.request.image
        if job.request.use_cache and self.cache.capacity:
            key = preprocess.content_key(image)
            if key and (seen := self.cache.get(key)):
                job.pyramid, job.size, job.derived = seen.pyramid, seen.size, dict(seen.derived)
                return
            job.image_key = key
        job.jpeg = preprocess.inspect(image, self._runner.device, limits)

    def encode(self, jobs: Sequence[Job], limits: Limits) -> None:
        """Leaves each job with its features, or with its error."""

        def read(job: Job) -> None:
            with job.watch("decode"):
                job.image = preprocess.read_image(
                    job.request.image, job.jpeg, self._size, self._runner.device, limits
                )
            job.size = (job.image.width, job.image.height)

        for job in jobs:
            attempt(read, job)
        attempt(self._see, *jobs)

    def encode_unsound(self, jobs: Sequence[Job], limits: Limits) -> None:
        """Again, through Pillow, where the GPU's decoder has given up. This waits for the GPU."""
        unsound = [
            job for job in jobs if job.image and job.image.unsound and job.image.unsound.wait()
        ]
        for job in unsound:
            job.jpeg = None
        self.encode(unsound, limits)

    def remember(self, job: Job) -> None:
        if job.image_key:
            seen = _Seen(job.pyramid, job.size, job.derived)
            self.cache.put(job.image_key, seen, job.pyramid.values())

    def _see(self, *jobs: Job) -> None:
        batch = [job.image.pixels for job in jobs if job.image]
        with jobs[0].watch("vision", *(job.watch for job in jobs[1:])):
            out = self._runner.run(VISION, {"images": torch.cat(batch) if jobs[1:] else batch[0]})
        for row, job in enumerate(jobs):
            rows = {name: tensor[row : row + 1] for name, tensor in out.items()}
            job.pyramid = {name: own(x) for name, x in rows.items()} if job.image_key else rows
