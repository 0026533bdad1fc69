"""What the captured stages have in common."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sam3_triton.contract import DECODER, MAX_PROMPTS, STAGES, VISION
from sam3_triton.deployment import Deployment
from sam3_triton.errors import InvalidInput
from sam3_triton.network.weights import DTYPES
from sam3_triton.runners.base import upload
from sam3_triton.runners.cuda_graphs import GraphPool

Tensors = Mapping[str, Tensor]


class Stage:
    """A stage with no subclass of its own runs as its plain module."""

    guest_of = ""  # the stage whose graphs' memory it works in, if that one is in this process

    def __init__(
        self,
        stage: str,
        module: Any,
        deployment: Deployment,
        device: torch.device,
        generation: int,
        pool: GraphPool,
    ) -> None:
        self.name, self.generation, self.pool = stage, generation, pool
        self.module, self.spec, self.device = module, deployment.spec, device
        self.dtype = DTYPES[deployment.precisions[stage]]
        # The decoder's working memory grows with its batch, so --max-batch bounds that too.
        most = {VISION: deployment.max_batch, DECODER: min(2 * deployment.max_batch, MAX_PROMPTS)}
        self.most = most.get(stage, MAX_PROMPTS)
        self.capture()

    def capture(self) -> None:
        pass

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        results = self.module(**{name: upload(x, self.device) for name, x in inputs.items()})
        return dict(zip(STAGES[self.name].output_names, results, strict=True))

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

    def feature_map(self, scale: int = 1, narrowing: int = 1, rows: int = 1) -> Tensor:
        side = self.spec.grid * scale
        return self.zeros(rows, side, side, self.spec.width // narrowing).permute(0, 3, 1, 2)

    def lasting(self, like: Tensor) -> Tensor:
        """From the default stream's memory: each stream would hoard what the cache lets go."""
        layout = torch.channels_last if like.ndim == 4 else torch.contiguous_format
        with torch.cuda.stream(torch.cuda.default_stream(self.device)):
            tensor = torch.empty_like(like, memory_format=layout)
        tensor.record_stream(torch.cuda.current_stream(self.device))
        return tensor

    def capture_batches(self, function: Callable[[int], Any]) -> None:
        sizes = range(self.most, 0, -1)
        self.graphs = {size: self.pool.capture(partial(function, size)) for size in sizes}

    def in_groups(
        self, count: int, replay: Callable[[slice, int], Sequence[Tensor]]
    ) -> dict[str, Tensor]:
        """`replay` takes some of the rows and their number, and gives a graph's own outputs."""
        whole: list[Tensor] = []
        for start in range(0, count, self.most):
            rows = slice(start, start + self.most)
            parts = replay(rows, min(self.most, count - start))
            whole = whole or [_like(part, count) for part in parts]
            for tensor, part in zip(whole, parts, strict=True):
                tensor[rows] = part
        return dict(zip(STAGES[self.name].output_names, whole, strict=True))

    def count(self, batch: Tensor) -> int:
        check(len(batch), 1, self.most, "items in its batch")
        return len(batch)


def _like(part: Tensor, rows: int) -> Tensor:
    last = part.ndim == 4 and not part.is_contiguous()
    layout = torch.channels_last if last else torch.contiguous_format
    return torch.empty_like(part[:1].expand(rows, *part.shape[1:]), memory_format=layout)


def fill(buffer: Tensor, values: Tensor) -> None:
    # From pageable memory, the driver has taken its copy by the time that this returns.
    buffer.copy_(values, non_blocking=True)


def check(count: int, fewest: int, most: int, what: str) -> None:
    if not fewest <= count <= most:
        raise InvalidInput(f"the call has {count} {what}; the stage takes {fewest} to {most}")
