"""The checks of the masks that `track` finally gives."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sam3_triton.detections import Detections
from sam3_triton.prompts import BOX_LABEL
from sam3_triton.request import Segmenter
from sam3_triton.streams import Step
from sam3_triton.verify.checks import guarded
from sam3_triton.verify.clip import NO_OBJECT, TrialClip, tidied
from sam3_triton.verify.distances import leeway, overlaps_between
from sam3_triton.verify.reference import Tensors
from sam3_triton.verify.report import TRACKS, Bounds, Check
from sam3_triton.verify.samples import Sample
from sam3_triton.verify.selections import allowed_masks, mask_checks

_PRESENCE_DOUBT = 10  # times the stage error: such a logit may have either sign


def track_checks(
    segmenter: Segmenter, sample: Sample, answers: Sequence[Tensors], bounds: Bounds
) -> Iterator[Check]:
    if answers:
        yield from guarded(TRACKS, sample.name, partial(_check, segmenter, sample, answers, bounds))


def _check(
    segmenter: Segmenter, sample: Sample, answers: Sequence[Tensors], bounds: Bounds
) -> list[Check]:
    """An object is compared until a choice that was nearly tied has fallen the other way."""
    frames, figures = _follow(segmenter, TrialClip.of(sample)), []
    for row in range(len(answers[0]["chosen"])):
        for number, (found, answer) in enumerate(zip(frames, answers, strict=True)):
            if row == number == 0:  # the seed itself
                continue
            wanted = {name: tensor[row].float() for name, tensor in answer.items()}
            if abs(wanted["object_logits"]) < _PRESENCE_DOUBT * bounds.error:
                break
            place, own = _compare(found[found.ids == row + 1], wanted, bounds)
            figures.append(own)
            if place != wanted["chosen"] and wanted["object_logits"] > 0:
                break
    return mask_checks(TRACKS, sample.name, figures, bounds)


def _follow(segmenter: Segmenter, clip: TrialClip) -> list[Detections]:
    (first, *others), ones = clip.frames, np.ones(1, np.float32)
    seeds = Detections(
        *first.size,
        boxes=np.zeros((1, 4), np.float32),
        scores=ones,
        prompt_indexes=np.zeros(1, np.int32),
        prompt_labels=[BOX_LABEL],
        best_scores=ones,
        rles=[clip.seed.mask],
        ids=np.array([clip.seed.id], np.int32),
    )
    with segmenter.track(max_objects=len(clip.objects) + 1) as stream:
        return list(stream.steps([Step(first, add=clip.objects, seeds=seeds), *others]))


def _compare(found: Detections, wanted: Tensors, bounds: Bounds) -> tuple[int, Tensor]:
    """The allowed mask that one object's is most like, and four figures. `found` may be empty."""
    allowed = allowed_masks(bool(wanted["guessing"]), wanted, bounds)
    allowed.sort(key=lambda place: bool(place != wanted["chosen"]))
    scores = wanted["click_scores"][allowed]
    logits = torch.where(wanted["object_logits"] > 0, wanted["click_masks"][allowed], NO_OBJECT)
    # One unsure pixel can decide whether a whole hole is filled.
    doubt, area = leeway(logits, bounds.error), int(wanted["hole_area"])
    shared, covered = overlaps_between(found, *(tidied(logits + x, area) for x in (-doubt, doubt)))
    gaps = (scores - float(found.scores[0])).abs() if len(found) else torch.zeros_like(scores)
    best = int((gaps + 1 - (shared + 1) / (covered + 1)).argmin())
    return allowed[best], torch.stack([scores, gaps, shared, covered])[:, best, None]
