"""The config.json of a converted checkpoint. What its sources leave open is as in SAM 3."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from sam3_triton.network.config import Config
from sam3_triton.network.conversion.contents import Contents
from sam3_triton.network.conversion.naming import NameLayout
from sam3_triton.network.sources import TRACKERS

_METAS_EPSILON = 1e-5  # of the ViT's norms, where transformers has 1e-6


def raw_config(stack: Sequence[Contents]) -> dict[str, Any]:
    raw: dict[str, Any] = {"model_type": "sam3_video", "detector_config": {"model_type": "sam3"}}
    for contents in stack:
        own = copy.deepcopy(contents.source.config or {})
        if own.get("model_type") in TRACKERS:
            _part(raw, "detector_config")["vision_config"] = own.get("vision_config")
            raw["tracker_config"] = own
        else:
            raw |= {"detector_config": own} if own.get("model_type") == "sam3" else own
        if contents.layout is not NameLayout.TRANSFORMERS and contents.source.adapter is None:
            _as_metas(raw, contents)
        if any("iou_prediction_head." in name for name in contents.tensors):
            _as_its_clicks(raw, contents)
    raw.pop("has_masks", None)
    return raw


def _as_metas(raw: dict[str, Any], contents: Contents) -> None:
    vision = _part(raw, "detector_config", "vision_config")
    vision.pop("scale_factors", None)  # SAM 3.1 has only the three levels that are used
    backbone = _part(vision, "backbone_config")
    backbone.setdefault("layer_norm_eps", _METAS_EPSILON)
    # Only the rotary tables tell that a model was trained at another size.
    known = Config.parse(raw).backbone
    for block in known.global_attn_indexes:
        name = f"backbone.vision_backbone.trunk.blocks.{block}.attn.freqs_cis"
        table = contents.tensors.get(name, contents.tensors.get(f"{name}_real"))
        if table is not None and table.ndim > 1 and len(table) not in (0, known.grid**2):
            backbone["image_size"] = math.isqrt(len(table)) * known.patch_size


def _as_its_clicks(raw: dict[str, Any], contents: Contents) -> None:
    decoder = _part(raw, "tracker_config", "mask_decoder_config")
    if contents.layout is NameLayout.MULTIPLEX:
        decoder["iou_prediction_use_sigmoid"] = False
    elif contents.layout is NameLayout.META:
        decoder.pop("iou_prediction_use_sigmoid", None)


def _part(raw: dict[str, Any], *path: str) -> dict[str, Any]:
    for name in path:
        raw[name] = raw.get(name) or {}
        raw = raw[name]
    return raw
