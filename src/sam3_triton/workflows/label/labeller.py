"""Asking the model about many files at once."""

import hashlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from sam3_triton import images
from sam3_triton.detections import Detections
from sam3_triton.errors import (
    InvalidImage,
    InvalidInput,
    InvalidPrompt,
    ServerError,
    ServerUnavailable,
)
from sam3_triton.limits import Limits
from sam3_triton.masks import rle
from sam3_triton.masks.spans import Spans
from sam3_triton.prompts import Box, Prompt
from sam3_triton.request import DetectRequest, ModelInfo, Segmenter
from sam3_triton.workflows.classes import Classes
from sam3_triton.workflows.label.candidates import FLOOR, KeptAnswer
from sam3_triton.workflows.label.labelled import Labelled
from sam3_triton.workflows.label.recipe import LabelRecipe, phrase_of
from sam3_triton.workflows.label.things import Corners
from sam3_triton.workflows.shapes import Size
from sam3_triton.workflows.tiles import ask_views, check_tile, count_tiles, tile_rects

T = TypeVar("T")
R = TypeVar("R")

CONCURRENCY = 12
PATIENCE = 30.0  # seconds to wait for a server that goes away in the middle of a run
# For files decoded here. These are the user's own, and aerial images pass a server's limits.
LOCAL_LIMITS = Limits(max_bytes=1_000_000_000, max_pixels=1_000_000_000)
_FAILURES_IN_A_ROW = 20  # then the fault is the server's, not the images'
_OUTLINED_AT_ONCE = 32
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
        """As JSON."""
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
            **({} if model.masks else {"masks": False}),  # which keeps other runs' digests
        }


class Labeller:
    def __init__(self, segmenter: Segmenter, settings: Criteria, concurrency: int) -> None:
        check_whole("concurrency", concurrency, 1, 256)
        self.segmenter, self.settings = segmenter, settings
        self._threads = min(concurrency, _TILED_AT_ONCE) if settings.tile else concurrency
        self._stopping = threading.Event()
        self._failures = 0
        self._was_away = False
        self.model = self.segmenter.info()
        self.described = settings.describe(self.model)
        self._recipe = LabelRecipe(self.described)
        phrases = map(phrase_of, self.described["prompts"])
        self._prompts = dict(zip(phrases, settings.classes.prompts(settings.conf), strict=True))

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
        """The objects in a file's bytes, with classes in the place of prompts."""
        recipe, answer = self._recipe, self.ask(data, list(self._prompts), floor=1)
        found = Labelled(recipe, answer.size, recipe.choose(answer)).found
        rles = found.rles if self.settings.masks else None
        return replace(found, rles=rles, warnings=recipe.warnings(answer))

    def ask(
        self, data: bytes, phrases: Sequence[str], floor: float = FLOOR, in_full: bool = False
    ) -> KeptAnswer:
        """These phrases' candidates, down to `floor` or to their threshold if that is lower.

        `InvalidImage` says that this file cannot be labelled, and that the others can.
        """
        asked = {text: self._prompts[text] for text in phrases}
        # With next to no threshold, only the count keeps every query's mask from being sent.
        counts = all((prompt.conf or 0) < floor for prompt in asked.values())
        most = self._recipe.most if counts and not (in_full or self._recipe.filters) else None
        asked = {text: replace(p, conf=min(p.conf or 0, floor)) for text, p in asked.items()}
        try:
            size, views = self._patiently(lambda: self._look(data, list(asked.values()), most))
        except InvalidPrompt as error:
            listed = [phrase_of(prompt) for prompt in self.described["prompts"]]
            number = listed.index(phrases[error.number - 1]) + 1
            message = str(error).replace(f"prompt {error.number}", f"prompt {number}", 1)
            raise self.settings.classes.locate(InvalidPrompt(message, number)) from None
        return KeptAnswer.of(size, asked, views, most)

    def outline(self, data: bytes, size: Size, boxes: Sequence[Corners]) -> list[str]:
        """The mask of the object in each box."""
        tile, masks = self.settings.tile, list[str]()
        if tile is None or max(size) <= tile:
            for first in range(0, len(boxes), _OUTLINED_AT_ONCE):
                masks += self._select(data, boxes[first : first + _OUTLINED_AT_ONCE])
            return masks
        picture = images.decode(data, LOCAL_LIMITS)
        for box in boxes:  # at the scale of a tile, where the box fits into one
            low, high = np.floor(box[:2]), np.ceil(box[2:])
            sides = np.minimum(max(tile, *(high - low) * 1.5), size).astype(int)
            left, top = ((low + high - sides) // 2).clip(0, size - sides).astype(int).tolist()
            crop = picture.crop((left, top, left + int(sides[0]), top + int(sides[1])))
            (counts,) = self._select(crop, [tuple(np.subtract(box, (left, top) * 2))])
            masks.append(Spans.from_rle(counts, crop.height).moved(left, top).to_rle(*size[::-1]))
        return masks

    def _select(self, image: images.ImageLike, boxes: Sequence[Corners]) -> list[str]:
        objects = [[Box(x, y, right - x, bottom - y)] for x, y, right, bottom in boxes]
        return list(self._patiently(lambda: self.segmenter.select(image, objects)).rles or ())

    def _look(
        self, data: bytes, prompts: list[Prompt], most: int | None
    ) -> tuple[Size, list[Detections]]:
        tile = self.settings.tile
        if tile is None or count_tiles(data, tile, LOCAL_LIMITS) == 1:
            masks = self.settings.masks and self.model.masks
            found = self.segmenter.segment(data, prompts, masks=masks, max_detections=most)
            if not masks:  # empty ones stand in, which nothing passes on
                empty = rle.compress(np.array([found.width * found.height]))
                found = replace(found, rles=[empty] * len(found))
            return (found.width, found.height), [found]
        picture = images.decode(data, LOCAL_LIMITS)
        rects = tile_rects(*picture.size, tile)
        return picture.size, ask_views(self.segmenter, picture, rects, prompts, prompts, {})

    def _patiently(self, ask: Callable[[], R]) -> R:
        deadline = None
        while True:
            try:
                if self._was_away:
                    if _identity(self.segmenter.info()) != _identity(self.model):
                        raise InvalidInput("the server came back with another model")
                    self._was_away = False
                answer = ask()
            except ServerUnavailable:
                self._was_away = True
                deadline = deadline or time.monotonic() + PATIENCE
                if time.monotonic() > deadline or self._stopping.wait(0.5):
                    raise
            except ServerError as error:
                self._failures += 1
                if self._failures >= _FAILURES_IN_A_ROW:
                    raise
                raise InvalidImage(str(error)) from None
            else:
                self._failures = 0
                return answer


def check_whole(name: str, value: int, least: int, most: float = float("inf")) -> None:
    if not isinstance(value, Integral) or not least <= value <= most:
        span = f"from {least}" if most == float("inf") else f"from {least} to {most}"
        raise InvalidInput(f"{name} is {value!r}; it must be a whole number {span}")


def _identity(model: ModelInfo) -> dict[str, Any]:
    return {"weights": model.fingerprint, "size": model.size, "precision": model.precision}
