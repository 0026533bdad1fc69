"""Adapters that PEFT has written, against what PEFT merges them into."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import metas_tensors, opened, probe, tensors_of
from support.scenes import ROOT, SCENE

from sam3_triton import demo
from sam3_triton.errors import CheckpointError
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.network.config import tensor_name

ADAPTERS = ROOT / "tests/fixtures/adapters"
Q_PROJ = "base_model.model.vision_encoder.backbone.layers.1.attention.q_proj"


def merged_by_peft(kind):
    for key, rows in load_file(ADAPTERS / f"{kind}.merged").items():
        if kind == "tracker":
            yield key.replace("vision_encoder.neck", "tracker_neck"), rows
        elif kind != "metas":
            yield tensor_name(key), rows
        elif "?" in (name := metas_tensors()[f"detector.{key}"][1]):
            yield from zip((name.replace("?", x) for x in "qkv"), rows.chunk(3), strict=True)
        else:
            yield name, rows


@pytest.mark.parametrize("kind", ["lora", "dora", "tracker", "metas"])
def test_it_is_merged_as_peft_merges_it(kind):
    ours, demos = tensors_of(f"demo+{ADAPTERS / kind}"), tensors_of("demo")
    wanted = {name: x for name, x in merged_by_peft(kind) if name in ours}
    changed = {x for x in ours if not torch.equal(ours[x].float(), demos[x].float())}
    assert changed == wanted.keys() and changed
    for name, rows in wanted.items():
        torch.testing.assert_close(probe(ours[name]), rows, atol=2e-5, rtol=1e-5)


def edited(tmp_path, tensors=None, **settings):
    folder = shutil.copytree(ADAPTERS / "lora", tmp_path / "adapter")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    settings = {"base_model_name_or_path": str(demo.CHECKPOINT)} | settings
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    changed = load_file(weights) | (tensors or {})
    save_file({name: x.clone() for name, x in changed.items() if x is not None}, weights)
    return folder


def test_it_names_its_own_base(pipeline, tmp_path, said):
    model = opened(edited(tmp_path))
    assert (model.info().checkpoint, model.info().tasks) == ("adapter", pipeline.info().tasks)
    ours, demos = (x.segment(SCENE, "circle").best_scores for x in (model, pipeline))
    assert ours != demos
    assert "trained on: the click decoder, the video tracker." in said.text


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({}, {"base_model_name_or_path": None}, r"does not name its model.*facebook/sam3\+"),
        ({}, {"base_model_name_or_path": "/gone/sam3"}, "over /gone/sam3, which is not here"),
        ({}, {"peft_type": "LOHA"}, "peft_type 'LOHA'.*merge_and_unload"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({}, {"use_dora": True}, "no tensor .*lora_magnitude_vector"),
        ({f"{Q_PROJ}.lora_B.weight": None}, {}, f"no tensor {Q_PROJ}.lora_B.weight"),
        ({f"{Q_PROJ}.lora_B.weight": torch.zeros(64, 3)}, {}, "cannot be multiplied"),
        ({f"{Q_PROJ}.lora_A.weight": torch.zeros(2, 9)}, {}, r"q_proj\.weight does not fit"),
    ],
)
def test_what_cannot_be_merged_is_refused(tensors, settings, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(edited(tmp_path, tensors, **settings))


def test_an_adapter_beside_a_model_is_neither_ignored_nor_merged_twice(tmp_path):
    folder = shutil.copytree(demo.CHECKPOINT, edited(tmp_path), dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match="may be merged into it already") as raised:
        Checkpoint.open(folder)
    plain, merged = map(Checkpoint.open, str(raised.value).partition("Name ")[2].split(", or "))
    assert plain.spec.fingerprint == Checkpoint.open("demo").spec.fingerprint
    assert merged.spec.fingerprint == Checkpoint.open(f"demo+{ADAPTERS / 'lora'}").spec.fingerprint
