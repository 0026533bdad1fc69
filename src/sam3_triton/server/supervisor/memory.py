"""How much shared memory, on the host and on each GPU, Triton needs for a deployment."""

import logging
import math
import shutil
from pathlib import Path

import numpy as np

from sam3_triton.contract import axis_ranges, stage_specs
from sam3_triton.deployment import Deployment
from sam3_triton.errors import SetupError
from sam3_triton.server.shared.options import ServeOptions

log = logging.getLogger(__name__)
SHARED_MEMORY = Path("/dev/shm")
MB = 2**20
_FIX = "Give Docker --shm-size=2g, or in Kubernetes mount an emptyDir with medium Memory there"


def largest_call(deployment: Deployment) -> int:
    """The bytes that go into and come out of the largest call of any stage."""
    ranges = axis_ranges(deployment.spec, deployment.max_batch)
    calls = [
        stage_specs(deployment.spec, precision)[stage]
        for stage, precision in deployment.precisions.items()
    ]
    return max(
        sum(
            np.dtype(tensor.dtype).itemsize
            * math.prod(size if isinstance(size, int) else ranges[size].max for size in tensor.dims)
            for tensor in (*call.inputs, *call.outputs)
        )
        for call in calls
    )


def cuda_pool_bytes(deployment: Deployment, options: ServeOptions) -> int:
    """Tensors that do not fit in Triton's pool take a slow way round."""
    pool = 128 * MB if options.cuda_shared_memory else 0
    if options.uses_bls(deployment):
        pool += 64 * MB + min(options.workers(deployment) + 1, 3) * largest_call(deployment)
    return pool


def check_shared_memory(deployment: Deployment | None, options: ServeOptions) -> None:
    """Every tensor of a Python model passes through /dev/shm, unless it is on a GPU."""
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    needed = 32 * MB
    if deployment and options.uses_bls(deployment):
        needed = min(needed + 2 * largest_call(deployment), 1000 * MB)
    if free < needed:
        raise SetupError(
            f"{SHARED_MEMORY} has {free // MB} MB free, and Triton needs {needed // MB} MB. {_FIX}"
        )
    if deployment and free < 512 * MB:
        log.warning(
            "Warning: %s has only %d MB free, so large images may fail. %s.",
            *(SHARED_MEMORY, free // MB, _FIX),
        )
