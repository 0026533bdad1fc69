"""How far from the reference each precision may be."""

from typing import NamedTuple

from sam3_triton.contract import DETECTOR
from sam3_triton.request import ModelInfo

DETECTIONS = "detections"  # checked after the stages, and reported like one


class Bounds(NamedTuple):
    error: float  # relative, of a stage's outputs
    score: float
    box: float  # of any edge, as a share of the image's side
    iou: float  # the least for a mask


# From the narrowest to the widest.
BOUNDS = {
    "fp32": Bounds(error=0.001, score=0.02, box=0.01, iou=0.98),
    "fp16": Bounds(error=0.03, score=0.04, box=0.02, iou=0.95),
    "bf16": Bounds(error=0.15, score=0.15, box=0.05, iou=0.90),
    "fp8": Bounds(error=0.25, score=0.20, box=0.08, iou=0.85),
}


def bounds_for(info: ModelInfo) -> dict[str, Bounds]:
    """For each stage, and for the detections, which get the widest of them."""
    usual = info.precision if info.precision in BOUNDS else "fp16"
    names = dict.fromkeys(DETECTOR, usual) | info.precisions
    if info.device != "cpu":  # a GPU multiplies FP32 as TF32, which has FP16's ten bits
        names = {stage: "fp16" if name == "fp32" else name for stage, name in names.items()}
    bounds = {stage: BOUNDS[name] for stage, name in names.items()}
    return bounds | {DETECTIONS: max(bounds.values())}
