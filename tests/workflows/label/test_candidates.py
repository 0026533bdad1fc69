"""Changing one's mind asks the model only what is new, and gives what a fresh run gives."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from support.labels import contents, objects

from sam3_triton import Prompt
from sam3_triton.workflows.tiles import segment_tiled

PHRASES = ["ring", "circle", "yellow circle"]


def without_ids(out):
    return {name: [a | {"id": 0} for a in own] for name, own in objects(out).items()}


@pytest.mark.parametrize(
    ("format", "change"),
    [
        ("coco", {"conf": 0.1}),
        ("coco", {"conf": 0.88, "min_area": 2300}),
        ("coco", {"classes": {"hoop": "ring", "disc": PHRASES[1:]}}),
        ("yolo", {"classes": PHRASES[::-1], "one_label": True}),
        ("yolo-seg", {"conf": 0.3, "overlays": True}),
        ("png", {"classes": [Prompt("ring", conf=0.2)], "max_detections": 3}),
        ("label-studio-boxes", {"conf": 0.7}),
    ],
    ids=str,
)
def test_other_settings_are_free(label, model, out, tmp_path, format, change):
    given = {"classes": PHRASES, "format": format, "overlays": "overlays" in change}
    label(**given)
    before, model.calls = contents(out), 0
    assert label(**given | change).resumed == 4 and not model.calls
    label(**given | change, output=tmp_path / "fresh")
    assert before != contents(out) == contents(tmp_path / "fresh")


def test_the_objects_are_those_of_a_plain_request(label, pipeline, faded, out):
    label(PHRASES)
    label(PHRASES, conf=0.2, one_label=True, max_detections=5)
    for name, own in objects(out).items():
        found = pipeline.segment(faded / name, PHRASES, conf=0.2, one_label=True, max_detections=5)
        assert [a["label"] for a in own] == found.labels
        assert [a["segmentation"]["counts"] for a in own] == found.rles


def test_a_new_phrase_is_asked_alone_and_ids_stay(label, model, out, tmp_path):
    label(["ring"])
    before, model.calls, model.phrases = objects(out), 0, set()
    label(["ring", "circle"], conf=0.3)
    assert (model.calls, model.phrases) == (4, {"circle"})
    assert all(a in objects(out)[name] for name, own in before.items() for a in own)
    label(["ring", "circle"], conf=0.3, output=tmp_path / "fresh")
    both = (chain(*objects(x).values()) for x in (out, tmp_path / "fresh"))
    for ours, fresh in zip(*both, strict=True):
        assert ours["label"] == fresh["label"]
        np.testing.assert_allclose(ours["bbox"], fresh["bbox"], atol=0.02)


def test_below_the_floor_only_that_phrase_is_asked_again(label, model):
    label()
    model.phrases = set()
    assert label([Prompt("ring", conf=0.01), "circle"]).objects["ring"] > 16
    assert model.phrases == {"ring"}


def test_with_no_threshold_the_count_limits_what_is_kept(label, model, out, tmp_path):
    for most, calls in ((4, 4), (2, 0), (7, 4)):
        model.calls = 0
        assert sum(label(conf=0, max_detections=most).objects.values()) == 4 * most
        assert model.calls == calls
    label(conf=0.3)
    label(conf=0.3, output=tmp_path / "fresh")
    assert without_ids(out) == without_ids(tmp_path / "fresh")


def test_the_cap_is_reported_only_where_the_threshold_reaches_it(label, faded):
    for name in "bcd":
        (faded / f"{name}.png").unlink()
    (warning,) = label(["ring"], conf=0).warnings
    assert "'ring' reached the cap" in warning and not label(["ring"]).warnings


@pytest.mark.parametrize("change", [{"fingerprint": "other"}, {"size": 14}, {"precision": "fp16"}])
def test_each_model_has_its_own_candidates(label, model, change):
    label()
    first = model.info()
    model.info = lambda: replace(first, **change)
    assert label().resumed == 0
    model.info = lambda: first
    assert label().resumed == 4


def test_tiles_are_joined_at_the_threshold_of_the_day(label, model, pipeline, faded, out):
    for name in "acd":
        (faded / f"{name}.png").unlink()
    label(["ring"], tile=240)
    model.calls = 0
    label(["ring"], tile=240, conf=0.15)
    found = segment_tiled(pipeline, faded / "b.png", "ring", 240, conf=0.15)
    assert [a["segmentation"]["counts"] for a in objects(out)["b.png"]] == found.rles
    assert len(found) > 2 and not model.calls
