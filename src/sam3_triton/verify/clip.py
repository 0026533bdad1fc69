"""A short clip made from a picture, and what the tracker's stages should give on it."""

from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageChops, ImageDraw
from scipy import ndimage
from torch import Tensor

from sam3_triton.contract import (
    CLICKED,
    FOLLOWED,
    MEMORY_ATTENTION,
    MEMORY_ENCODER,
    NO_POINT,
    PADDING_LABEL,
    SEEDED,
    STAGES,
    TRACK_DECODER,
)
from sam3_triton.hints import Hints
from sam3_triton.masks import rle
from sam3_triton.pipeline.select import point_tensors
from sam3_triton.pipeline.track.masks import seed_logits
from sam3_triton.request import BY_HAND, Seed
from sam3_triton.runners.base import Runner
from sam3_triton.tracker_rules import TrackerRules
from sam3_triton.verify.reference import StageCall, Tensors
from sam3_triton.verify.samples import Sample, largest_objects

FRAMES = 3  # the last reads a conditioning frame's memory, and an ordinary one
NO_OBJECT = -1024.0
_STEP = 0.02  # of the picture's width, from one frame to the next


class TrialClip(NamedTuple):
    frames: list[Image.Image]
    seed: Seed  # the first object
    objects: tuple[Hints, ...]  # the others: a click, and a box

    @classmethod
    def of(cls, sample: Sample) -> "TrialClip":
        image, box = sample.image, sample.boxes[4]
        step = round(_STEP * image.width)
        frames = [ImageChops.offset(image, n * step, n * step // 2) for n in range(FRAMES)]
        mask = Image.new("1", image.size)
        ImageDraw.Draw(mask).ellipse((box.x, box.y, box.x + box.w, box.y + box.h), 1)
        return cls(frames, Seed(1, rle.encode(np.array(mask)), BY_HAND, 1.0), sample.objects[:2])


class _Moment(NamedTuple):
    """One object on one frame."""

    decoding: StageCall
    encoding: StageCall
    pointer: Tensor
    answer: Tensors


class Rehearsal:
    """Follows a clip's objects, each alone, apart from the pipeline that it is there to check."""

    def __init__(
        self,
        runner: Runner,
        rules: TrackerRules,
        sample: Sample,
        first: Tensors,
        neck: Callable[[Image.Image], Tensors],
    ) -> None:
        """`first` is what `neck` gives for the sample's picture."""
        self._runner, self._rules, self._sample, clip = runner, rules, sample, TrialClip.of(sample)
        self._features, self._side = first, first["click_feat_0"].shape[-1]
        seed = seed_logits(clip.seed, *sample.image.size, self._side)[None]
        self._pasts = [
            [self._see(self._decode(SEEDED, seed=seed > 0), seed)],
            *([self._see(self._decode(CLICKED, hints))] for hints in clip.objects),
        ]
        for number, frame in enumerate(clip.frames[1:], 1):
            self._features = neck(frame)
            for past in self._pasts:
                ages = list(range(number, 0, -1))
                recalled = self._attend(past, [0, *ages[1:]], ages).outputs["track_features"]
                past.append(self._see(self._decode(FOLLOWED, track_features=recalled)))

    @property
    def answers(self) -> list[Tensors]:
        """For each frame, with a row for each object."""
        frames = zip(*self._pasts, strict=True)
        return [_stacked([moment.answer for moment in frame]) for frame in frames]

    def cases(self, most: int) -> dict[str, dict[str, StageCall]]:
        """Calls of each stage. A batch repeats a few objects, which spares the reference."""
        rules, (seeded, clicked, boxed) = self._rules, self._pasts
        recent, distant = rules.num_maskmem, rules.max_object_pointers_in_encoder
        anchors = [distant * 4**n for n in range(rules.anchors)]
        attending = [
            self._attend(clicked, [0], [1]),
            self._attend(
                boxed, [0] * len(anchors) + [*range(1, recent)], [*anchors, *range(1, distant)]
            ),
            self._attend(seeded, [0, *range(1, min(recent, 3))], [3, 1, 2]),
        ]
        followed = [past[-1].decoding for past in self._pasts]
        corrected = self._decode(
            FOLLOWED, largest_objects(self._sample)[-1], attending[0].outputs["track_features"]
        )
        decoding = [
            followed[1],
            self._decode(CLICKED, self._sample.objects[0]),
            self._decode(SEEDED, seed=seeded[0].decoding.inputs["seed_masks"]),
            corrected,
            self._decode(CLICKED, self._sample.objects[2]),
        ]
        logits = clicked[-1].encoding.inputs["masks"]
        encoding = [
            clicked[-1].encoding,
            self._encode(logits, prompted=True),
            self._encode(torch.full_like(logits, NO_OBJECT), prompted=False),
            *(past[-1].encoding for past in (seeded, boxed)),
        ]
        rows = {MEMORY_ATTENTION: attending, TRACK_DECODER: decoding, MEMORY_ENCODER: encoding}
        return {
            "batch 1": {stage: calls[0] for stage, calls in rows.items()},
            "largest": {stage: _batch(stage, calls, most) for stage, calls in rows.items()},
            "none prompted": {TRACK_DECODER: _batch(TRACK_DECODER, followed, most)},
        }

    def _run(self, stage: str, inputs: Tensors) -> StageCall:
        given = {name: (self._features | inputs)[name] for name in STAGES[stage].input_names}
        return StageCall(given, {n: x.cpu() for n, x in self._runner.run(stage, given).items()})

    def _attend(
        self, past: Sequence[_Moment], ages: list[int], pointer_ages: list[int]
    ) -> StageCall:
        memories = cycle(moment.encoding.outputs["memory"] for moment in past)
        pointers = cycle(moment.pointer for moment in past)
        inputs = {
            "memories": torch.stack([next(memories) for _ in ages], 1),
            "memory_ages": torch.tensor([ages]),
            "pointers": torch.stack([next(pointers) for _ in pointer_ages], 1),
            "pointer_ages": torch.tensor([pointer_ages]),
        }
        return self._run(MEMORY_ATTENTION, inputs)

    def _decode(
        self,
        kind: int,
        hints: Hints = (),
        track_features: Tensor | None = None,
        seed: Tensor | None = None,
    ) -> StageCall:
        inputs = point_tensors([hints], *self._sample.image.size)
        if not hints:
            inputs["point_labels"][:] = NO_POINT
        own, nothing = self._features["click_feat_2"], torch.zeros(1, self._side, self._side) > 0
        inputs["track_features"] = own if track_features is None else track_features
        inputs["track_kinds"] = torch.tensor([kind])
        inputs["seed_masks"] = nothing if seed is None else seed
        return self._run(TRACK_DECODER, inputs)

    def _encode(self, logits: Tensor, prompted: bool) -> StageCall:
        return self._run(MEMORY_ENCODER, {"masks": logits, "prompted": torch.tensor([prompted])})

    def _see(self, decoding: StageCall, seed: Tensor | None = None) -> _Moment:
        (inputs, out), rules = decoding, self._rules
        kind, points = int(inputs["track_kinds"]), int((inputs["point_labels"] >= 0).sum())
        guessing = kind == SEEDED or rules.takes_a_guess(points, kind == CLICKED)
        guess = int(out["click_scores"][0, 1:].argmax()) + 1
        chosen = guess if guessing or out["stability_margin"] < 0 else 0
        logits = torch.where(out["object_logits"] > 0, out["click_masks"][:, chosen], NO_OBJECT)
        logits = tidied((logits if seed is None else seed).float(), rules.fill_hole_area)
        notes = {"guessing": guessing, "chosen": chosen, "hole_area": rules.fill_hole_area}
        answer = out | {name: torch.tensor([value]) for name, value in notes.items()}
        pointer = answer.pop("object_pointers")[:, guess * guessing]
        return _Moment(decoding, self._encode(logits, kind != FOLLOWED), pointer, answer)


def tidied(logits: Tensor, largest: int) -> Tensor:
    """Masks without their holes and specks of up to `largest` pixels, as transformers has them."""

    def within(marked: np.ndarray, most: int) -> np.ndarray:
        pieces = ndimage.label(marked, np.ones((3, 3)))[0]
        return marked & (np.bincount(pieces.ravel())[pieces] <= most)

    masks = logits.numpy().copy()
    for mask in masks:
        mask[within(mask <= 0, largest)] = 0.1
        mask[within(mask > 0, min(largest, int((mask > 0).sum()) // 2))] = -0.1
    return torch.from_numpy(masks)


def _stacked(rows: Sequence[Tensors]) -> Tensors:
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}


def _batch(stage: str, calls: Sequence[StageCall], count: int) -> StageCall:
    calls, inputs = list(islice(cycle(calls), count)), dict(calls[0].inputs)
    for name in STAGES[stage].row_inputs:
        inputs[name] = _padded([call.inputs[name] for call in calls])
    return StageCall(inputs, _stacked([call.outputs for call in calls]))


def _padded(rows: Sequence[Tensor]) -> Tensor:
    """Padding holds the longest row's values, so that it shows if anything attends to it."""
    if rows[0].ndim == 1:
        return torch.cat(list(rows))
    longest = max(rows, key=lambda row: row.shape[1])
    filler = torch.full_like(longest, PADDING_LABEL) if longest.dtype == torch.int64 else longest
    return torch.cat([torch.cat([row, filler[:, row.shape[1] :]], 1) for row in rows])
