"""From options to files: checkpoints, the cache, and folders that stand in for a checkpoint."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from support.exports import export_folder, exported

from sam3_triton.contract import DECODER, MEMORY_ENCODER, STAGES, TEXT, TRACKING
from sam3_triton.deployment import ModelOptions
from sam3_triton.errors import CheckpointError, InvalidInput, SetupError
from sam3_triton.export import onnx_files
from sam3_triton.host import gpus
from sam3_triton.host.child import run_in_child
from sam3_triton.host.gpus import Driver, Gpu
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.provision import materials
from sam3_triton.provision.materials import materialise


def opened(folder, **options):
    return materialise(ModelOptions(str(folder), **{"device": "cpu"} | options))


def test_the_caller_imports_no_torch():
    code = """
import sys
from sam3_triton.provision.materials import ModelOptions, materialise
for options in ModelOptions("demo"), ModelOptions(sys.argv[1], device="cpu"):
    materialise(options)
assert not {"torch", "onnx"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, export_folder()], check=True)


def test_a_safer_stage_leaves_the_others_alone(monkeypatch):
    half, full = exported("fp16"), exported("fp32")
    monkeypatch.setattr(onnx_files, "run_in_child", lambda *_: pytest.fail("exported again"))
    mixed = materialise(ModelOptions("demo", "onnx", None, "fp16", "cpu"), {DECODER: "fp32"})
    assert mixed.files == half.files | {DECODER: full.files[DECODER]}
    assert mixed.precision == "fp16 (decoder fp32)" and mixed.weights


def test_an_upgrade_of_the_exporter_makes_the_cache_stale(monkeypatch):
    exported()
    monkeypatch.setattr(onnx_files, "revision", lambda: "next")
    graph = onnx_files.cached_exports(Checkpoint.open("demo"), {TEXT: "fp32"}).graphs[TEXT]
    assert graph.faults() == ["the ONNX graph has changed"]


def test_an_export_folder_needs_no_weights(own_export):
    deployment = opened(own_export, size=250, precision="fp32")
    assert (deployment.runtime, deployment.weights, deployment.published) == ("onnx", "", False)
    assert deployment.spec == exported().spec
    assert {Path(x).parent for x in (*deployment.files.values(), deployment.tokenizer)} == {
        own_export
    }


def test_our_files_work_without_their_manifest(said, tmp_path):
    folder = shutil.copytree(export_folder("fp16"), tmp_path / "copied")
    (folder / "sam3-export.json").unlink()
    deployment = opened(folder)
    assert (deployment.precision, deployment.published) == ("fp16", False)
    assert (deployment.spec.image_size, deployment.spec.queries) == (252, 30)
    assert deployment.tasks == ("detect", "select") and "cannot track: its settings" in said.text


def test_a_damaged_tracker_leaves_the_other_tasks(said, own_export):
    (own_export / f"{MEMORY_ENCODER}.onnx").write_bytes(b"")
    assert opened(own_export).tasks == ("detect", "select")
    assert "cannot track" in said.text and "memory-encoder.onnx is cut short" in said.text


def test_a_cached_export_from_before_the_tracker_gains_only_its_stages(monkeypatch, tmp_path):
    sound = export_folder()
    monkeypatch.setenv("SAM3_CACHE", str(tmp_path))
    folder = shutil.copytree(sound, tmp_path / "exports" / sound.name)
    manifest = json.loads((folder / "sam3-export.json").read_text())
    del manifest["model"]["tracker"]
    for stage in TRACKING:
        del manifest["graphs"][stage]
        (folder / f"{stage}.onnx").unlink()
    (folder / "sam3-export.json").write_text(json.dumps(manifest))
    assert opened(folder).tasks == ("detect", "select")

    traced = []

    def copy(checkpoint, graph, device):
        traced.append(graph.name)
        shutil.copy(sound / graph.path.name, graph.path)
        return []

    monkeypatch.setattr("sam3_triton.export.tracing.export_graph", copy)
    monkeypatch.setattr(onnx_files, "run_in_child", lambda _, function, *job: function(*job))
    assert opened("demo", runtime="onnx").tasks == opened(folder).tasks == exported().tasks
    assert traced == list(TRACKING) and opened(folder).spec == exported().spec


