"""An analysed frame on its way from the model to the files."""

from dataclasses import dataclass, field

import numpy as np

from sam3_triton.detections import Detections
from sam3_triton.draw.redact import Cover
from sam3_triton.images import Pixels
from sam3_triton.workflows.video.source import Frame

# Why a moment of a redacted video is doubtful.
LOST = "an object was lost"
EARLY = "an object was found late"
FAINT = "something scored just under the threshold"
UNTRACED = "an object was not followed back any further"


@dataclass(eq=False)
class Moment:
    frame: Frame
    kept_pixels: Pixels | None  # converted for the model, and dropped before a long wait
    found: Detections  # the tracks that are visible
    ids: list[int]  # [objects]
    live: set[int]  # every track that still exists
    trial: set[int] = field(default_factory=set)  # those that may yet prove false
    false: set[int] = field(default_factory=set)  # those that just did
    # The rest is for redaction.
    raw: Detections | None = None  # every detection, before any limit or rule
    cover: Cover = field(default_factory=Cover)
    doubts: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)

    @property
    def time(self) -> float:
        return float(self.frame.time)

    def pixels(self) -> Pixels:
        return self.frame.pixels() if self.kept_pixels is None else self.kept_pixels

    def keep(self, rows: list[int]) -> None:
        self.found, self.ids = self.found[np.array(rows, int)], [self.ids[row] for row in rows]
