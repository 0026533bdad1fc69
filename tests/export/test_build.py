"""`sam3 build`. TensorRT-RTX builds real plans with no GPU; nothing here runs one."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
from google.protobuf import text_format
from support.exports import (
    assert_config_fits,
    build_folder,
    built,
    export_folder,
    exported,
    published_folder,
)
from support.scenes import ROOT
from tritonclient.grpc.model_config_pb2 import ModelConfig

from sam3_triton.artifacts.configs import stage_config
from sam3_triton.artifacts.toolkit import Toolkit
from sam3_triton.contract import DECODER, DETECTOR, MEMORY_ATTENTION, STAGES, TEXT, VISION
from sam3_triton.deployment import ModelOptions
from sam3_triton.errors import CheckpointError, InvalidInput, SetupError
from sam3_triton.export import folders, plans
from sam3_triton.export.target import Target
from sam3_triton.provision import delivery, materials, whole_model
from sam3_triton.verify import gate
from sam3_triton.verify.report import Check, Report

pytest.importorskip("tensorrt_rtx_bindings")

DEMO = ("build", "--checkpoint", "demo", "--no-gate")
FRONTS = ("pipeline", "tracker")


def manifest_of(folder):
    return json.loads((folder / "sam3-build.json").read_text())


@pytest.fixture
def own_build(tmp_path):
    return shutil.copytree(build_folder(), tmp_path / "my build")


@pytest.fixture
def text_only(own_export):
    """An export of the stage that builds quickest, which no other test has cached a plan of."""
    manifest = json.loads((own_export / "sam3-export.json").read_text())
    entry = manifest["graphs"][TEXT]
    manifest["model"]["fingerprint"] = entry["recipe"]["checkpoint"] = os.urandom(8).hex()
    (own_export / "sam3-export.json").write_text(json.dumps(manifest | {"graphs": {TEXT: entry}}))
    return own_export


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Enough to get as far as the plans that would run."""
    for module in (materials, delivery, whole_model):
        monkeypatch.setattr(module, "cuda_obstacle", lambda: "")


@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.slow), "fp16"])
def test_all_stages_build_into_a_repository(sam3, tmp_path, precision):
    graphs = exported(precision).files
    done = sam3(*DEMO, "--output-dir", tmp_path, *["--precision", "fp32"] * (precision == "fp32"))
    assert "These plans have not been run" in done.err
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {*STAGES, *FRONTS}
    manifest = manifest_of(tmp_path)
    assert (manifest["format"], manifest["model"]["name"]) == (1, "demo")
    for stage in STAGES:
        assert (tmp_path / stage / "1/model.plan").stat().st_size > 100_000
        recipe = manifest["graphs"][stage]["recipe"]
        assert (recipe["precision"], recipe["size"]) == (precision, 252)
        assert recipe["tensorrt"] and recipe["gpu"]
        config = text_format.Parse((tmp_path / stage / "config.pbtxt").read_text(), ModelConfig())
        assert_config_fits(config, graphs[stage])
        largest = recipe["profiles"][config.input[0].name][2][0]
        assert config.max_batch_size == (largest if stage in (VISION, TEXT) else 0)
    assert manifest["graphs"][DECODER]["recipe"]["profiles"]["mask_ranks"] == [[1], [30], [30]]
    memories = manifest["graphs"][MEMORY_ATTENTION]["recipe"]["profiles"]["memory_ages"]
    assert memories == [[1, 1], [4, 10], [4, 10]]


@pytest.mark.slow
def test_published_files_build_but_for_the_plugin_that_rtx_lacks(sam3, tmp_path):
    source, output = shutil.copytree(published_folder(), tmp_path / "in"), tmp_path / "out"
    model = onnx.load(source / "geometry-encoder.onnx")
    (index,) = [n for n, node in enumerate(model.graph.node) if node.op_type == "RoiAlign"]
    pool, node = model.graph.node.pop(index), onnx.helper.make_node
    # Operators of the same shape, so that everything else about such files is built.
    crops = node("Gather", [pool.input[0], pool.input[2]], ["crops"])
    bins = node("AveragePool", ["crops"], pool.output, kernel_shape=[6, 6], strides=[6, 6])
    model.graph.node.insert(index, bins)
    model.graph.node.insert(index, crops)
    onnx.save(model, source / "geometry-encoder.onnx")

    sam3("build", "--onnx", source, "--output-dir", output, "--no-gate")
    deployment = materials.to_deployment(folders.open_plans(output), "tensorrt", "cuda", 4)
    assert deployment.published and deployment.precision == "fp16"
    for stage in DETECTOR:
        assert_config_fits(stage_config(deployment, stage), source / f"{stage}.onnx", exact=False)


