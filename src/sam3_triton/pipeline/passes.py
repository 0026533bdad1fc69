"""One pass of the decoder over a few prompts: queued first, and read later."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sam3_triton import selection
from sam3_triton.contract import DECODER, MAX_PROMPTS
from sam3_triton.pipeline import mask_rle
from sam3_triton.pipeline.job import Job, finite
from sam3_triton.pipeline.prompting import chunks
from sam3_triton.runners.base import SKETCH, Download, Runner, upload

SCORING = ("pred_boxes", "pred_logits", "presence_logits")
_PAINTED_AT_ONCE = 32  # masks, however many prompts they belong to
Pairs = list[tuple[int, int]]  # prompt rows and query ranks


class Sketch(NamedTuple):
    """A mask that is yet to be painted."""

    source: "SketchedPass"
    row: int
    rank: int


class Reading:
    """Scores and boxes on their way to the host."""

    def __init__(self, out: dict[str, Tensor], painted: Sequence[str] = ()) -> None:
        """The `painted` outputs are checked to be finite too."""
        prompts, self._queries = out["pred_logits"].shape
        sums = [out[name].sum((1, 2, 3), dtype=torch.float32) for name in painted]
        parts = [*(out[name] for name in SCORING), *sums]
        values = torch.cat([part.reshape(prompts, -1).float() for part in parts], 1)
        self._values = Download(values)

    def result(self, width: int, height: int) -> tuple[selection.Floats, selection.Floats]:
        """Scores [prompts, queries], and boxes in pixels."""
        scale = np.array([width, height, width, height], np.float32)
        values = finite(self._values.wait().numpy())
        first, last = 4 * self._queries, 5 * self._queries
        boxes = values[:, :first].reshape(len(values), -1, 4).clip(0, 1) * scale
        return selection.score(values[:, first:last], values[:, last : last + 1]), boxes


class DecoderPass(ABC):
    reading: Reading

    def __init__(self, runner: Runner, job: Job, inputs: dict[str, Tensor]) -> None:
        self._runner, self._job, self._inputs = runner, job, inputs

    @abstractmethod
    def masks(self, pairs: Pairs) -> Sequence[memoryview | Sketch]:
        """Their run lengths at the image's size, or what `paint` makes those from."""

    def _decode(self, masks: int, more: Sequence[str]) -> dict[str, Tensor]:
        with self._job.watch("decoder"):
            inputs = self._inputs | {"mask_ranks": torch.arange(masks)}
            return self._runner.run(DECODER, inputs, [*SCORING, *more])


class PaintedPass(DecoderPass):
    """It paints each prompt's best masks before their scores are known here, which saves a wait."""

    def __init__(
        self, runner: Runner, job: Job, inputs: dict[str, Tensor], masks: int, semantic: bool
    ) -> None:
        super().__init__(runner, job, inputs)
        self._painted = ["pred_masks"] * bool(masks) + ["semantic_seg"] * semantic
        self._paint(max(masks, 1))
        self._early: mask_rle.EarlyMasks | None = None

    def encode_early(self, thresholds: Sequence[float], most: int | None, expected: int) -> None:
        if mask_rle.has_kernel(self._out["pred_masks"], *self._job.size):
            with self._job.watch("masks"):
                self._early = mask_rle.EarlyMasks(
                    self._out, thresholds, most, self._job.size, expected
                )

    def masks(self, pairs: Pairs) -> list[memoryview]:
        if (needed := max(rank for _, rank in pairs) + 1) > self._out["pred_masks"].shape[1]:
            self._paint(needed)
            self.reading.result(*self._job.size)
        with self._job.watch("masks"):
            known, logits = self._early.texts() if self._early else {}, self._out["pred_masks"]
            if rest := [pair for pair in pairs if pair not in known]:
                rows, ranks = upload(torch.tensor(rest), logits.device).T
                texts = mask_rle.encode_as_bytes(logits[rows, ranks], *self._job.size[::-1])
                known |= zip(rest, texts, strict=True)
        return [known[pair] for pair in pairs]

    def semantic_masks(self) -> list[str]:
        with self._job.watch("masks"):
            return mask_rle.encode_masks(self._out["semantic_seg"][:, 0], *self._job.size[::-1])

    def _paint(self, masks: int) -> None:
        self._out = self._decode(masks, self._painted)
        self.reading = Reading(self._out, self._painted)


class SketchedPass(DecoderPass):
    """It paints only what is chosen. Of many prompts most find nothing, and need no pixels."""

    def __init__(self, runner: Runner, job: Job, inputs: dict[str, Tensor]) -> None:
        super().__init__(runner, job, inputs)
        out = self._decode(1, SKETCH)
        self.features, self.filters = (out[name] for name in SKETCH)
        self.reading = Reading(out)

    def masks(self, pairs: Pairs) -> list[Sketch]:
        return [Sketch(self, *pair) for pair in pairs]


def paint(
    runner: Runner, job: Job, sketches: Sequence[Sketch], turn: AbstractContextManager[object]
) -> list[memoryview]:
    """Their run lengths. A prompt's pixels are made once for all its masks."""
    places: dict[tuple[SketchedPass, int], list[int]] = {}
    for place, sketch in enumerate(sketches):
        places.setdefault(sketch[:2], []).append(place)
    few, known = len(sketches) <= _PAINTED_AT_ONCE, dict[int, memoryview]()
    for group in chunks(list(places.items()), len(places) if few else MAX_PROMPTS):
        painted = [place for _, own in group for place in own]
        with turn, job.watch("decoder"):
            numbers = torch.tensor(
                [[sketches[x].rank for x in painted], np.argsort(painted).tolist()]
            )
            ranks, order = upload(numbers, runner.device)
            each = zip(group, ranks.split([len(own) for _, own in group]), strict=True)
            parts = [
                (x.features[row : row + 1], x.filters[row, own]) for ((x, row), _), own in each
            ]
            # In the answer's order, so that their text can go into the reply as it is.
            logits = runner.paint(job.features, parts)[order]
            total = Download(logits.sum(dtype=torch.float32))
        with job.watch("masks"):
            texts = mask_rle.encode_as_bytes(logits, *job.size[::-1], lend=few)
        finite(total.wait().numpy())
        known |= zip(sorted(painted), texts, strict=True)
    return [known[place] for place in range(len(sketches))]
