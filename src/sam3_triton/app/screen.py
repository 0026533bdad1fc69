"""From the page's controls to what it shows. The model runs only for new prompts or clicks."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

import contourpy
import numpy as np

from sam3_triton import draw
from sam3_triton.app import edits, snippets
from sam3_triton.app.answers import LOWEST_CONF, Candidates, Shown, View
from sam3_triton.app.backend import NO_CLICKS, Service, sentence
from sam3_triton.app.downloads import DOWNLOADS
from sam3_triton.app.edits import Edit, Outline
from sam3_triton.app.pictures import Picture
from sam3_triton.contract import SELECT
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput, Sam3Error, ServerUnavailable
from sam3_triton.masks import rle
from sam3_triton.masks.spans import Spans
from sam3_triton.prompts import Box, Prompt, parse_phrases

NO_CALL = "# The call for what is on screen will be here."
_STAGE_NAMES = {"decode": "read image", "round_trip": "round trip"}
_MOST_NOTES = 5  # about prompts that found nothing
_MOST_CELLS = 1600  # along the picture's longer side: a screen shows no more


@dataclass(frozen=True)
class Controls:
    picture: str  # its token
    phrases: str = ""
    boxes: tuple[Box, ...] = ()
    conf: float | None = 0.5
    group_similar: bool = False
    view: View = "masks"
    edits: tuple[Edit, ...] = ()


@dataclass
class Screen:
    content: dict[str, Any]  # for the page's scripts
    python: str = NO_CALL
    curl: str = NO_CALL


def render(backend: Service, controls: Controls) -> Screen:
    try:
        screen = _render(backend, controls)
    except ServerUnavailable:
        screen = _saying(
            "warning",
            f"The server at {backend.url} is down, starting or busy. "
            "Your picture and prompts are kept, and will run as soon as it answers.",
        )
        screen.content["waiting"] = True
    except Sam3Error as error:
        screen = _saying("error", sentence(error))
    if "objects" not in screen.content and (picture := backend.pictures.get(controls.picture)):
        picture.shown = None
    screen.content["picture"] = controls.picture
    return screen


def _render(backend: Service, controls: Controls) -> Screen:
    if not controls.picture:
        return _saying("hint", "Add a picture first, or choose an example.")
    if (picture := backend.pictures.get(controls.picture)) is None:
        return Screen({"forgotten": True})
    phrases, boxes = parse_phrases(controls.phrases), controls.boxes
    prompts = tuple(
        Prompt(text, boxes) for text in phrases or [""] * any(b.positive for b in boxes)
    )
    messages = []
    if boxes and not prompts:
        text = "A negative box only rules things out. Type a phrase, or add a positive box."
        messages.append(_message("hint", text))
    applied, by_hand = controls.edits, tuple(edit for edit in controls.edits if edit.clicks)
    clicked = _select(backend, picture, by_hand) if by_hand else None
    if by_hand and clicked is None:
        applied, by_hand = tuple(edit for edit in applied if not edit.clicks), ()
        messages.append(_message("warning", NO_CLICKS))

    found, dropped, conf = None, [], controls.conf or 0.0
    if prompts:
        answer = _detect(backend, picture, prompts, controls)
        found = answer.at(conf, controls.group_similar)
        gone = edits.originals(applied, answer.candidates)
        if clicked is not None:
            gone |= edits.doubles(clicked, by_hand, found)
        outlines = Outline.all_of(found)
        dropped = [outline for outline in outlines if outline in gone]
        messages += _messages(answer, found, conf, {edit.label for edit in by_hand})
        found = found[np.array([outline not in gone for outline in outlines], bool)]
        removed = [edit for edit in applied if not edit.clicks]
        if count := len(edits.originals(removed, answer.candidates).intersection(dropped)):
            messages.append(_message("hint", f"{count} removed by hand: Undo or Clear to restore."))
    if clicked is not None:
        found, ids = edits.joined(found, clicked, by_hand)
    elif found is not None:
        ids = [""] * len(found)
    else:
        text = "Type what to find, click an object, or drag a box round one."
        return Screen({"messages": messages or [_message("hint", text)]})
    messages += [
        _message("warning", f"The clicks leave nothing of object {row + 1}. Undo, or add to it.")
        for row, own in enumerate(ids)
        if own and not found.boxes[row].any()
    ]

    picture.shown = Shown(found, controls.view)
    call = snippets.Snippet(
        picture.name, prompts, conf, controls.group_similar, by_hand, tuple(dropped)
    )
    return Screen(
        _content(picture, picture.shown, ids, len(prompts)) | {"messages": messages},
        snippets.python(call, backend.url),
        snippets.curl(call, backend.curl_url, bool(os.environ.get("SAM3_API_KEY"))),
    )


def _detect(
    backend: Service, picture: Picture, prompts: tuple[Prompt, ...], controls: Controls
) -> Candidates:
    if controls.conf is None or not LOWEST_CONF <= controls.conf <= 1:
        raise InvalidInput(f"the confidence must be a number from {LOWEST_CONF} to 1")
    backend.limits.check_box_count(1, len(controls.boxes))
    answer = picture.answer
    if answer is None or not answer.fits(prompts, controls.group_similar):
        answer = Candidates.ask(backend.client, picture.data, prompts, controls.group_similar)
        picture.answer, picture.outlines = answer, {}
    return answer


def _select(backend: Service, picture: Picture, by_hand: tuple[Edit, ...]) -> Detections | None:
    """One object for each edit, under its label. None if the server cannot select."""
    objects, selected = [edit.hints for edit in by_hand], picture.selected
    if selected is None or selected[0] != objects:
        if SELECT not in backend.client.info().tasks:
            return None
        selected = objects, backend.client.select(picture.data, objects)
        picture.selected, picture.outlines = selected, {}
    return replace(selected[1], prompt_labels=[edit.label for edit in by_hand])


def _message(kind: str, text: str) -> dict[str, str]:
    return {"kind": kind, "text": text}


def _saying(kind: str, text: str) -> Screen:
    return Screen({"messages": [_message(kind, text)]})


def _content(picture: Picture, shown: Shown, ids: list[str], asked: int) -> dict[str, Any]:
    """`ids` are those of the rows' edits. The first `asked` labels are the prompts'."""
    found, paths = shown.found, picture.outlines

    def path(counts: str) -> str:
        if counts not in paths:
            paths[counts] = svg_path(counts, found.height, found.width)
        return paths[counts]

    objects = [
        {
            "id": own or f"{hash(outline):x}",  # a choice outlasts the slider, not a run
            "prompt": prompt,
            "score": score,
            "box": outline.box,
            "area": rle.area(outline.mask),
            "mask": "" if own else outline.mask,  # for an edit to name its origin
            "outline": "" if shown.view == "boxes" else path(outline.mask),
        }
        for own, prompt, score, outline in zip(
            ids,
            found.prompt_indexes.tolist(),
            found.scores.tolist(),
            Outline.all_of(found),
            strict=True,
        )
    ]
    regions = shown.regions() if shown.view == "semantic" else []
    return {
        "view": shown.view,
        "prompts": [
            _legend(found, index) | {"asked": index < asked}
            for index in range(len(found.prompt_labels))
        ],
        "objects": objects,
        "regions": [svg_path(counts, found.height, found.width) for counts in regions],
        "timings": [(_STAGE_NAMES.get(name, name), ms) for name, ms in found.timings.items()],
        "downloads": {
            kind: download.file_name(picture)
            for kind, download in DOWNLOADS.items()
            if objects or kind != "cutouts"
        },
    }


def _legend(found: Detections, index: int) -> dict[str, Any]:
    red, green, blue = draw.colour(index)
    return {
        "label": found.prompt_labels[index],
        "count": int((found.prompt_indexes == index).sum()),
        "colour": f"rgb({red} {green} {blue})",
        "ink": "#111" if draw.is_light((red, green, blue)) else "#fff",
    }


def _messages(
    answer: Candidates, found: Detections, conf: float, clicked: set[str]
) -> list[dict[str, str]]:
    missing = [
        index
        for index, label in enumerate(found.prompt_labels)
        if index not in found.prompt_indexes and label not in clicked
    ]
    hints = [_nothing_found(answer.prompts[i], float(found.best_scores[i]), conf) for i in missing]
    if len(hints) > _MOST_NOTES:
        hints[_MOST_NOTES - 1 :] = [f"Nothing found for {len(hints) - _MOST_NOTES + 1} more."]
    if any(not box.positive for index in missing for box in answer.prompts[index].boxes):
        hints.insert(0, "A negative box rules out all that look like it, which may be everything.")
    return [
        *(_message("warning", text) for text in found.warnings),
        *(_message("hint", text) for text in hints),
    ]


def _nothing_found(prompt: Prompt, best: float, conf: float) -> str:
    if best > conf:
        return "Nothing found under the box. Draw it round one object, or turn on “Group similar”."
    if best > LOWEST_CONF:
        advice = "lower the confidence to see it"
    elif not all(box.positive for box in prompt.boxes):
        advice = "try without the negative boxes"
    else:
        advice = f"try {'other words' if prompt.text else 'another box'}"
    name = f"“{prompt.text}”" if prompt.text else "the boxes"
    # Rounded down, so that the score never looks as if it had passed.
    score = math.floor(best * 1000) / 1000
    return f"Nothing found for {name}. The best score is {score:.3f}: {advice}."


def svg_path(counts: str, height: int, width: int) -> str:
    """A mask in the picture's pixels, as a path that stays sharp at any window size.

    Holes are rings of their own: fill by the even-odd rule.
    """
    cell = math.ceil(max(height, width) / _MOST_CELLS)
    fine = Spans.from_rle(counts, height)
    mask = Spans.union([Spans(fine.x // cell, fine.top // cell, -(-fine.bottom // cell))])
    if (bounds := mask.bounds) is None:
        return ""
    pixels = np.pad(mask.painted(bounds), 1)
    paths = []
    for line in contourpy.contour_generator(z=pixels, line_type="Separate").lines(0.5):
        ring = (np.asarray(line) + bounds[:2] - 0.5) * cell
        steps = np.diff(ring, axis=0)
        corners = ring[:-1][(steps != np.roll(steps, 1, axis=0)).any(1)]
        paths.append("M" + " ".join(f"{value:g}" for value in corners.ravel().tolist()) + "Z")
    return "".join(paths)