@pytest.mark.slow
def test_what_is_current_is_skipped_even_with_an_empty_cache(sam3, own_build, monkeypatch):
    monkeypatch.setenv("SAM3_CACHE", str(own_build.parent / "empty"))
    before = [path.stat().st_mtime_ns for path in own_build.glob("*/1/model.plan")]
    said = sam3(*DEMO, "--output-dir", own_build).err
    assert said.count("is current") == 9 and "Building" not in said and "Exporting" not in said
    assert [path.stat().st_mtime_ns for path in own_build.glob("*/1/model.plan")] == before


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("tensorrt", "10.0.1.6", "TensorRT changed from 10.0.1.6 to"),
        ("gpu", "NVIDIA T4", "the GPU changed from NVIDIA T4 to"),
        ("size", 644, "the size changed from 644 to 252"),
        ("checkpoint", "abc", "the checkpoint changed from abc to"),
        ("precision", "bf16", "the precision changed from bf16 to fp16"),
        ("profiles", {}, "the shape profiles have changed"),
        ("plugins", {"a.so": "1"}, "the plugins have changed"),
    ],
)
def test_a_stale_plan_is_replaced_with_the_reason(sam3, own_build, field, value, reason):
    manifest = manifest_of(own_build)
    manifest["graphs"][TEXT]["recipe"][field] = value
    (own_build / "sam3-build.json").write_text(json.dumps(manifest))
    said = sam3(*DEMO, "--output-dir", own_build).err
    assert f"Replacing {TEXT}: {reason}" in said and said.count("is current") == 8
    assert manifest_of(own_build) == manifest_of(build_folder())


def test_a_plan_cut_short_is_built_again(sam3, text_only):
    command = ("build", "--onnx", text_only)
    plan = Path(sam3(*command).out.split("MB")[1].strip())
    assert "Building" not in sam3(*command).err
    plan.write_bytes(plan.read_bytes()[:5000])
    assert "model.plan was cut short or changed" in sam3(*command).err
    assert plan.stat().st_size > 100_000
    assert "the workspace limit is now 512 MB" in sam3(*command, "--workspace", 512).err


def test_every_parser_error_is_shown_and_nothing_is_left(sam3, text_only, tmp_path):
    path = text_only / f"{TEXT}.onnx"
    model = onnx.load(path)
    first, second = [node for node in model.graph.node if node.op_type == "Gelu"]
    first.op_type, second.op_type = "NoSuchOp", "NorThisOne"
    onnx.save(model, path)
    said = sam3("build", "--onnx", text_only, "--output-dir", tmp_path / "out", status=1).err
    assert "cannot parse text-encoder.onnx" in said and "NoSuchOp" in said and "NorThisOne" in said
    assert not list((tmp_path / "out").iterdir())


def test_a_plugin_is_loaded_and_recorded(sam3, text_only, tmp_path):
    import _json

    command = ("build", "--onnx", text_only, "--output-dir", tmp_path / "out", "--plugin")
    assert "is not a file" in sam3(*command, tmp_path / "a.so", status=2).err
    (tmp_path / "a.so").write_text("not a library")
    assert "cannot load the plugin" in sam3(*command, tmp_path / "a.so", status=1).err
    if library := getattr(_json, "__file__", None):  # any shared library will do
        sam3(*command, library)
        recipe = manifest_of(tmp_path / "out")["graphs"][TEXT]["recipe"]
        assert list(recipe["plugins"]) == [Path(library).name]


def test_tensorrt_gets_mask_ranks_as_a_real_input():
    with plans._without_defaults(folders.open_onnx(export_folder()).graphs[DECODER]) as path:
        graph = onnx.load(path).graph
    assert graph.input[-1].name == "mask_ranks"
    assert "mask_ranks" not in {tensor.name for tensor in graph.initializer}


