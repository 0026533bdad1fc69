"""transformers' Sam3TrackerVideoModel as the reference for the tracker's stages."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sam3_triton.contract import (
    CLICKED,
    MEMORY_ATTENTION,
    MEMORY_ENCODER,
    PADDING_LABEL,
    SEEDED,
    STAGES,
    TRACK_DECODER,
)
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.network.weights import safetensors_source
from sam3_triton.runners.base import Runner
from sam3_triton.verify.click_reference import stability_margin, unguarded
from sam3_triton.verify.reference import Tensors, without_tf32

_UNUSED = ("no_memory_positional_encoding",)


def load_video_tracker(folder: Path, clicks: Any) -> Any:
    """The tracker in a checkpoint, on the vision encoder of its `load_tracker`."""
    from transformers import Sam3TrackerVideoConfig, Sam3TrackerVideoModel

    raw = json.loads((folder / "config.json").read_bytes()).get("tracker_config") or {}
    size = clicks.prompt_encoder.input_image_size
    parts = ("vision_config", "prompt_encoder_config", "mask_decoder_config")
    raw |= {name: getattr(clicks.config, name).to_dict() for name in parts} | {"image_size": size}
    model = Sam3TrackerVideoModel(Sam3TrackerVideoConfig(**raw), remove_vision_encoder=True)
    read = safetensors_source(Checkpoint.at(folder, size).weight_files)
    for name, tensor in model.state_dict().items():
        if name not in _UNUSED:
            tensor.copy_(read(f"tracker_model.{name}", tuple(tensor.shape)))
    model.vision_encoder = clicks.vision_encoder
    return model.to(clicks.device, clicks.dtype).eval()


class VideoRunner(Runner):
    """One object at a time, and without padding."""

    def __init__(self, model: Any) -> None:
        self._model, self.device = model, model.device

    @torch.no_grad()
    @without_tf32()
    def run(
        self, stage: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> Tensors:
        given = [inputs[name].to(self.device) for name in STAGES[stage].input_names]
        steps: dict[str, Any] = {
            MEMORY_ATTENTION: self._attend,
            TRACK_DECODER: self._decode,
            MEMORY_ENCODER: self._memorise,
        }
        return dict(zip(STAGES[stage].output_names, steps[stage](*given), strict=True))

    def _attend(
        self, image: Tensor, memories: Tensor, ages: Tensor, pointers: Tensor, pointer_ages: Tensor
    ) -> tuple[Tensor]:
        model, shape = self._model, (image.shape, image.device, image.dtype)
        places = _tokens(model.memory_encoder.position_encoding(*shape))
        moments = [
            (age, {"maskmem_features": memory[:, None], "maskmem_pos_enc": places})
            for memory, age in zip(memories[0], ages[0].tolist(), strict=True)
            if age != PADDING_LABEL
        ]
        values, positions = model._build_memory_attention_inputs(moments, self.device)
        real = pointer_ages[0] != PADDING_LABEL
        parts, times = model._process_object_pointers(
            pointer_ages[0, real].tolist(),
            list(pointers[0, real, None]),
            model.config.max_object_pointers_in_encoder,
            1,
            image.shape[1],
            self.device,
        )
        features = model.memory_attention(
            _tokens(image),
            torch.cat([*values, parts]),
            _tokens(model.vision_encoder.neck.position_encoding(*shape)),
            torch.cat([*positions, times]),
            len(parts),
        )
        return (features.squeeze(1).transpose(1, 2).reshape(image.shape),)

    def _decode(self, *given: Tensor) -> tuple[Tensor, ...]:
        model, (*detail, image, kind, points, labels, seed) = self._model, given
        decoder, real, calls = model.mask_decoder, labels[0] >= 0, []
        if kind == CLICKED:
            image = image + model.no_memory_embedding.view(1, -1, 1, 1)
        hints = {
            "input_points": points[None, :, real] * model.image_size,
            "input_labels": labels[None, :, real],
        }
        # The model gives only its choice, so its decoder is asked again for every mask.
        with decoder.register_forward_pre_hook(lambda *x: calls.append(x[2]), with_kwargs=True):
            if kind == SEEDED:
                model._use_mask_as_output(image, detail, seed[None].float())
            else:
                model._single_frame_forward(
                    image_embeddings=[*detail, image], **(hints if real.any() else {})
                )
        with unguarded(decoder):
            first, guesses = (decoder(**calls[0] | {"multimask_output": x}) for x in (False, True))
        masks, scores, said = (torch.cat([first[n], guesses[n]], 2)[0] for n in range(3))
        logits = first[3][0]
        pointers = torch.where(
            logits[..., None] > 0, model.object_pointer_proj(said), model.no_object_pointer
        )
        return masks, scores, stability_margin(decoder, masks), logits, pointers

    def _memorise(self, image: Tensor, masks: Tensor, prompted: Tensor) -> tuple[Tensor]:
        # As in Sam3VideoModel, an object counts as hidden where its mask is empty.
        model, made, presence = self._model, [], (masks > 0).any().float().view(1, 1)
        # The model rounds its result to BF16. It adds to the encoder's own in place before that.
        with model.memory_encoder.register_forward_hook(lambda *x: made.append(x[2][0])):
            model._encode_new_memory(_tokens(image), masks[None], presence, bool(prompted))
        return (_tokens(made[0]).transpose(0, 1),)


def _tokens(feature_map: Tensor) -> Tensor:
    return feature_map.flatten(2).permute(2, 0, 1)
