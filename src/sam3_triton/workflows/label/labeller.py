"""Asking the model about many files at once, and turning prompts' answers into classes' objects."""

import hashlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from sam3_triton.detections import Detections
from sam3_triton.errors import (
    InvalidImage,
    InvalidInput,
    InvalidPrompt,
    ServerError,
    ServerUnavailable,
)
from sam3_triton.limits import Limits
from sam3_triton.request import DetectRequest, ModelInfo, Segmenter
from sam3_triton.workflows.classes import Classes
from sam3_triton.workflows.tiles import check_tile, segment_tiled

T = TypeVar("T")
R = TypeVar("R")

CONCURRENCY = 12
PATIENCE = 30.0  # seconds to wait for a server that goes away in the middle of a run
# For files decoded here. These are the user's own, and aerial images pass a server's limits.
LOCAL_LIMITS = Limits(max_bytes=1_000_000_000, max_pixels=1_000_000_000)
_FAILURES_IN_A_ROW = 20  # then the fault is the server's, not the images'
_TILED_AT_ONCE = 3  # each is decoded here, and sends many requests itself


@dataclass(frozen=True)
class Criteria:
    """Everything but the model that decides which objects an image has."""

    classes: Classes
    conf: float
    one_label: bool
    min_area: int
    max_detections: int | None
    tile: int | None
    masks: bool = True

    def __post_init__(self) -> None:
        DetectRequest(b"", (), conf=self.conf, max_detections=self.max_detections)  # checks both
        check_whole("min_area", self.min_area, 0)
        if self.tile is not None:
            check_tile(self.tile)

    def describe(self, model: ModelInfo) -> dict[str, Any]:
        """As JSON. Results belong together only where this is equal."""
        prompts = []
        for entry, prompt in zip(
            self.classes.entries, self.classes.prompts(self.conf), strict=True
        ):
            prompts.append(
                {"class": entry.name, "phrase": prompt.text, "conf": float(prompt.conf or 0)}
            )
            if prompt.exemplar:
                features = prompt.exemplar.features.astype("<f4").tobytes()
                prompts[-1]["exemplar"] = hashlib.sha256(features).hexdigest()[:16]
        return {
            "prompts": prompts,
            "one_label": bool(self.one_label),
            "min_area": int(self.min_area),
            "max_detections": self.max_detections and int(self.max_detections),
            "tile": self.tile and int(self.tile),
            **_identity(model),
        }


class Labeller:
    def __init__(self, segmenter: Segmenter, settings: Criteria, concurrency: int) -> None:
        check_whole("concurrency", concurrency, 1, 256)
        self.segmenter, self.settings = segmenter, settings
        self._threads = min(concurrency, _TILED_AT_ONCE) if settings.tile else concurrency
        classes = settings.classes
        self._prompts = classes.prompts(settings.conf)
        self._names = classes.names
        self._class_of = np.array([self._names.index(e.name) for e in classes.entries], np.int32)
        self._stopping = threading.Event()
        self._failures = 0
        self._was_away = False
        self.model = self.segmenter.info()

    @contextmanager
    def map(self, job: Callable[[T], R], items: Iterable[T]) -> Iterator[Iterator[R]]:
        """`job`'s results in order, from threads that run only a little way ahead."""
        pool = ThreadPoolExecutor(self._threads, "label")

        def results() -> Iterator[R]:
            ahead: deque[Future[R]] = deque()
            for item in items:
                ahead.append(pool.submit(job, item))
                if len(ahead) >= 3 * self._threads:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

        try:
            yield results()
        finally:
            self._stopping.set()
            pool.shutdown(cancel_futures=True)
            self._stopping.clear()

    def label(self, data: bytes) -> Detections:
        """The objects in a file's bytes, with classes in the place of prompts.

        `InvalidImage` says that this file cannot be labelled, and that the others can.
        """
        try:
            found = self._ask_patiently(data)
        except InvalidPrompt as error:
            raise self.settings.classes.locate(error) from None
        except ServerError as error:
            self._failures += 1
            if self._failures >= _FAILURES_IN_A_ROW:
                raise
            raise InvalidImage(str(error)) from None
        self._failures = 0
        if self.settings.min_area:
            found = found[found.areas >= self.settings.min_area]
        return self._by_class(found)[: self.settings.max_detections]

    def _ask_patiently(self, data: bytes) -> Detections:
        deadline = None
        while True:
            try:
                if self._was_away:
                    if _identity(self.segmenter.info()) != _identity(self.model):
                        raise InvalidInput("the server came back with another model")
                    self._was_away = False
                return self._ask(data)
            except ServerUnavailable:
                self._was_away = True
                deadline = deadline or time.monotonic() + PATIENCE
                if time.monotonic() > deadline or self._stopping.wait(0.5):
                    raise

    def _ask(self, data: bytes) -> Detections:
        settings = self.settings
        drops_some_here = settings.min_area or len(self._names) < len(self._prompts)
        options: dict[str, Any] = {
            "one_label": settings.one_label,
            "masks": settings.masks,
            "max_detections": None if drops_some_here else settings.max_detections,
        }
        if settings.tile is None:
            return self.segmenter.segment(data, self._prompts, **options)
        return segment_tiled(
            self.segmenter, data, self._prompts, settings.tile, limits=LOCAL_LIMITS, **options
        )

    def _by_class(self, found: Detections) -> Detections:
        """An object that two phrases of one class both find counts once."""
        rows = []
        for index in range(len(self._names)):
            own = np.flatnonzero(self._class_of[found.prompt_indexes] == index)
            several_phrases = len(set(found.prompt_indexes[own].tolist())) > 1
            rows += own[found[own].distinct_rows()].tolist() if several_phrases else own.tolist()
        found = found[np.array(sorted(rows), int)]
        best_scores = np.zeros(len(self._names), np.float32)
        np.maximum.at(best_scores, self._class_of, found.best_scores)
        return replace(
            found,
            prompt_indexes=self._class_of[found.prompt_indexes],
            prompt_labels=self._names,
            best_scores=best_scores,
        )


def check_whole(name: str, value: int, least: int, most: float = float("inf")) -> None:
    if not isinstance(value, Integral) or not least <= value <= most:
        span = f"from {least}" if most == float("inf") else f"from {least} to {most}"
        raise InvalidInput(f"{name} is {value!r}; it must be a whole number {span}")


def _identity(model: ModelInfo) -> dict[str, Any]:
    return {"weights": model.fingerprint, "size": model.size, "precision": model.precision}
