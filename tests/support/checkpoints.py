"""The demo model as others save it. Meta's layout follows the list, and not the product's table."""

import shutil
from functools import cache

import numpy as np
import torch
from safetensors.torch import load_file

from sam3_triton import Point, demo
from sam3_triton.local import load
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.network.config import tensor_name
from support.scenes import ROOT, SCENE

CLICK = Point(200, 200)


@cache
def metas_tensors(version="3"):
    """By name: the shape, and the name in transformers' layout, if the stages read it."""
    found = {}
    for line in (ROOT / "tests/network/metas_tensors.txt").read_text().splitlines():
        if line.startswith("#") or version not in line.split()[0].split(","):
            continue
        _, layers, name, shape, ours = line.split()
        numbers = range(int(layers[2:]) + 1) if layers.startswith("0-") else layers.split(",")
        for n in map(str, numbers):
            target = None if ours == "-" else ours.replace("#", n)
            found[name.replace("#", n)] = tuple(map(int, shape.split("x"))), target
    return found


def tensors_of(checkpoint):
    files = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint.open(checkpoint)
    return {tensor_name(k): x for file in files.weight_files for k, x in load_file(file).items()}


def demo_as_metas(version="3"):
    ours, metas = tensors_of("demo"), {}
    for name, (_, target) in metas_tensors(version).items():
        if target is None:
            metas[name] = torch.zeros(1)
        elif target.replace("?", "q") not in ours:  # a layer that the demo lacks
            continue
        elif "?" in target:
            metas[name] = torch.cat([ours[target.replace("?", x)] for x in "qkv"])
        elif name.endswith("pos_embed"):
            metas[name] = torch.cat([torch.full_like(ours[target][:, :1], 9), ours[target]], 1)
        elif ".point_embeddings." in name:
            metas[name] = ours[target][int(name.split(".")[-2])][None].clone()
        else:
            metas[name] = ours[target].clone()
    return metas


def image_model(metas, without=("sam2_convs",)):
    """The state of the model that Meta's trainer trains."""
    own = (x for x in metas if x.startswith("detector.") and not any(y in x for y in without))
    return {name.removeprefix("detector."): metas[name] for name in own}


def as_trainer(state):
    moments = {0: {"step": torch.tensor(5.0), "exp_avg": torch.ones(9)}}
    return {
        "model": state,
        "optimizer": {"state": moments, "param_groups": [{"lr": 1e-4, "betas": (0.9, 0.999)}]},
        "epoch": 3,
        "loss": {},
        "steps": {"train": 5, "val": 1},
        "best_meter_values": {"coco_eval_bbox_AP": np.float64(0.4), "all": np.ones(3)},
    }


def beside_demo(folder, content, name="checkpoint.pt", save=torch.save):
    """The demo has sizes and words of its own, so the file needs those two beside it."""
    folder.mkdir(exist_ok=True)
    for small in ("config.json", "tokenizer.json"):
        shutil.copyfile(demo.CHECKPOINT / small, folder / small)
    save(content, folder / name)
    return folder / name


def opened(checkpoint):
    return load(str(checkpoint), device="cpu", gate=False)


def assert_detects_alike(model, wanted, **options):
    found, right = (x.segment(SCENE, "circle", conf=0.1, **options) for x in (model, wanted))
    assert len(right) and found.rles == right.rles
    np.testing.assert_array_equal(found.scores, right.scores)
    np.testing.assert_array_equal(found.boxes, right.boxes)


def probe(tensor):
    """A number for each row, to which every value contributes."""
    rows = tensor.float().reshape(len(tensor), -1)
    return rows @ torch.linspace(1, 2, rows.shape[1])
