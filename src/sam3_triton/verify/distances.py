"""How far a stage's outputs, or the final detections, are from those that are wanted."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sam3_triton.detections import Detections
from sam3_triton.verify.reference import Tensors

BEST = 10  # queries of each prompt that are compared, whatever they score
_BY_QUERY = ("pred_masks", "pred_boxes", "pred_logits")
CONFIDENT = 0.5  # objects that score above this are judged one by one; the rest, together
_PAIRING_SIDE, _JUDGING_SIDE = 128, 512  # masks are read on a lattice of at most so many pixels
_UNKNOWN_OVERLAP = 0.9  # for pairing with a query whose mask was not stored: fair, but not best


class Mismatch(Exception):
    """Two answers differ in a way that no number describes."""


def pair_up(costs: Tensor) -> list[int]:
    """The column that goes with each row, for the least cost in all."""
    from scipy.optimize import linear_sum_assignment

    return list(linear_sum_assignment(costs.cpu().numpy())[1].tolist())


def align(
    got: Mapping[str, Tensor], wanted: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Both in FP32 on one device, with padding zeroed and `wanted`'s queries in `got`'s order."""
    for name, tensor in wanted.items():
        if name not in got:
            raise Mismatch(f"{name} is missing")
        if got[name].shape != tensor.shape:
            raise Mismatch(f"{name} has shape {list(got[name].shape)}, not {list(tensor.shape)}")
        # Padding counts too: a later stage would multiply it by zero, and still get NaN.
        if not got[name].isfinite().all():
            raise Mismatch(f"{name} holds NaN or infinity")
    ours = {name: got[name].to(tensor.device).float() for name, tensor in wanted.items()}
    theirs = {name: tensor.float() for name, tensor in wanted.items()}
    if "geometry_mask" in wanted:
        _pack_geometry(ours)
        _pack_geometry(theirs)
    if "object_pointers" in wanted:  # they jump where a logit, which is judged itself, passes 0
        agree = (ours["object_logits"] > 0) == (theirs["object_logits"] > 0)
        ours["object_pointers"] = ours["object_pointers"].where(
            agree[..., None], theirs["object_pointers"]
        )
    if "pred_boxes" in wanted:
        # Ranks say little where scores are nearly tied, so queries are paired by all they hold.
        orders = [pair_up(costs) for costs in torch.cdist(_signature(ours), _signature(theirs))]
        for name in _BY_QUERY:
            rows = zip(theirs[name], orders, strict=True)
            theirs[name] = torch.stack([row[order] for row, order in rows])
    return ours, theirs


def _pack_geometry(outputs: dict[str, Tensor]) -> None:
    """Real tokens first. Exports differ in where they leave the padding."""
    mask, order = outputs["geometry_mask"].sort(dim=1, descending=True, stable=True)
    features = outputs["geometry_features"].take_along_dim(order[..., None], 1)
    outputs.update(geometry_mask=mask, geometry_features=features * mask[..., None])


def _signature(outputs: Mapping[str, Tensor]) -> Tensor:
    masks = F.adaptive_avg_pool2d(outputs["pred_masks"], 8).flatten(2)
    parts = [outputs["pred_boxes"], outputs["pred_logits"][..., None], masks]
    return torch.cat(parts, 2).double().cpu()


def output_errors(got: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, float]:
    """Each output's relative error in its worst row, so that a batch cannot dilute a fault."""
    got, wanted = align(got, wanted)
    errors = {}
    for name, tensor in wanted.items():
        if name.endswith("_mask"):
            if not got[name].equal(tensor):
                raise Mismatch(f"{name} marks the wrong tokens as real")
        elif name in _BY_QUERY:
            best = _best(got["pred_logits"]) | _best(wanted["pred_logits"])
            each = _relative(name, got[name], tensor, axes=2)
            # A trained model's idle queries are unstable: they count only if most are wrong.
            typical = (each * best).sum(1) / best.sum(1), each.median(1).values
            errors[name] = torch.cat(typical).max().item()
        else:
            errors[name] = _relative(name, got[name], tensor, axes=1).max().item()
    return errors


