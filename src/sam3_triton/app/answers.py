"""One run of the model at a low threshold, from which every higher one is answered."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from sam3_triton import selection
from sam3_triton.detections import Detections
from sam3_triton.masks.spans import Spans
from sam3_triton.prompts import Prompt
from sam3_triton.request import Segmenter

LOWEST_CONF = 0.05  # lower, and most of the 200 queries come back, each with a mask of noise

View = Literal["masks", "boxes", "semantic"]


@dataclass(frozen=True)
class Shown:
    found: Detections
    view: View

    def regions(self) -> list[str]:
        """Each prompt's objects as one mask, for the semantic view.

        Not the model's semantic masks, which heed neither the confidence nor `group_similar`.
        """
        height, width = self.found.height, self.found.width
        nothing = Spans(*np.zeros((3, 0), np.int64))
        masks = [[nothing] for _ in self.found.prompt_labels]
        for prompt, counts in zip(self.found.prompt_indexes, self.found.rles or (), strict=True):
            masks[prompt].append(Spans.from_rle(counts, height))
        return [Spans.union(own).to_rle(height, width) for own in masks]


@dataclass(frozen=True, eq=False)
class Candidates:
    prompts: tuple[Prompt, ...]
    groups: list[list[Prompt]]  # what was asked for each of them
    candidates: Detections

    @classmethod
    def ask(
        cls, segmenter: Segmenter, image: bytes, prompts: tuple[Prompt, ...], group_similar: bool
    ) -> "Candidates":
        groups = selection.separate(prompts, group_similar)
        parts = [part for group in groups for part in group]
        # Always with group_similar: which object a box means depends on the threshold.
        found = segmenter.segment(image, parts, conf=LOWEST_CONF, group_similar=True)
        return cls(prompts, groups, found)

    def fits(self, prompts: tuple[Prompt, ...], group_similar: bool) -> bool:
        return self.groups == selection.separate(prompts, group_similar)

    def at(self, conf: float, group_similar: bool) -> Detections:
        """What `segment` would return with these options."""
        found, kept = self.candidates, np.zeros(len(self.candidates), bool)
        parts = [part for group in self.groups for part in group]
        for index, part in enumerate(parts):
            own = np.flatnonzero(found.prompt_indexes == index)
            scores, boxes = found.scores[own], found.boxes[own]
            kept[own[selection.choose(part, scores, boxes, conf, group_similar)]] = True
        # A cap that only the low threshold reached is worth no warning.
        counts = np.bincount(found.prompt_indexes).tolist()  # at the cap, these are the cap
        thinned = set(found.prompt_indexes[found.scores <= np.float32(conf)].tolist())
        moot = {selection.cap_warning(parts[index], counts[index]) for index in thinned}
        warnings = [warning for warning in found.warnings if warning not in moot]
        return selection.rejoin(replace(found[kept], warnings=warnings), self.groups)
