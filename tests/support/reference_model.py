"""transformers' Sam3Model as the independent reference for the stages."""

import json
import shutil

import torch
from safetensors.torch import save_file

from sam3_triton import demo
from sam3_triton.verify import reference
from sam3_triton.verify.distances import align
from sam3_triton.verify.reference import PYRAMID, reference_stages

__all__ = [
    "PYRAMID",
    "load_reference",
    "reference_stages",
    "sample_inputs",
    "save_other_checkpoint",
    "stage_errors",
]


def save_other_checkpoint(folder):
    """A small model that shares no size with the demo's, sharded, in the Hub's layout."""
    from transformers import Sam3Config, Sam3Model, Sam3TrackerConfig, Sam3TrackerModel

    head = {"hidden_size": 96, "num_attention_heads": 3, "intermediate_size": 80}
    backbone = {
        "hidden_size": 80,
        "intermediate_size": 112,
        "num_hidden_layers": 4,
        "num_attention_heads": 5,
        "image_size": 168,
        "window_size": 4,
        "global_attn_indexes": [1, 3],
        "pretrain_image_size": 70,
        "rope_parameters": {"rope_theta": 300.0, "rope_type": "axial"},
    }
    text = {
        "vocab_size": 600,
        "hidden_size": 40,
        "intermediate_size": 72,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "max_position_embeddings": 20,
        "bos_token_id": 574,
        "eos_token_id": 575,
    }
    config = Sam3Config(
        vision_config={"backbone_config": backbone, "fpn_hidden_size": 96},
        text_config=text,
        geometry_encoder_config=head | {"num_layers": 2, "roi_size": 5},
        detr_encoder_config=head | {"num_layers": 3},
        detr_decoder_config=head | {"num_layers": 3, "num_queries": 17},
        mask_decoder_config={"hidden_size": 96, "num_attention_heads": 6},
    )
    tracker = {
        "prompt_encoder_config": {"hidden_size": 96},
        "mask_decoder_config": {
            "hidden_size": 96,
            "mlp_dim": 56,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
            "attention_downsample_rate": 3,
            "iou_head_depth": 4,
            "iou_head_hidden_dim": 24,
            "dynamic_multimask_stability_delta": 0.2,
            "dynamic_multimask_stability_thresh": 0.9,
        },
    }
    torch.manual_seed(0)
    tensors = {f"detector_model.{name}": x for name, x in Sam3Model(config).state_dict().items()}
    clicks = Sam3TrackerModel(Sam3TrackerConfig(vision_config=config.vision_config, **tracker))
    for name, tensor in clicks.state_dict().items():
        if "backbone" not in name:
            tensors[f"tracker_model.{name}".replace("model.vision_encoder.neck", "neck")] = tensor
    # Unlike the usual start, no bias is zero and no layer is negligible, so every fault shows.
    for name, tensor in tensors.items():
        noise = torch.randn(tensor.shape)
        scaled = noise / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else tensor + noise / 10
        tensors[name] = noise if "reference_points" in name else scaled

    shards = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for shard in set(shards.values()):
        part = {name: tensor for name, tensor in tensors.items() if shards[name] == shard}
        save_file(part, folder / shard, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": shards}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    detector = json.loads(config.to_json_string())
    saved = detector["vision_config"]["backbone_config"]
    saved["rope_theta"] = saved.pop("rope_parameters")["rope_theta"]
    video = {"model_type": "sam3_video", "detector_config": detector, "tracker_config": tracker}
    (folder / "config.json").write_text(json.dumps(video))
    shutil.copyfile(demo.CHECKPOINT / "tokenizer.json", folder / "tokenizer.json")


def load_reference(checkpoint, device="cpu"):
    return reference.load_reference(checkpoint.folder, checkpoint.spec.image_size, device)


def sample_inputs(spec, device="cpu"):
    """Two images, and three prompts with 2, 0 and 3 boxes."""
    generator = torch.Generator().manual_seed(1)
    coarse = torch.rand(2, 3, 9, 9, generator=generator) * 2 - 1
    images = torch.nn.functional.interpolate(coarse, spec.image_size, mode="bilinear")
    boxes = torch.rand(3, 3, 4, generator=generator) * 0.5 + 0.1
    boxes[2, :2] = torch.tensor([[0.5, 0.5, 1.0, 1.0], [0.99, 0.01, 0.004, 0.02]])
    ids = torch.randint(0, 570, (3, spec.text_length), generator=generator)
    ids[:, 1] = 0  # a real token, not padding
    inputs = {
        "images": images + torch.randn(images.shape, generator=generator) / 10,
        "input_ids": ids,
        "attention_mask": (torch.arange(spec.text_length) < torch.tensor([[3], [99], [7]])).long(),
        "input_boxes": boxes,
        "input_boxes_labels": torch.tensor([[1, 0, -10], [-10, -10, -10], [0, 1, 1]]),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def stage_errors(got, wanted):
    """The relative error of each whole output, with queries paired up and padding left out."""
    assert got.keys() == wanted.keys()
    got, wanted = align(got, wanted)
    return {name: ((got[name] - x).norm() / x.norm()).item() for name, x in wanted.items()}