def _best(logits: Tensor) -> Tensor:
    return logits.argsort(1, descending=True).argsort(1) < BEST


def _relative(name: str, got: Tensor, wanted: Tensor, axes: int) -> Tensor:
    """One error for each index of the first `axes` axes."""
    shape = (*wanted.shape[:axes], -1)
    # A logit of zero is as good as any other, so small ones are judged by their difference.
    floor = 1.0 if name.endswith(("_logits", "_scores", "_margin")) else 1e-12
    size = wanted.reshape(shape).norm(dim=-1).clamp(min=floor)
    return (got - wanted).reshape(shape).norm(dim=-1) / size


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
    ious = (shared + 1) / (ours.sum(1, keepdim=True) + theirs.sum(1) - shared + 1)
    known = len(theirs)
    ious = F.pad(ious, (0, len(scores) - known), value=_UNKNOWN_OVERLAP)
    queries = pair_up(gaps + edges + 1 - ious)
    pairs = (list(range(len(found))), queries)

    masks = _read_masks(found, _JUDGING_SIDE).to(device)
    paired = torch.tensor(queries, device=device)
    logits = _read_logits(wanted["pred_masks"][paired.clamp(max=known - 1)], size, _JUDGING_SIDE)
    sure, inside = _is_sure(logits, doubt) & (paired < known)[:, None, None], logits > 0
    counts = [(sure & pixels).sum((1, 2)).float() for pixels in (masks & inside, masks | inside)]
    return queries, torch.stack([scores[queries], gaps[pairs], edges[pairs], *counts])


def overlaps(found: Detections, logits: Tensor, doubt: float) -> tuple[Tensor, Tensor]:
    """The pixels that each found mask shares with each of `logits`, and that the two cover."""
    masks = _read_masks(found, _JUDGING_SIDE)[:, None]
    logits = _read_logits(logits, (found.height, found.width), _JUDGING_SIDE)
    sure, inside = _is_sure(logits, doubt), logits > 0
    shared, covered = sure & masks & inside, sure & (masks | inside)
    return shared.sum((2, 3)).float(), covered.sum((2, 3)).float()


def overlaps_between(found: Detections, least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    """The same for one found mask, or none, and masks that may be anything between two logits."""
    size = (found.height, found.width)
    inside, possible = (_read_logits(x, size, _JUDGING_SIDE) > 0 for x in (least, most))
    mask = _read_masks(found, _JUDGING_SIDE) if len(found) else torch.tensor(False)
    return (mask & inside).sum((1, 2)).float(), (inside | (mask & ~possible)).sum((1, 2)).float()


def leeway(logits: Tensor, doubt: float) -> Tensor:
    # Relative, since untrained logits are tiny; capped, since trained ones are huge far outside.
    return (doubt * logits.square().mean((1, 2), keepdim=True).sqrt()).clamp(max=1)


def _is_sure(logits: Tensor, doubt: float) -> Tensor:
    return logits.abs() >= leeway(logits, doubt)


def _lattice(length: int, most: int) -> np.ndarray:
    return np.arange(0, length, -(-length // most))


def _read_masks(found: Detections, most: int) -> Tensor:
    points = np.ix_(_lattice(found.height, most), _lattice(found.width, most))
    if found.rles is None:  # the reference of a model with no mask head has empty masks too
        return torch.zeros(len(found), *(axis.size for axis in points), dtype=torch.bool)
    return torch.from_numpy(np.stack([found.mask(row)[points] for row in range(len(found))]))


def _read_logits(logits: Tensor, size: tuple[int, int], most: int) -> Tensor:
    """What bilinear upsampling to `size` would give on the lattice, at a cost bounded by it."""

    def weights(length: int, cells: int) -> Tensor:
        places = (torch.from_numpy(_lattice(length, most)) + 0.5).double() * cells / length - 0.5
        distances = places.clamp(0, cells - 1)[:, None] - torch.arange(cells)
        return (1 - distances.abs()).relu().to(logits)

    return weights(size[0], logits.shape[1]) @ logits @ weights(size[1], logits.shape[2]).T
