"""One more stage and task, with an option of its own."""

from dataclasses import dataclass
from typing import Annotated

from sam3_triton.contract import STAGES, TASKS, VISION, StageSpec, TaskSpec, TensorSpec, pyramid
from sam3_triton.request import Option, Request

STAGES["meter"] = StageSpec(
    "meter",
    (pyramid(1)[2], TensorSpec("gain", "float32", (1,))),
    (TensorSpec("level", "float32", (1,)),),
    batched=False,
    module="toy_task:Meter",
)
TASKS["measure"] = TaskSpec(
    (VISION, "meter"), "toy_contract:MeasureRequest", "toy_task:Measure", weights=("meter.",)
)


@dataclass(frozen=True, eq=False)
class MeasureRequest(Request):
    task = "measure"
    gain: Annotated[float, Option("Multiply the level by this.")] = 1.0
