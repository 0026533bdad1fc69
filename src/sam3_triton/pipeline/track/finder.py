"""A frame's detections, with their masks still as logits."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sam3_triton import selection
from sam3_triton.contract import DECODER, ModelSpec
from sam3_triton.pipeline import prompting
from sam3_triton.pipeline.detect import FEWEST_MASKS
from sam3_triton.pipeline.job import Job
from sam3_triton.pipeline.mask_rle import encode_as_bytes
from sam3_triton.pipeline.passes import SCORING, Reading
from sam3_triton.pipeline.track.fates import Sightings, least_to_start
from sam3_triton.prompts import Prompt
from sam3_triton.runners.base import Runner, upload

_MOST_CANDIDATES = 512  # every pair of them is compared
_WANTED = [*SCORING, "pred_masks"]


class Sought(NamedTuple):
    prompt: Prompt
    text: prompting.Tokens
    conf: float


class Row(NamedTuple):
    """One object of an answer."""

    id: int
    prompt: int
    score: float
    box: NDArray[np.float32]
    rle: memoryview


@dataclass
class Findings:
    candidates: Sightings
    logits: Tensor  # the candidates'
    best_scores: list[float] = field(default_factory=list)
    untracked: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    depth: int = 0  # the most that one prompt had


class Finder:
    def __init__(
        self, runner: Runner, spec: ModelSpec, turn: AbstractContextManager[object]
    ) -> None:
        self._runner, self._spec, self._turn = runner, spec, turn

    def find(self, job: Job, sought: Sequence[Sought], untracked: bool, depth: int) -> Findings:
        """`depth` is that of the last frame: painting too few masks costs a second pass."""
        nothing = Sightings(np.empty(0, np.float32), np.empty(0, np.intp), np.empty(0, bool))
        side = self._spec.grid * 4
        found = Findings(nothing, torch.empty(0, side, side, device=self._runner.device))
        geometry: prompting.Geometry = {}
        for chunk in prompting.chunks(range(len(sought))):
            own = [sought[index] for index in chunk]
            with self._turn, job.watch("geometry"):
                prompts = [x.prompt for x in own]
                boxes = prompting.encode_geometry(
                    self._runner, prompts, job.features, job.size, geometry
                )
                inputs = job.features | prompting.join([x.text for x in own], boxes)
            self._add(
                found, job, inputs, own, chunk[0], untracked, max(FEWEST_MASKS, depth * 3 // 2)
            )
        return found

    def _add(
        self,
        found: Findings,
        job: Job,
        inputs: dict[str, Tensor],
        sought: Sequence[Sought],
        first: int,
        untracked: bool,
        painted: int,
    ) -> None:
        logits, scores, boxes = self._decode(job, inputs, min(painted, self._spec.queries))
        passing = scores > np.array([[x.conf] for x in sought], np.float32)
        rows, ranks = passing.nonzero()
        found.depth = max(found.depth, needed := int(ranks.max(initial=-1)) + 1)
        if needed > logits.shape[1]:
            logits = self._decode(job, inputs, needed)[0]
        found.best_scores += scores.max(1).tolist()
        found.warnings += [
            selection.cap_warning(x.prompt, self._spec.queries)
            for x, row in zip(sought, passing, strict=True)
            if row.all()
        ]
        if not len(rows):
            return
        device, scores = logits.device, scores[rows, ranks]
        logits = logits[tuple(upload(torch.from_numpy(np.stack([rows, ranks])), device))]
        if untracked:
            with job.watch("masks"):
                masks = encode_as_bytes(logits, *job.size[::-1])
            found.untracked += map(
                Row, [0] * len(rows), first + rows, scores, boxes[rows, ranks], masks
            )
        least = np.array([least_to_start(x.conf, self._spec.tracker) for x in sought], np.float32)
        new = Sightings(scores, first + rows, scores >= least[rows])
        joined = Sightings._make(map(np.concatenate, zip(found.candidates, new, strict=True)))
        best = np.argsort(-joined.scores, kind="stable")[:_MOST_CANDIDATES]
        if len(best) < len(joined.scores):
            found.warnings.append(
                f"only a frame's best {_MOST_CANDIDATES} detections are tracked; raise conf"
            )
        found.candidates = Sightings(*(column[best] for column in joined))
        found.logits = torch.cat([found.logits, logits.float()])[
            upload(torch.from_numpy(best), device)
        ]

    def _decode(
        self, job: Job, inputs: dict[str, Tensor], masks: int
    ) -> tuple[Tensor, selection.Floats, selection.Floats]:
        with self._turn, job.watch("decoder"):
            out = self._runner.run(DECODER, inputs | {"mask_ranks": torch.arange(masks)}, _WANTED)
            reading = Reading(out, ["pred_masks"])
        return out["pred_masks"], *reading.result(*job.size)
