"""From requests' images to their features: one pass and one cache, whatever the task."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sam3_triton import images
from sam3_triton.contract import BACKBONE_FEATURES, STAGES, VISION
from sam3_triton.errors import UnknownImage
from sam3_triton.limits import Limits
from sam3_triton.pipeline import preprocess
from sam3_triton.pipeline.caches import Cache, bytes_in, own
from sam3_triton.pipeline.job import Job, attempt
from sam3_triton.runners.base import Runner


class _Seen(NamedTuple):
    pyramid: dict[str, Tensor]
    backbone: Tensor | None
    size: tuple[int, int]
    derived: dict[str, Any]


class ImageEncoder:
    def __init__(
        self, runner: Runner, size: int, cache_mb: float, secret: bytes, keeps_backbone: bool
    ) -> None:
        """Without `secret`, nobody can tell an image's id from its content."""
        self._runner, self._size, self._secret = runner, size, secret
        self._keeps_backbone = keeps_backbone
        self.cache: Cache[_Seen] = Cache(int(cache_mb * 1e6))
        self._decoders = ThreadPoolExecutor(thread_name_prefix="sam3-decoder")

    def name(self, job: Job) -> None:
        request = job.request
        if request.image_id:
            job.image_id = request.image_id
        elif self.cache.capacity and request.use_cache and (key := images.key(request.image)):
            job.image_id = hashlib.blake2b(key, key=self._secret, digest_size=16).hexdigest()

    def look_up(self, job: Job, limits: Limits) -> None:
        if job.image_id and (seen := self.cache.get(job.image_id)):
            job.features, job.backbone, job.size = seen[:3]
            job.derived, job.kept = dict(seen.derived), True
        elif job.request.image_id:
            raise UnknownImage(
                "this server has no image with that image_id, or no longer; send the image again"
            )
        else:
            job.jpeg = preprocess.inspect(job.request.image, self._runner.device, limits)

    def encode(self, jobs: Sequence[Job], limits: Limits) -> None:
        """Leaves each job with its features, or with its error."""
        device, decode = self._runner.device, preprocess.decode_on_host
        # This thread decodes the first file, and others the rest meanwhile.
        ahead = {
            id(job): self._decoders.submit(decode, job.request.image, device, limits)
            for job in [job for job in jobs if not job.jpeg and not job.outcome][1:]
            if preprocess.is_modest_file(job.request.image, limits)
        }

        def read(job: Job) -> None:
            with job.watch("decode"):
                image = ahead.pop(id(job)).result() if id(job) in ahead else job.request.image
                job.image = preprocess.read_image(image, job.jpeg, self._size, device, limits)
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
        if job.image_id and job.pyramid:
            seen = _Seen(job.pyramid, job.backbone, job.size, job.derived)
            size = bytes_in(*job.pyramid.values(), *[] if job.backbone is None else [job.backbone])
            job.kept |= self.cache.put(job.image_id, seen, size)

    def _see(self, *jobs: Job) -> None:
        batch, levels = [job.image.pixels for job in jobs if job.image], STAGES[VISION].output_names
        backbone = self._keeps_backbone and any(job.image_id or job.needs_backbone for job in jobs)
        pyramid = any(job.image_id or job.needs_pyramid for job in jobs)
        wanted = [*levels * pyramid, *[BACKBONE_FEATURES] * backbone]
        with jobs[0].watch("vision", *(job.watch for job in jobs[1:])):
            pixels = torch.cat(batch) if jobs[1:] else batch[0]
            out = self._runner.run(VISION, {"images": pixels}, wanted)
        for row, job in enumerate(jobs):
            rows = {name: out[name][row : row + 1] for name in wanted}
            rows = {name: own(x) for name, x in rows.items()} if job.image_id else rows
            job.backbone = rows.pop(BACKBONE_FEATURES, None)
            job.features = job.pyramid = rows
