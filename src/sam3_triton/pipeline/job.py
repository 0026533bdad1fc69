"""One request on its way through the pipeline."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from sam3_triton.detections import Answer
from sam3_triton.pipeline.preprocess import GpuJpeg, ModelInput
from sam3_triton.pipeline.prompting import Geometry, Ids, Tokens
from sam3_triton.pipeline.stopwatch import Stopwatch
from sam3_triton.prompts import Prompt
from sam3_triton.request import Request


class ImageFeatures(NamedTuple):
    pyramid: dict[str, Tensor]
    size: tuple[int, int]  # width and height of the upright image
    geometry: Geometry  # only the tokens of no boxes, which depend on the image alone


@dataclass
class Job:
    request: Request
    watch: Stopwatch
    outcome: list[Answer | Exception] = field(default_factory=list)  # the first is the answer
    phrases: list[Ids] = field(default_factory=list)  # one for each prompt
    text: dict[Ids, Tokens] = field(default_factory=dict)
    new_phrases: list[Ids] = field(default_factory=list)  # those that were not cached
    image_key: Any = None  # set where the features are to be cached
    jpeg: GpuJpeg | None = None
    image: ModelInput | None = None
    pyramid: dict[str, Tensor] = field(default_factory=dict)
    size: tuple[int, int] = (0, 0)
    geometry: Geometry = field(default_factory=dict)
    prompts: list[Prompt] = field(default_factory=list)  # with their boxes clipped
