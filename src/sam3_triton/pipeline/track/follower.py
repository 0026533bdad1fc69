"""The tracker's stages, for any number of objects on one frame."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sam3_triton.contract import (
    CLICKED,
    FOLLOWED,
    MEMORY_ATTENTION,
    MEMORY_ENCODER,
    NO_POINT,
    SEEDED,
    TRACK_DECODER,
)
from sam3_triton.hints import Hints
from sam3_triton.pipeline.prompting import chunks
from sam3_triton.pipeline.select import point_tensors
from sam3_triton.pipeline.track.memories import Past, past_tensors
from sam3_triton.runners.base import Runner, upload
from sam3_triton.tracker_rules import TrackerRules

_NO_OBJECT = -1024.0  # the logit of every pixel of an object that is out of view


class Seen(NamedTuple):
    """A row for each object."""

    logits: Tensor  # [objects, side, side], in FP32
    quality: Tensor  # the predicted IoU
    presence: Tensor  # a logit
    pointers: Tensor  # [objects, width]
    sums: Tensor  # of all the above, to tell whether they are finite

    @classmethod
    def join(cls, parts: Iterable["Seen"]) -> "Seen":
        return cls(*(torch.cat(x) if x[1:] else x[0] for x in zip(*parts, strict=True)))


class Follower:
    def __init__(
        self,
        runner: Runner,
        rules: TrackerRules,
        features: dict[str, Tensor],
        size: tuple[int, int],
        batch: int,
    ) -> None:
        """`features` are the click neck's, of a frame of this width and height."""
        self._runner, self._rules, self._size, self._batch = runner, rules, size, batch
        self._detail = {name: features[name] for name in ("click_feat_0", "click_feat_1")}
        self.device = features["click_feat_2"].device
        self._coarse = {"click_feat_2": features["click_feat_2"]}

    def follow(self, pasts: Sequence[Past], corrections: Sequence[Hints], frame: int) -> list[Seen]:
        parts = []
        for some, hints in zip(
            chunks(pasts, self._batch), chunks(corrections, self._batch), strict=True
        ):
            recalled = self._runner.run(
                MEMORY_ATTENTION, self._coarse | past_tensors(some, frame, self._rules)
            )
            parts.append(self._decode(FOLLOWED, hints, features=recalled["track_features"]))
        return parts

    def click(self, objects: Sequence[Hints]) -> list[Seen]:
        return [self._decode(CLICKED, some) for some in chunks(objects, self._batch)]

    def seed(self, logits: Tensor) -> list[Seen]:
        """Such a mask stands as it is. The decoder only gives its pointer."""
        return [
            self._decode(SEEDED, [()] * len(some), seeds=some > 0)._replace(logits=some)
            for some in (logits.split(self._batch) if len(logits) else ())
        ]

    def memorise(self, logits: Tensor, prompted: Sequence[bool]) -> list[Tensor]:
        memories: list[Tensor] = []
        for rows in chunks(range(len(prompted)), self._batch):
            some = slice(rows[0], rows[-1] + 1)
            inputs = {"masks": logits[some], "prompted": torch.tensor(prompted[some])}
            memories += own_rows(self._runner.run(MEMORY_ENCODER, self._coarse | inputs)["memory"])
        return memories

    def _decode(
        self,
        kind: int,
        objects: Sequence[Hints],
        features: Tensor | None = None,
        seeds: Tensor | None = None,
    ) -> Seen:
        count, points = len(objects), point_tensors(objects, *self._size)
        lengths = (points["point_labels"] >= 0).sum(1).tolist()
        points["point_labels"][torch.tensor(lengths) == 0, 0] = NO_POINT
        sides = self._detail["click_feat_0"].shape[2:]
        inputs = {
            "track_features": self._coarse["click_feat_2"].expand(count, -1, -1, -1)
            if features is None
            else features,
            "track_kinds": torch.full((count,), kind),
            "seed_masks": torch.tensor(False).expand(count, *sides) if seeds is None else seeds,
        }
        out = self._runner.run(TRACK_DECODER, self._detail | points | inputs)
        guessing = [
            kind == SEEDED or self._rules.takes_a_guess(n, kind == CLICKED) for n in lengths
        ]
        return _chosen(out, upload(torch.tensor(guessing), out["click_scores"].device))


def own_rows(batch: Tensor) -> list[Tensor]:
    """Copies: a view would keep its whole batch alive."""
    return [*torch.unbind_copy(batch)]  # type: ignore[func-returns-value, misc]


def _chosen(out: dict[str, Tensor], guessing: Tensor) -> Seen:
    """The best guess; or the first mask, whose pointer stays even where it is too unstable to."""
    rows, guess = (
        torch.arange(len(guessing), device=guessing.device),
        out["click_scores"][:, 1:].argmax(1) + 1,
    )
    place = guess * (guessing | (out["stability_margin"][:, 0] < 0))
    logits, presence = out["click_masks"][rows, place].float(), out["object_logits"][:, 0]
    quality, pointers = (
        out["click_scores"][rows, place],
        out["object_pointers"][rows, guess * guessing],
    )
    sums = logits.sum((1, 2)) + pointers.sum(1) + quality + presence
    return Seen(
        torch.where(presence[:, None, None] > 0, logits, _NO_OBJECT),
        quality,
        presence,
        pointers,
        sums,
    )
