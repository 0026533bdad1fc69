"""A runtime that fails to build or load steps down, and is not tried again for nothing."""

import errno
import shutil
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.exports import export_folder, exported

from sam3_triton import errors, local
from sam3_triton.cli.main import main
from sam3_triton.deployment import ModelOptions
from sam3_triton.errors import OutOfDisk, OutOfMemory, RuntimeFailed
from sam3_triton.export import plans
from sam3_triton.host import failures
from sam3_triton.host.child import run_in_child
from sam3_triton.host.gpus import Driver, Gpu
from sam3_triton.provision import ladder, materials, prepare
from sam3_triton.runners.onnx import OnnxRunner
from sam3_triton.verify import verdicts

ONNX = ModelOptions("demo", "onnx", device="cpu", gate=False)
GB = 1 << 30


@pytest.fixture
def builds(monkeypatch):
    """Lists what is built. `builds.fail` gives the error for a build, if there is to be one."""
    seen = SimpleNamespace(made=[], fail=lambda options: None, fail_tracker=False)

    def build(options, safer, without):
        seen.made.append(options.runtime)
        if error := seen.fail(options):
            raise error
        if seen.fail_tracker and "track" not in without:
            with failures.failing_on("memory-attention", "the build"):
                raise KeyError("x")
        plain = replace(options, runtime="torch", device="cpu")
        return materials.materialise(plain, safer, without)

    monkeypatch.setattr(prepare, "materialise", build)
    return seen


def test_a_real_build_that_fails_steps_down_and_is_not_repeated(said, monkeypatch, tmp_path):
    pytest.importorskip("tensorrt_rtx_bindings")
    exported("fp32")
    (plugin := tmp_path / "broken.so").write_text("not a library")
    started = []
    monkeypatch.setattr(plans, "run_in_child", lambda *job: [started.append(1), run_in_child(*job)])
    monkeypatch.setattr(materials, "choose_device", lambda *_: "cpu")
    options = ModelOptions("demo", "tensorrt", plugins=(str(plugin),), gate=False)
    for when in (":", " on an earlier start:"):
        said.clear()
        assert prepare.prepare(options).runtime == "torch" and len(started) == 1
        assert f"tensorrt runtime failed{when}" in said.text and "broken.so" in said.text
        assert "`sam3 retry`" in said.text and "STEPPING DOWN to the torch runtime" in said.text
    with pytest.raises(SystemExit):
        main(["retry"])
    assert prepare.prepare(options).runtime == "torch" and len(started) == 2


def test_a_load_that_fails_in_process_steps_down(said, monkeypatch):
    monkeypatch.setattr(OnnxRunner, "__init__", lambda *_: 1 / 0)
    assert local.load(ONNX).info().runtime == "torch"
    assert "loading the model failed: ZeroDivisionError" in said.text
    assert prepare.prepare(ONNX).runtime == "torch"


def test_without_weights_tensorrt_steps_down_to_onnx_and_no_further(builds, monkeypatch):
    builds.fail = lambda options: RuntimeFailed(f"no {options.runtime}")
    options = ModelOptions(str(export_folder()), "tensorrt", gate=False)
    for _ in range(2):
        with pytest.raises(RuntimeFailed, match=r"nothing safer is left.*no onnx\n.*sam3 retry"):
            prepare.prepare(options)
    assert builds.made == ["tensorrt", "onnx"]


def test_a_failure_holds_for_one_model_gpu_driver_and_set_of_versions(builds, monkeypatch):
    builds.fail = lambda options: options.runtime == "onnx" and RuntimeFailed("no")

    def on(version, name):
        driver = Driver(version, (13, 0), (Gpu(name, (8, 9), 1),))
        monkeypatch.setattr(verdicts, "claim_gpus", lambda: driver)

    options = replace(ONNX, device="cuda")
    changes = [
        lambda: on("580.1", "L4"),
        lambda: on("580.1", "L40"),
        lambda: on("590.1", "L40"),
        lambda: monkeypatch.setenv("TRT_VERSION", "99"),
        lambda: monkeypatch.setattr(ladder, "_model", lambda _: "other weights"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        prepare.prepare(options), prepare.prepare(options)
        assert builds.made.count("onnx") == count


@pytest.mark.parametrize("lack", [OutOfMemory, OutOfDisk])
def test_a_lack_of_room_is_tried_again_only_when_more_is_free(builds, monkeypatch, lack):
    builds.fail = lambda options: options.runtime == "onnx" and lack("full")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=GB))
    for free, tries in [(4, 1), (4.1, 1), (2, 1), (8, 2), (4, 2), (8, 2), (16, 3)]:
        room = SimpleNamespace(free=int(free * GB))
        monkeypatch.setattr(ladder, "free_memory", lambda room=room: room.free)
        monkeypatch.setattr(shutil, "disk_usage", lambda _, room=room: room)
        prepare.prepare(ONNX)
        assert builds.made.count("onnx") == tries


def test_too_little_memory_for_a_batch_leaves_one_image_at_a_time(builds):
    builds.fail = lambda options: options.max_batch > 1 and OutOfMemory("full")
    assert prepare.prepare(ONNX).max_batch == 1
    assert builds.made == ["onnx", "torch", "torch"]


def test_a_tracker_that_fails_in_every_runtime_is_left_out(builds):
    builds.fail_tracker = True
    for _ in range(2):
        assert prepare.prepare(ONNX).tasks == ("detect", "select")
    assert builds.made == ["onnx", "torch", "torch", "torch"]


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        (MemoryError(), OutOfMemory),
        (RuntimeError("CUDA out of memory. Tried to allocate 6.9 GiB"), OutOfMemory),
        (errors.SetupError("could not build: Error Code 2: OutOfMemory"), OutOfMemory),
        (errors.CheckpointError("cannot load: Failed to allocate memory"), OutOfMemory),
        (OSError(errno.ENOSPC, "No space left on device"), OutOfDisk),
        (errors.CheckpointError("cannot parse"), errors.Unloadable),
        (KeyError("x"), RuntimeFailed),
        (errors.InvalidInput("the size is odd"), errors.InvalidInput),
    ],
)
def test_each_failure_gets_its_kind(raised, kind):
    with pytest.raises(errors.Sam3Error) as caught, failures.failing("the build"):
        raise raised
    assert type(caught.value) is kind


@pytest.mark.parametrize(
    ("number", "kind"), [(9, OutOfMemory), (11, RuntimeFailed), (15, errors.SetupError)]
)
def test_a_build_that_is_killed_has_failed_unless_someone_stopped_it(number, kind):
    with pytest.raises(errors.Sam3Error) as caught:
        run_in_child("the build", signal.raise_signal, number)
    assert type(caught.value) is kind
