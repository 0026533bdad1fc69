"""Encoding the likely masks straight after the decoder, before the host has seen the scores.

The host queues this while the GPU is still busy, which saves a few round trips. It only saves
time: the host still chooses the objects, and encodes any that were not foreseen.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sam3_triton.pipeline import mask_rle
from sam3_triton.runners.base import upload

MOST = 32


class EarlyMasks:
    def __init__(
        self,
        decoded: Mapping[str, Tensor],
        thresholds: Sequence[float],
        most: int | None,
        size: tuple[int, int],
        expected_bytes: int,
    ) -> None:
        from sam3_triton.kernels.run_lengths import Encoding

        logits, (width, height) = decoded["pred_masks"], size
        self._painted = logits.shape[1]
        scores = decoded["pred_logits"][:, : self._painted].sigmoid()
        scores = scores * decoded["presence_logits"].sigmoid()
        floor = upload(torch.tensor(thresholds)[:, None], logits.device)
        count = min(most or MOST, MOST, scores.numel())
        # In the answer's order, so that their text can go into the reply as it is.
        ranked = (scores * (scores > floor)).flatten().sort(descending=True, stable=True)
        best, places = ranked.values[:count], ranked.indices[:count]
        tables = mask_rle.tables(logits.shape[2:], height, width, logits.device)
        likely = logits.flatten(0, 1)[places]
        self._places = places.to("cpu", non_blocking=True)
        self._encoding = Encoding(likely, *tables, height, best > 0, expected_bytes)

    def texts(self) -> dict[tuple[int, int], memoryview]:
        """By prompt row and query rank."""
        texts = self._encoding.texts()  # first, since it waits for the GPU
        pairs = zip(self._places.tolist(), texts, strict=True)
        return {divmod(place, self._painted): counts for place, counts in pairs if counts}
