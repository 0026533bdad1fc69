"""Options that several commands share."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_origin

from typer import Argument, Option

from sam3_triton.client import DEFAULT_URL, Client
from sam3_triton.deployment import DeviceChoice, ModelOptions, PrecisionChoice, RuntimeChoice
from sam3_triton.errors import InvalidInput
from sam3_triton.exemplars import Exemplar
from sam3_triton.limits import Limits
from sam3_triton.prompts import Prompt, parse_prompts
from sam3_triton.request import DetectRequest, Segmenter, options_of

WEIGHTS = (
    "facebook/sam3, a .pt or safetensors file, a folder of transformers' or PEFT's, "
    "BASE+FINE_TUNE, 'demo' or 'random'."
)
_CHECKPOINT = f"{WEIGHTS} Or an export or build folder."
ASKED = options_of(DetectRequest)

Url = Annotated[
    str | None, Option(help=f"A server: HOST:PORT or http://HOST:PORT. Default: {DEFAULT_URL}.")
]
Checkpoint = Annotated[str, Option(help=_CHECKPOINT)]
LocalCheckpoint = Annotated[str | None, Option(help=f"In place of a server, load {_CHECKPOINT}")]
Runtime = Annotated[RuntimeChoice, Option(help="What runs the stages.")]
Size = Annotated[int | None, Option(help="The model's input size, snapped to a multiple of 14.")]
Precision = Annotated[PrecisionChoice, Option(help="auto is fp16 on a GPU and fp32 on a CPU.")]
Device = Annotated[DeviceChoice, Option(help="auto is cuda where there is a GPU.")]
MaxBatch = Annotated[int, Option(help="The most images in one pass of the vision encoder.")]
Phrases = Annotated[
    list[str] | None,
    Option("--prompt", help=r"Phrases, with commas between them. Write \, for a comma in one."),
]
Conf = Annotated[float, Option(help=ASKED["conf"].help)]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]


Gate = Annotated[bool, Option(help="Compare a new build's answers with the reference first.")]
Plugins = Annotated[
    list[Path] | None,
    Option(
        help="A TensorRT plugin library; repeat for more.",
        metavar="LIB.so",
        exists=True,
        dir_okay=False,
    ),
]
Picture = Annotated[Path, Argument(metavar="IMAGE", help="A picture file.", show_default=False)]
Boxes = Annotated[
    list[str] | None,
    Option("--boxes", help='Examples, in pixels: "pos:x,y,w,h neg:x,y,w,h".'),
]
Exemplars = Annotated[
    list[Path] | None,
    Option("--exemplar", help="A file from `sam3 exemplar`: find its like. Experimental."),
]
MaxDetections = Annotated[int | None, Option(help=ASKED["max_detections"].help)]
OneLabel = Annotated[bool, Option("--one-label", help=ASKED["one_label"].help)]
GroupSimilar = Annotated[bool, Option("--group-similar", help=ASKED["group_similar"].help)]
Semantic = Annotated[bool, Option("--semantic", help=ASKED["semantic"].help)]
NoMasks = Annotated[bool, Option("--no-masks", help="Boxes only, which is faster.")]
Tile = Annotated[
    int | None,
    Option(help="Also look at overlapping tiles of this many pixels a side, for small objects."),
]
_OWN_LIMITS = "A server has its own limit."
MaxBytes = Annotated[int, Option(help=f"Of the file. {_OWN_LIMITS}")]
MaxPixels = Annotated[int, Option(help=f"Of the image. {_OWN_LIMITS}")]
Blur = Annotated[
    bool, Option("--blur", help="In --output, blur what was found instead of marking it.")
]


@dataclass(frozen=True)
class Tuning:
    """How a checkpoint is run."""

    runtime: Runtime = "auto"
    size: Size = None
    precision: Precision = "auto"
    device: Device = "auto"

    def of(
        self, checkpoint: str, plugins: Sequence[Path] | None = None, **more: Any
    ) -> ModelOptions:
        paths = tuple(str(path.absolute()) for path in plugins or ())
        return ModelOptions(checkpoint, **asdict(self), plugins=paths, **more)


@dataclass(frozen=True)
class Model:
    """A server, or a checkpoint of the command's own."""

    url: Url = None
    checkpoint: LocalCheckpoint = None
    tuning: Tuning = Tuning()

    def own(self) -> ModelOptions | None:
        if self.checkpoint is None and self.tuning != Tuning():
            raise InvalidInput(
                "--runtime, --size, --precision and --device need --checkpoint; "
                "a server keeps those that it was started with"
            )
        if self.checkpoint is not None and self.url is not None:
            raise InvalidInput("give --url or --checkpoint, not both")
        return None if self.checkpoint is None else self.tuning.of(self.checkpoint)

    @contextmanager
    def open(self, limits: Limits = Limits(), **client_options: Any) -> Iterator[Segmenter]:
        if own := self.own():
            from sam3_triton.local import load

            yield load(own, limits)
        else:
            with Client(self.url or DEFAULT_URL, **client_options) as client:
                yield client


def flattened(command: Any) -> Callable[..., Any]:
    """typer knows no groups, so a parameter that is a dataclass becomes one for each field.

    A field that has no annotation for typer keeps its default.
    """
    given = inspect.signature(command).parameters
    groups = {
        name: flattened(x.annotation) for name, x in given.items() if is_dataclass(x.annotation)
    }
    parts = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command, updated=())
    def call(**values: Any) -> Any:
        for name, group in groups.items():
            values[name] = group(**{key: values.pop(key) for key in parts[name]})
        return command(**values)

    flat = [each for name, x in given.items() for each in parts.get(name, {name: x}).values()]
    if is_dataclass(command):
        flat = [x for x in flat if get_origin(x.annotation) is Annotated]
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    call.__annotations__ = {x.name: x.annotation for x in flat}
    return call


def read_prompts(
    phrases: Sequence[str] | None, boxes: Sequence[str] | None, exemplars: Sequence[Path] | None
) -> tuple[Prompt, ...]:
    """The phrases, each with every box, and then one prompt for each exemplar."""
    saved = map(Exemplar.load, dict.fromkeys(exemplars or ()))
    return parse_prompts(phrases or (), boxes or (), saved)
