import json
import runpy
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.commands import DEMO, sam3
from support.masks import mask_iou
from support.scenes import ROOT, SCENE, SCENES

from sam3_triton import Box, Client, Exemplar, demo

YELLOW_CIRCLE = Box(281, 9, 116, 116)  # in SCENE


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("exemplar") / "new" / "sun.json"
    flags = ("--boxes", YELLOW_CIRCLE, "--label", "sün", "--output", path)
    assert sam3("exemplar", SCENE, *flags, *DEMO).code == 0
    return path


def test_examples_from_another_scene_find_their_like(pipeline):
    script = runpy.run_path(str(ROOT / "scripts" / "measure_exemplars.py"))
    done = script["trials"](pipeline, script["TRUTH"]["annotations"][::4])
    assert script["average_precision"](done["exemplar, in other scenes"], "segm") > 0.8


def test_a_saved_exemplar_stands_beside_phrases_on_a_server(saved, server, pipeline):
    flags = ("--exemplar", saved, "--prompt", "ring", "--json", "--url", server.grpc)
    found = json.loads(sam3("segment", SCENE, *flags).out)["detections"]
    assert sorted(entry["label"] for entry in found) == ["ring"] * 3 + ["sün"] * 2
    boxed = pipeline.segment(SCENE, YELLOW_CIRCLE, group_similar=True)
    for entry in (entry for entry in found if entry["label"] == "sün"):
        assert max(mask_iou(entry["mask"]["counts"], counts) for counts in boxed.rles) > 0.99


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_server_makes_the_same_exemplar(saved, server, protocol):
    with Client(getattr(server, protocol)) as client:
        made = client.exemplar(SCENE, YELLOW_CIRCLE, "sün")
    np.testing.assert_allclose(made.features, Exemplar.load(saved).features, atol=1e-3)
    assert (made.label, made.fingerprint) == ("sün", Exemplar.load(saved).fingerprint)


def test_one_saved_under_another_checkpoint_is_refused(saved, server, tmp_path):
    tuned = shutil.copytree(demo.CHECKPOINT, tmp_path / "tuned")
    tensors = load_file(tuned / "model.safetensors")
    tensors = {name: x * 1.01 if "geometry" in name else x for name, x in tensors.items()}
    save_file(tensors, tuned / "model.safetensors", {"format": "pt"})
    model = ("--checkpoint", tuned, "--device", "cpu")
    theirs = tmp_path / "theirs.json"
    assert sam3("exemplar", SCENE, "--boxes", YELLOW_CIRCLE, "--output", theirs, *model).code == 0
    for flags in (("--exemplar", saved, *model), ("--exemplar", theirs, "--url", server.grpc)):
        result = sam3("segment", SCENES / "scene2.png", *flags)
        assert result.code == 2 and "saved under another checkpoint" in result.err


def test_one_saved_by_an_editor_still_loads(saved, tmp_path):
    text = json.dumps(json.loads(saved.read_text()), indent=2, ensure_ascii=False)
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "edited.json").write_text(text, encoding, newline="\r\n")
        assert Exemplar.load(tmp_path / "edited.json").to_json() == Exemplar.load(saved).to_json()


@pytest.mark.parametrize(
    ("boxes", "message"),
    [("neg:5,5,50,50", "at least 1 positive box"), ("700,5,50,50", "wholly outside the image")],
)
def test_bad_boxes_write_nothing(server, tmp_path, boxes, message):
    flags = ("--boxes", boxes, "--output", tmp_path / "x.json", "--url", server.grpc)
    result = sam3("exemplar", SCENE, *flags)
    assert result.code == 2 and message in result.err and not list(tmp_path.iterdir())
