"""Our contract over the ONNX files that others publish, and over plans built from them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sam3_triton.contract import DECODER, LARGE, STAGES
from sam3_triton.deployment import Deployment
from sam3_triton.runners.base import Runner, Tensors
from sam3_triton.runners.buffers import check_outputs, in_slices


def adapt(runner: Runner, deployment: Deployment) -> Runner:
    if not deployment.published or isinstance(runner, PublishedRunner):
        return runner
    return PublishedRunner(runner)


class PublishedRunner(Runner):
    """Runs one image or prompt at a time.

    Those files want a copy of the image for each prompt, and a traced graph often works only at
    the batch size of its example, whatever its axes claim.
    """

    def __init__(self, runner: Runner) -> None:
        self.device, self._runner = runner.device, runner

    def run(
        self, stage: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> Tensors:
        types = {x.name: x.dtype for x in STAGES[stage].outputs if not x.ours_only}
        check_outputs(outputs or (), types)
        if stage == DECODER:
            return in_slices(lambda row: self._decode(row, outputs), stage, inputs, 1)
        found = in_slices(lambda row: self._runner.run(stage, row, outputs), stage, inputs, 1)
        return {
            name: tensor if types[name] == LARGE else tensor.to(getattr(torch, types[name]))
            for name, tensor in found.items()
        }

    def _decode(self, inputs: Tensors, outputs: Sequence[str] | None) -> Tensors:
        ranks = inputs.pop("mask_ranks", None)
        names = ["pred_boxes", "pred_logits", "presence_logits"]
        names += ["pred_masks"] * (outputs is None or "pred_masks" in outputs)
        found = self._runner.run(DECODER, inputs, names)
        order = torch.argsort(found["pred_logits"][0], descending=True, stable=True)
        result = {
            "pred_boxes": found["pred_boxes"][:, order].float(),
            "pred_logits": found["pred_logits"][:, order].float(),
            "presence_logits": found["presence_logits"].float(),
        }
        if "pred_masks" in names:
            chosen = order if ranks is None else order[ranks.to(order.device)]
            result["pred_masks"] = found["pred_masks"][:, chosen]
        return result
