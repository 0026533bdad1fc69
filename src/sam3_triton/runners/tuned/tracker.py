"""The tracker's stages in CUDA graphs. A few tracks fill the GPU, so more are run in groups."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sam3_triton.contract import (
    FOLLOWED,
    MAX_CLICKS,
    MAX_TRACKS,
    MEMORY_ATTENTION,
    MEMORY_WIDTH,
    NO_POINT,
    PADDING_LABEL,
)
from sam3_triton.runners.tuned.stage import Stage, Tensors, check, fill

_GROUP = 4


class MemoryAttentionGraphs(Stage):
    def capture(self) -> None:
        self.most, rules = _GROUP, self.spec.tracker
        self.image = self.feature_map()
        self.past = {
            "memories": self.zeros(self.most, rules.most_memories, self.spec.grid**2, MEMORY_WIDTH),
            "memory_ages": self.zeros(self.most, rules.most_memories, dtype=torch.int64),
            "pointers": self.zeros(
                self.most, rules.most_pointers, self.spec.width, dtype=torch.float32
            ),
            "pointer_ages": self.zeros(self.most, rules.most_pointers, dtype=torch.int64),
        }
        self.capture_batches(
            lambda n: self.module(self.image, *(x[:n] for x in self.past.values()))
        )

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        for name, buffer in self.past.items():
            check(inputs[name].shape[1], 1, buffer.shape[1], name)
        fill(self.image, inputs["click_feat_2"])

        def recall(rows: slice, size: int) -> Sequence[Tensor]:
            for name, buffer in self.past.items():
                given = inputs[name][rows]
                # Cleared, so that one stream's NaN cannot reach the next through its padding.
                buffer[:size, given.shape[1] :] = PADDING_LABEL if name.endswith("ages") else 0
                fill(buffer[:size, : given.shape[1]], given)
            return self.graphs[size]()

        return self.in_groups(_count(inputs["memories"]), recall)


class TrackDecoderGraphs(Stage):
    guest_of = MEMORY_ATTENTION

    def capture(self) -> None:
        self.most, side = _GROUP, self.spec.grid * 4
        self.image = (self.feature_map(4, 8), self.feature_map(2, 4))
        self.features = self.feature_map(rows=self.most)
        self.hints = {
            "track_kinds": self.zeros(self.most, dtype=torch.int64),
            "points": self.zeros(self.most, MAX_CLICKS + 2, 2, dtype=torch.float32),
            "point_labels": self.zeros(self.most, MAX_CLICKS + 2, dtype=torch.int64),
            "seed_masks": self.zeros(self.most, side, side, dtype=torch.bool),
        }
        self.capture_batches(
            lambda n: self.module(
                *self.image, self.features[:n], *(x[:n] for x in self.hints.values())
            )
        )
        self.prompted = self.graphs
        self.capture_batches(lambda n: self.module.follow(*self.image, self.features[:n]))

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        kinds, labels = inputs["track_kinds"], inputs["point_labels"]
        check(labels.shape[1], 1, MAX_CLICKS + 2, "points")
        for level, buffer in enumerate(self.image):
            fill(buffer, inputs[f"click_feat_{level}"])
        known = kinds.is_cpu and labels.is_cpu  # or looking would wait for the GPU
        unprompted = known and (kinds.tolist(), labels.tolist()) == (
            [FOLLOWED] * len(kinds),
            [[NO_POINT]] * len(kinds),
        )

        def decode(rows: slice, size: int) -> Sequence[Tensor]:
            fill(self.features[:size], inputs["track_features"][rows])
            if unprompted:
                return self.graphs[size]()
            self.hints["points"].zero_()
            self.hints["point_labels"].fill_(PADDING_LABEL)
            for name, buffer in self.hints.items():
                given = inputs[name][rows]
                fill(buffer[tuple(map(slice, given.shape))], given)
            return self.prompted[size]()

        return self.in_groups(_count(kinds), decode)


class MemoryEncoderGraphs(Stage):
    guest_of = MEMORY_ATTENTION

    def capture(self) -> None:
        self.most, side = _GROUP, self.spec.grid * 4
        self.image = self.feature_map()
        self.masks = self.zeros(self.most, side, side, dtype=torch.float32)
        self.prompted = self.zeros(self.most, dtype=torch.bool)
        self.capture_batches(lambda n: self.module(self.image, self.masks[:n], self.prompted[:n]))

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        fill(self.image, inputs["click_feat_2"])

        def encode(rows: slice, size: int) -> Sequence[Tensor]:
            fill(self.masks[:size], inputs["masks"][rows])
            fill(self.prompted[:size], inputs["prompted"][rows])
            return self.graphs[size]()

        return self.in_groups(_count(inputs["masks"]), encode)


def _count(batch: Tensor) -> int:
    check(len(batch), 1, MAX_TRACKS, "tracks")
    return len(batch)
