import json
import logging
import shutil

import httpx
import pytest
from safetensors.torch import load_file, save_file
from support.scenes import ROOT

from sam3_triton import InvalidInput, demo
from sam3_triton.errors import CheckpointError
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.network.config import Config
from sam3_triton.network.stages import load_stages

NAME = "vision_encoder.backbone.layers.1.mlp.fc1.weight"
KEY = f"detector_model.{NAME}"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(demo.CHECKPOINT, tmp_path / "model", copy_function=shutil.copyfile)


def rewrite(folder, change):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_a_missing_tensor_is_named(folder):
    rewrite(folder, lambda tensors: tensors.pop(KEY))
    with pytest.raises(CheckpointError, match=f"no tensor {NAME}"):
        Checkpoint.open(folder)


def test_a_tensor_that_no_stage_would_read_is_named(folder):
    extra = "detector_model.vision_encoder.backbone.layers.1.adapter.weight"
    rewrite(folder, lambda tensors: tensors.update({extra: tensors[KEY].clone()}))
    with pytest.raises(CheckpointError, match=r"SAM 3 does not.*layers\.1\.adapter\.weight"):
        Checkpoint.open(folder)


def test_a_whole_folder_is_read_where_it_lies(folder):
    checkpoint = Checkpoint.open(folder)
    assert (checkpoint.name, checkpoint.folder) == ("model", folder)


def test_a_misshapen_tensor_is_named(folder):
    rewrite(folder, lambda tensors: tensors.update({KEY: tensors[KEY][:5]}))
    with pytest.raises(CheckpointError, match=rf"{NAME} has shape \[5, 64\].*\[256, 64\]"):
        load_stages(Checkpoint.open(folder))


def test_a_cut_off_file_is_named(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:100_000])
    with pytest.raises(CheckpointError, match=r"cannot read .*model\.safetensors"):
        load_stages(Checkpoint.open(folder))


def test_another_kind_of_model_is_refused(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "sam2"}))
    with pytest.raises(CheckpointError, match="model_type 'sam2'"):
        Checkpoint.open(folder)


def test_a_folder_with_no_weights_or_with_several_says_so(tmp_path):
    with pytest.raises(CheckpointError, match="has no weights"):
        Checkpoint.open(tmp_path)
    for name in ("checkpoint.pt", "checkpoint_5.pt", "._checkpoint.pt", "optimizer.pt"):
        (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=r"has checkpoint\.pt, checkpoint_5\.pt: name one"):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize("name", ["runs/checkpoint.pt", "", "facebook/sam3+runs/last.pt"])
def test_a_file_that_is_not_there_is_not_looked_for_on_the_hub(name):
    with pytest.raises(CheckpointError, match=f"no file or folder {name.split('+')[-1]}"):
        Checkpoint.open(name)


def test_the_fingerprint_follows_the_weights_and_not_their_place(folder):
    original = Checkpoint.open("demo").spec.fingerprint
    assert Checkpoint.open(folder).spec.fingerprint == original
    rewrite(folder, lambda tensors: tensors[KEY][0, 0].add_(1))
    assert Checkpoint.open(folder).spec.fingerprint != original


def test_the_demo_keeps_the_fingerprint_that_its_exemplars_were_stored_under():
    stored = json.loads((ROOT / "tests/fixtures/0.1.0/exemplar.json").read_text())
    assert Checkpoint.open("demo").spec.fingerprint == stored["fingerprint"]


def test_a_size_is_snapped_and_says_so(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("sam3_triton"), "propagate", True)
    spec = Checkpoint.open("demo", 640).spec
    assert (spec.image_size, spec.grid) == (644, 46)
    assert "640 is not a multiple of 14: using 644" in caplog.text
    assert "less accurate at 644" in caplog.text


@pytest.mark.parametrize("size", [0, -14, 100_000])
def test_an_impossible_size_gets_the_range(size):
    with pytest.raises(InvalidInput, match="from 28 to 2016"):
        Checkpoint.open("demo", size)


def test_a_refused_download_says_how_to_get_access(monkeypatch):
    def refuse(*arguments, **options):
        raise httpx.HTTPError("401 Client Error")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(CheckpointError, match=r"(?s)no folder.*401.*facebook/sam3.*HF_TOKEN.*demo"):
        Checkpoint.open()


def test_our_defaults_are_those_of_transformers():
    from transformers import Sam3Config

    assert Config.parse({"model_type": "sam3"}) == Config.parse(
        json.loads(Sam3Config().to_json_string(False))
    )
