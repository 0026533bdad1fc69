"""transformers' Sam3TrackerModel as the reference for the click stages."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sam3_triton.contract import BACKBONE_FEATURES, CLICK_NECK, PADDING_LABEL, STAGES, VISION
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.network.weights import safetensors_source
from sam3_triton.runners.base import Runner
from sam3_triton.verify.reference import Tensors, without_tf32

_UNUSED = (
    "vision_encoder.backbone.",
    "vision_encoder.neck.fpn_layers.3.",
    "prompt_encoder.mask_embed.",
    "mask_decoder.pred_obj_score_head.",
)


def load_tracker(folder: Path, detector: Any) -> Any:
    """The click model in a checkpoint, on the backbone of its `load_reference`."""
    from transformers import Sam3TrackerConfig, Sam3TrackerModel

    raw = json.loads((folder / "config.json").read_bytes()).get("tracker_config") or {}
    vision = detector.config.vision_config.to_dict()
    backbone = vision["backbone_config"]
    size, patch = backbone["image_size"], backbone["patch_size"]
    vision["backbone_config"] = backbone | {"num_hidden_layers": 0}
    vision["backbone_feature_sizes"] = [[size // patch * scale] * 2 for scale in (4, 2, 1)]
    prompts = (raw.get("prompt_encoder_config") or {}) | {"image_size": size, "patch_size": patch}
    model = Sam3TrackerModel(
        Sam3TrackerConfig(
            vision_config=vision,
            prompt_encoder_config=prompts,
            mask_decoder_config=raw.get("mask_decoder_config"),
        )
    )
    checkpoint = Checkpoint.at(folder, size)
    judge = model.mask_decoder.iou_prediction_head
    judge.sigmoid_output = checkpoint.config.clicks.iou_prediction_use_sigmoid
    read = safetensors_source(checkpoint.weight_files)
    for name, tensor in model.state_dict().items():
        if not name.startswith(_UNUSED):
            stored = f"tracker_model.{name}".replace("model.vision_encoder.neck", "neck")
            tensor.copy_(read(stored, tuple(tensor.shape)))
    model.vision_encoder.backbone = detector.vision_encoder.backbone
    return model.to(detector.device, detector.dtype).eval()


class TrackerRunner(Runner):
    """One image or object at a time, and without padding, which would change its masks."""

    def __init__(self, model: Any) -> None:
        self._model, self.device = model, model.device

    @torch.no_grad()
    @without_tf32()
    def run(
        self, stage: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> Tensors:
        model, given = self._model, [inputs[x].to(self.device) for x in STAGES[stage].input_names]
        if stage == VISION:
            return {BACKBONE_FEATURES: model.vision_encoder.backbone(*given).last_hidden_state}
        results = self._neck(*given) if stage == CLICK_NECK else self._decode(*given)
        return dict(zip(STAGES[stage].output_names, results, strict=True))

    def _neck(self, tokens: Tensor) -> tuple[Tensor, ...]:
        model = self._model
        grid = tokens.unflatten(1, model.prompt_encoder.image_embedding_size).permute(0, 3, 1, 2)
        fine, middle, coarse = model.vision_encoder.neck(grid)[0][:3]
        return model.mask_decoder.conv_s0(fine), model.mask_decoder.conv_s1(middle), coarse

    def _decode(self, *given: Tensor) -> tuple[Tensor, ...]:
        model, (*levels, points, labels) = self._model, given
        decoder, real = model.mask_decoder, labels[0] != PADDING_LABEL
        levels[-1] = levels[-1] + model.no_memory_embedding.view(1, -1, 1, 1)
        asked = {
            "image_embeddings": levels,
            "input_points": points[None, :, real] * model.prompt_encoder.input_image_size,
            "input_labels": labels[None, :, real],
        }
        with unguarded(decoder):
            parts = [model(**asked, multimask_output=guesses) for guesses in (False, True)]
        masks = torch.cat([part.pred_masks[0] for part in parts], 1)
        scores = torch.cat([part.iou_scores[0] for part in parts], 1)
        return masks, scores, stability_margin(decoder, masks)


@contextmanager
def unguarded(decoder: Any) -> Iterator[None]:
    """Else it would hide an unstable first mask."""
    before, decoder.dynamic_multimask_via_stability = decoder.dynamic_multimask_via_stability, False
    try:
        yield
    finally:
        decoder.dynamic_multimask_via_stability = before


def stability_margin(decoder: Any, masks: Tensor) -> Tensor:
    area = (masks[:, :1] > -decoder.dynamic_multimask_stability_delta).float().mean((2, 3))
    least = decoder.dynamic_multimask_stability_thresh * decoder.dynamic_multimask_via_stability
    margin: Tensor = (decoder._get_stability_scores(masks[:, :1]) - least) * area
    return margin
