"""Detections on their picture. Only one mask is ever painted at a time, and only where it is."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from sam3_triton.detections import Detections, box_iou
from sam3_triton.draw import lettering
from sam3_triton.draw.lettering import Colour
from sam3_triton.draw.redact import hide, hide_mask
from sam3_triton.draw.regions import grown, painted, pixels_of
from sam3_triton.errors import InvalidInput
from sam3_triton.masks.spans import Rect, Spans

_PALETTE: tuple[Colour, ...] = (
    (255, 64, 160),
    (0, 200, 255),
    (255, 150, 0),
    (140, 80, 255),
    (0, 220, 150),
    (255, 230, 0),
    (235, 50, 40),
    (30, 100, 255),
    (160, 230, 40),
    (255, 170, 210),
    (160, 95, 40),
    (0, 128, 128),
)
_MASK_OPACITY, _FAINT_OPACITY, _STRONG_OPACITY = 105, 50, 150  # of 255
_SMALLEST_TEXT = 12  # pixels
_LONGEST_LABEL = 60  # characters
_PAINTED_AT_ONCE = 2_500_000  # pixels of one mask


def colour(prompt_index: int) -> Colour:
    return _PALETTE[prompt_index % len(_PALETTE)]


def is_light(paper: Colour) -> bool:
    return bool(np.dot(paper, (0.299, 0.587, 0.114)) > 125)


def draw(
    image: Image.Image,
    found: Detections,
    *,
    masks: bool = True,
    boxes: bool = True,
    semantic: bool = False,
    highlight: int | None = None,
    ids: Sequence[int] | None = None,
    in_place: bool = False,
) -> Image.Image:
    """A copy of `image` with masks, and boxes with their labels and scores.

    `image` is the upright picture, as `images.load` gives it. `highlight` is the row of one object
    to stand out from the rest. With `ids`, each object shows its id and takes its colour from it.
    `in_place` draws on an RGB `image` itself, which saves the memory of a copy.

    >>> draw(images.load(demo.SAMPLE), found).save("marked.png")
    """
    picture = _canvas(image, found, in_place)
    size = _text_size(found)
    line = max(round(size / 8), 1)
    keys = found.prompt_indexes if ids is None else ids
    colours = [colour(int(key)) for key in keys]
    rows = sorted(range(len(found)), key=lambda row: (row != highlight, -found.scores[row]))
    if semantic:
        for index, counts in enumerate(found.semantic_rles or ()):
            _tint(picture, counts, colour(index), _MASK_OPACITY, line)
    if masks and found.rles is not None:
        for row in reversed(rows):
            opacity = _STRONG_OPACITY if row == highlight else _FAINT_OPACITY
            opacity = _MASK_OPACITY if highlight is None else opacity
            _tint(picture, found.rles[row], colours[row], opacity, line)

    outlined = [row for row in rows if boxes or row == highlight]
    pen = ImageDraw.Draw(picture)
    for row in reversed(outlined):
        left, top, right, bottom = pixels_of(found.boxes[row], picture)
        corners = (left, top, right - 1, bottom - 1)
        if row == highlight:
            pen.rectangle(corners, outline="white", width=3 * line)
        pen.rectangle(corners, outline=colours[row], width=line)

    labels = found.labels
    places = np.zeros((len(outlined), 4), int)
    tags = []
    for done, row in enumerate(outlined):  # the best choose their place first, and lie on top
        name = labels[row] if ids is None else f"#{ids[row]} {labels[row]}"
        tags.append(_tag(name, f"{found.scores[row]:.2f}", size, colours[row], picture.width))
        box = pixels_of(found.boxes[row], picture)
        places[done] = _free_place(tags[-1], box, picture, places[:done])
    for tag, place in zip(tags[::-1], places[::-1].tolist(), strict=True):
        picture.paste(tag, (place[0], place[1]))
    return picture


def blur(image: Image.Image, found: Detections) -> Image.Image:
    """A copy of `image` with every object smeared: its mask and a margin, or else its box.

    >>> blur(images.load(demo.SAMPLE), found["ring"]).save("blurred.png")
    """
    picture = _canvas(image, found)
    for counts in found.semantic_rles or ():
        hide_mask(picture, Spans.from_rle(counts, found.height))
    for row, box in enumerate(found.boxes):
        mask = None if found.rles is None else Spans.from_rle(found.rles[row], found.height)
        if mask is not None and mask.area:
            hide_mask(picture, mask)
        else:
            hide(picture, pixels_of(box, picture), None)
    return picture


def _canvas(image: Image.Image, found: Detections, in_place: bool = False) -> Image.Image:
    if image.size != (found.width, found.height):
        raise InvalidInput(
            f"the picture is {image.width} x {image.height}, but the objects were found in one of "
            f"{found.width} x {found.height}; sam3_triton.images.load gives the upright picture"
        )
    picture = image if in_place and image.mode == "RGB" else image.convert("RGB")
    picture.info = {}  # a stale rotation, or a thumbnail of what was blurred, must not be saved
    return picture


def _text_size(found: Detections) -> int:
    """Readable when the whole picture fits a screen, and smaller in a crowd."""
    short, long = sorted((found.width, found.height))
    crowding = 1.0 if len(found) <= 30 else 0.6
    return max(round(min(long / 55 * crowding, short / 6)), _SMALLEST_TEXT)


def _tint(picture: Image.Image, counts: str, ink: Colour, opacity: int, line: int) -> None:
    """Fill and outline one mask. The outline shows where the object has the same colour."""
    mask = Spans.from_rle(counts, picture.height)
    if (bounds := mask.bounds) is None:
        return
    first, top, last, bottom = bounds
    columns = max(_PAINTED_AT_ONCE // (bottom - top), 4 * line)
    for left in range(first, last, columns):
        # With a margin, so that the edge of a strip is not taken for the object's.
        start, right = max(left - line, first), min(left + columns, last)
        pixels = painted(mask, (start, top, min(right + line, last), bottom))
        outside = grown(~pixels, line, beyond=True)
        alpha = (outside.view(np.uint8) * np.uint8(255) | np.uint8(opacity)) * pixels.view(np.uint8)
        strip = Image.fromarray(np.ascontiguousarray(alpha[:, left - start : right - start]))
        # Pillow blends with a picture nearly twice as fast as with a colour.
        picture.paste(Image.new("RGB", strip.size, ink), (left, top), strip)


def _tag(name: str, score: str, size: int, paper: Colour, widest: int) -> Image.Image:
    """The name gives way where there is no room; the score stays."""
    ink = (0, 0, 0) if is_light(paper) else (255, 255, 255)
    gap = max(size // 4, 2)
    number = lettering.render(score, size, ink, paper)
    for length in range(min(len(name), _LONGEST_LABEL), -1, -1):
        shown = name if length == len(name) else f"{name[:length]}..."
        words = lettering.render(shown, size, ink, paper)
        if words.width + number.width + 3 * gap <= widest:
            break
    tag = Image.new("RGB", (words.width + number.width + 3 * gap, number.height), paper)
    tag.paste(words, (gap, 0))
    tag.paste(number, (words.width + 2 * gap, 0))
    return tag


def _free_place(tag: Image.Image, box: Rect, picture: Image.Image, taken: NDArray[np.int_]) -> Rect:
    """Beside a corner of `box` and inside the picture, covering as little of others as it can."""
    left = max(min(box[0], picture.width - tag.width), 0)
    tops = np.array([box[1] - tag.height, box[1], box[3], box[3] - tag.height])
    tops = tops.clip(0, max(picture.height - tag.height, 0))
    places = [(left, top, left + tag.width, top + tag.height) for top in tops.tolist()]
    return places[int(box_iou(np.array(places), taken).sum(1).argmin())]
