"""One question to the model, the same in process and on the wire.

An option is declared here once. Its check, both codecs and the HTTP form follow from its field.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cache
from numbers import Integral, Real
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self, cast, get_args

from sam3_triton import images, tracebacks
from sam3_triton.contract import DETECT, SELECT, TASKS, TRACK
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput, InvalidPrompt
from sam3_triton.exemplars import Exemplar
from sam3_triton.hints import Hints, Objects, as_objects, check_positive
from sam3_triton.prompts import BOX_LABEL, Box, Prompt, Prompts, as_prompts, check_conf

# Of the protocol: raise it with each new field. A server takes any request that it knows in full.
VERSION = 4
BY_HAND = -1  # in place of the prompt of a track that clicks or a box have started


class Option(NamedTuple):
    """Marks a field that is a `bool`, a `float` or an `int` from 1. Its default may be None.

    A client leaves out what is at its default, so a default is part of the protocol.
    """

    help: str = ""  # none for one that only the package itself sets
    tensor: str = ""  # its name among the plain tensors, if not the field's own
    kind: type = bool  # these two are filled in from the field
    default: Any = None


@dataclass(frozen=True, eq=False)
class Request:
    """What the requests of all tasks have."""

    task: ClassVar[str]
    # A file's bytes, or H x W x 3 uint8 pixels, which may be on a GPU.
    image: bytes | Any = field(repr=False)
    _: KW_ONLY
    image_id: str = field(default="", repr=False)  # an earlier answer's, with b"" as the image
    use_cache: Annotated[bool, Option("Reuse and keep image and text features.")] = True

    def __post_init__(self) -> None:
        for name, option in options_of(cast(type, type(self))).items():
            if not (getattr(self, name) is option.default is None):
                object.__setattr__(self, name, _checked(name, getattr(self, name), option.kind))
        if not isinstance(self.image_id, str):
            raise InvalidInput("image_id must be the text that an earlier answer had")
        if self.image_id and not (isinstance(self.image, bytes) and not self.image):
            raise InvalidInput("give image or image_id, not both")
        if self.image_id and not self.use_cache:
            raise InvalidInput("an image_id names what is in the cache, so it needs use_cache")


@dataclass(frozen=True, eq=False)
class DetectRequest(Request):
    task = DETECT
    prompts: tuple[Prompt, ...]
    _: KW_ONLY
    conf: Annotated[float, Option("Keep objects that score above this, from 0 to 1.")] = 0.5
    group_similar: Annotated[bool, Option("Boxes without text find all like them.")] = False
    masks: Annotated[bool, Option("Return each object's mask.", "return_masks")] = True
    semantic: Annotated[
        bool, Option("Add one mask of every matching pixel for each prompt.", "return_semantic")
    ] = False
    max_detections: Annotated[int | None, Option("Keep only the best so many objects.")] = None
    one_label: Annotated[
        bool, Option("An object that several prompts find keeps its best label.")
    ] = False
    make_exemplars: Annotated[bool, Option(tensor="return_exemplars")] = False

    def __post_init__(self) -> None:
        check_conf(self.conf)
        super().__post_init__()
        if self.make_exemplars and not all(any(b.positive for b in p.boxes) for p in self.prompts):
            raise InvalidInput("an exemplar needs at least 1 positive box")

    @classmethod
    def of(cls, image: images.ImageLike, prompts: Prompts, **options: Any) -> Self:
        return cls(images.read(image), as_prompts(prompts), **options)

    @classmethod
    def for_exemplar(cls, image: images.ImageLike, boxes: Box | Sequence[Box]) -> Self:
        prompt = Prompt(boxes=boxes)  # type: ignore[arg-type]
        return cls.of(image, prompt, group_similar=True, masks=False, make_exemplars=True)

    @property
    def thresholds(self) -> list[float]:
        return [self.conf if prompt.conf is None else prompt.conf for prompt in self.prompts]


@dataclass(frozen=True, eq=False)
class SelectRequest(Request):
    task = SELECT
    objects: tuple[Hints, ...]
    _: KW_ONLY
    alternatives: Annotated[bool, Option("Three guesses for each object, best first.")] = False
    masks: Annotated[bool, Option("Return each object's mask.", "return_masks")] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for number, hints in enumerate(self.objects, 1):
            check_positive(number, hints)

    @classmethod
    def of(cls, image: images.ImageLike, objects: Objects, **options: Any) -> Self:
        return cls(images.read(image), as_objects(objects), **options)


class Seed(NamedTuple):
    """An object that was tracked before, and its mask on this very frame."""

    id: int
    mask: str  # COCO's `counts`
    prompt: int = BY_HAND  # its index among the stream's
    score: float = 1.0
    trial: tuple[int, ...] = ()  # its row of the latest `trial_records`, if it has one


@dataclass(frozen=True, eq=False)
class TrackRequest(Request):
    """One frame of a stream. The first one's `STREAM_OPTIONS` hold for all."""

    task = TRACK
    _: KW_ONLY
    use_cache: bool = field(default=False, init=False)
    prompts: tuple[Prompt, ...] = ()  # looked for from this frame on
    objects: tuple[Hints, ...] = ()
    object_ids: tuple[int, ...] = ()  # for each, the track that it corrects, or 0 to start one
    remove_ids: tuple[int, ...] = ()
    seeds: tuple[Seed, ...] = ()
    frame_number: Annotated[int | None, Option("Counts the stream's accepted frames.")] = None
    time: Annotated[float | None, Option("In seconds. By default, when the frame arrives.")] = None
    seeds_only: Annotated[bool, Option("Do not detect, or follow the other tracks.")] = False
    next_id: Annotated[int, Option("No new track gets a lower id.")] = 1

    conf: Annotated[float | None, Option("By default, the checkpoint's threshold.")] = None
    masks: Annotated[bool, Option("Return each object's mask.", "return_masks")] = True
    max_detections: Annotated[int | None, Option("Return only the best so many tracks.")] = None
    one_label: Annotated[bool, Option("An object that several prompts find gets one track.")] = (
        False
    )
    untracked: Annotated[bool, Option("Add every detection, with id 0.", "return_untracked")] = (
        False
    )
    max_objects: Annotated[int, Option("Tracks at a time, in view or not.")] = 64
    gone_seconds: Annotated[float, Option("A track ends once it has been gone so long,")] = 5.0
    gone_frames: Annotated[int, Option("and for so many frames.")] = 60

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.conf is not None:
            check_conf(self.conf)
        if not self.gone_seconds >= 0:
            raise InvalidInput(f"gone_seconds is {self.gone_seconds}; it must be 0 or more")
        if not math.isfinite(self.time or 0):
            raise InvalidInput(f"time is {self.time}; it must be a finite number of seconds")
        for number, prompt in enumerate(self.prompts, 1):
            if prompt.boxes:
                raise InvalidPrompt(
                    f"prompt {number} has a box, which belongs to one frame: add it as an "
                    "object, or make an exemplar of it",
                    number,
                )
        self._check_ids()

    def _check_ids(self) -> None:
        owners = self.object_ids or (0,) * len(self.objects)
        if len(owners) != len(self.objects):
            raise InvalidInput(f"object_ids has {len(owners)} ids for {len(self.objects)} objects")
        object.__setattr__(self, "object_ids", tuple(x and check_id(x) for x in owners))
        object.__setattr__(self, "remove_ids", tuple(map(check_id, self.remove_ids)))
        for number, (owner, hints) in enumerate(zip(owners, self.objects, strict=True), 1):
            if not owner:
                check_positive(number, hints)
        check_id(self.next_id)
        named = [*filter(None, owners), *(check_id(seed.id) for seed in self.seeds)]
        if len(set(named)) < len(named):
            raise InvalidInput("a track is corrected or seeded twice on one frame")
        if self.seeds_only and self.objects:
            raise InvalidInput("a frame that has seeds_only takes no objects")


