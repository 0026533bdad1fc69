"""What a client keeps of its stream, so that another server can take it up with the same ids."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from sam3_triton.detections import Detections
from sam3_triton.prompts import Prompt, identity
from sam3_triton.request import BY_HAND, Seed, TrackRequest

_MOST_PICTURES = 8
_FADING = 0.98  # of a track's usual size, each frame
_WHOLE = 0.9  # of that size


class _Sighting(NamedTuple):
    frame: int
    image: Any
    time: float | None
    seed: Seed


class Ledger:
    """A hidden track is seeded from when it was last whole, not from the sliver that went last."""

    def __init__(self) -> None:
        self.prompts: tuple[Prompt, ...] = ()
        self.next_id = 1
        self._frames = 0
        self._in_view: dict[int, _Sighting] = {}
        self._whole: dict[int, _Sighting] = {}
        self._sizes: dict[int, float] = {}
        self._trials: dict[int, tuple[int, ...]] = {}

    def note(self, request: TrackRequest, found: Detections) -> None:
        assert found.live_ids is not None and found.trial_ids is not None
        self.prompts = self.with_prompts(request.prompts)
        assert found.trial_records is not None
        live, records = found.live_ids.tolist(), map(tuple, found.trial_records.tolist())
        self._trials = dict(zip(found.trial_ids.tolist(), records, strict=True))
        self.next_id = max(self.next_id, max(live, default=0) + 1)
        self._frames += 1
        self._in_view = {}
        areas = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(1).tolist()
        for seed, area in zip(seeds_of(found, self.prompts), areas, strict=True):
            self._in_view[seed.id] = sighting = _Sighting(
                self._frames, request.image, request.time, seed
            )
            self._sizes[seed.id] = max(area, self._sizes.get(seed.id, 0) * _FADING)
            if area >= _WHOLE * self._sizes[seed.id]:
                self._whole[seed.id] = sighting
        self._in_view.pop(0, None)
        self._sizes = {x: self._sizes[x] for x in live if x in self._sizes}
        whole = {x: self._whole[x] for x in live if x in self._whole}
        newest = sorted({x.frame for x in whole.values()})[-_MOST_PICTURES:]
        self._whole = {x: sighting for x, sighting in whole.items() if sighting.frame in newest}

    def with_prompts(self, more: tuple[Prompt, ...]) -> tuple[Prompt, ...]:
        return (
            tuple({identity(x): x for x in (*self.prompts, *more)}.values())
            if more
            else self.prompts
        )

    def replay(self, options: TrackRequest) -> Iterator[TrackRequest]:
        """The frames that give a new stream the tracks of this one."""
        sightings = sorted((self._whole | self._in_view).values(), key=lambda x: x.frame)
        for _, group in groupby(sightings, lambda x: x.frame):
            own = list(group)
            seeds = tuple(x.seed._replace(trial=self._trials.get(x.seed.id, ())) for x in own)
            yield replace(
                options, image=own[0].image, time=own[0].time, seeds=seeds, seeds_only=True
            )


def seeds_of(found: Detections, prompts: tuple[Prompt, ...]) -> Iterator[Seed]:
    """An object whose label is none of these prompts' counts as started by hand."""
    assert found.ids is not None and found.rles is not None
    labels = [prompt.label for prompt in prompts]
    same = labels == found.prompt_labels[: len(labels)]
    for number, mask, index, score in zip(
        found.ids.tolist(),
        found.rles,
        found.prompt_indexes.tolist(),
        found.scores.tolist(),
        strict=True,
    ):
        label = found.prompt_labels[index]
        if same:
            yield Seed(number, mask, index if index < len(labels) else BY_HAND, score)
        else:
            yield Seed(number, mask, labels.index(label) if label in labels else BY_HAND, score)
