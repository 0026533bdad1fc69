"""What a person's file says about one image, whichever tool saved it."""

import codecs
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sam3_triton.workflows.label.things import Corners
from sam3_triton.workflows.shapes import Size, coco_mask

SLACK = 0.999  # pixels by which a number changes when a tool makes it whole
_ELLIPSE_CORNERS = 180


class Drawn(NamedTuple):
    label: str
    box: Corners | None = None
    mask: str | None = None  # COCO's `counts`
    traced: bool = False  # the mask is from a polygon, whose edge depends on who fills it


@dataclass(frozen=True, eq=False)
class Sheet:
    name: str  # of the image, as the file has it
    read: Callable[[Size], list[Drawn]]  # given the image's true size. It raises what is wrong
    line: str  # a sheet replaces the earlier one of its line. Those of other lines are merged
    labels: Sequence[str] | None = None  # the classes that the person had. None for all of a run's
    only_used: bool = False  # the file lists none, so those are the ones that it uses anywhere
    upload: str = ""  # the same for images whose labels were given to the tool together
    slack: float = SLACK
    masks_only: bool = False  # so an object with an empty mask was never shown
    derives_boxes: bool = False  # where there is a mask, the box is the tool's work
    fills_holes: bool = False  # as Datumaro, and so CVAT, does when it makes polygons of a mask
    confirmed: bool = False  # a person has looked at it, even if they changed nothing
    saved: float = 0  # when the tool says that it was, in seconds since 1970
    from_browser: bool = False  # which was given the file itself to show
    # These four are known where the file is made from one of ours.
    settings: str = ""  # their digest
    image: int | str = 0  # its id in COCO, unless a tool has numbered them anew
    picture: str = ""  # see `Entry.picture`
    was_corrected: bool | None = None


def text_of(data: bytes) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode(
        "utf-16" if is_wide else "utf-8-sig", "replace" if is_wide else "surrogateescape"
    )


def seconds(date: object) -> float:
    """Of an ISO date, which is in UTC unless it says otherwise. 0 for anything else."""
    try:
        time = datetime.fromisoformat(str(date))
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    except ValueError:
        return 0


def check_size(stated: Size | None, size: Size) -> None:
    if stated not in (None, size):
        assert stated
        turned = " (does the tool ignore its EXIF rotation?)" * (stated[::-1] == size)
        raise ValueError(
            f"it is {stated[0]} x {stated[1]} there, but the image is {size[0]} x {size[1]}{turned}"
        )


def corners(x: float, y: float, w: float, h: float) -> Corners:
    if not all(map(math.isfinite, (x, y, w, h))):
        raise ValueError("a box must be 4 finite numbers")
    return min(x, x + w), min(y, y + h), max(x, x + w), max(y, y + h)


def polygons(label: str, outlines: Iterable[ArrayLike], size: Size) -> Drawn:
    flat = [np.ravel(np.asarray(outline, float)).tolist() for outline in outlines]
    return Drawn(label, None, coco_mask(flat, size), traced=True)


def rectangle(label: str, box: Corners, degrees: float, about: ArrayLike, size: Size) -> Drawn:
    """Turned clockwise. Only a polygon can hold one that is not upright."""
    if not degrees % 360:
        return Drawn(label, box)
    left, top, right, bottom = box
    points = [(left, top), (right, top), (right, bottom), (left, bottom)]
    return polygons(label, [_turned(points, degrees, about)], size)


def ellipse(label: str, centre: ArrayLike, radii: ArrayLike, degrees: float, size: Size) -> Drawn:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
    points = np.c_[np.cos(angles), np.sin(angles)] * np.asarray(radii) + np.asarray(centre)
    return polygons(label, [_turned(points, degrees, centre)], size)


def _turned(points: ArrayLike, degrees: float, about: ArrayLike) -> ArrayLike:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.subtract(points, about) @ np.array([[cos, sin], [-sin, cos]]) + np.asarray(about)
