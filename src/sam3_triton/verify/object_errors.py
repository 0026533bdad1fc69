"""How far a pipeline's final objects are from the reference's queries."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sam3_triton.detections import Detections
from sam3_triton.verify.reference import Tensors
from sam3_triton.verify.stage_errors import Mismatch, pair_up

CONFIDENT = 0.5  # objects that score above this are judged one by one; the rest, together
_PAIRING_SIDE, _JUDGING_SIDE = 128, 512  # masks are read on a lattice of at most so many pixels
_UNKNOWN_OVERLAP = 0.9  # for pairing with a query whose mask was not stored: fair, but not best


class Differences(NamedTuple):
    score: float
    box: float
    iou: float


def query_scores(wanted: Tensors) -> Tensor:
    return wanted["pred_logits"].float().sigmoid() * wanted["presence_logits"].float().sigmoid()


def differences(found: Detections, wanted: Tensors, count: int, doubt: float) -> Differences:
    """`found` should be the `count` best of `wanted`'s queries, over all its prompts.

    `wanted` may have masks for only its first queries.
    A pixel whose logit is within `doubt` of zero, relative to its mask's, may fall either way.
    """
    scores = query_scores(wanted)
    if len(found) != min(count, scores.numel()):
        raise Mismatch(f"{len(found)} objects came back, not the best {min(count, scores.numel())}")
    if not (np.isfinite(found.scores).all() and np.isfinite(found.boxes).all()):
        raise Mismatch("a score or a box is NaN or infinite")

    left_out = torch.ones_like(scores, dtype=torch.bool)
    parts = []
    for prompt in np.unique(found.prompt_indexes).tolist():
        rows = {name: tensor[prompt].float() for name, tensor in wanted.items()}
        queries, part = _compare(found[found.prompt_indexes == prompt], rows, scores[prompt], doubt)
        left_out[prompt, queries] = False
        parts.append(part)
    score, gap, edge, shared, covered = torch.cat(parts, 1).double()

    # Among nearly equal scores any query may be returned, but none that is clearly better missed.
    missed = float((scores * left_out).max()) - float(found.scores.min())
    best = float((scores.amax(1).cpu() - torch.tensor(found.best_scores)).abs().max())
    confident = score > CONFIDENT
    ious = (shared + 1) / (covered + 1)
    together = (shared.sum() + 1) / (covered.sum() + 1)
    return Differences(
        score=max(float(gap.max()), missed, best),
        box=max([float(edge.median()), *edge[confident].tolist()]),
        iou=min([float(together), *ious[confident].tolist()]),
    )


def _compare(
    found: Detections, wanted: Tensors, scores: Tensor, doubt: float
) -> tuple[list[int], Tensor]:
    """One prompt's objects: the query that each one is, and five figures for each."""
    device, size = scores.device, (found.height, found.width)
    boxes = torch.tensor(found.boxes / ([found.width, found.height] * 2), device=device).float()
    edges = (boxes[:, None] - wanted["pred_boxes"].clamp(0, 1)).abs().amax(2)
    gaps = (torch.tensor(found.scores, device=device)[:, None] - scores).abs()

    ours = _read_masks(found, _PAIRING_SIDE).to(device).flatten(1).float()
    theirs = (_read_logits(wanted["pred_masks"], size, _PAIRING_SIDE) > 0).flatten(1).float()
    shared = ours @ theirs.T
    overlaps = (shared + 1) / (ours.sum(1, keepdim=True) + theirs.sum(1) - shared + 1)
    known = len(theirs)
    overlaps = F.pad(overlaps, (0, len(scores) - known), value=_UNKNOWN_OVERLAP)
    queries = pair_up(gaps + edges + 1 - overlaps)
    pairs = (list(range(len(found))), queries)

    masks = _read_masks(found, _JUDGING_SIDE).to(device)
    paired = torch.tensor(queries, device=device)
    logits = _read_logits(wanted["pred_masks"][paired.clamp(max=known - 1)], size, _JUDGING_SIDE)
    # Relative, since untrained logits are tiny; capped, since trained ones are huge far outside.
    margin = (doubt * logits.square().mean((1, 2), keepdim=True).sqrt()).clamp(max=1)
    sure, inside = (logits.abs() >= margin) & (paired < known)[:, None, None], logits > 0
    counts = [(sure & pixels).sum((1, 2)).float() for pixels in (masks & inside, masks | inside)]
    return queries, torch.stack([scores[queries], gaps[pairs], edges[pairs], *counts])


def _lattice(length: int, most: int) -> np.ndarray:
    return np.arange(0, length, -(-length // most))


def _read_masks(found: Detections, most: int) -> Tensor:
    points = np.ix_(_lattice(found.height, most), _lattice(found.width, most))
    return torch.from_numpy(np.stack([found.mask(row)[points] for row in range(len(found))]))


def _read_logits(logits: Tensor, size: tuple[int, int], most: int) -> Tensor:
    """What bilinear upsampling to `size` would give on the lattice, at a cost bounded by it."""

    def weights(length: int, cells: int) -> Tensor:
        places = (torch.from_numpy(_lattice(length, most)) + 0.5).double() * cells / length - 0.5
        distances = places.clamp(0, cells - 1)[:, None] - torch.arange(cells)
        return (1 - distances.abs()).relu().to(logits)

    return weights(size[0], logits.shape[1]) @ logits @ weights(size[1], logits.shape[2]).T
