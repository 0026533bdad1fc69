"""The stages for clicks in CUDA graphs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sam3_triton.contract import (
    BACKBONE_FEATURES,
    DECODER,
    MAX_CLICKS,
    MAX_OBJECTS,
    PADDING_LABEL,
    STAGES,
)
from sam3_triton.runners.tuned.stage import Stage, Tensors, check, fill

_OBJECTS_AT_ONCE = 2  # each has a copy of the image at the masks' resolution


class ClickNeckGraphs(Stage):
    guest_of = DECODER

    def capture(self) -> None:
        self.tokens = self.zeros(1, self.spec.grid**2, self.spec.backbone_width)
        self.graph = self.pool.capture(lambda: self.module(self.tokens))

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        fill(self.tokens, inputs[BACKBONE_FEATURES])
        levels = (self.lasting(level).copy_(level) for level in self.graph())
        return dict(zip(STAGES[self.name].output_names, levels, strict=True))


class ClickDecoderGraphs(Stage):
    guest_of = DECODER

    def capture(self) -> None:
        self.most = _OBJECTS_AT_ONCE
        self.image = (self.feature_map(4, 8), self.feature_map(2, 4), self.feature_map())
        self.points = self.zeros(self.most, MAX_CLICKS + 2, 2, dtype=torch.float32)
        self.labels = self.zeros(self.most, MAX_CLICKS + 2, dtype=torch.int64)
        self.capture_batches(lambda n: self.module(*self.image, self.points[:n], self.labels[:n]))

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        count, points = inputs["point_labels"].shape
        check(count, 1, MAX_OBJECTS, "objects")
        check(points, 1, self.labels.shape[1], "points")
        for level, buffer in enumerate(self.image):
            fill(buffer, inputs[f"click_feat_{level}"])

        def decode(rows: slice, size: int) -> Sequence[Tensor]:
            fill(self.points.zero_()[:size, :points], inputs["points"][rows])
            fill(self.labels.fill_(PADDING_LABEL)[:size, :points], inputs["point_labels"][rows])
            return self.graphs[size]()

        return self.in_groups(count, decode)
