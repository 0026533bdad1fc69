"""The stage modules in plain PyTorch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sam3_triton.contract import BACKBONE_FEATURES, DECODER, STAGES
from sam3_triton.deployment import Deployment
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.network.stages import load_stages
from sam3_triton.runners.base import SKETCH, Runner, current_device

MASK_OUTPUTS = {"pred_masks", "semantic_seg"}


def load_modules(
    deployment: Deployment, stages: Sequence[str], device: torch.device
) -> dict[str, nn.Module]:
    checkpoint = Checkpoint.at(Path(deployment.weights), deployment.spec.image_size)
    return {
        stage: load_stages(checkpoint, [stage], device, deployment.precisions[stage])[stage]
        for stage in stages
    }


class TorchRunner(Runner):
    paints_apart = True

    def __init__(self, deployment: Deployment, stages: Sequence[str]) -> None:
        self.device = current_device(deployment.device)
        self._modules = load_modules(deployment, stages, self.device)

    @torch.no_grad()
    def run(
        self, stage: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        module = self._modules[stage]
        given = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        if stage == DECODER and outputs is not None and MASK_OUTPUTS.isdisjoint(outputs):
            names = ("fpn_feat_2", "fpn_pos_2", "prompt_features", "prompt_mask")
            masks = not set(SKETCH).isdisjoint(outputs)
            found = module.find(*(given[name] for name in names), masks=masks)  # type: ignore[operator]
            return {name: getattr(found, name) for name in outputs}
        if list(outputs or ()) == [BACKBONE_FEATURES]:
            return {BACKBONE_FEATURES: module.backbone(**given)}  # type: ignore[operator]
        if set(outputs or ()) - set(STAGES[stage].output_names):
            results = module(**given, all_outputs=True)
            return dict(zip(STAGES[stage].all_output_names, results, strict=True))
        return dict(zip(STAGES[stage].output_names, module(**given), strict=True))

    @torch.no_grad()
    def paint(self, pyramid: Mapping[str, Tensor], sketches: Sequence[Sequence[Tensor]]) -> Tensor:
        head: Any = self._modules[DECODER].masks
        skips = pyramid["fpn_feat_0"], pyramid["fpn_feat_1"]
        return torch.cat([head.paint(x[None], head.pixels(y, *skips))[0] for y, x in sketches])