def test_a_manifest_saved_by_an_editor_or_with_new_fields_is_read(own_export):
    path = own_export / "sam3-export.json"
    raw = json.loads(path.read_text()) | {"later": 1}
    raw["graphs"][TEXT]["recipe"]["later"] = raw["model"]["later"] = 1
    path.write_text(json.dumps(raw, indent=4), encoding="utf-8-sig", newline="\r\n")
    assert opened(own_export).spec == exported().spec


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("decoder.onnx", None, r"decoder\.onnx is not a file"),
        ("decoder.onnx", b"", "cut short, or not ONNX"),
        ("decoder.onnx", b"\x08\x09\x3a\xff\xff\x03abc", "cut short, or not ONNX"),
        ("decoder.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.json", None, r"lacks tokenizer\.json"),
        ("sam3-export.json", b'{"format": 1', "cannot read the manifest"),
        ("sam3-export.json", b"[]", "cannot read the manifest"),
        ("sam3-export.json", b'{"format": 2}', "has format 2.*upgrade"),
    ],
)
def test_a_damaged_folder_is_named(own_export, name, content, message):
    (own_export / name).unlink()
    if content is not None:
        (own_export / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        opened(own_export)


def test_a_changed_file_is_taken_if_it_still_fits(own_export):
    model = onnx.load(own_export / "decoder.onnx")
    model.doc_string = "simplified"
    onnx.save(model, own_export / "decoder.onnx")
    assert list(opened(own_export).files) == list(STAGES)
    shutil.copy(own_export / "text-encoder.onnx", own_export / "decoder.onnx")
    with pytest.raises(CheckpointError, match="has no input fpn_feat_0; it has input_ids"):
        opened(own_export)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "torch"}, "needs weights.*use --runtime onnx or tensorrt"),
        ({"size": 336}, "size is 336, but .* was made for 252"),
        ({"precision": "fp16"}, "precision is fp16, but .* holds fp32"),
        ({"precision": "fp8"}, "fp8 exists only in the torch runtime"),
        ({"runtime": "tensorrt"}, "needs a GPU, and the device is cpu"),
    ],
)
def test_what_a_folder_cannot_give_is_refused(options, message):
    with pytest.raises(InvalidInput, match=message):
        opened(export_folder(), **options)


def test_bf16_on_the_cpu_is_refused_before_it_is_exported():
    with pytest.raises(InvalidInput, match="cannot run bf16 on a CPU"):
        opened("demo", runtime="onnx", precision="bf16")


def test_the_device_follows_the_driver(monkeypatch):
    import torch

    def with_driver(cuda):
        driver = cuda and Driver("", cuda, (Gpu("NVIDIA L4", (8, 9), 1 << 34),))
        monkeypatch.setattr(gpus, "claim_gpus", lambda: driver)

    with_driver(None)
    assert opened("demo", device="auto").precision == "fp32"
    for options in ({"device": "cuda"}, {"device": "auto", "runtime": "tensorrt"}):
        with pytest.raises(SetupError, match="but no GPU is visible"):
            opened("demo", **options)
    if torch.version.cuda is None:
        return
    with_driver((11, 8))
    assert opened("demo", device="auto").device == "cpu"
    with pytest.raises(SetupError, match=r"needs CUDA 1\d, and the driver has 11"):
        opened("demo", device="cuda")
    with_driver((99, 0))
    assert opened("demo", device="auto", precision="fp8").precision == "fp16 (backbone fp8)"
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    assert materials.choose_device(ModelOptions(), "onnx") == "cpu"


def test_a_child_hands_back_its_errors(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        run_in_child("the job", os.stat, tmp_path / "absent")
    with pytest.raises(SetupError, match="the job was killed, most likely for lack of memory"):
        run_in_child("the job", signal.raise_signal, 9)
    with pytest.raises(SetupError, match="the job ended with exit status 3"):
        run_in_child("the job", os._exit, 3)


def test_a_child_ends_with_its_caller():
    import psutil

    job = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    code = f"from sam3_triton.host.child import *; run_in_child('', exec, {job!r})"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE) as caller:
        child = psutil.Process(int(caller.stderr.readline()))
        assert child.pid not in (caller.pid, os.getpid())
        caller.kill()
        caller.communicate(timeout=20)  # the pipe stays open for as long as the child lives


@pytest.mark.gpu
def test_a_real_gpu_is_found_without_a_context():
    code = """
import ctypes, sys
from sam3_triton.provision.materials import ModelOptions, materialise
deployment = materialise(ModelOptions("demo"))
assert (deployment.device, deployment.precision) == ("cuda", "fp16"), deployment
flags, active = ctypes.c_uint(), ctypes.c_int(1)
cuda = ctypes.CDLL("libcuda.so.1")
assert cuda.cuInit(0) == 0
state = cuda.cuDevicePrimaryCtxGetState
assert state(0, ctypes.byref(flags), ctypes.byref(active)) == 0 and active.value == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