STREAM_OPTIONS = (
    *("conf", "masks", "max_detections", "one_label", "untracked"),
    *("max_objects", "gone_seconds", "gone_frames"),
)


def check_id(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 < int(value) < 2**30:
        raise InvalidInput(f"{value!r:.40} is not a track's id, which is a whole number from 1")
    return int(value)


@cache
def request_type(task: str) -> type:
    return resolve_name(TASKS[task].request)


@cache
def options_of(kind: type) -> dict[str, Option]:
    """Of a type of request, by field."""
    found = {}
    for item in fields(kind):
        for option in getattr(item.type, "__metadata__", ()):
            declared = get_args(item.type)[0]
            plain = (get_args(declared) or [declared])[0]
            found[item.name] = Option(option.help, option.tensor or item.name, plain, item.default)
    return found


def _checked(name: str, value: Any, kind: type) -> Any:
    """As a plain Python value: NumPy's are no JSON."""
    if kind is bool and not isinstance(value, str):  # "false" would count as true
        return bool(value)
    if kind is float and isinstance(value, Real):
        return float(value)
    if kind is int and isinstance(value, Integral) and int(value) > 0:
        return int(value)
    wanted = {bool: "True or False", float: "a number", int: "a whole number from 1"}[kind]
    raise InvalidInput(f"{name} is {value!r}; it must be {wanted}")


@dataclass(frozen=True)
class ModelInfo:
    """What is answering."""

    checkpoint: str
    fingerprint: str  # equal for equal weights
    runtime: str
    split: bool
    precision: str  # for people to read
    device: str
    size: int
    verdict: str = ""  # the parity gate's
    tasks: tuple[str, ...] = (DETECT,)
    precisions: dict[str, str] = field(default_factory=dict, hash=False)  # by stage
    masks: bool = True  # False if `detect` gives only boxes

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> Self:
        """A later release may say more."""
        info = cls(**{item.name: raw[item.name] for item in fields(cls) if item.name in raw})
        return replace(info, tasks=tuple(info.tasks))


class Answering(Protocol):
    def run(self, request: Request) -> Detections: ...

    @tracebacks.dropped
    def segment(self, image: images.ImageLike, prompts: Prompts, **options: Any) -> Detections:
        with images.naming(image):
            return self.run(DetectRequest.of(image, prompts, **options))

    @tracebacks.dropped
    def select(self, image: images.ImageLike, objects: Objects, **options: Any) -> Detections:
        with images.naming(image):
            return self.run(SelectRequest.of(image, objects, **options))

    @tracebacks.dropped
    def exemplar(
        self, image: images.ImageLike, boxes: Box | Sequence[Box], label: str = BOX_LABEL
    ) -> Exemplar:
        with images.naming(image):
            found = self.run(DetectRequest.for_exemplar(image, boxes))
        return replace(found.exemplars[0], label=label)


class Segmenter(Answering, Protocol):
    """A `Client`, or a `Pipeline` in this process. Both are safe across threads."""

    def info(self) -> ModelInfo: ...

    def track(self, prompts: Prompts = (), **options: Any) -> Any:
        """A `streams.Stream`."""
