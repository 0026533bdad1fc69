"""Pre-processing, post-processing and drawing, for scripts that call the stages themselves.

Each is a thin wrapper of what the server runs, so the answers are the same.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from sam3_triton import Detections, InvalidInput, Prompt, demo, images, selection
from sam3_triton.contract import ModelSpec
from sam3_triton.draw import draw
from sam3_triton.pipeline import prompting
from sam3_triton.pipeline.mask_rle import encode_masks
from sam3_triton.pipeline.phrases import WITHOUT_TEXT
from sam3_triton.pipeline.preprocess import to_model_input
from sam3_triton.pipeline.tokenizer import Tokenizer

__all__ = [
    "draw",
    "find_tokenizer",
    "load_image",
    "merge",
    "postprocess",
    "preprocess_boxes",
    "preprocess_image",
    "preprocess_text",
]

load_image = images.load


def find_tokenizer(checkpoint: str) -> Path:
    """From `demo`, a checkpoint or export folder, or the Hub. No weights are fetched."""
    if checkpoint in ("demo", "random"):
        return demo.CHECKPOINT / "tokenizer.json"
    if Path(checkpoint).is_dir():
        return Path(checkpoint, "tokenizer.json")
    if "/" not in checkpoint:  # a server gives only the name of its folder
        raise InvalidInput(f"name the folder with the tokenizer of {checkpoint} as --checkpoint")
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(checkpoint, "tokenizer.json"))


def preprocess_image(image: Image.Image, spec: ModelSpec) -> dict[str, Tensor]:
    """The input of `vision-encoder`."""
    return {"images": to_model_input(image, spec.image_size)}


def preprocess_text(prompt: Prompt, tokenizer: Tokenizer) -> dict[str, Tensor]:
    """The inputs of `text-encoder`."""
    input_ids, attention_mask = tokenizer.encode([prompt.text or WITHOUT_TEXT])
    return {"input_ids": input_ids, "attention_mask": attention_mask}


def preprocess_boxes(prompt: Prompt, image: Image.Image) -> dict[str, Tensor]:
    """The box inputs of `geometry-encoder`, which runs for a prompt without boxes too."""
    boxes = [box.clipped(*image.size) for box in prompt.boxes]
    return prompting.box_tensors([boxes], *image.size)


def postprocess(
    decoded: Mapping[str, Tensor],
    prompt: Prompt,
    image: Image.Image,
    conf: float = 0.5,
    group_similar: bool = False,
) -> Detections:
    """The objects in `decoder`'s outputs for one prompt, with a mask for every query."""
    width, height = image.size
    logits, presence, corners = (
        decoded[name][0].float().numpy()
        for name in ("pred_logits", "presence_logits", "pred_boxes")
    )
    scores = selection.score(logits, presence)
    boxes = corners.clip(0, 1) * np.array([width, height, width, height], np.float32)
    kept = selection.choose(prompt, scores, boxes, conf, group_similar)
    return Detections(
        width,
        height,
        boxes=boxes[kept],
        scores=scores[kept],
        prompt_indexes=np.zeros(len(kept), np.int32),
        prompt_labels=[prompt.label],
        best_scores=scores.max(keepdims=True),
        rles=encode_masks(decoded["pred_masks"][0, kept], height, width) if len(kept) else [],
    )


def merge(answers: list[Detections]) -> Detections:
    """One prompt's answer after another, as one answer, best first."""
    return Detections.merge(answers)
