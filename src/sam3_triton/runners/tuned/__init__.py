"""The stage modules on a GPU: our kernels, in CUDA graphs.

Every batch size is captured at the start, and boxes and clicks are padded to their limit, so no
request meets a new shape. The full-resolution parts run one item at a time: they fill the GPU
anyway, and their memory then does not grow with the batch.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from sam3_triton import kernels
from sam3_triton.contract import (
    CLICK_DECODER,
    CLICK_NECK,
    DECODER,
    GEOMETRY,
    MEMORY_ATTENTION,
    MEMORY_ENCODER,
    TEXT,
    TRACK_DECODER,
    VISION,
)
from sam3_triton.deployment import Deployment
from sam3_triton.errors import SetupError
from sam3_triton.network import ops
from sam3_triton.runners.base import Runner, current_device
from sam3_triton.runners.cuda_graphs import GraphPool
from sam3_triton.runners.pytorch import load_modules
from sam3_triton.runners.tuned import clicks, detector, tracker
from sam3_triton.runners.tuned.stage import Stage, Tensors

log = logging.getLogger(__name__)

_KINDS: dict[str, type[Stage]] = {
    VISION: detector.VisionGraphs,
    TEXT: detector.TextGraphs,
    GEOMETRY: detector.GeometryGraphs,
    DECODER: detector.DecoderGraphs,
    CLICK_NECK: clicks.ClickNeckGraphs,
    CLICK_DECODER: clicks.ClickDecoderGraphs,
    MEMORY_ATTENTION: tracker.MemoryAttentionGraphs,
    TRACK_DECODER: tracker.TrackDecoderGraphs,
    MEMORY_ENCODER: tracker.MemoryEncoderGraphs,
}


class TunedRunner(Runner):
    only_queues = paints_apart = True
    most_phrases = detector.SHORT_BATCHES[0]

    def __init__(self, deployment: Deployment, stages: Sequence[str]) -> None:
        self.device = current_device(deployment.device)
        modules: dict[str, Any] = load_modules(deployment, stages, self.device)
        generation = kernels.generation(self.device) if kernels.available() else 0
        if deployment.fp8:
            if not generation:
                raise SetupError("fp8 needs compiled kernels")
            from sam3_triton.kernels import fp8

            if VISION in modules:
                fp8.quantise(modules[VISION].backbone)
        try:
            self._stages = _capture(modules, deployment, self.device, generation)
        except Exception as error:  # one kernel may not compile for a GPU that we have not tried
            if not generation or deployment.fp8 or isinstance(error, torch.OutOfMemoryError):
                raise
            log.warning(kernels.PLAIN, f"a kernel failed ({kernels.describe(error)})")
            self._stages = _capture(modules, deployment, self.device, 0)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def run(
        self, stage: str, inputs: Tensors, outputs: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        graphed = self._stages[stage]
        with graphed.pool.turn():
            return graphed.run(inputs, outputs)

    @torch.no_grad()
    def paint(self, pyramid: Tensors, sketches: Sequence[Sequence[Tensor]]) -> Tensor:
        graphed = cast(detector.DecoderGraphs, self._stages[DECODER])
        with graphed.pool.turn():
            return graphed.paint(pyramid, sketches)


def _capture(
    modules: Mapping[str, Any], deployment: Deployment, device: torch.device, generation: int
) -> dict[str, Stage]:
    """With the kernels for that generation of GPU, or with none for 0."""
    stand_ins: ops.Replacements = {}
    if generation:
        from sam3_triton.kernels.stand_ins import for_generation

        stand_ins = for_generation(generation)
    stages: dict[str, Stage] = {}
    for stage, module in modules.items():
        kind = _KINDS.get(stage, Stage)
        host = stages.get(kind.guest_of)
        pool = host.pool if host else GraphPool(device, urgent=stage != VISION)
        # cuDNN would otherwise round the inputs of FP32 convolutions to TF32.
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with torch.no_grad(), exact, ops.replaced(stand_ins):
            stages[stage] = kind(stage, module, deployment, device, generation, pool)
    return stages
