"""SAM 2.1's tracker, whose tensors have the names and shapes of SAM 3's, and a photograph.

For a machine with no network, `python -m support.sam2 FOLDER` writes both in 52 MB, and
SAM3_TEST_SAM2 names that folder. It has the tracker in FP16, and the image encoder, whose features
both sides of a comparison share, in 8 bits.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sam3_triton import demo
from support.scenes import shared

NAME = "facebook/sam2.1-hiera-tiny"
ENCODER, SCALE = "vision_encoder.", ".row_scale"
PHOTOGRAPH = "coffee.jpg"


def download():
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(NAME, allow_patterns=["config.json", "model.safetensors"]))
    except OSError:
        pytest.skip(f"{NAME} cannot be downloaded")


def find():
    """The folder of the weights, and the photograph."""
    if packed := os.environ.get("SAM3_TEST_SAM2"):
        return Path(packed), Path(packed, PHOTOGRAPH)
    photograph = shared("images", "photos", PHOTOGRAPH)
    return download(), photograph


def pack(folder):
    (source, photograph), packed = find(), {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if name.startswith(ENCODER) and tensor.ndim == 2:
            packed[name + SCALE] = scale = tensor.abs().amax(1, keepdim=True).clamp(min=1e-9) / 127
            packed[name] = (tensor / scale).round().to(torch.int8)
        else:
            packed[name] = tensor.half()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(packed, folder / "model.safetensors")
    for path in (source / "config.json", photograph):
        shutil.copyfile(path, folder / path.name)


def reference(folder, size):
    from transformers import Sam2VideoConfig, Sam2VideoModel

    config = Sam2VideoConfig.from_pretrained(folder)
    config.image_size = config.prompt_encoder_config.image_size = size
    config.vision_config.backbone_feature_sizes = [[size // step] * 2 for step in (4, 8, 16)]
    config.memory_attention_rope_feat_sizes = [size // 16] * 2
    model = Sam2VideoModel(config)
    stored = load_file(folder / "model.safetensors")
    model.load_state_dict({x: stored[x] * stored.get(x + SCALE, 1) for x in model.state_dict()})
    return model.eval()


def save_as_sam3(model, folder):
    """A checkpoint that has only the tracker."""
    tensors = {
        f"tracker_model.{name}": tensor.clone()
        for name, tensor in model.state_dict().items()
        if not name.startswith(ENCODER)
    }
    save_file(tensors, folder / "model.safetensors")
    vision = {"backbone_config": {"image_size": model.image_size, "patch_size": 16}}
    (folder / "config.json").write_text(json.dumps({"model_type": "sam3", "vision_config": vision}))
    shutil.copyfile(demo.CHECKPOINT / "tokenizer.json", folder / "tokenizer.json")


if __name__ == "__main__":
    pack(Path(sys.argv[1]))
