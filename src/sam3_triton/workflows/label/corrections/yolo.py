"""One YOLO label file."""

import re
from collections.abc import Mapping
from functools import partial

from sam3_triton.workflows.label.corrections.sheets import Drawn, Sheet, corners, text_of
from sam3_triton.workflows.shapes import Size, naming, yolo_shape

_PLAIN = {
    False: re.compile(rb"\s*(\d+([ \t]+[\d.e-]+){4}[ \t]*(\r?\n\s*|\Z))*"),
    True: re.compile(rb"\s*(\d+(([ \t]+[\d.e-]+){2}){3,}[ \t]*(\r?\n\s*|\Z))*"),
}


def read(data: bytes, names: Mapping[int, str], size: Size, polygons: bool) -> Sheet:
    """`polygons` says what a run wrote there."""
    text = text_of(data)
    decimals = max(map(len, re.findall(r"[.,](\d+)", text)), default=0)
    # Fewer digits than two are typed, not rounded. labelImg moves a box by one whole pixel.
    slack = max(1.001, max(size) * 10.0**-decimals * 0.75 if decimals >= 2 else 0)
    objects = partial(_objects, text, names)
    return Sheet("", objects, "yolo", slack=slack, masks_only=polygons)


def is_plain(data: bytes, polygons: bool) -> bool:
    """Whether a trainer can read it as it is."""
    return bool(_PLAIN[polygons].fullmatch(data))


def _objects(text: str, names: Mapping[int, str], size: Size) -> list[Drawn]:
    drawn = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        with naming(f"line {number}"):
            index, *numbers = (float(word.replace(",", ".")) for word in words)
            if not index.is_integer() or int(index) not in names:
                raise ValueError(f"the class {words[0]} has no name")
            box, mask = yolo_shape(numbers, size)
            drawn.append(Drawn(names[int(index)], None if mask else corners(*box), mask, True))
    return drawn
