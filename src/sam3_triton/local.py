"""The model in this process, with no server."""

from functools import partial
from typing import TYPE_CHECKING, Any

from sam3_triton.deployment import DEFAULT_CHECKPOINT, Deployment, ModelOptions
from sam3_triton.host.failures import failing
from sam3_triton.limits import Limits

if TYPE_CHECKING:
    from sam3_triton.pipeline import Pipeline


def load(
    checkpoint: str | ModelOptions = DEFAULT_CHECKPOINT, limits: Limits = Limits(), **options: Any
) -> "Pipeline":
    """A `Pipeline`, which has `Client`'s methods. `options` are those of `ModelOptions`.

    >>> load("demo", device="cpu").segment(demo.SAMPLE, "ring", max_detections=1).labels
    ['ring']
    """
    from sam3_triton.provision.prepare import provision

    if not isinstance(checkpoint, ModelOptions):
        checkpoint = ModelOptions(str(checkpoint), **options)
    return provision(checkpoint, partial(_open, limits))


def _open(limits: Limits, deployment: Deployment) -> "Pipeline":
    from sam3_triton.pipeline import Pipeline
    from sam3_triton.runners import open_runner

    with failing("loading the model"):
        return Pipeline(open_runner(deployment), deployment, limits)
