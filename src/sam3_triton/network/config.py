"""The architecture's sizes, from a checkpoint's config.json.

Defaults are those of transformers' config classes, which leave them out when they save.
"""

from dataclasses import dataclass, fields
from typing import Any, TypeVar

from sam3_triton.errors import CheckpointError
from sam3_triton.tracker_rules import TrackerRules

T = TypeVar("T")
# One matrix in Meta's model. Releases of transformers that tie the two save it once.
TIED = (
    "tracker_model.shared_image_embedding.positional_embedding",
    "tracker_model.prompt_encoder.shared_embedding.positional_embedding",
)


@dataclass(frozen=True)
class BackboneConfig:
    hidden_size: int = 1024
    intermediate_size: int = 4736
    num_hidden_layers: int = 32
    num_attention_heads: int = 16
    image_size: int = 1008
    patch_size: int = 14
    pretrain_image_size: int = 336
    window_size: int = 24
    global_attn_indexes: tuple[int, ...] = (7, 15, 23, 31)
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-6
    rope_theta: float = 10000.0

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size


@dataclass(frozen=True)
class TextConfig:
    vocab_size: int = 49408
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 12
    num_attention_heads: int = 8
    max_position_embeddings: int = 77
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5


@dataclass(frozen=True)
class HeadConfig:
    """One of the transformers that follow the backbone."""

    hidden_size: int = 256
    intermediate_size: int = 2048
    num_layers: int = 6
    num_attention_heads: int = 8
    hidden_act: str = "relu"
    num_queries: int = 200  # the query decoder's
    roi_size: int = 7  # the geometry encoder's


@dataclass(frozen=True)
class ClickConfig:
    """The tracker's mask decoder."""

    mlp_dim: int = 2048
    num_hidden_layers: int = 2
    num_attention_heads: int = 8
    attention_downsample_rate: int = 2
    iou_head_depth: int = 3
    iou_head_hidden_dim: int = 256
    iou_prediction_use_sigmoid: bool = True  # Meta's name. SAM 3.1 has none
    dynamic_multimask_via_stability: bool = True
    dynamic_multimask_stability_delta: float = 0.05
    dynamic_multimask_stability_thresh: float = 0.98


@dataclass(frozen=True)
class MemoryConfig:
    """The rest of the tracker."""

    memory_attention_num_layers: int = 4
    memory_attention_num_attention_heads: int = 1
    memory_attention_downsample_rate: int = 1
    memory_attention_feed_forward_hidden_size: int = 2048
    memory_attention_feed_forward_hidden_act: str = "relu"
    rope_theta: float = 10000.0
    enable_temporal_pos_encoding_for_object_pointers: bool = True
    enable_occlusion_spatial_embedding: bool = True
    sigmoid_scale_for_mem_enc: float = 20.0
    sigmoid_bias_for_mem_enc: float = -10.0
    mask_downsampler_kernel_size: int = 3
    mask_downsampler_stride: int = 2
    mask_downsampler_padding: int = 1
    mask_downsampler_total_stride: int = 16
    memory_fuser_num_layers: int = 2
    memory_fuser_intermediate_dim: int = 1024
    memory_fuser_kernel_size: int = 7
    memory_fuser_hidden_act: str = "gelu"
    mask_input_channels: int = 16


_SAM3_TEXT = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "max_position_embeddings": 32,
    "hidden_act": "gelu",
}


@dataclass(frozen=True)
class Config:
    backbone: BackboneConfig
    width: int
    text: TextConfig
    geometry: HeadConfig
    fusion: HeadConfig
    queries: HeadConfig
    masks: HeadConfig
    clicks: ClickConfig
    memory: MemoryConfig
    tracker: TrackerRules
    has_masks: bool = True  # if not, the mask head is a blank, whose masks are empty

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> "Config":
        """Read a `Sam3Model` config, or the video model's, which holds one."""
        if raw.get("model_type") not in ("sam3", "sam3_video"):
            raise CheckpointError(
                f"config.json has model_type {raw.get('model_type')!r}, not 'sam3' or 'sam3_video'"
            )
        tracker, has_masks = raw.get("tracker_config") or {}, raw.get("has_masks", True)
        rules, raw = _fill(TrackerRules, raw | tracker), raw.get("detector_config") or raw
        memory = {"rope_theta": tracker.get("memory_attention_rope_theta")} | tracker
        for part in ("rope_parameters", "prompt_encoder_config"):
            memory |= tracker.get(part) or {}
        vision = raw.get("vision_config") or {}
        scales = vision.get("scale_factors") or [4, 2, 1, 0.5]
        if scales[:-1] != [4, 2, 1]:
            raise CheckpointError(f"config.json has scale_factors {scales}, not [4, 2, 1, 0.5]")
        backbone = vision.get("backbone_config") or {}
        return cls(
            backbone=_fill(BackboneConfig, backbone | (backbone.get("rope_parameters") or {})),
            width=vision.get("fpn_hidden_size", 256),
            text=_fill(TextConfig, raw.get("text_config") or _SAM3_TEXT),
            geometry=_fill(HeadConfig, {"num_layers": 3} | raw.get("geometry_encoder_config", {})),
            fusion=_fill(HeadConfig, raw.get("detr_encoder_config") or {}),
            queries=_fill(HeadConfig, raw.get("detr_decoder_config") or {}),
            masks=_fill(HeadConfig, raw.get("mask_decoder_config") or {}),
            clicks=_fill(ClickConfig, tracker.get("mask_decoder_config") or {}),
            memory=_fill(MemoryConfig, memory),
            tracker=rules,
            has_masks=has_masks,
        )


def tensor_name(key: str) -> str:
    """Without the Hub's prefix, or the one that transformers doubles in a model that it made."""
    return key.removeprefix("detector_model.").replace("tracker_model." * 2, "tracker_model.")


def _fill(kind: type[T], raw: dict[str, Any]) -> T:
    values = {}
    for field in fields(kind):  # type: ignore[arg-type]
        value = raw.get(field.name)
        if isinstance(value, list) and field.type is int:
            if len(set(value)) != 1:
                raise CheckpointError(f"config.json has {field.name} {value}; it must be square")
            value = value[0]
        if value is not None:
            values[field.name] = tuple(value) if isinstance(value, list) else value
    return kind(**values)