def test_a_build_folder_stands_in_for_the_checkpoint(own_build, pretend_gpu):
    deployment = materials.materialise(ModelOptions(str(own_build), max_batch=8))
    files = {stage: str(own_build / stage / "1/model.plan") for stage in STAGES}
    assert deployment == replace(built(), files=files, tokenizer=str(own_build / "tokenizer.json"))
    assert deployment.max_batch == 4
    with pytest.raises(InvalidInput, match=r"needs ONNX files.*use --runtime tensorrt"):
        materials.materialise(ModelOptions(str(own_build), "onnx"))


def test_a_foreign_plan_is_never_served(own_build, pretend_gpu):
    manifest = manifest_of(own_build)
    manifest["graphs"][VISION]["recipe"]["gpu"] = "NVIDIA T4"
    (own_build / "sam3-build.json").write_text(json.dumps(manifest))
    rebuilt = materials.materialise(ModelOptions(str(own_build)))
    assert rebuilt.files == materials.materialise(ModelOptions("demo", "tensorrt")).files

    manifest["graphs"][VISION]["source"] = str(own_build / "gone")
    (own_build / "sam3-build.json").write_text(json.dumps(manifest))
    with pytest.raises(CheckpointError, match=r"the GPU changed from NVIDIA T4.*run `sam3 build`"):
        materials.materialise(ModelOptions(str(own_build)))


def test_a_damaged_plan_of_the_tracker_leaves_the_other_tasks(own_build, pretend_gpu):
    manifest = manifest_of(own_build)
    manifest["graphs"][MEMORY_ATTENTION]["source"] = str(own_build / "gone")
    (own_build / "sam3-build.json").write_text(json.dumps(manifest))
    (own_build / MEMORY_ATTENTION / "1/model.plan").unlink()
    assert materials.materialise(ModelOptions(str(own_build))).tasks == ("detect", "select")


@pytest.mark.slow
def test_the_folder_gets_what_the_gate_settles_on(sam3, tmp_path, pretend_gpu, monkeypatch):
    def judge(model):
        failed = TEXT if model.precisions[TEXT] != right else None
        return Report(
            model.info(), True, [Check(name, "", "", name != failed) for name in DETECTOR]
        )

    exported("fp32"), exported("fp16")
    monkeypatch.setattr(gate, "gate", judge)
    right = "fp32"
    listed = sam3(*DEMO[:3], "--output-dir", tmp_path / "a").out
    assert [line[:4] for line in listed.splitlines()] == ["fp16", "fp32", *["fp16"] * 7]
    assert (tmp_path / "a" / "sam3-reference.safetensors").is_file()
    right = "none"
    assert "has refused" in sam3(*DEMO[:3], "--output-dir", tmp_path / "b", status=1).err
    assert not list((tmp_path / "b").iterdir())


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.slow
def test_plans_without_weights_are_not_delivered_if_the_gate_fails(
    sam3, tmp_path, pretend_gpu, monkeypatch, whole
):
    source, out = tmp_path / "whole" if whole else export_folder("fp16"), tmp_path / "out"
    if whole:
        baked = ("--whole", "--prompt=circle,red square", "--max-objects=12")  # as other tests do
        sam3("export", *DEMO[1:], *baked, "--precision=fp16", "--output-dir", source)
    monkeypatch.setattr(gate, "gate", lambda _: SimpleNamespace(verdict="failed", summary="NaN"))
    said = sam3("build", "--onnx", source, "--output-dir", out, status=1).err
    assert "has refused this model. NaN" in said and not list(out.iterdir())


def test_tensorrt_itself_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(
        "sam3_triton.export.target.find_toolkit", lambda: Toolkit("11.3.0.99", "tensorrt")
    )
    monkeypatch.setattr("sam3_triton.export.target.first_gpu", lambda: None)
    with pytest.raises(SetupError, match=r"TensorRT 11\.3\.0\.99 needs a GPU"):
        Target.here()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--checkpoint", "demo", "--precision", "fp8"], "fp8 exists only in the torch runtime"),
        (["--checkpoint", "demo", "--onnx", "."], "--checkpoint or --onnx, not both"),
        (["--onnx", "absent"], "absent is not a folder with vision-encoder.onnx"),
        (["--checkpoint", "demo", "--max-batch", 0], "max_batch is 0"),
    ],
)
def test_bad_options_are_named(sam3, options, message):
    assert message in sam3("build", *options, status=2).err


def test_the_shell_script(text_only, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [ROOT / "scripts/convert_to_tensorrt.sh", text_only, "--max-batch", "2"]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"PATH": path})
    assert (tmp_path / "model_repository" / TEXT / "1/model.plan").exists()
