"""Files that must be refused, with the cause, and before anything is downloaded."""

import os
import re

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import beside_demo, demo_as_metas, metas_tensors

from sam3_triton.errors import CheckpointError
from sam3_triton.host.cache import cache_dir
from sam3_triton.network.checkpoint import Checkpoint

QKV = "backbone.vision_backbone.trunk.blocks.1.attn.qkv.weight"


@pytest.fixture(autouse=True)
def _nothing_is_fetched_or_left(monkeypatch, tmp_path):
    def fetch(*arguments, **options):
        pytest.fail("a download began")

    monkeypatch.setenv("SAM3_CACHE", str(tmp_path / "cache"))
    for name in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(f"huggingface_hub.{name}", fetch)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    yield
    assert not list(cache_dir("checkpoints").glob("*/"))


def refusal(name):
    with pytest.raises(CheckpointError) as raised:
        Checkpoint.open(name)
    return str(raised.value)


def full_size(path, change):
    zero = torch.zeros(())
    tensors = {name: zero.expand(shape) for name, (shape, _) in metas_tensors().items()}
    torch.save({name: x for name, x in (tensors | change).items() if x is not None}, path)
    return path


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (QKV, None, f"has no tensor {QKV}"),
        ("segmentation_head.cross_attn_norm.bias", None, "no tensor segmentation_head.cross_attn"),
        (QKV, torch.zeros(3, 8), f"{QKV} has shape [3, 8], where the model has [3072, 1024]"),
        (QKV, torch.zeros((), dtype=torch.int8).expand(3072, 1024), "its type is torch.int8"),
        ("backbone.adapter.weight", torch.zeros(1), "wrong here: backbone.adapter.weight"),
        ("backbone.qkv.lora_A.default.weight", torch.zeros(1), "merge the model before saving"),
    ],
)
def test_the_tensor_at_fault_is_named(name, tensor, message, tmp_path):
    assert message in refusal(full_size(tmp_path / "sam3.pt", {f"detector.{name}": tensor}))


def test_one_of_the_four_point_embeddings_is_missed(tmp_path):
    name = "tracker.sam_prompt_encoder.point_embeddings.2.weight"
    assert f"no tensor {name}." in refusal(full_size(tmp_path / "sam3.pt", {name: None}))


def test_a_tensor_under_two_names_is_not_chosen_between(tmp_path):
    assert "one tensor twice" in refusal(full_size(tmp_path / "sam3.pt", {QKV: torch.zeros(1)}))


def test_a_fine_tune_is_checked_before_its_base_is_fetched(tmp_path):
    torch.save({QKV: torch.zeros(3)}, tmp_path / "tuned.pt")
    assert f"{QKV} has shape [3]" in refusal(f"facebook/sam3+{tmp_path / 'tuned.pt'}")


def test_a_training_run_that_diverged(tmp_path):
    metas = demo_as_metas()
    metas[f"detector.{QKV}"][-1, -1] = torch.nan
    assert f"{QKV} is not finite" in refusal(beside_demo(tmp_path, metas))


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("kept", [20, 5000, -30])
def test_a_truncated_file(save, kept, tmp_path):
    save({QKV: torch.zeros(4000)}, path := tmp_path / "sam3.pt")
    path.write_bytes(path.read_bytes()[:kept])
    assert re.search(r"cannot read .*sam3\.pt, which is cut off.*download it again", refusal(path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!doctype html><title>Log in</title>", "is neither a PyTorch file nor safetensors"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_download_that_gave_something_else(content, message, tmp_path):
    (tmp_path / "sam3.pt").write_bytes(content)
    assert message in refusal(tmp_path / "sam3.pt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": {"image_encoder.trunk.pos_embed": torch.zeros(1)}}, "not a checkpoint of SAM 3"),
        ({"transformer.wte.weight": torch.zeros(1)}, "no tensor transformer.wte.weight"),
        ([torch.zeros(1)], "holds no model"),
        ({"state": {}, "param_groups": []}, "holds no model"),
    ],
)
def test_another_models_file(content, message, tmp_path):
    torch.save(content, tmp_path / "other.pt")
    assert message in refusal(tmp_path / "other.pt")


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_names_foreign_code_does_not_run_it(zipped, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    content = {"model": {QKV: torch.zeros(1)}, "extra": MakesFolder(tmp_path / "made")}
    torch.save(content, tmp_path / "sam3.pt", _use_new_zipfile_serialization=zipped)
    assert re.search(r"names \w+\.mkdir.*could run any code", refusal(tmp_path / "sam3.pt"))
    assert not (tmp_path / "made").exists()


def test_a_file_with_a_hole_in_it(tmp_path):
    torch.save(demo_as_metas(), path := tmp_path / "sam3.pt")
    data = bytearray(path.read_bytes())
    start = data.index(max(demo_as_metas().values(), key=torch.numel).numpy().tobytes()[:64])
    data[start : start + 64] = bytes(64)
    path.write_bytes(data)
    assert "which is damaged in" in refusal(path)


def test_a_mistyped_name_is_given_whole(tmp_path):
    (folder := tmp_path / "run+v2").mkdir()
    assert f"no file or folder {folder}/a+1.ptx" in refusal(f"{folder}/a+1.ptx")


def test_a_pickled_module_names_its_class(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "model.pt")
    assert "names torch.nn.modules.linear.Linear," in refusal(tmp_path / "model.pt")
