"""How far one stage's outputs are from those that it should give."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

BEST = 10  # queries of each prompt that are compared, whatever they score
_BY_QUERY = ("pred_masks", "pred_boxes", "pred_logits")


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
    floor = 1.0 if name.endswith("_logits") else 1e-12
    size = wanted.reshape(shape).norm(dim=-1).clamp(min=floor)
    return (got - wanted).reshape(shape).norm(dim=-1) / size
