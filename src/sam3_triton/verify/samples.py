"""The images and prompts to compare on."""

import random
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from sam3_triton import images
from sam3_triton.contract import MAX_BOXES, MAX_CLICKS, MAX_OBJECTS, MAX_PROMPTS
from sam3_triton.errors import InvalidInput
from sam3_triton.hints import Hints, Point
from sam3_triton.prompts import Box, Prompt, as_prompts

MAX_SAMPLES = 16  # the reference's answers to all of them are held at once

_COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 180, 60),
    "blue": (40, 80, 220),
    "yellow": (235, 215, 40),
}
# Each object's colour, shape, left, top and side.
_WIDE = (
    ("red", "circle", 50, 30, 110),
    ("blue", "square", 270, 25, 100),
    ("green", "ring", 470, 180, 120),
    ("yellow", "triangle", 250, 190, 115),
    ("blue", "circle", 60, 340, 105),
    ("red", "circle", 480, 350, 100),
)
_TALL = (
    ("green", "triangle", 25, 50, 110),
    ("yellow", "ring", 340, 40, 115),
    ("red", "square", 190, 270, 105),
    ("green", "triangle", 345, 480, 100),
    ("blue", "square", 30, 470, 100),
)
_BOXES = [
    [(x / width, y / height, side / width, side / height) for _, _, x, y, side in objects]
    for objects, width, height in ((_WIDE, 640, 480), (_TALL, 480, 640))
]
_PHOTOGRAPHS = {"astronaut.png": ("person", "flag"), "coffee.png": ("cup", "spoon")}


class Sample(NamedTuple):
    name: str
    image: Image.Image
    prompts: tuple[Prompt, ...]

    @property
    def boxes(self) -> list[Box]:
        """Where the shapes are, if it is one of the scenes."""
        width, height = self.image.size
        return [
            Box(x * width, y * height, w * width, h * height)
            for x, y, w, h in _BOXES[height > width]
        ]

    @property
    def objects(self) -> tuple[Hints, ...]:
        """A click, a box, a box with a click beside it, and two clicks: on the scenes' shapes."""
        first, second = self.boxes[:2]
        one, other = (Point(box.x + box.w / 2, box.y + box.h * 0.9) for box in (first, second))
        return (one,), (second,), (first, replace(other, positive=False)), (one, other)


def drawn_scenes() -> list[Sample]:
    """Shapes that the real model and the demo both know, and a phrase that matches nothing."""
    wide = ["circle", "blue square", "ring", "person", Box(50, 30, 110, 110)]
    tall = ["triangle", Prompt("square", [Box(30, 470, 100, 100, positive=False)])]
    return [
        Sample("wide scene", _draw((640, 480), 200, _WIDE), as_prompts(wide)),  # type: ignore[arg-type]
        Sample("tall scene", _draw((480, 640), 130, _TALL), as_prompts(tall)),  # type: ignore[arg-type]
    ]


def photographs() -> list[Path]:
    """Two that ship inside scikit-image, if it is installed."""
    spec = find_spec("skimage")
    folders = [Path(spec.origin).parent / "data"] if spec and spec.origin else []
    return [path for folder in folders for name in _PHOTOGRAPHS if (path := folder / name).exists()]


def usual_samples() -> list[Sample]:
    return drawn_scenes() + [
        Sample(path.name, images.load(path), as_prompts(_PHOTOGRAPHS[path.name]))
        for path in photographs()
    ]


def own_samples(paths: Sequence[str], phrases: Sequence[str]) -> list[Sample]:
    if not paths or not phrases:
        raise InvalidInput("give images and --prompt together, or neither")
    for name, given, limit in (("images", paths, MAX_SAMPLES), ("prompts", phrases, MAX_PROMPTS)):
        if len(given) > limit:
            raise InvalidInput(f"{len(given)} {name} given; the limit is {limit}")
    return [Sample(Path(path).name, images.load(path), as_prompts(phrases)) for path in paths]


def largest_prompts(sample: Sample) -> tuple[Prompt, ...]:
    """As many prompts as one call takes. The last has as many boxes as a prompt may."""
    (width, height), uniform = sample.image.size, random.Random(0).uniform
    boxes = []
    for number in range(MAX_BOXES):
        x, y, w, h = (uniform(0.05, 0.5) * side for side in (width, height) * 2)
        boxes.append(Box(x, y, w, h, positive=number % 3 != 1))
    return (*islice(cycle(sample.prompts), MAX_PROMPTS - 1), Prompt(sample.prompts[0].text, boxes))


def largest_objects(sample: Sample) -> tuple[Hints, ...]:
    """As many objects as one call takes. The last has a box, and as many clicks as one may."""
    box, uniform = sample.boxes[0], random.Random(0).uniform
    clicks = (
        Point(box.x + uniform(0.3, 0.7) * box.w, box.y + uniform(0.6, 0.9) * box.h)
        for _ in range(MAX_CLICKS)
    )
    return (*islice(cycle(sample.objects), MAX_OBJECTS - 1), (box, *clicks))


def _draw(
    size: tuple[int, int], grey: int, objects: Sequence[tuple[str, str, int, int, int]]
) -> Image.Image:
    image = Image.new("RGB", size, (grey,) * 3)
    pen = ImageDraw.Draw(image)
    for name, shape, left, top, side in objects:
        colour, right, bottom = _COLOURS[name], left + side - 1, top + side - 1
        if shape == "square":
            pen.rectangle((left, top, right, bottom), colour)
        elif shape == "triangle":
            pen.polygon([(left + side / 2, top), (left, bottom), (right, bottom)], colour)
        else:
            fill = colour if shape == "circle" else None
            pen.ellipse((left, top, right, bottom), fill, colour, int(side * 0.226))
    return image
