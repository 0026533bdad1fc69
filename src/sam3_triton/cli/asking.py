"""What `segment`, `video` and `exemplar` are asked to look for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sam3_triton.exemplars import Exemplar
from sam3_triton.prompts import Prompt, as_prompts, parse_phrases, parse_prompts

Picture = Annotated[Path, Argument(metavar="IMAGE", help="A picture file.", show_default=False)]
Boxes = Annotated[
    list[str] | None,
    Option("--boxes", help='Examples, in pixels: "pos:x,y,w,h neg:x,y,w,h".'),
]
Exemplars = Annotated[
    list[Path] | None,
    Option("--exemplar", help="A file from `sam3 exemplar`: find its like. Experimental."),
]
MaxDetections = Annotated[int | None, Option(help="Keep only the best so many objects.")]
OneLabel = Annotated[
    bool, Option("--one-label", help="An object that several prompts find keeps its best label.")
]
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
    saved = [Exemplar.load(path) for path in dict.fromkeys(exemplars or ())]
    typed = boxes or any(map(parse_phrases, phrases or ())) or not saved
    return as_prompts([*(parse_prompts(phrases or (), boxes or ()) if typed else ()), *saved])
