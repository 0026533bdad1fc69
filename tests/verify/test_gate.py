"""The gate, on real FP16 graphs in ONNX Runtime."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.exports import export_folder, exported
from support.faulty import BY_BATCH, corrupt

from sam3_triton.contract import (
    CLICK_DECODER,
    CLICK_NECK,
    DECODER,
    DETECTOR,
    GEOMETRY,
    MEMORY_ATTENTION,
    MEMORY_ENCODER,
    STAGES,
    TEXT,
    VISION,
)
from sam3_triton.deployment import ModelOptions
from sam3_triton.errors import SetupError
from sam3_triton.host.gpus import Driver, Gpu
from sam3_triton.provision import ladder
from sam3_triton.provision import prepare as gate
from sam3_triton.provision.materials import materialise
from sam3_triton.verify import process, verdicts
from sam3_triton.verify.report import Check, Report

HALF = ModelOptions("demo", "onnx", precision="fp16", device="cpu")


def spoil(monkeypatch, tmp_path, stage, output, factor, precisions=("fp16",)):
    """Make the exporter give a faulty graph for this stage."""
    files = {
        name: corrupt(exported(name).files[stage], tmp_path / f"{name}.onnx", output, factor)
        for name in precisions
    }

    def faulty(*asked):
        model = materialise(*asked)
        file = model.runtime == "onnx" and files.get(model.precisions[stage])
        return replace(model, files=model.files | {stage: file}) if file else model

    monkeypatch.setattr(gate, "materialise", faulty)


def test_fp16_graphs_pass_in_a_process_of_their_own_and_only_once(monkeypatch, tmp_path):
    python, runs = tmp_path / "other python", tmp_path / "runs"
    python.write_text(f'#!/bin/sh\necho run >> "{runs}"\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    script = f"""
