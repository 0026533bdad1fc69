"""One request on its way through the pipeline, and what a task does with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sam3_triton.deployment import Deployment
from sam3_triton.detections import Detections
from sam3_triton.errors import ServerError
from sam3_triton.limits import Limits
from sam3_triton.pipeline.caches import Cache
from sam3_triton.pipeline.lanes import Stopwatch
from sam3_triton.pipeline.preprocess import GpuJpeg, ModelInput
from sam3_triton.request import Request
from sam3_triton.runners.base import Runner


@dataclass
class Job:
    request: Any
    watch: Stopwatch
    outcome: list[Detections | Exception] = field(default_factory=list)  # the first is the answer
    unencoded: bool = False  # whether its handler has something to `encode`
    needs_backbone: bool = False
    needs_pyramid: bool = True
    image_id: str = ""  # set where the features are to be cached
    kept: bool = False  # whether a cache has them
    jpeg: GpuJpeg | None = None
    image: ModelInput | None = None
    size: tuple[int, int] = (0, 0)  # width and height of the upright image
    features: dict[str, Tensor] = field(default_factory=dict)  # the pyramid, or its task's own
    pyramid: dict[str, Tensor] = field(default_factory=dict)  # set where it is new
    backbone: Tensor | None = None
    derived: dict[str, Any] = field(default_factory=dict)  # from the image, and cached with it


class Handler(ABC):
    """A task's part of the pipeline. Threads share one."""

    job_type: ClassVar[type[Job]] = Job
    needs_backbone: ClassVar[bool] = False

    def __init__(
        self,
        runner: Runner,
        deployment: Deployment,
        turn: AbstractContextManager[object],
        kept_images: int,
    ) -> None:
        """`turn` is to be held while work is queued for the GPU.

        A task that has features of its own may keep those of `kept_images`.
        """
        self._runner, self._deployment, self._turn = runner, deployment, turn
        self._kept_images = kept_images
        self.caches: Mapping[str, Cache[Any]] = {}
        self.set_up()

    def set_up(self) -> None:  # noqa: B027
        """Make any caches, and whatever else the task keeps between requests."""

    @abstractmethod
    def answer(self, job: Any) -> Detections:
        """The job has its image's size and features."""

    def look_up(self, job: Any, limits: Limits) -> None:  # noqa: B027
        """Check the request, and ask any caches, before its image is read."""

    def recall(self, job: Any) -> None:  # noqa: B027
        """Give the job its size and the task's own features, if those of its image are kept."""

    def encode(self, *jobs: Any) -> None:  # noqa: B027
        """What needs no image. It runs beside the vision pass."""

    def remember(self, job: Any) -> None:  # noqa: B027
        """Fill any caches. The GPU has finished with the job."""

    def is_quick(self, request: Any) -> bool:
        """Whether it should take only milliseconds, and nearly all of them on the GPU."""
        return False

    def examples(self, jpeg: bytes, png: bytes) -> Sequence[Request]:
        """Requests about these small pictures that go down each of its paths."""
        return ()


def finite(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Every comparison with NaN would fail, and give an empty answer."""
    if not np.isfinite(values).all():
        raise ServerError(
            "the model gave numbers that are not finite. Run `sam3 verify`, or use --precision fp32"
        )
    return values


def attempt(step: Callable[..., None], *jobs: Job) -> None:
    """Run a step on those jobs that have not failed. If it fails on several, try each alone."""
    alive = [job for job in jobs if not job.outcome]
    try:
        return step(*alive) if alive else None
    except Exception as error:
        if len(alive) == 1:
            return alive[0].outcome.append(_explained(error))
    for job in alive:
        attempt(step, job)


def _explained(error: Exception) -> Exception:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        # A new error, since the traceback would keep the request's tensors alive.
        place = "the host" if isinstance(error, MemoryError) else "the GPU"
        return ServerError(f"{place} ran out of memory; try a smaller image or fewer prompts")
    return error
