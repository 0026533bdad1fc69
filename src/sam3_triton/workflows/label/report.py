"""The page to review, whose cost does not grow with the run."""

import base64
import io
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from html import escape
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw

from sam3_triton import draw
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidImage
from sam3_triton.masks import rle
from sam3_triton.workflows.label.labelled import Labelled
from sam3_triton.workflows.label.sources import Page
from sam3_triton.workflows.label.summary import Summary, describe_conflict, describe_doubts
from sam3_triton.workflows.label.tally import STEPS, CloseCall, Tally, doubts
from sam3_triton.workflows.label.things import Thing

IMAGES = 48
_SIDE = 512  # of a thumbnail
_MASK_BYTES = 250_000  # painted on one thumbnail: some hundreds of ordinary masks
_LISTED = 200  # lines of each list; summary.json has them all
_MISSES = 3  # drawn on one thumbnail
_BAR = 4  # steps of the scores in one bar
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
svg { display: block; width: 15rem; height: 2.4rem; background: #8881 }
td:first-child { overflow-wrap: anywhere; min-width: 8rem }
.wide { overflow-x: auto; overflow-wrap: normal; margin-bottom: 1rem }
select { font: inherit; max-width: 100% }
figcaption span { display: block; opacity: .8 }
"""  # noqa: E501
_SCRIPT = """
const choice = document.querySelector("select");
choice.onchange = () => {
  for (const card of document.querySelectorAll("figure")) {
    const margin = JSON.parse(card.dataset.margins)[choice.value];
    card.hidden = choice.value !== "" && margin === undefined;
    card.style.order = margin ?? "";
  }
};
"""


def card(name: str, read: Callable[[], Page], labelled: Labelled) -> str:
    found, recipe, unsure = labelled.found, labelled.recipe, doubts(labelled)
    weakest = next((one.thing for one in unsure if one.is_kept), None)
    misses = _misses(unsure)
    painted = _affordable(found) if recipe.has_masks else set()
    try:
        row = labelled.things.index(weakest) if weakest else None
        data = base64.b64encode(_thumbnail(read(), found, painted, row, misses)).decode()
        picture = f'<img alt="{escape(name)}" src="data:image/jpeg;base64,{data}">'
    except InvalidImage as error:
        picture = f"<p>No picture: {escape(str(error))}</p>"

    def scored(thing: Thing) -> str:
        return f"{recipe.names[recipe.index_of[thing.kind]]} {thing.score:.3f}"

    notes = [f"Near miss: {', '.join(map(scored, misses))}"] if misses else []
    if weakest:
        notes.insert(0 if unsure[0].is_kept else 1, f"Lowest score: {scored(weakest)}")
    margins = {recipe.index_of[x.thing.kind]: round(1000 * x.margin) for x in reversed(unsure)}
    if len(found):
        notes.append(", ".join(f"{n} {label}" for label, n in Counter(found.labels).most_common()))
    elif labelled.answer and not misses:
        index = int(np.argmax(best := recipe.best_scores(labelled.answer)))
        notes.append(f"Best score: {recipe.names[index]} {best[index]:.3f}")
        margins.setdefault(index, 1000)
    if recipe.has_masks and len(painted) < len(found):
        notes.append(f"Masks drawn: the {len(painted)} least confident. --overlays draws all.")
    if labelled.corrected:
        notes.append("Corrected before a class was added")
    lines = "".join(f"<span>{escape(note)}</span>" for note in [*notes, *labelled.warnings])
    caption = f"<figcaption><b>{escape(name)}</b>{lines}</figcaption>"
    return f"<figure data-margins='{json.dumps(margins)}'>{picture}{caption}</figure>\n"


def page(summary: Summary, tally: Tally, unsure: list[str], empty: list[str]) -> bytes:
    """`unsure` and `empty` are cards."""
    options = "".join(
        f'<option value="{index}">{escape(name)}</option>'
        for index, name in enumerate(summary.objects)
    )
    pairs = [f"{' and '.join(x['classes'])}: {x['objects']:,}" for x in summary.claimed_twice]
    twice = sum(pair["objects"] for pair in summary.claimed_twice)
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Label review</title><style>{_STYLE}</style><h1>Label review</h1>",
        f"<p>Images: {summary.images:,}, of which corrected by hand: {summary.corrected:,}. ",
        f"Objects: {sum(summary.objects.values()):,}. Claimed by two classes: {twice:,}.<br>",
        "What nobody has corrected is model-labelled: check it before you train on it. ",
        "A white frame marks an image's weakest object, and a dashed one a near miss.</p>",
        _table(summary, tally),
        f'<label>Show <select><option value="">all classes</option>{options}</select></label>',
        _section("Closest to a threshold first", unsure, tally.open_images[0]),
        _section("Nothing found, closest to a match first", empty, tally.open_images[1]),
        _list("Pairs of classes that claim the same objects", pairs),
        _list("Exports in doubt", [x for one in summary.exports for x in describe_doubts(one)]),
        _list("Edits that disagree", list(map(describe_conflict, summary.conflicts))),
        _list("Edits that could not be used", [": ".join(x) for x in summary.unread_edits.items()]),
        _list("Skipped", [": ".join(x) for x in summary.skipped.items()]),
        f"<script>{_SCRIPT}</script></html>\n",
    ]
    return "\n".join(parts).encode(errors="replace")  # a file's name may not be Unicode


def _table(summary: Summary, tally: Tally) -> str:
    heads = ["Class", "Objects", "Images", "Near misses", "Threshold", "Scores, from 0 to 1"]
    heads += ["Fits your corrections"] * bool(summary.suggested_conf)
    rows = []
    for index, (name, count) in enumerate(summary.objects.items()):
        cells = [
            f'<i style="background:rgb{draw.colour(index)}"></i>{escape(name)}',
            *(f"{n:,}" for n in (count, summary.images_with[name], sum(tally.missed[index]))),
            ", ".join(f"{conf:g}" for conf in tally.thresholds(index)),
            _histogram(tally, index),
        ]
        if fit := summary.suggested_conf.get(name):
            mistakes = f"mistakes: {fit['mistakes']:,}, now {fit['mistakes_now']:,}"
            cells.append(f"{fit['conf']:g} (images: {fit['images']:,}; {mistakes})")
        cells += [""] * (len(heads) - len(cells))
        rows.append(f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>\n")
    head = "".join(f"<th>{text}</th>" for text in heads)
    return f'<div class="wide"><table><tr>{head}</tr>\n{"".join(rows)}</table></div>'


def _histogram(tally: Tally, index: int) -> str:
    """Objects in colour, on grey near misses. Heights are roots, or few would show."""
    kept, missed = (np.reshape(x[index][1:], (-1, _BAR)).sum(1) for x in (tally.kept, tally.missed))
    tallest, shapes = max((kept + missed).max(), 1), []
    for counts, ink in ((kept + missed, "#888"), (kept, f"rgb{draw.colour(index)}")):
        for bar in np.flatnonzero(counts).tolist():
            height, low = max(20 * (counts[bar] / tallest) ** 0.5, 1), bar * _BAR
            span = f"{low / STEPS:g} to {(low + _BAR) / STEPS:g}"
            note = f"{span}: {kept[bar]:,} kept, {missed[bar]:,} not"
            shapes.append(
                f'<rect x="{low}" y="{20 - height:.1f}" width="{_BAR - 0.4}" '
                f'height="{height:.1f}" fill="{ink}"><title>{note}</title></rect>'
            )
    for conf in tally.thresholds(index):
        shapes.append(f'<path d="M{conf * STEPS:g} 0v20" stroke="currentColor" stroke-width=".6"/>')
    frame = f'viewBox="0 0 {STEPS} 20" preserveAspectRatio="none"'
    return f'<svg role="img" aria-label="Scores and threshold" {frame}>{"".join(shapes)}</svg>'


def _list(title: str, lines: list[str]) -> str:
    return _section(title, [f"<li>{escape(x)}</li>" for x in lines[:_LISTED]], len(lines), "ul")


def _section(title: str, entries: list[str], total: int, tag: str = "div") -> str:
    if not entries:
        return ""
    count = f"{len(entries):,} of {total:,}" if len(entries) < total else f"{total:,}"
    layout = ' class="grid"' if tag == "div" else ""
    return f"<h2>{title} ({count})</h2><{tag}{layout}>\n{''.join(entries)}</{tag}>"


def _misses(unsure: Sequence[CloseCall]) -> list[Thing]:
    """Those that came at least half way to their threshold, or are why the image is shown."""
    close = (x.thing for x in unsure if not x.is_kept and (x.margin < 0.5 or x is unsure[0]))
    return list(close)[:_MISSES]


def _affordable(found: Detections) -> set[int]:
    """The rows whose masks are painted: the least confident, and always one."""
    rows = np.argsort(found.scores, kind="stable")
    spent = np.cumsum(np.array([len(counts) for counts in found.rles or ()], int)[rows])
    return {*rows[:1].tolist(), *rows[spent <= _MASK_BYTES].tolist()}


def _thumbnail(
    source: Page, found: Detections, painted: set[int], weakest: int | None, misses: list[Thing]
) -> bytes:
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
    picture = draw.draw(picture, small, highlight=weakest)
    for thing in misses:
        _dash(ImageDraw.Draw(picture), *(side * scale for side in thing.box))
    picture.save(data := io.BytesIO(), "JPEG", quality=85)
    return data.getvalue()


def _dash(pen: ImageDraw.ImageDraw, left: float, top: float, right: float, bottom: float) -> None:
    """White on black, so that it shows on any picture."""
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)])
    pen.line(corners.ravel().tolist(), "black", 3)
    for start, end in pairwise(corners):
        points = np.linspace(start, end, int(np.abs(end - start).max() // 12) * 2 + 2)
        for dash in points.reshape(-1, 4).tolist():
            pen.line(dash, "white", 3)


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
