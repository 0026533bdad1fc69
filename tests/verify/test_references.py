"""What a build is compared with where transformers, or the weights, are not to be had."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.faulty import corrupt

from sam3_triton.artifacts.manifest import ANSWERS, WHOLE, WHOLE_ANSWERS
from sam3_triton.contract import DECODER, TEXT, VISION
from sam3_triton.deployment import ModelOptions
from sam3_triton.errors import CheckpointError, SetupError
from sam3_triton.export import onnx_files
from sam3_triton.provision import delivery
from sam3_triton.provision.materials import materialise
from sam3_triton.provision.prepare import prepare
from sam3_triton.verify import compare, expected
from sam3_triton.verify.report import Report

HALF = ModelOptions("demo", "onnx", precision="fp16", device="cpu", max_batch=1)
BAKED = delivery.Whole(["circle", "red square"], 12)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    materialise(HALF)
    delivery.export(HALF, folder)
    delivery.export(HALF, folder, BAKED)
    return folder


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "my export")


@pytest.mark.slow
def test_without_transformers_our_own_modules_are_the_reference(quick, monkeypatch, tmp_path):
    monkeypatch.setattr(compare, "from_reference", expected.from_reference)
    monkeypatch.setitem(sys.modules, "transformers", None)
    model = materialise(HALF)
    report = compare.verify_deployment(model)
    assert (report.verdict, report.reference) == ("passed", "modules")
    assert "our own modules in FP32" in report.summary and "transformers" in report.notes[0]

    wrong = corrupt(model.files[TEXT], tmp_path / "text.onnx", "text_features", 1.1)
    report = compare.verify_deployment(replace(model, files=model.files | {TEXT: wrong}))
    assert report.failures[0].stage == TEXT


@pytest.mark.parametrize(
    ("stage", "output", "factor", "measure"),
    [
        pytest.param("click-neck", "click_feat_2", 0.3, "score difference", marks=pytest.mark.slow),
        ("click-decoder", "click_masks", -1, "mask IoU"),
    ],
)
def test_stored_answers_judge_clicks_too(quick, folder, stage, output, factor, measure):
    corrupt(*[folder / f"{stage}.onnx"] * 2, output, factor)
    model = materialise(replace(HALF, checkpoint=str(folder), max_batch=1))
    failures = {(x.stage, x.measure) for x in compare.verify_deployment(model).failures}
    assert ("selections", measure) in failures
    assert {x[0] for x in failures} == {"selections", *["tracks"] * (stage == "click-neck")}


def test_stored_answers_judge_the_tracker_and_only_tracking_is_lost(quick, said, folder):
    corrupt(*[folder / "memory-encoder.onnx"] * 2, "memory", -1)
    model = prepare(replace(HALF, checkpoint=str(folder)))
    assert (model.tasks, model.verdict) == (("detect", "select"), "passed")
    assert "first diverges in tracks" in said.text


def test_an_export_is_verified_by_the_answers_that_it_carries(verify, folder):
    assert (folder / ANSWERS).stat().st_size < 3e6
    code, out, _ = verify("--checkpoint", folder, "--max-batch=1", "--device=cpu", "--json")
    report = json.loads(out)
    assert (code, report["verdict"], report["reference"]) == (0, "passed", "stored")
    assert prepare(replace(HALF, checkpoint=str(folder))).verdict == "passed"


@pytest.mark.parametrize(
    ("stage", "output", "factor", "measure"),
    [
        (VISION, "fpn_feat_2", 0.01, "score difference"),  # blind, and quite consistent
        (DECODER, "pred_masks", -1, "box difference"),  # its objects pair with other queries
        (DECODER, "pred_boxes", 0.9, "box difference"),
    ],
)
@pytest.mark.slow
def test_stored_answers_catch_what_sanity_checks_let_through(
    verify, folder, stage, output, factor, measure
):
    corrupt(folder / f"{stage}.onnx", folder / f"{stage}.onnx", output, factor)
    with pytest.raises(SetupError, match=f"has refused.*({measure})"):
        prepare(replace(HALF, checkpoint=str(folder)))
    (folder / ANSWERS).unlink()
    code, out, _ = verify("--checkpoint", folder, "--max-batch=1", "--device=cpu")
    assert code == 3 and "UNVERIFIED" in out


def test_answers_for_another_model_or_damaged_ones_prove_nothing(quick, folder):
    model = materialise(replace(HALF, checkpoint=str(folder)))
    other = replace(model, spec=replace(model.spec, fingerprint="other"))
    assert compare.verify_deployment(other).verdict == "unverified"
    (folder / ANSWERS).write_bytes((folder / ANSWERS).read_bytes()[:-9])
    with pytest.raises(CheckpointError, match=r"reference answers in .* are damaged"):
        compare.verify_deployment(model)


def test_a_server_is_verified_by_an_export(verify, server, folder):
    code, out, _ = verify("--url", server.grpc, "--reference", folder, "--json")
    assert (code, json.loads(out)["reference"]) == (0, "stored")


def test_the_whole_model_is_verified_by_its_own_answers(verify, folder):
    asked = ("--checkpoint", folder, "--whole", "--device=cpu", "--json")
    code, out, _ = verify(*asked)
    checks = json.loads(out)["checks"]
    assert code == 0 and {check["stage"] for check in checks} == {WHOLE}
    assert {check["measure"] for check in checks} >= {"score difference", "mask IoU"}
    (folder / WHOLE_ANSWERS).unlink()
    assert verify(*asked)[0] == 3


@pytest.mark.parametrize(("output", "factor"), [("scores", 0.0), ("masks", np.inf), ("masks", -1)])
@pytest.mark.slow
def test_a_faulty_whole_model_is_exported_in_fp32(
    quick, said, exported, monkeypatch, tmp_path, output, factor
):
    cached_whole = onnx_files.cached_whole

    def faulty(checkpoint, precision, *baked):
        sound = cached_whole(checkpoint, precision, *baked)
        if precision != "fp16":
            return sound
        spoilt = sound.moved_to(tmp_path / "spoilt")
        graph = spoilt.graphs[WHOLE]
        graph.folder.mkdir()
        corrupt(exported / "whole.onnx", graph.path, output, factor)
        spoilt.record(graph, spoilt.describe(graph))
        return spoilt

    monkeypatch.setattr(onnx_files, "cached_whole", faulty)
    made = delivery.export(HALF, tmp_path / "out", BAKED)
    assert made.graphs[WHOLE].entry.recipe.precision == "fp32"
    assert "first diverges in whole" in said.text and "STEPPING DOWN to fp32" in said.text


def test_a_report_from_before_there_were_other_references_still_opens():
    model = materialise(replace(HALF, runtime="torch")).info()
    raw = Report(model, True, []).to_dict()
    del raw["reference"]
    assert Report.from_dict(raw).reference == "transformers"


def test_a_changed_file_is_named_and_checked_even_in_fp32(quick, said, own_export):
    corrupt(*[own_export / f"{DECODER}.onnx"] * 2, "pred_boxes", 0.9)
    assert prepare(ModelOptions(str(own_export), device="cpu", max_batch=1)).verdict == "unverified"
    assert "decoder.onnx was cut short or changed. Unless you changed it" in said.text
