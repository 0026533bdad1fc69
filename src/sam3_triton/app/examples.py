"""One-click examples: drawn shapes for the demo model, photographs for real weights."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import gradio
from PIL import Image, ImageDraw

from sam3_triton.prompts import Box

_PHOTOS = Path(gradio.__file__).parent / "media_assets" / "images"  # Gradio's own samples
_SIZE, _SUPERSAMPLING = (960, 640), 2
_PAINTS = {
    "red": (220, 40, 40),
    "green": (40, 180, 60),
    "blue": (40, 80, 220),
    "yellow": (235, 215, 40),
}
# The background, then each shape's name, centre and half width.
_SCENES = {
    "shapes.png": (
        (226, 229, 238),
        [
            ("red circle", 165, 175, 92),
            ("blue triangle", 470, 165, 90),
            ("green ring", 770, 190, 88),
            ("yellow triangle", 200, 465, 88),
            ("blue circle", 495, 460, 78),
            ("red ring", 785, 475, 84),
        ],
    ),
    "night.png": (
        (44, 48, 62),
        [
            ("yellow square", 160, 160, 74),
            ("red triangle", 470, 180, 92),
            ("blue square", 790, 165, 80),
            ("green circle", 190, 460, 90),
            ("yellow square", 490, 480, 68),
            ("green triangle", 780, 460, 88),
        ],
    ),
    "rings.png": (
        (236, 230, 220),
        [
            ("blue ring", 170, 170, 92),
            ("red ring", 480, 190, 82),
            ("blue ring", 800, 200, 84),
            ("green ring", 200, 470, 84),
            ("blue ring", 490, 475, 88),
            ("red square", 780, 460, 74),
        ],
    ),
}


@dataclass(frozen=True)
class Example:
    title: str
    name: str  # of its picture
    phrases: str = ""
    boxes: tuple[Box, ...] = ()
    group_similar: bool = False


_DRAWN = (
    Example("Name several things", "shapes.png", "circle, triangle, ring"),
    Example("Add a colour", "night.png", "yellow square, green triangle"),
    Example("Box one, find its like", "rings.png", "", (Box(74, 74, 192, 192),), True),
    Example("Rule some out", "rings.png", "ring", (Box(74, 74, 192, 192, positive=False),)),
)
_PHOTOGRAPHED = (
    Example("Name a thing", "lion.jpg", "lion, rock"),
    Example("Name its parts", "cheetah1.jpg", "eye, ear, nose"),
    Example("Box one object", "cheetah.jpg", "", (Box(80, 112, 302, 128),)),
)


def for_checkpoint(checkpoint: str) -> list[Example]:
    photos = [example for example in _PHOTOGRAPHED if (_PHOTOS / example.name).exists()]
    return list(_DRAWN) if checkpoint == "demo" or not photos else [*photos, _DRAWN[2]]


def picture(name: str) -> bytes | None:
    if name in _SCENES:
        return _drawn(name)
    if any(example.name == name for example in for_checkpoint("")):
        return (_PHOTOS / name).read_bytes()
    return None


@cache
def _drawn(name: str) -> bytes:
    file = io.BytesIO()
    paint(_SIZE, *_SCENES[name]).save(file, "PNG")
    return file.getvalue()


def paint(
    size: tuple[int, int],
    background: tuple[int, int, int],
    shapes: Iterable[tuple[str, float, float, float]],
) -> Image.Image:
    image = Image.new("RGB", (size[0] * _SUPERSAMPLING, size[1] * _SUPERSAMPLING), background)
    pen = ImageDraw.Draw(image)
    for label, *place in shapes:
        colour, shape = label.split()
        x, y, half = (value * _SUPERSAMPLING for value in place)
        if shape == "square":
            pen.rectangle((x - half, y - half, x + half, y + half), _PAINTS[colour])
        elif shape == "triangle":
            corners = [(x, y - half), (x + half, y + half), (x - half, y + half)]
            pen.polygon(corners, _PAINTS[colour])
        else:
            pen.circle((x, y), half, _PAINTS[colour])
        if shape == "ring":
            pen.circle((x, y), 0.55 * half, background)
    return image.reduce(_SUPERSAMPLING)
