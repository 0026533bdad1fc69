"""The task of outlining each object that clicks or a box point at."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sam3_triton import hints
from sam3_triton.contract import (
    BACKBONE_FEATURES,
    CLICK_DECODER,
    CLICK_NECK,
    MAX_OBJECTS,
    PADDING_LABEL,
)
from sam3_triton.detections import Detections
from sam3_triton.hints import Hints, Point
from sam3_triton.limits import Limits
from sam3_triton.masks import rle
from sam3_triton.pipeline.caches import Cache
from sam3_triton.pipeline.job import Handler, Job, finite
from sam3_triton.pipeline.mask_rle import outline
from sam3_triton.pipeline.prompting import chunks
from sam3_triton.prompts import BOX_LABEL, Box
from sam3_triton.request import SelectRequest
from sam3_triton.runners.base import Download, upload

_FEW_OBJECTS = 4
_TOP_LEFT, _BOTTOM_RIGHT = 2, 3  # labels of a box's corners

Size = tuple[int, int]  # width and height


class Selected(NamedTuple):
    score: float
    rle: memoryview
    box: NDArray[np.float32]


class Select(Handler):
    needs_backbone = True

    def set_up(self) -> None:
        # A sixth of the size of the detector's, and never pushed out by images that nobody clicks.
        self._clicked: Cache[tuple[dict[str, Tensor], Size]] = Cache(self._kept_images)
        self.caches = {"click": self._clicked}

    def look_up(self, job: Job, limits: Limits) -> None:
        limits.check_object_count(len(job.request.objects))
        job.needs_pyramid = False

    def recall(self, job: Job) -> None:
        if kept := self._clicked.get(job.image_id):
            job.features, job.size = kept
            job.kept = True

    def answer(self, job: Job) -> Detections:
        request: SelectRequest = job.request
        objects = hints.within(request.objects, *job.size)
        if job.backbone is not None:
            with self._turn, job.watch("neck"):
                job.features = self._runner.run(CLICK_NECK, {BACKBONE_FEATURES: job.backbone})
        found: list[Selected] = []
        for chunk in chunks(objects, MAX_OBJECTS):
            with self._turn, job.watch("decoder"):
                inputs = job.features | point_tensors(chunk, *job.size)
                decoded = self._runner.run(CLICK_DECODER, inputs)
            with job.watch("masks"):
                found += read_masks(decoded, chunk, job.size, request.alternatives)
        return as_detections(job.size, len(objects), found, request.masks)

    def remember(self, job: Job) -> None:
        if job.image_id:
            job.kept |= self._clicked.put(job.image_id, (job.features, job.size), 1)

    def is_quick(self, request: SelectRequest) -> bool:
        return len(request.objects) <= _FEW_OBJECTS

    def examples(self, jpeg: bytes, png: bytes) -> Sequence[SelectRequest]:
        several: list[Hints] = [(Point(20, 20),), (Box(8, 8, 40, 40), Point(60, 30, False))]
        return (
            SelectRequest.of(jpeg, Point(20, 20), use_cache=False),
            SelectRequest.of(png, several, alternatives=True, use_cache=False),
        )


def point_tensors(objects: Sequence[Hints], width: int, height: int) -> dict[str, Tensor]:
    """The click decoder's prompt. A box is its two corners."""
    rows: list[list[tuple[float, float, int]]] = [[] for _ in objects]
    for row, own in zip(rows, objects, strict=True):
        for x in own:
            if isinstance(x, Box):
                row += [(x.x, x.y, _TOP_LEFT), (x.x + x.w, x.y + x.h, _BOTTOM_RIGHT)]
            else:
                row.append((x.x, x.y, x.positive))
    longest = max(1, *map(len, rows))
    table = np.array([row + [(0.0, 0.0, PADDING_LABEL)] * (longest - len(row)) for row in rows])
    return {
        "points": torch.from_numpy((table[..., :2] / (width, height)).astype(np.float32)),
        "point_labels": torch.from_numpy(table[..., 2].astype(np.int64)),
    }


def read_masks(
    decoded: Mapping[str, Tensor], objects: Sequence[Hints], size: Size, alternatives: bool
) -> list[Selected]:
    """Each object's answer, or its three alternatives."""
    logits, scores = decoded["click_masks"], decoded["click_scores"]
    margins, guesses = decoded["stability_margin"], scores[:, 1:]
    # Chosen on the GPU, so that the host waits only for the masks. Each step costs it a launch.
    if alternatives:
        places = guesses.argsort(dim=1, descending=True, stable=True) + 1
    else:  # the first mask is for hints that leave no doubt; the others are guesses
        places = guesses.argmax(1, keepdim=True) + 1
        one_click = [[len(x) == 1 and isinstance(x[0], Point)] for x in objects]
        if not all(x for (x,) in one_click):
            places *= upload(torch.tensor(one_click), logits.device) | (margins < 0)
    chosen = logits.gather(1, places[..., None, None].expand(-1, -1, *logits.shape[2:]))
    sums = logits.sum((1, 2, 3), dtype=torch.float32)[:, None]
    numbers = Download(torch.cat([scores.gather(1, places), scores, margins, sums], 1))
    masks, boxes = outline(chosen.flatten(0, 1), size[1], size[0])
    best = finite(numbers.wait().numpy())[:, : places.shape[1]]
    best = best.clip(0, 1)  # SAM 3.1 has no sigmoid to bound its scores
    return list(map(Selected, best.ravel().tolist(), masks, boxes))


def as_detections(
    size: Size, count: int, found: Sequence[Selected], with_masks: bool = True
) -> Detections:
    """An object whose mask is empty keeps its row, so that the others keep theirs."""
    table = np.array([x.score for x in found], np.float32).reshape(count, -1)
    boxes = np.stack([x.box for x in found])
    empty = (boxes[:: table.shape[1], 2] == 0).nonzero()[0]
    return Detections(
        *size,
        boxes=boxes,
        scores=table.ravel(),
        prompt_indexes=np.arange(count, dtype=np.int32).repeat(table.shape[1]),
        prompt_labels=[BOX_LABEL] * count,
        best_scores=table.max(1),
        rles=cast(list[str], rle.Packed([x.rle for x in found])) if with_masks else None,
        warnings=[f"object {row + 1} has an empty mask; give it more hints" for row in empty],
    )
