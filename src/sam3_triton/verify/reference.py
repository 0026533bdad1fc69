"""transformers' Sam3Model: the independent reference. The server never imports this."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sam3_triton.contract import DECODER, GEOMETRY, PADDING_LABEL, TEXT, VISION
from sam3_triton.errors import CheckpointError, SetupError, require_extra

Tensors = dict[str, Tensor]

PYRAMID = ("fpn_feat_0", "fpn_feat_1", "fpn_feat_2", "fpn_pos_2")
TOKENS = ("input_ids", "attention_mask")
BOXES = ("input_boxes", "input_boxes_labels")
ANSWERS = ("pred_masks", "pred_boxes", "pred_logits", "presence_logits", "semantic_seg")
_UNUSED = (
    "vision_encoder.neck.fpn_layers.3.",
    "text_encoder.text_projection.",
    "mask_decoder.pixel_decoder.conv_layers.2.",
    "mask_decoder.pixel_decoder.norms.2.",
)


class StageCall(NamedTuple):
    """One stage's inputs, and the outputs that it should give for them."""

    inputs: Tensors
    outputs: Tensors


def load_reference(
    folder: Path | str,
    size: int | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Any:
    """The `Sam3Model` in a checkpoint folder of either layout, at this input size."""
    require_extra("build", "The reference model", "transformers")
    try:
        from transformers import Sam3Config, Sam3Model
        from transformers.utils import logging
    except Exception as error:  # whatever one of its many imports raises
        raise SetupError(
            f"transformers does not load under {sys.executable} ({error.__cause__ or error}). "
            "Mend it, or set SAM3_REFERENCE_PYTHON to an interpreter where it does"
        ) from None

    logging.disable_progress_bar()
    raw = json.loads((Path(folder) / "config.json").read_bytes())
    config = Sam3Config.from_dict(raw.get("detector_config") or raw)
    if size is not None:
        config.image_size = size
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would list the weights that no answer depends on
    try:
        model, found = Sam3Model.from_pretrained(
            folder, config=config, dtype=dtype, output_loading_info=True
        )
    finally:
        logging.set_verbosity(verbosity)
    # transformers fills in what is missing at random, which would make it no reference at all.
    if missing := sorted(name for name in found["missing_keys"] if not name.startswith(_UNUSED)):
        raise CheckpointError(f"transformers finds no tensor {missing[0]} in {folder}")
    return model.to(device).eval()


@contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN's FP32 convolutions are by default no more exact than FP16."""
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before


@torch.no_grad()
@without_tf32()
def reference_stages(model: Any, inputs: Mapping[str, Tensor]) -> dict[str, StageCall]:
    """What each stage should give for these images, and for these prompts on the first image.

    Every image and every prompt is run alone, so that no answer can depend on its batch. The
    results lie on the device of `inputs`.
    """
    home = inputs["images"].device
    pyramids, answers = [], []
    for number, image in enumerate(inputs["images"].split(1)):
        vision = model.get_vision_features(image.to(model.device))
        levels = (*vision.fpn_hidden_states[:3], vision.fpn_position_encoding[2])
        pyramids.append({name: x.to(home) for name, x in zip(PYRAMID, levels, strict=True)})
        for prompt in prompt_rows(inputs) if number == 0 else ():
            answers.append({name: x.to(home) for name, x in _ask(model, vision, prompt).items()})
    return stage_calls(inputs, pyramids, answers)


def _ask(model: Any, vision: Any, prompt: Tensors) -> Tensors:
    prompt = {name: tensor.to(model.device) for name, tensor in prompt.items()}
    text = model.get_text_features(**{name: prompt[name] for name in TOKENS}, return_dict=True)
    seen = []
    with model.geometry_encoder.register_forward_hook(lambda *call: seen.append(call[2])):
        given = {name: prompt[name] for name in ("attention_mask", *BOXES)}
        out = model(vision_embeds=vision, text_embeds=text, **given)
    # transformers puts the summary token straight after the last real box; ours comes last.
    real = F.pad(prompt["input_boxes_labels"], (0, 1)) != PADDING_LABEL
    geometry = seen[0].last_hidden_state.clone()
    geometry[real] = seen[0].last_hidden_state[seen[0].attention_mask]
    return {name: out[name] for name in ANSWERS} | {
        "text_features": text.pooler_output,
        "text_mask": prompt["attention_mask"].bool(),
        "geometry_features": geometry,
        "geometry_mask": real,
    }


def prompt_rows(inputs: Mapping[str, Tensor]) -> Iterator[Tensors]:
    for row in range(len(inputs["input_ids"])):
        yield {name: inputs[name][row : row + 1] for name in (*TOKENS, *BOXES)}


def join_prompt(encoded: Mapping[str, Tensor]) -> Tensors:
    """The decoder's prompt, from the outputs of the text and geometry encoders."""
    return {
        f"prompt_{part}": torch.cat([encoded[f"text_{part}"], encoded[f"geometry_{part}"]], 1)
        for part in ("features", "mask")
    }


def stage_calls(
    inputs: Mapping[str, Tensor], pyramids: Sequence[Tensors], answers: Sequence[Tensors]
) -> dict[str, StageCall]:
    """One batched call of each stage, from each image's and each prompt's own results."""
    known = dict(inputs)
    for rows in (pyramids, answers):
        known |= {name: torch.cat([row[name] for row in rows]) for name in rows[0]}

    def pick(*names: str) -> Tensors:
        return {name: known[name] for name in names if name in known}

    coarsest = {name: pyramids[0][name] for name in PYRAMID[2:]}
    return {
        VISION: StageCall(pick("images"), pick(*PYRAMID)),
        TEXT: StageCall(pick(*TOKENS), pick("text_features", "text_mask")),
        GEOMETRY: StageCall(pick(*BOXES) | coarsest, pick("geometry_features", "geometry_mask")),
        DECODER: StageCall(pyramids[0] | join_prompt(known), pick(*ANSWERS)),
    }
