"""Which object is meant: clicks on it and beside it, its box, and their command-line syntax."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real

from sam3_triton.contract import MAX_CLICKS
from sam3_triton.errors import InvalidInput, InvalidPrompt
from sam3_triton.prompts import Box, read_marks, set_pixels


@dataclass(frozen=True)
class Point:
    """A click, in pixels of the upright image. A negative one says "not here".

    >>> print(Point(40, 50, positive=False))
    neg:40,50
    """

    x: float
    y: float
    positive: bool = True

    def __post_init__(self) -> None:
        set_pixels(self, "xy", "click")

    def __str__(self) -> str:
        return f"{'' if self.positive else 'neg:'}{self.x:.7g},{self.y:.7g}"


Hint = Point | Box
Hints = tuple[Hint, ...]  # of one object, with its box first
Objects = Hint | Iterable[Hint] | Iterable[Iterable[Hint]]


def as_objects(given: Objects) -> tuple[Hints, ...]:
    """Checked as far as they can be without the image. Bare hints are all about one object."""
    objects = as_corrections(given)
    for number, hints in enumerate(objects, 1):
        check_positive(number, hints)
    return objects


def as_corrections(given: Objects) -> tuple[Hints, ...]:
    """`as_objects` for objects that are known already, so that negative clicks will do."""
    items = _listed(given)
    if not items:
        raise InvalidInput("0 objects given; give at least 1 click or box")
    bare = [isinstance(item, Hint | Real) for item in items]
    if any(bare) and not all(bare):
        raise InvalidInput(
            "the hints are partly in lists and partly not; give each object a list of its own"
        )
    groups = [items] if all(bare) else map(_listed, items)
    return tuple(_checked(group, number) for number, group in enumerate(groups, 1))


def _listed(given: object) -> list[object]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _checked(hints: Sequence[object], number: int) -> Hints:
    for hint in hints:
        if not isinstance(hint, Hint):
            raise _fault(number, f"has {hint!r:.60}; a hint is a Point(x, y) or a Box(x, y, w, h)")
    boxes = [hint for hint in hints if isinstance(hint, Box)]
    clicks = [hint for hint in hints if isinstance(hint, Point)]
    check_click_count(number, len(clicks))
    if len(boxes) > 1:
        raise _fault(number, f"has {len(boxes)} boxes; an object has 1, so make each an object")
    if boxes and not boxes[0].positive:
        raise _fault(number, f"has the negative box {boxes[0]}; take away with negative clicks")
    if not hints:
        check_positive(number, ())
    for click in clicks:
        if not (math.isfinite(click.x) and math.isfinite(click.y)):
            raise _fault(number, f"has the click {click}, which is not finite")
        if 0 <= click.x <= 1 and 0 <= click.y <= 1 and (click.x % 1 or click.y % 1):
            raise _fault(number, f"has the click {click}: clicks are in pixels, not fractions")
    return (*boxes, *clicks)


def check_positive(number: int, hints: Hints) -> None:
    if not any(hint.positive for hint in hints):
        has = "only negative clicks" if hints else "no hint"
        raise _fault(number, f"has {has}; give it a box or at least 1 positive click")


def check_click_count(number: int, count: int) -> None:
    if count > MAX_CLICKS:
        raise _fault(number, f"has {count} clicks; the limit is {MAX_CLICKS}")


def within(objects: Iterable[Hints], width: int, height: int) -> list[Hints]:
    """With their boxes clipped. Raises for a hint that misses the image."""

    def inside(hint: Hint, number: int) -> Hint:
        if isinstance(hint, Box):
            try:
                return hint.clipped(width, height)
            except InvalidInput as error:
                raise InvalidPrompt(f"object {number}: {error}", number) from None
        if not (0 <= hint.x < width and 0 <= hint.y < height):
            raise _fault(number, f"has the click {hint}, outside the image ({width} x {height})")
        return hint

    return [tuple(inside(x, number) for x in hints) for number, hints in enumerate(objects, 1)]


def _fault(number: int, cause: str) -> InvalidPrompt:
    return InvalidPrompt(f"object {number} {cause}", number)


def parse_objects(texts: Iterable[str]) -> tuple[Hints, ...]:
    """From `--object` values.

    >>> [len(hints) for hints in parse_objects(["88,93 neg:40,50", "10,20,80,60"])]
    [2, 1]
    """
    objects: list[list[Hint]] = []
    for number, text in enumerate(texts, 1):
        objects.append([])
        for piece, values, positive in read_marks(text):
            if len(values) not in (2, 4):
                raise _fault(
                    number,
                    f"has {piece[:80]!r}; write x,y for a click, neg:x,y for one outside it and "
                    "x,y,w,h for its box, in pixels and with spaces between them",
                )
            kind: Callable[..., Hint] = Point if len(values) == 2 else Box
            objects[-1].append(kind(*values, positive))
    return as_objects(objects)
