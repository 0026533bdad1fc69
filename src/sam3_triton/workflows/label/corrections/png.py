"""The objects in an image's two PNG masks, once a person has painted in one or both."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sam3_triton import draw
from sam3_triton.masks import rle
from sam3_triton.masks.spans import Spans
from sam3_triton.workflows.label.corrections.sheets import Drawn, check_size
from sam3_triton.workflows.label.formats import painted
from sam3_triton.workflows.label.labelled import Labelled
from sam3_triton.workflows.shapes import Size

Map = NDArray[Any]


def objects(
    written: Labelled, classes: bytes | None, instances: bytes | None, names: Mapping[int, str]
) -> list[Drawn]:
    """`classes` and `instances` are the files that were edited. `names` count from 0."""
    found, size = written.found, written.size
    kinds = dict(enumerate((found.prompt_indexes + 1).tolist(), 1))  # by instance
    old_ids = painted(found, list(kinds), np.int32)
    old_classes = np.array([0, *kinds.values()], np.uint16)[old_ids]
    ids = _numbers(_open(instances, size)) if instances else old_ids.copy()
    new_classes = _classes(_open(classes, size), len(names)) if classes else old_classes
    moved, repainted = ids != old_ids, new_classes != old_classes
    if (moved & repainted & ((ids == 0) != (new_classes == 0))).any():
        raise ValueError("masks/ and instances/ were both edited, and disagree")

    for number in np.unique(ids[moved | repainted]).tolist():
        own = ids == number
        if number and (number not in kinds or (own & repainted).sum() * 2 > own.sum()):
            votes = np.bincount(new_classes[own])
            if votes[1:].sum() * 2 > votes.sum():
                kinds[number] = int(votes[1:].argmax()) + 1
            elif number not in kinds:
                raise ValueError(f"the object {number} has no class: paint it in masks/ too")
    held = np.zeros(max(kinds, default=0) + 1, np.uint16)
    held[list(kinds)] = list(kinds.values())
    loose = repainted & (held[ids] != new_classes)
    ids[loose] = 0
    for kind in filter(None, np.unique(new_classes[loose]).tolist()):
        for piece in _pieces(Spans.from_rle(rle.encode(loose & (new_classes == kind)), size[1])):
            _settle(piece, kind, ids, kinds)

    changed, drawn = ids != old_ids, []
    for number, kind in kinds.items():
        mask = (found.rles or [])[number - 1] if number <= len(found) else None
        if changed.any():
            before = rle.decode(mask, *size[::-1]) if mask else np.zeros_like(changed)
            # What lay hidden under another object stays, unless it was painted over.
            pixels = np.where(changed, ids == number, before)
            is_shown = (old_ids == number).any()
            if not (ids == number).any() and (is_shown or pixels.sum() * 2 < before.sum()):
                continue
            mask = rle.encode(pixels)
        drawn.append(Drawn(names[kind - 1], None, mask))
    return drawn


def _settle(piece: Spans, kind: int, ids: Map, kinds: dict[int, int]) -> None:
    """New paint joins the object of its class that it touches most, or else is a new object."""
    left, top, right, bottom = piece.bounds or (0, 0, 0, 0)
    left, top = max(left - 1, 0), max(top - 1, 0)
    crop = ids[top : bottom + 1, left : right + 1]
    rect = (left, top, left + crop.shape[1], top + crop.shape[0])
    around = np.logical_or.reduce(
        [piece.moved(*step).painted(rect) for step in ((1, 0), (-1, 0), (0, 1), (0, -1))]
    )
    touched = [number for number in crop[around].tolist() if kinds.get(number) == kind]
    number = int(np.bincount(touched).argmax()) if touched else max(kinds, default=0) + 1
    crop[piece.painted(rect)], kinds[number] = number, kind


def _pieces(mask: Spans) -> Iterator[Spans]:
    """Its connected parts, corners included."""
    x, top, bottom = (column.tolist() for column in (mask.x, mask.top, mask.bottom))
    parents = list(range(len(x)))

    def root(span: int) -> int:
        while parents[span] != span:
            parents[span] = span = parents[parents[span]]
        return span

    first = 0  # of the spans in the column before that may still touch
    for span in range(len(x)):
        while (x[first], bottom[first]) < (x[span] - 1, top[span]):
            first += 1
        other = first
        while x[other] == x[span] - 1 and top[other] <= bottom[span]:
            parents[root(other)] = root(span)
            other += 1
    roots = np.array([root(span) for span in range(len(x))])
    order = np.argsort(roots, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(roots[order])) + 1):
        yield Spans(mask.x[rows], mask.top[rows], mask.bottom[rows])


def _open(data: bytes, size: Size) -> Image.Image:
    try:
        picture = Image.open(io.BytesIO(data), formats=["PNG"])
        check_size(picture.size, size)
        picture.load()
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise ValueError("it is damaged, or not a PNG") from None
    return picture


def _numbers(picture: Image.Image) -> Map:
    values = np.array(picture, np.int32)
    if values.ndim == 3:  # grey, saved as colour or with transparency
        colour = values[..., : 3 if values.shape[2] > 2 else 1]
        if (colour != colour[..., :1]).any():
            raise ValueError("it has colours, where each pixel must be a number")
        return colour[..., 0].copy()
    return values


def _classes(picture: Image.Image, count: int) -> Map:
    """A paint program may save the palette's colours in place of their numbers, or reorder it."""
    palette = [(0, 0, 0), *map(draw.colour, range(count))]
    theirs = np.reshape(picture.getpalette() or [], (-1, 3))[: count + 1]
    is_ours = picture.mode == "P" and np.array_equal(theirs, palette[: len(theirs)])
    is_grey = picture.mode == "P" and (np.arange(len(theirs)) == theirs.T).all()
    if picture.mode not in ("P", "RGB", "RGBA") or is_ours or is_grey:
        values = _numbers(picture)
    else:
        rgba = np.asarray(picture.convert("RGBA"))
        packed = np.where(rgba[..., 3] < 128, 0, rgba.view(">u4")[..., 0] >> 8)
        values = np.zeros(packed.shape, np.int32)
        for colour in np.unique(packed).tolist():
            red, green, blue = colour.to_bytes(3)
            owners = [n for n, own in enumerate(palette) if own == (red, green, blue)]
            if len(owners := owners or [red] * (red == green == blue)) != 1:
                fault = "several classes have" if owners else "no class has"
                raise ValueError(
                    f"{fault} the colour #{colour:06x}; paint with a hard pencil, and keep the "
                    "file's palette"
                )
            values[packed == colour] = owners[0]
    if values.max() > count:
        raise ValueError(
            f"the class {values.max()} has no name; keep the file's palette, where greyscale "
            "changes the numbers. Delete the file to have it written again"
        )
    return values


def is_plain(data: bytes) -> bool:
    """Whether its pixels are the numbers themselves, as a trainer reads them."""
    with Image.open(io.BytesIO(data), formats=["PNG"]) as picture:
        colours = np.reshape(picture.getpalette() or [], (-1, 3)).tolist()
        ours = [[0, 0, 0], *(list(draw.colour(n)) for n in range(len(colours) - 1))]
        return picture.mode in ("L", "I;16") or (picture.mode == "P" and colours == ours)