import sys
from sam3_triton.provision.prepare import prepare
from sam3_triton.deployment import ModelOptions
print(prepare({HALF!r}).verdict, prepare({HALF!r}).verdict, "transformers" in sys.modules)
"""
    monkeypatch.setenv("SAM3_REFERENCE_PYTHON", str(python))
    verdicts.place(exported("fp16")).unlink(missing_ok=True)
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "passed passed False\n"
    assert runs.read_text() == "run\n"


@pytest.mark.parametrize(
    ("stage", "output", "factor", "blame"),
    [
        (TEXT, "text_features", 1.1, "text-encoder (batch 1): error of text_features is 0.1"),
        (VISION, "fpn_feat_0", BY_BATCH, "vision-encoder (batch 4): error of fpn_feat_0 is 3"),
        (DECODER, "pred_masks", np.nan, "decoder (batch 1): pred_masks holds NaN or infinity"),
        (CLICK_DECODER, "click_masks", BY_BATCH, "click-decoder (batch 8): error of click_masks"),
        (MEMORY_ATTENTION, "track_features", BY_BATCH, "memory-attention (batch 16): error of"),
    ],
)
def test_a_faulty_stage_steps_down_to_fp32(
    quick, said, monkeypatch, tmp_path, stage, output, factor, blame
):
    spoil(monkeypatch, tmp_path, stage, output, factor)
    model = gate.prepare(HALF)
    assert model.precisions == dict.fromkeys(STAGES, "fp16") | {stage: "fp32"}
    assert (model.runtime, model.verdict, len(quick)) == ("onnx", "passed", 2)
    assert f"first diverges in {blame}" in said.text

    said.clear()
    assert gate.prepare(HALF) == model and len(quick) == 2
    assert f"STEPPING DOWN to fp32 for {stage}" in said.text  # on every start


@pytest.mark.slow
def test_a_stage_that_is_wrong_in_fp32_too_steps_down_to_torch(quick, said, monkeypatch, tmp_path):
    spoil(monkeypatch, tmp_path, GEOMETRY, "geometry_features", 0.5, ("fp16", "fp32"))
    model = gate.prepare(HALF)
    assert (model.runtime, model.precision, model.verdict) == ("torch", "fp16", "passed")
    assert "STEPPING DOWN to the torch runtime" in said.text


def test_a_folder_without_weights_is_unverified_or_refused(quick, said, tmp_path):
    folder = shutil.copytree(export_folder("fp16"), tmp_path / "export")
    options = ModelOptions(str(folder), device="cpu", max_batch=2)
    assert gate.prepare(options).verdict == "unverified"
    assert [r.levelname for r in said.records if "UNVERIFIED" in r.message] == ["WARNING"]

    corrupt(folder / f"{TEXT}.onnx", folder / f"{TEXT}.onnx", "text_features", np.inf)
    with pytest.raises(SetupError, match=r"nothing safer is left.* text-encoder .* NaN or inf"):
        gate.prepare(options)
    assert gate.prepare(replace(options, gate=False)).verdict == ""


@pytest.mark.parametrize(
    ("stage", "output", "tasks", "words"),
    [
        (CLICK_NECK, "click_feat_0", ("detect",), "detection alone: it cannot select or track"),
        (MEMORY_ENCODER, "memory", ("detect", "select"), "detection and clicks alone"),
    ],
)
def test_a_fault_takes_only_the_tasks_that_need_its_stage(
    quick, said, tmp_path, stage, output, tasks, words
):
    folder = shutil.copytree(export_folder("fp16"), tmp_path / "export")
    corrupt(*[folder / f"{stage}.onnx"] * 2, output, np.inf)
    model = gate.prepare(ModelOptions(str(folder), device="cpu", max_batch=1))
    assert model.tasks == tasks and f"STEPPING DOWN to {words}" in said.text


def test_fp32_needs_no_gate(quick):
    assert gate.prepare(replace(HALF, precision="fp32")).verdict == ""
    assert not quick


def scripted(monkeypatch, judge):
    """The ladder alone. `judge` names what fails in a deployment; gives the precisions tried."""
    tried = []

    def report(model):
        tried.append(f"{model.runtime} {model.precision}")
        errors = {VISION: 0.01, TEXT: 0.001, GEOMETRY: 0.002, DECODER: 0.02, "detections": 0.5}
        checks = [Check(name, "", "", name != judge(model), errors[name], 1) for name in errors]
        return Report(model.info(), True, checks)

    monkeypatch.setattr("sam3_triton.verify.gate.gate", report)
    return tried


def test_fp8_steps_down_to_fp16(monkeypatch):
    tried = scripted(monkeypatch, lambda model: VISION if model.fp8 else None)
    monkeypatch.setattr(
        gate,
        "materialise",
        lambda options, safer, _: replace(
            materialise(replace(options, precision="fp16"), safer), fp8=options.precision == "fp8"
        ),
    )
    assert not gate.prepare(ModelOptions("demo", "torch", precision="fp8", device="cpu")).fp8
    assert tried == ["torch fp16 (backbone fp8)", "torch fp16"]


def test_errors_that_only_add_up_widen_the_worst_stage_first_and_the_ladder_ends(monkeypatch):
    tried = scripted(monkeypatch, lambda model: "detections")
    with pytest.raises(SetupError, match="nothing safer is left"):
        gate.prepare(replace(HALF, runtime="torch"))
    assert (len(tried), tried[1]) == (5, "torch fp16 (decoder fp32)")
    assert [stage for stage in STAGES if f"{stage} fp32" in tried[-1]] == list(DETECTOR)


def test_torch_in_fp16_comes_before_tensorrt_in_fp32(monkeypatch):
    def pretend(options, safer, without):
        return replace(
            materialise(replace(options, runtime="torch"), safer), runtime=options.runtime
        )

    def judge(model):
        return None if model.runtime == "tensorrt" and model.precisions[TEXT] == "fp32" else TEXT

    tried = scripted(monkeypatch, judge)
    monkeypatch.setattr(gate, "materialise", pretend)
    assert gate.prepare(replace(HALF, runtime="tensorrt")).runtime == "tensorrt"
    assert tried == [
        "tensorrt fp16",
        "torch fp16",
        "torch fp16 (text-encoder fp32)",
        "tensorrt fp16 (text-encoder fp32)",
    ]


def test_a_crash_is_not_a_pass_and_is_not_kept(monkeypatch, said, tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nkill -SEGV $$\n")
    python.chmod(0o755)
    monkeypatch.setenv("SAM3_REFERENCE_PYTHON", str(python))
    with pytest.raises(SetupError, match="ended with signal 11"):
        gate.prepare(HALF)
    assert "STEPPING DOWN to the torch runtime" in said.text
    assert not verdicts.place(exported("fp16")).exists() and not ladder.forget_all()

    python.unlink()
    with pytest.raises(SetupError, match="SAM3_REFERENCE_PYTHON must name a Python"):
        process.check(exported("fp16"))


def test_the_verdict_is_keyed_by_all_that_could_change_it(monkeypatch, tmp_path):
    graph, source = tmp_path / "decoder.onnx", tmp_path / "package" / "kernels" / "norm.py"
    source.parent.mkdir(parents=True)
    for path in (graph, Path(f"{graph}.data"), source):
        path.write_text("1")
    monkeypatch.setattr(verdicts, "__file__", str(source))
    model = materialise(ModelOptions("demo", "torch", precision="fp16", device="cpu"))
    model = replace(model, device="cuda", files={DECODER: str(graph)})
    spec, first = model.spec, verdicts.place(model)
    moved = replace(model, weights="/elsewhere", spec=replace(spec, name="x"), verdict="passed")
    assert verdicts.place(moved) == first

    changes = [
        {"spec": replace(spec, fingerprint="other")},
        {"spec": replace(spec, image_size=336)},
        {"precisions": model.precisions | {TEXT: "fp32"}},
        {"runtime": "onnx"},
        {"device": "cpu"},
        {"fp8": True},
        {"max_batch": 8},
        {"weights": ""},
        {"plugins": (str(source),)},
    ]
    places = [first, *(verdicts.place(replace(model, **change)) for change in changes)]

    def on(version, name):
        driver = Driver(version, (13, 0), (Gpu(name, (8, 9), 1),))
        monkeypatch.setattr(verdicts, "claim_gpus", lambda: driver)

    for change in (
        lambda: graph.write_text("22"),
        lambda: Path(f"{graph}.data").write_text("22"),
        lambda: source.write_text("2"),
        lambda: on("580.1", "L4"),
        lambda: on("580.1", "L40"),
        lambda: on("590.1", "L40"),
        lambda: monkeypatch.setattr(verdicts, "installed_version", lambda name: "99"),
        lambda: monkeypatch.setenv("TRT_VERSION", "99"),
    ):
        change()
        places.append(verdicts.place(model))
    assert len(set(places)) == len(places)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": 2}'])
def test_a_damaged_verdict_is_no_verdict(tmp_path, text):
    (tmp_path / "verdict.json").write_text(text)
    assert verdicts.load(tmp_path / "verdict.json") is None


@pytest.mark.gpu
def test_the_tuned_runtime_passes_in_fp16_on_the_gpu():
    model = gate.prepare(ModelOptions("demo", "torch", device="cuda"))
    assert (model.precision, model.verdict) == ("fp16", "passed")
