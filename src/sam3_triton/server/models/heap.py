"""Giving freed memory back now and then. For speed, glibc and each CUDA stream keep theirs."""

import ctypes
import itertools

import torch

_BATCHES = 200  # between trims; the request after one pays for fresh pages


class Heap:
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
