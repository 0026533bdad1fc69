"""What a track remembers: only what a later frame will read."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sam3_triton.contract import PADDING_LABEL
from sam3_triton.tracker_rules import TrackerRules


class Remembered(NamedTuple):
    frame: int
    memory: Tensor | None  # [tokens, memory width]; gone sooner than the pointer
    pointer: Tensor  # [width]
    anchor: bool  # a conditioning frame, which is read however old it is


Past = tuple[Remembered, ...]  # the oldest first


def remember(past: Past, moment: Remembered, rules: TrackerRules) -> Past:
    moments = (*past, moment)
    anchors = [x.frame for x in moments if x.anchor][-rules.anchors :]
    kept = []
    for x in moments:
        age = moment.frame + 1 - x.frame
        if x.frame in anchors:
            kept.append(x)
        elif age < max(rules.num_maskmem, rules.max_object_pointers_in_encoder):
            kept.append(
                Remembered(x.frame, x.memory if age < rules.num_maskmem else None, x.pointer, False)
            )
    return tuple(kept)


def past_tensors(pasts: Sequence[Past], frame: int, rules: TrackerRules) -> dict[str, Tensor]:
    """Memory attention's inputs. Each track has an anchor."""
    memories, pointers = [], []
    for past in pasts:
        aged = [(x, frame - x.frame) for x in past]
        memories.append(
            [
                (x.memory, 0 if x.anchor else age)
                for x, age in aged
                if x.memory is not None and (x.anchor or age < rules.num_maskmem)
            ]
        )
        most = rules.max_object_pointers_in_encoder
        pointers.append([(x.pointer, age) for x, age in aged if x.anchor or age < most])
    names = ("memories", "memory_ages", "pointers", "pointer_ages")
    return dict(zip(names, (*_padded(memories), *_padded(pointers)), strict=True))


def _padded(rows: list[list[tuple[Tensor, int]]]) -> tuple[Tensor, Tensor]:
    longest = max(map(len, rows))
    full = [row + [(row[0][0], PADDING_LABEL)] * (longest - len(row)) for row in rows]
    values = torch.stack([tensor for row in full for tensor, _ in row])
    return values.unflatten(0, (len(rows), -1)), torch.tensor(
        [[age for _, age in row] for row in full]
    )
