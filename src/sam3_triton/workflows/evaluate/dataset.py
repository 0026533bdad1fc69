"""Images, classes and objects, whichever format they came in."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

Key = int | str  # an image's or a category's id
Size = tuple[int, int]  # width, height
ANY_SIZE = (32_768, 32_768)  # for polygons whose image's size nothing tells


@dataclass
class ScoredImage:
    name: str
    size: Size | None  # None until the image's file, or the other data set, tells
    file: Path | None = None


@dataclass(frozen=True, slots=True)
class Annotation:
    image: Key
    label: str
    box: list[float]  # x, y, w, h
    counts: str | None  # its mask, if it has one
    score: float = 1.0
    crowd: bool = False


@dataclass(frozen=True)
class Dataset:
    images: dict[Key, ScoredImage]
    labels: dict[Key, str]
    objects: Iterable[Annotation]  # read once, and late: a polygon's mask needs its image's size
    warnings: list[str] = field(default_factory=list)


def some(names: Iterable[str]) -> str:
    listed = list(dict.fromkeys(names))
    more = f" and {len(listed) - 5:,} more" if len(listed) > 5 else ""
    return ", ".join(map(repr, listed[:5])) + more or "none"
