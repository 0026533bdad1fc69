"""Which queries become objects."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sam3_triton.detections import Detections, box_iou
from sam3_triton.masks.spans import Spans
from sam3_triton.prompts import Prompt

Floats = NDArray[np.float32]
_SAME_BOX_IOU = 0.9  # high, since a double does less harm than a lost object


def score(logits: Floats, presence_logits: Floats) -> Floats:
    # In float64, so that a very low score stays above a threshold of 0.
    ends = (np.exp(-np.logaddexp(0, -x.astype(float))) for x in (logits, presence_logits))
    return np.multiply(*ends).astype(np.float32)


def means_this_object(prompt: Prompt, group_similar: bool) -> bool:
    return not (prompt.text or prompt.exemplar or group_similar)


def separate(prompts: Sequence[Prompt], group_similar: bool) -> list[list[Prompt]]:
    """What the model is asked for each prompt. `rejoin` puts the answers together again.

    It takes a prompt's boxes for examples of one kind, and overlooks those that are of another.
    So where they mean "this object", each positive box is asked alone, with the negative ones.
    """

    return [_parts(prompt, group_similar) for prompt in prompts]


def _parts(prompt: Prompt, group_similar: bool) -> list[Prompt]:
    positive = [box for box in prompt.boxes if box.positive]
    if len(positive) < 2 or not means_this_object(prompt, group_similar):
        return [prompt]
    negative = [box for box in prompt.boxes if not box.positive]
    return [replace(prompt, boxes=[box, *negative]) for box in positive]


def rejoin(found: Detections, groups: Sequence[Sequence[Prompt]]) -> Detections:
    """From the answer to all of `separate`'s parts, the answer to the prompts themselves."""
    if len(found.prompt_labels) == len(groups):
        return found
    owners = np.repeat(np.arange(len(groups), dtype=np.int32), list(map(len, groups)))
    kept, warnings, semantic = np.ones(len(found), bool), list(found.warnings), []
    for owner, group in enumerate(groups):
        parts = np.flatnonzero(owners == owner)
        if found.semantic_rles is not None:
            masks = [Spans.from_rle(found.semantic_rles[part], found.height) for part in parts]
            semantic.append(Spans.union(masks).to_rle(found.height, found.width))
        if len(group) == 1:
            continue
        rows = np.flatnonzero(owners[found.prompt_indexes] == owner)
        doubles = np.tril(box_iou(found.boxes[rows], found.boxes[rows]) >= _SAME_BOX_IOU, -1)
        kept[rows] = ~doubles.any(1)
        for part, prompt in zip(parts, group, strict=True):
            if part not in found.prompt_indexes:
                warnings.append(f"nothing was found in the box {prompt.boxes[0]}")
    return replace(
        found,
        prompt_indexes=owners[found.prompt_indexes],
        prompt_labels=[group[0].label for group in groups],
        best_scores=np.maximum.reduceat(found.best_scores, np.unique(owners, return_index=True)[1]),
        semantic_rles=None if found.semantic_rles is None else semantic,
        warnings=warnings,
    )[kept]


def choose(
    prompt: Prompt, scores: Floats, boxes: Floats, threshold: float, group_similar: bool
) -> NDArray[np.intp]:
    """Indexes into one prompt's queries. `boxes` are xyxy, in pixels."""
    passing = np.flatnonzero(scores > np.float32(threshold))
    if not len(passing) or not means_this_object(prompt, group_similar):
        return passing
    examples = [(b.x, b.y, b.x + b.w, b.y + b.h) for b in prompt.boxes if b.positive]
    overlaps = box_iou(np.array(examples), boxes[passing])
    return np.unique(passing[overlaps.argmax(1)[overlaps.max(1) > 0]])


def cap_warning(prompt: Prompt, queries: int) -> str:
    return (
        f"{prompt.label!r} reached the cap of {queries} objects for one prompt, so some may be "
        "missing. Raise conf, or cut the image into tiles (--tile)."
    )
