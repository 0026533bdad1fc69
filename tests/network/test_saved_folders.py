"""What transformers' save_pretrained writes, on this machine and on the Hub."""

import fnmatch
import shutil

import pytest
import torch
from support.checkpoints import beside_demo, demo_as_metas, tensors_of

from sam3_triton import demo
from sam3_triton.contract import tasks_of
from sam3_triton.errors import CheckpointError
from sam3_triton.network.checkpoint import Checkpoint


@pytest.fixture(autouse=True)
def _demos_words(monkeypatch):
    monkeypatch.setenv("SAM3_TOKENIZER", str(demo.CHECKPOINT))


def saved(kind, folder, **options):
    """By a model that was not loaded from the Hub, whose prefixes transformers doubles."""
    import transformers

    loaded = getattr(transformers, kind).from_pretrained(demo.CHECKPOINT)
    model = type(loaded)(loaded.config)
    model.load_state_dict(loaded.state_dict())
    model.save_pretrained(folder, **options)
    return folder


def assert_is_demo(checkpoint):
    ours, demos = tensors_of(checkpoint), tensors_of("demo")
    assert all(torch.equal(x.half(), demos[name]) for name, x in ours.items())
    assert checkpoint.config.backbone == Checkpoint.open("demo").config.backbone


@pytest.mark.parametrize(
    ("kind", "options", "tasks"),
    [
        ("Sam3Model", {"max_shard_size": "1MB", "variant": "fp16"}, ("detect",)),
        ("Sam3VideoModel", {}, ("detect", "select", "track")),
    ],
)
def test_a_folder_without_a_tokenizer(kind, options, tasks, tmp_path):
    checkpoint = Checkpoint.open(saved(kind, tmp_path, **options))
    assert tasks_of(checkpoint.stages) == tasks
    assert checkpoint.tokenizer_file.read_text() == (demo.CHECKPOINT / "tokenizer.json").read_text()
    assert_is_demo(checkpoint)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("Sam3TrackerModel", {}), ("Sam3TrackerVideoModel", {"save_original_format": False})],
)
def test_a_tracker_alone_lies_over_a_whole_model(kind, options, tmp_path):
    saved(kind, tmp_path, **options)
    with pytest.raises(CheckpointError, match=r"only a part of the model.*facebook/sam3\+"):
        Checkpoint.open(tmp_path)
    assert_is_demo(Checkpoint.open(f"demo+{tmp_path}"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository's files, and the snapshot that fills as they are asked for."""
    remote, snapshot = tmp_path / "remote", tmp_path / "snapshot"
    remote.mkdir()
    snapshot.mkdir()

    def listed(repository):
        return [path.name for path in remote.iterdir()]

    def fetch(repository, name):
        return shutil.copyfile(remote / name, snapshot / name)

    def fetch_all(repository, allow_patterns):
        for pattern in allow_patterns:
            for name in fnmatch.filter(listed(repository), pattern):
                fetch(repository, name)
        return snapshot

    monkeypatch.setattr("huggingface_hub.list_repo_files", listed)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fetch)
    monkeypatch.setattr("huggingface_hub.snapshot_download", fetch_all)
    return remote, snapshot


def test_metas_file_is_fetched_only_where_there_is_no_other(hub):
    remote, snapshot = hub
    beside_demo(remote, demo_as_metas("3.1"), "sam3.1_multiplex.pt")
    checkpoint = Checkpoint.open("facebook/sam3.1")
    assert checkpoint.name == "facebook/sam3.1"
    assert tasks_of(checkpoint.stages) == ("detect", "select")

    (snapshot / "sam3.1_multiplex.pt").unlink()
    shutil.copyfile(demo.CHECKPOINT / "model.safetensors", remote / "model.safetensors")
    assert Checkpoint.open("facebook/sam3").folder == snapshot
    assert not list(snapshot.glob("*.pt"))


def test_another_models_repository_is_refused_before_its_weights_come(hub):
    remote, snapshot = hub
    (remote / "config.json").write_text('{"model_type": "llama"}')
    (remote / "model.safetensors").touch()
    with pytest.raises(CheckpointError, match="someone/model has model_type 'llama'"):
        Checkpoint.open("someone/model")
    assert not (snapshot / "model.safetensors").exists()
