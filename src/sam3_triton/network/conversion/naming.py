"""Telling a file's layout from its tensors' names, and taking off what wrappers have added."""

import re
from collections.abc import Collection, Iterable
from enum import Enum

from sam3_triton.network.config import tensor_name


class NameLayout(Enum):
    TRANSFORMERS = "transformers"
    META = "SAM 3"
    MULTIPLEX = "SAM 3.1"


# From DDP, torch.compile, activation checkpointing, PEFT, Lightning and the like.
_WRAPPERS = re.compile(r"^((module|base_model|model)\.)+|_orig_mod\.|_\w+_wrapped_module\.")
_DETECTOR = re.compile(r"^(detector|sam3_model)\.")
_TRACKER = re.compile(r"^(tracker|sam2_predictor|inst_interactive_predictor)\.(model\.)?")
_METAS = re.compile(
    r"(backbone|transformer|segmentation_head|dot_prod_scoring|tracker)\."
    r"|geometry_encoder\.(encode|norm|img_pre_norm)"
)
_TRACKERS_OWN = re.compile(
    r"prompt_encoder\.|memory_|mask_decoder\.(transformer|iou_|output_hyper|upscale|conv_s)"
    r"|tracker_model\.(detector_model|tracker_neck)\."
)
_MULTIPLEX = re.compile(r"backbone\.vision_backbone\.interactive_convs\.|tracker\.interactiv")

_NECK = r"backbone\.vision_backbone\."
_METAS_LEFTOVERS = (
    _NECK + r"trunk\.blocks\.\d+\.attn\.freqs_cis(_real|_imag)?$",  # computed from the sizes
    _NECK + r"(sam2_)?convs\.3\.",  # a pyramid level that the model drops
    r"backbone\.language_backbone\.encoder\.text_projection$",  # CLIP's pooled output
    r"geometry_encoder\.points_(direct|pool|pos_enc)_project\.",  # the detector takes no points
    r"segmentation_head\.pixel_decoder\.(conv_layers|norms)\.2\.",  # for the dropped level
    r"tracker\.no_mem_pos_enc$",
)
_LEFTOVERS = {
    NameLayout.TRANSFORMERS: (
        r"(vision_encoder\.neck|tracker_neck)\.fpn_layers\.3\.",
        r"text_encoder\.text_projection\.",
        r"text_encoder\.text_model\.embeddings\.position_ids$",
        r"mask_decoder\.pixel_decoder\.(conv_layers|norms)\.2\.",
        r"tracker_model\.no_memory_positional_encoding$",
    ),
    NameLayout.META: _METAS_LEFTOVERS,
    NameLayout.MULTIPLEX: (
        *_METAS_LEFTOVERS,
        # What only the multiplex video tracker reads.
        _NECK + r"propagation_convs\.",
        r"tracker\.(?!interactive_sam_)",
        r"tracker\.interactive_sam_prompt_encoder\.mask_downscaling\.",
        r"tracker\.interactive_sam_mask_decoder\.pred_obj_score_head\.",
    ),
}


def plain_name(key: str, tracker_alone: bool = False) -> str:
    """`tracker_alone` is for transformers' Sam3TrackerModel and Sam3TrackerVideoModel."""
    name = _WRAPPERS.sub("", key)
    if not tracker_alone:
        return tensor_name(_TRACKER.sub("tracker.", _DETECTOR.sub("", name)))
    name = tensor_name(name.removeprefix("tracker_model."))
    name = name.replace("vision_encoder.neck.", "tracker_neck.")
    shared = name.startswith(("vision_encoder.", "tracker_neck."))
    return name if shared else f"tracker_model.{name}"


def is_tracker_alone(keys: Iterable[str]) -> bool:
    return any(_TRACKERS_OWN.match(_WRAPPERS.sub("", key)) for key in keys)


def layout_of(names: Collection[str]) -> NameLayout:
    if any(map(_MULTIPLEX.match, names)):
        return NameLayout.MULTIPLEX
    return NameLayout.META if any(map(_METAS.match, names)) else NameLayout.TRANSFORMERS


def is_leftover(name: str, layout: NameLayout) -> bool:
    """Whether SAM 3 has this tensor, though none of our answers depends on it."""
    return any(re.match(pattern, name) for pattern in _LEFTOVERS[layout])
