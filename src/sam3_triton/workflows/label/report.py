"""What a run reports: its numbers, and a page to review whose cost does not grow with the run."""

import base64
import bisect
import io
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from html import escape
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sam3_triton import draw
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidImage
from sam3_triton.masks import rle
from sam3_triton.workflows.label.sources import Page
from sam3_triton.workflows.label.store import Entry

IMAGES = 48
_SIDE = 512  # of a thumbnail
_MASK_BYTES = 250_000  # painted on one thumbnail: some hundreds of ordinary masks
_LISTED = 200  # skipped files; summary.json has them all
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { margin: 1.5rem auto; padding: 0 1rem; max-width: 110rem; overflow-wrap: anywhere }
table { border-collapse: collapse }
th, td { padding: .2rem 1.5rem .2rem 0; text-align: right; border-bottom: 1px solid #8884 }
th:first-child, td:first-child { text-align: left }
i { display: inline-block; width: .8em; height: .8em; margin-right: .5em; border-radius: 2px }
.grid { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)) }
figure { margin: 0; border: 1px solid #8884; border-radius: 6px; overflow: hidden }
img { display: block; width: 100%; aspect-ratio: 4 / 3; object-fit: contain; background: #8882 }
figcaption { padding: .5rem .7rem }
figcaption span { display: block; opacity: .8 }
"""  # noqa: E501


@dataclass
class Summary:
    output: Path
    settings: dict[str, Any]
    objects: dict[str, int]  # for each class
    images_with: dict[str, int]  # for each class, the images that have one
    images: int = 0  # in the output, those from earlier runs included
    empty: int = 0  # images with no objects
    resumed: int = 0  # images whose answer an earlier run had kept
    kept_without_source: int = 0  # images in the output whose file is gone: their copy serves
    left_out: int = 0  # labelled images that have no file to refer to, until it returns
    pruned: int = 0
    splits: dict[str, int] = field(default_factory=dict)  # YOLO's, and their images
    ignored: dict[str, str] = field(default_factory=dict)  # why the walk passed each over
    skipped: dict[str, str] = field(default_factory=dict)  # each file's reason
    warnings: Counter[str] = field(default_factory=Counter)  # how many images had each
    seconds: float = 0.0

    def add(self, found: Detections) -> None:
        self.images += 1
        self.empty += not len(found)
        self.warnings.update(list(dict.fromkeys(found.warnings)))
        for name, count in Counter(found.labels).items():
            self.objects[name] += count
            self.images_with[name] += 1

    def to_dict(self) -> dict[str, Any]:
        """What summary.json holds. It is the same whether or not the run was interrupted."""
        return {
            "version": 1,
            "images": self.images,
            "empty": self.empty,
            "kept_without_source": self.kept_without_source,
            "left_out": self.left_out,
            "splits": self.splits,
            "classes": {
                name: {"objects": count, "images": self.images_with[name]}
                for name, count in self.objects.items()
            },
            "skipped": self.skipped,
            "ignored": self.ignored,
            "warnings": dict(self.warnings),
            "settings": self.settings,
        }


class Shortlist:
    """The images with the lowest-scoring objects, and the empty ones that came closest."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._unsure: list[tuple[float, Entry]] = []
        self._empty: list[tuple[float, Entry]] = []

    def add(self, entry: Entry, found: Detections) -> None:
        if len(found):
            bisect.insort(self._unsure, (float(found.scores.min()), entry), key=itemgetter(0))
            del self._unsure[self._size :]
        else:
            bisect.insort(self._empty, (-float(found.best_scores.max()), entry), key=itemgetter(0))
            del self._empty[(self._size + 3) // 4 :]

    @property
    def unsure(self) -> list[Entry]:
        return [entry for _, entry in self._unsure]

    @property
    def empty(self) -> list[Entry]:
        return [entry for _, entry in self._empty]


def card(name: str, read: Callable[[], Page], found: Detections) -> str:
    painted = _affordable(found)
    try:
        data = base64.b64encode(_thumbnail(read(), found, painted)).decode()
        picture = f'<img alt="{escape(name)}" src="data:image/jpeg;base64,{data}">'
    except InvalidImage as error:
        picture = f"<p>No picture: {escape(str(error))}</p>"
    if len(found):
        row = int(found.scores.argmin())
        notes = [
            f"Lowest score: {found.labels[row]} {found.scores[row]:.3f}",
            ", ".join(f"{count} {label}" for label, count in Counter(found.labels).most_common()),
        ]
    else:
        index = int(found.best_scores.argmax())
        notes = [f"Best score: {found.prompt_labels[index]} {found.best_scores[index]:.3f}"]
    if len(painted) < len(found):
        notes.append(f"Masks drawn: the {len(painted)} least confident. --overlays draws all.")
    lines = "".join(f"<span>{escape(note)}</span>" for note in [*notes, *found.warnings])
    return f"<figure>{picture}<figcaption><b>{escape(name)}</b>{lines}</figcaption></figure>\n"


def page(summary: Summary, unsure: list[str], empty: list[str]) -> bytes:
    """`unsure` and `empty` are cards."""
    rows = "".join(
        f'<tr><td><i style="background:rgb{draw.colour(index)}"></i>{escape(name)}</td>'
        f"<td>{count:,}</td><td>{summary.images_with[name]:,}</td></tr>\n"
        for index, (name, count) in enumerate(summary.objects.items())
    )
    skipped = [f"{name}: {reason}" for name, reason in summary.skipped.items()]
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Label review</title><style>{_STYLE}</style><h1>Label review</h1>",
        f"<p>Images: {summary.images:,}. Objects: {sum(summary.objects.values()):,}. ",
        "These labels come from a model: check them before you train on them. ",
        "A white frame marks each image's lowest-scoring object.</p>",
        f"<table><tr><th>Class</th><th>Objects</th><th>Images</th></tr>\n{rows}</table>",
        _section("Least confident first", unsure, summary.images - summary.empty),
        _section("Nothing found, closest to a match first", empty, summary.empty),
        _section(
            "Skipped",
            [f"<li>{escape(line)}</li>" for line in skipped[:_LISTED]],
            len(skipped),
            "ul",
        ),
        "</html>\n",
    ]
    return "\n".join(parts).encode(errors="replace")  # a file's name may not be Unicode


def _section(title: str, entries: list[str], total: int, tag: str = "div") -> str:
    if not entries:
        return ""
    count = f"{len(entries):,} of {total:,}" if len(entries) < total else f"{total:,}"
    layout = ' class="grid"' if tag == "div" else ""
    return f"<h2>{title} ({count})</h2><{tag}{layout}>\n{''.join(entries)}</{tag}>"


def _affordable(found: Detections) -> set[int]:
    """The rows whose masks are painted: the least confident, and always one."""
    rows = np.argsort(found.scores, kind="stable")
    spent = np.cumsum(np.array([len(counts) for counts in found.rles or ()], int)[rows])
    return {*rows[:1].tolist(), *rows[spent <= _MASK_BYTES].tolist()}


def _thumbnail(source: Page, found: Detections, painted: set[int]) -> bytes:
    scale = min(_SIDE / max(found.width, found.height), 1)
    width, height = (max(round(side * scale), 1) for side in (found.width, found.height))
    small = replace(
        found,
        width=width,
        height=height,
        boxes=found.boxes * np.float32(scale),
        rles=list(_sampled(found, painted, width, height)),
    )
    picture = source.at_least(scale)
    picture = picture.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=1.5)
    weakest = int(found.scores.argmin()) if len(found) else None
    data = io.BytesIO()
    draw.draw(picture, small, highlight=weakest).save(data, "JPEG", quality=85)
    return data.getvalue()


def _sampled(found: Detections, painted: set[int], width: int, height: int) -> Iterator[str]:
    """The masks at a size no larger, by nearest neighbour, from their runs alone."""
    columns = ((np.arange(width) + 0.5) * found.width / width).astype(np.int64)
    rows = ((np.arange(height) + 0.5) * found.height / height).astype(np.int64)
    places = (columns[:, None] * found.height + rows).ravel()
    empty = rle.compress(np.array([len(places)]))
    for row, counts in enumerate(found.rles or ()):
        if row not in painted:
            yield empty
            continue
        flips = np.searchsorted(places, np.cumsum(rle.decompress(counts))[:-1])
        odd = np.bincount(flips, minlength=len(places))[: len(places)] & 1
        yield rle.from_changes(np.flatnonzero(odd), len(places))
