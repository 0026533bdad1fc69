"""What `segment`, `video` and `exemplar` are asked to look for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sam3_triton.cli.options import ASKED
from sam3_triton.exemplars import Exemplar
from sam3_triton.prompts import Prompt, parse_prompts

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
Blur = Annotated[
    bool, Option("--blur", help="In --output, blur what was found instead of marking it.")
]


def read_prompts(
    phrases: Sequence[str] | None, boxes: Sequence[str] | None, exemplars: Sequence[Path] | None
) -> tuple[Prompt, ...]:
    """The phrases, each with every box, and then one prompt for each exemplar."""
    saved = map(Exemplar.load, dict.fromkeys(exemplars or ()))
    return parse_prompts(phrases or (), boxes or (), saved)
