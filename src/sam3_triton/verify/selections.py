"""The checks of the masks that `select` finally gives."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sam3_triton.detections import Detections
from sam3_triton.hints import Point
from sam3_triton.request import Segmenter
from sam3_triton.verify.checks import guarded
from sam3_triton.verify.distances import CONFIDENT, Mismatch, overlaps, pair_up
from sam3_triton.verify.reference import Tensors
from sam3_triton.verify.report import SELECTIONS, Bounds, Check
from sam3_triton.verify.samples import Sample

_GUESSES = [1, 2, 3]


def selection_checks(
    segmenter: Segmenter, samples: Sequence[Sample], answers: Sequence[Tensors], bounds: Bounds
) -> Iterator[Check]:
    """Each sample's first object alone, then all together, and then their alternatives."""

    def check(sample: Sample, answer: Tensors) -> list[Check]:
        ask, figures = partial(segmenter.select, sample.image, use_cache=False), []
        for count, each in ((1, 1), (len(sample.objects), 1), (len(sample.objects), 3)):
            found = ask(sample.objects[:count], alternatives=each > 1)
            if found.prompt_indexes.tolist() != np.arange(count).repeat(each).tolist():
                raise Mismatch(f"{len(found)} masks came back, not {each} for each of {count}")
            for row, hints in enumerate(sample.objects[:count]):
                wanted = {name: tensor[row].float() for name, tensor in answer.items()}
                one_click = len(hints) == 1 and isinstance(hints[0], Point)
                allowed = _GUESSES if each > 1 else allowed_masks(one_click, wanted, bounds)
                figures.append(
                    _compare(found[found.prompt_indexes == row], wanted, allowed, bounds)
                )
        return mask_checks(SELECTIONS, sample.name, figures, bounds)

    for sample, answer in zip(samples, answers, strict=False):  # there may be no answers
        yield from guarded(SELECTIONS, sample.name, partial(check, sample, answer))


def mask_checks(outcome: str, case: str, figures: list[Tensor], bounds: Bounds) -> list[Check]:
    """From each mask's score, the gap in that, and its shared and covered pixels."""
    if not figures:
        return []
    score, gap, shared, covered = torch.cat(figures, 1).double()
    ious = ((shared + 1) / (covered + 1))[score > CONFIDENT].tolist()
    least = min([float((shared.sum() + 1) / (covered.sum() + 1)), *ious])
    return [
        Check.of(outcome, case, "score difference", float(gap.max()), bounds.score),
        Check.of(outcome, case, "mask IoU", least, bounds.iou, least=True),
    ]


def allowed_masks(guessing: bool, wanted: Tensors, bounds: Bounds) -> list[int]:
    """The masks that may be the answer: a choice that is nearly tied may fall either way."""
    scores = wanted["click_scores"]
    best = [place for place in _GUESSES if scores[place] >= scores[1:].max() - bounds.score]
    if guessing:
        return best
    margin = float(wanted["stability_margin"])
    doubt = bounds.error / 3 * float((wanted["click_masks"][0] > 0).float().mean())
    return [0] * (margin >= -doubt) + best * (margin <= doubt)


def _compare(found: Detections, wanted: Tensors, allowed: list[int], bounds: Bounds) -> Tensor:
    """Four figures for each of one object's masks, against the allowed one that it is most like."""
    if not np.isfinite(found.scores).all():
        raise Mismatch("a score is NaN or infinite")
    scores = wanted["click_scores"][allowed].clamp(0, 1)  # SAM 3.1's have no bounds of their own
    gaps = (torch.tensor(found.scores)[:, None] - scores).abs()
    shared, covered = overlaps(found, wanted["click_masks"][allowed], bounds.error)
    places = pair_up(gaps + 1 - (shared + 1) / (covered + 1))
    pairs = (list(range(len(found))), places)
    return torch.stack([scores[places], gaps[pairs], shared[pairs], covered[pairs]])
