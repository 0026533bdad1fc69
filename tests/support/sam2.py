"""SAM 2.1's tracker, whose tensors have the names and shapes of SAM 3's, and a photograph."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from sam3_triton import demo
from support.scenes import shared

NAME = "facebook/sam2.1-hiera-tiny"
ENCODER = "vision_encoder."
PHOTOGRAPH = "coffee.jpg"


def download():
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(NAME, allow_patterns=["config.json", "model.safetensors"]))
    except OSError:
        pytest.skip(f"{NAME} cannot be downloaded")


def find():
    """The folder of the weights, and the photograph."""
    photograph = shared("images", "photos", PHOTOGRAPH)
    return download(), photograph


def reference(folder, size):
    from transformers import Sam2VideoConfig, Sam2VideoModel

    config = Sam2VideoConfig.from_pretrained(folder)
    config.image_size = config.prompt_encoder_config.image_size = size
    config.vision_config.backbone_feature_sizes = [[size // step] * 2 for step in (4, 8, 16)]
    config.memory_attention_rope_feat_sizes = [size // 16] * 2
    model = Sam2VideoModel(config)
    stored = load_file(folder / "model.safetensors")
    model.load_state_dict({name: stored[name] for name in model.state_dict()})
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
