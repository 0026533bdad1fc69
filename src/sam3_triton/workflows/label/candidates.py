"""What the model saw of each phrase in one image, down to a score far below any threshold."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sam3_triton.detections import Detections
from sam3_triton.prompts import Prompt
from sam3_triton.selection import cap_warning
from sam3_triton.workflows.label.things import Corners
from sam3_triton.workflows.shapes import Size

FLOOR = 0.05


class Candidate(NamedTuple):
    score: float
    box: Corners
    mask: str  # COCO's `counts`
    area: int
    view: int = 0  # 0 is the whole picture, and the tiles follow


class Finds(NamedTuple):
    """Of one phrase."""

    floor: float  # every candidate above this score is here
    best: float
    candidates: list[Candidate]  # for each view, best first
    full: Sequence[int] = ()  # the views in which the model had no query to spare
    warnings: Sequence[str] = ()
    only_for: str = ""  # the digest of the settings that have filtered these already


@dataclass(frozen=True, eq=False)
class KeptAnswer:
    size: Size
    views: list[Size]
    finds: dict[str, Finds]  # by phrase
    turned: bool = False  # a JPEG that is not stored upright

    @classmethod
    def of(
        cls, size: Size, asked: dict[str, Prompt], views: Sequence[Detections], most: int | None
    ) -> "KeptAnswer":
        """`most` is the request's `max_detections`."""
        rows: list[list[Candidate]] = [[] for _ in asked]
        for view, found in enumerate(views):
            columns = (found.scores.tolist(), found.boxes.tolist(), found.rles or ())
            for index, area, score, box, mask in zip(
                found.prompt_indexes.tolist(), found.areas.tolist(), *columns, strict=True
            ):
                rows[index].append(Candidate(score, tuple(box), mask, area, view))
        cut = float(views[0].scores.min()) if len(views[0]) == most else 0.0
        others = dict.fromkeys(warning for found in views for warning in found.warnings)
        fulls: list[list[int]] = [[] for _ in asked]
        for view, found in enumerate(views):
            counts = np.bincount(found.prompt_indexes, minlength=len(asked))
            for index, prompt in enumerate(asked.values()) if found.warnings else ():
                if (warning := cap_warning(prompt, counts[index])) in found.warnings:
                    fulls[index].append(view)
                    others.pop(warning, None)
        best = np.max([found.best_scores for found in views], 0).tolist()
        finds = {
            phrase: Finds(max(single(prompt.conf or 0), cut), best[n], rows[n], fulls[n], [*others])
            for n, (phrase, prompt) in enumerate(asked.items())
        }
        return cls(size, [(found.width, found.height) for found in views], finds)

    def then(self, later: "KeptAnswer") -> "KeptAnswer":
        return replace(later, finds=self.finds | later.finds)

    def to_bytes(self) -> bytes:
        """A line of JSON, then a line for each mask. Part of the stored run's format."""
        phrases = {
            phrase: [floor, best, [[c.score, c.box, c.area, c.view] for c in candidates], *rest]
            for phrase, (floor, best, candidates, *rest) in self.finds.items()
        }
        header = {"size": self.size, "views": self.views, "turned": self.turned, "phrases": phrases}
        masks = (one.mask for finds in self.finds.values() for one in finds.candidates)
        return "\n".join([json.dumps(header, separators=(",", ":")), *masks]).encode()

    @classmethod
    def from_lines(cls, header: dict[str, Any], lines: Sequence[str]) -> "KeptAnswer":
        masks, finds = iter(lines), {}
        for phrase, (floor, best, rows, *rest) in header["phrases"].items():
            candidates = [Candidate(score, tuple(box), next(masks), *x) for score, box, *x in rows]
            finds[phrase] = Finds(floor, best, candidates, *rest)
        return cls(tuple(header["size"]), header["views"], finds, header["turned"])


def single(score: float) -> float:
    """Thresholds are compared as the model compares them, in single precision."""
    return float(np.float32(score))
