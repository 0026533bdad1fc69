"""One question to the model, the same in process and on the wire."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Protocol, TypedDict, Unpack

from sam3_triton import images
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput
from sam3_triton.exemplars import Exemplar
from sam3_triton.prompts import Box, Prompt, Prompts, as_prompts, check_conf


class Options(TypedDict, total=False):
    """The keyword arguments of every `segment`. `Request` has their defaults and meanings."""

    conf: float
    group_similar: bool
    masks: bool
    semantic: bool
    max_detections: int | None
    one_label: bool
    use_cache: bool


@dataclass(frozen=True, eq=False)
class Request:
    # A file's bytes, or H x W x 3 uint8 pixels. Inside the server these may be on the GPU.
    image: bytes | Any = field(repr=False)
    prompts: tuple[Prompt, ...]
    conf: float = 0.5  # keep objects that score above this
    group_similar: bool = False  # boxes without text mean "all like this", not "this object"
    masks: bool = True
    semantic: bool = False  # add one mask of every matching pixel for each prompt
    max_detections: int | None = None  # keep the best so many, over all prompts
    one_label: bool = False  # an object that several prompts find keeps only its best label
    use_cache: bool = True  # reuse and keep image and text features
    make_exemplars: bool = False  # also return each prompt's boxes as an `Exemplar`

    def __post_init__(self) -> None:
        check_conf(self.conf)
        for name in ("group_similar", "masks", "semantic", "one_label", "use_cache"):
            if isinstance(value := getattr(self, name), str):  # "false" would count as true
                raise InvalidInput(f"{name} is {value!r}; it must be True or False")
        most = self.max_detections
        if most is not None and (not isinstance(most, Integral) or most < 1):
            raise InvalidInput(f"max_detections is {most!r}; it must be a whole number from 1")
        if self.make_exemplars and not all(any(b.positive for b in p.boxes) for p in self.prompts):
            raise InvalidInput("an exemplar needs at least 1 positive box")

    @classmethod
    def of(cls, image: images.ImageLike, prompts: Prompts, **options: Unpack[Options]) -> "Request":
        return cls(images.read(image), as_prompts(prompts), **options)

    @classmethod
    def for_exemplar(cls, image: images.ImageLike, boxes: Box | Sequence[Box]) -> "Request":
        prompts = as_prompts(Prompt(boxes=boxes))  # type: ignore[arg-type]
        return cls(
            images.read(image), prompts, group_similar=True, masks=False, make_exemplars=True
        )

    @property
    def thresholds(self) -> list[float]:
        return [self.conf if prompt.conf is None else prompt.conf for prompt in self.prompts]


@dataclass(frozen=True)
class ModelInfo:
    """What is answering."""

    checkpoint: str
    fingerprint: str  # equal for equal weights
    runtime: str
    split: bool
    precision: str
    device: str
    size: int
    verdict: str = ""  # the parity gate's


class Segmenter(Protocol):
    """A `Client`, or a `Pipeline` in this process. Both are safe across threads."""

    def segment(
        self, image: images.ImageLike, prompts: Prompts, **options: Unpack[Options]
    ) -> Detections: ...

    def exemplar(
        self, image: images.ImageLike, boxes: Box | Sequence[Box], label: str = ...
    ) -> Exemplar: ...

    def info(self) -> ModelInfo: ...
