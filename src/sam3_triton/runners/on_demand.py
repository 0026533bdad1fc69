"""Stages that are loaded when they are first called, so that other tasks do not pay for them."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence

from torch import Tensor

from sam3_triton.runners.base import Runner


class OnDemand(Runner):
    def __init__(self, usual: Runner, rare: Collection[str], load: Callable[[], Runner]) -> None:
        self.device, self.only_queues = usual.device, usual.only_queues
        self.most_phrases, self.paints_apart = usual.most_phrases, usual.paints_apart
        self._usual, self._rare, self._load = usual, rare, load
        self._loaded: Runner | None = None
        self._loading = threading.Lock()

    def run(
        self, stage: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        if stage not in self._rare:
            return self._usual.run(stage, inputs, outputs)
        with self._loading:
            self._loaded = self._loaded or self._load()
        return self._loaded.run(stage, inputs, outputs)

    def paint(self, pyramid: Mapping[str, Tensor], sketches: Sequence[Sequence[Tensor]]) -> Tensor:
        return self._usual.paint(pyramid, sketches)
