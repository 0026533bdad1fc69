"""A model's process: its surroundings, settings, device and memory."""

import ctypes
import itertools
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from sam3_triton import images
from sam3_triton.artifacts.configs import GPU_GROUP
from sam3_triton.server.shared.installation import check_numpy
from sam3_triton.server.shared.settings import Settings

_BATCHES = 200  # between trims; the request after one pays for fresh pages


def set_up(arguments: Mapping[str, str]) -> tuple[Settings, torch.device]:
    """`arguments` are those of the model's `initialize`."""
    check_numpy(np.__version__, np.__file__, "Triton's Python", Path("/proc/self/exe"))
    log = logging.getLogger("sam3_triton")
    log.handlers[:] = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
    images.lift_pillow_limit()
    settings = Settings.read(Path(arguments["model_repository"], arguments["model_version"]))
    device = _device(arguments) if settings.deployment.device == "cuda" else torch.device("cpu")
    select(device)
    logging.getLogger(__name__).info(
        "Loading %s on %s (process %d)", arguments["model_name"], device, os.getpid()
    )
    return settings, device


def select(device: torch.device) -> None:
    """Each thread has its own current GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _device(arguments: Mapping[str, str]) -> torch.device:
    named = re.match(rf"{GPU_GROUP}(\d+)", arguments["model_instance_name"])
    return torch.device("cuda", int(named[1] if named else arguments["model_instance_device_id"]))


class Heap:
    """Gives freed memory back now and then. For speed, glibc and each CUDA stream keep theirs."""

    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._batches = itertools.count(1)

    def used(self) -> None:
        """Without this, the process would stay as large as its worst moment."""
        if not next(self._batches) % _BATCHES:
            self.trim()

    def trim(self) -> None:
        torch.cuda.empty_cache()
        if self._trim:
            self._trim(0)
