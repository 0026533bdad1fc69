"""Checking the whole-model graph against the reference answers that lie beside it."""

from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F

from sam3_triton.artifacts.manifest import WHOLE, answers_beside
from sam3_triton.deployment import Deployment
from sam3_triton.detections import Detections
from sam3_triton.masks import rle
from sam3_triton.runners import Runner
from sam3_triton.verify import checks, stored_answers
from sam3_triton.verify.distances import BEST, differences
from sam3_triton.verify.expected import model_input
from sam3_triton.verify.hosted import opened
from sam3_triton.verify.reference import Tensors
from sam3_triton.verify.report import DETECTIONS, Bounds, Check, Report, bounds_for
from sam3_triton.verify.samples import Sample, drawn_scenes

_NO_ANSWERS = "It has no reference answers beside it: export it again."


def verify_whole(deployment: Deployment) -> Report:
    path, spec = answers_beside(deployment), deployment.spec
    stored = stored_answers.find(path, spec.fingerprint, spec.image_size)
    cases = (
        zip(stored.samples, stored.answers, strict=True)
        if stored
        else product(drawn_scenes(), [None])
    )
    bounds, found = bounds_for(deployment.info())[DETECTIONS], list[Check]()
    with opened(deployment) as runner:
        for sample, answer in cases:
            check = partial(_check, runner, spec.image_size, sample, answer, bounds)
            found += checks.guarded(WHOLE, sample.name, check)
    if stored is None:
        return Report(deployment.info(), False, found, [_NO_ANSWERS], None)
    return Report(deployment.info(), True, found, reference="stored")


def _check(
    runner: Runner, size: int, sample: Sample, answer: Tensors | None, bounds: Bounds
) -> list[Check]:
    got = runner.run(WHOLE, {"images": model_input(sample.image, size)[None]})
    finite = all(tensor.isfinite().all() for tensor in got.values())
    if answer is None or not finite:
        return [Check(WHOLE, sample.name, "outputs must be finite", finite)]
    results = []
    for row in range(len(sample.prompts)):
        best = {name: tensor[row, :BEST].float().cpu() for name, tensor in got.items()}
        wanted = {name: tensor[row : row + 1] for name, tensor in answer.items()}
        found = _as_detections(best, *sample.image.size)
        results.append(differences(found, wanted, len(found), bounds.error))
    return checks.worst_differences(WHOLE, sample.name, results, bounds)


def _as_detections(best: Tensors, width: int, height: int) -> Detections:
    """What a program that follows the manual makes of one phrase's outputs."""
    masks = F.interpolate(best["masks"][None], (height, width), mode="bilinear")[0] > 0
    scores = best["scores"].numpy()
    return Detections(
        width,
        height,
        (best["boxes"] * torch.tensor([width, height] * 2)).numpy(),
        scores,
        np.zeros(len(scores), np.int32),
        [""],
        scores[:1],
        [rle.encode(mask) for mask in masks.numpy()],
    )
