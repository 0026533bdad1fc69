import json
import runpy
import sys

import pytest
from support.masks import mask_iou
from support.scenes import CASES, ROOT, SCENE

from sam3_triton import Point
from sam3_triton.local import load


def run(script, monkeypatch, *arguments):
    monkeypatch.syspath_prepend((ROOT / script).parent)
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    runpy.run_path(str(ROOT / script), run_name="__main__")


def test_model_py_gives_the_reference_answer(monkeypatch, capsys):
    run("model.py", monkeypatch, SCENE, "--prompt", "circle", "--checkpoint", "demo")
    found = json.loads(capsys.readouterr().out)["detections"]
    for got, wanted in zip(found, CASES[0]["detections"], strict=True):
        assert mask_iou(got["mask"]["counts"], wanted["mask"]["counts"]) > 0.98


def test_model_py_gives_the_object_in_each_box(monkeypatch, capsys):
    boxes = "286,168,107,107 29,34,119,119"
    run("model.py", monkeypatch, SCENE, "--boxes", boxes, "--checkpoint", "demo")
    found = json.loads(capsys.readouterr().out)["detections"]
    assert sorted(entry["box"][0] for entry in found) == pytest.approx([29, 286], abs=8)


def test_training_writes_a_checkpoint_that_we_can_run(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("torch.set_float32_matmul_precision", lambda precision: None)
    run("scripts/train_demo.py", monkeypatch, tmp_path, "--seconds", 0.1, "--batch", 2)
    assert "step 1," in capsys.readouterr().out
    found = load(tmp_path, device="cpu").segment(SCENE, "circle", conf=0.0, masks=False)
    assert len(found) == 30


def test_training_a_tracker_changes_only_the_tracker(pipeline, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("torch.set_float32_matmul_precision", lambda precision: None)
    run("scripts/train_tracker.py", monkeypatch, tmp_path, "--seconds", 0.1, "--batch", 1)
    assert "step 1," in capsys.readouterr().out
    models = load(tmp_path, device="cpu"), pipeline
    assert len({model.segment(SCENE, "circle").to_json() for model in models}) == 1
    assert len({model.select(SCENE, Point(338, 66)).to_json() for model in models}) == 2
