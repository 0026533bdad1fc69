"""What a comparison found, and how far from the reference each precision may be."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from rich.markup import escape
from rich.table import Table

from sam3_triton.contract import (
    CLICK_NECK,
    DETECT,
    DETECTOR,
    SELECT,
    TASKS,
    TRACK,
    TRACKING,
    VISION,
)
from sam3_triton.request import ModelInfo

FORMAT = 1

Verdict = Literal["passed", "failed", "unverified"]
_REFERENCES = {
    "transformers": "transformers in FP32",
    "modules": "our own modules in FP32",
    "stored": "the FP32 answers that were stored with it",
}
# A task's final answers are checked after its stages, and reported like one.
DETECTIONS, SELECTIONS, TRACKS = "detections", "selections", "tracks"
OUTCOME_OF = {DETECT: DETECTIONS, SELECT: SELECTIONS, TRACK: TRACKS}
OUTCOMES = {
    DETECTIONS: TASKS[DETECT].stages,
    SELECTIONS: TASKS[SELECT].stages,
    TRACKS: (VISION, CLICK_NECK, *TRACKING),  # these are started by hand
}


@dataclass(frozen=True)
class Check:
    stage: str  # or one of OUTCOMES
    case: str
    measure: str
    passed: bool
    value: float | None = None  # none where the fault is not a matter of degree
    bound: float | None = None

    @classmethod
    def of(
        cls, stage: str, case: str, measure: str, value: float, bound: float, least: bool = False
    ) -> "Check":
        if not math.isfinite(value):
            return cls(stage, case, f"{measure} is not a number", False)
        return cls(stage, case, measure, value >= bound if least else value <= bound, value, bound)

    @classmethod
    def raised(cls, stage: str, case: str, error: Exception) -> "Check":
        text = str(error).strip().partition("\n")[0][:200]
        return cls(stage, case, f"raised {type(error).__name__}: {text}", False)

    def __str__(self) -> str:
        amount = "" if self.value is None else f" is {self.value:.3g}; the bound is {self.bound:g}"
        return f"{self.stage} ({self.case}): {self.measure}{amount}"


@dataclass(frozen=True)
class Report:
    model: ModelInfo
    compared: bool  # with the reference; otherwise only with itself
    checks: list[Check]  # in the order of the stages
    notes: list[str] = field(default_factory=list)
    reference: str | None = "transformers"  # or "modules", or "stored"; none unless compared

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def verdict(self) -> Verdict:
        if self.failures or not self.checks:
            return "failed"
        return "passed" if self.compared else "unverified"

    @property
    def subject(self) -> str:
        model = self.model
        how = f"{model.runtime}, {model.precision}, {model.device}, {model.size} px"
        return f"{model.checkpoint} ({how})"

    @property
    def summary(self) -> str:
        if self.failures:
            return f"FAILED: {self.subject} first diverges in {self.failures[0]}."
        if self.compared:
            return f"Passed: {self.subject} agrees with {_REFERENCES[str(self.reference)]}."
        return (
            f"UNVERIFIED: {self.subject} passed the sanity checks, "
            "but was not compared with the reference."
        )

    def table(self) -> Table:
        table = Table("Stage", "Case", "Measure", "Value", "Bound", "", box=None, pad_edge=False)
        for check in self.checks:
            numbers = ("" if x is None else f"{x:.3g}" for x in (check.value, check.bound))
            mark = "[green]ok[/]" if check.passed else "[bold red]FAILED[/]"
            table.add_row(check.stage, escape(check.case), escape(check.measure), *numbers, mark)
        return table

    def to_dict(self) -> dict[str, Any]:
        diverges = self.failures[0].stage if self.failures else None
        return {"format": FORMAT, "verdict": self.verdict, "diverges": diverges} | asdict(self)

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> "Report":
        if raw["format"] != FORMAT:
            raise ValueError(f"the report has format {raw['format']}, not {FORMAT}")
        checks = [Check(**check) for check in raw["checks"]]
        reference = raw.get("reference", "transformers" if raw["compared"] else None)
        return cls(
            ModelInfo.from_dict(raw["model"]), raw["compared"], checks, raw["notes"], reference
        )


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
    """For each stage, and for each outcome, which gets the widest of its stages'."""
    usual = info.precision if info.precision in BOUNDS else "fp16"
    names = dict.fromkeys(DETECTOR, usual) | info.precisions
    if info.device != "cpu":  # a GPU multiplies FP32 as TF32, which has FP16's ten bits
        names = {stage: "fp16" if name == "fp32" else name for stage, name in names.items()}
    bounds = {stage: BOUNDS[name] for stage, name in names.items()}
    return bounds | {
        outcome: max(bounds[stage] for stage in stages if stage in bounds)
        for outcome, stages in OUTCOMES.items()
    }
