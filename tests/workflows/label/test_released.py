"""What users stored with the first release opens whole. tests/fixtures/make.py wrote it."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from support.labels import coco_ids, contents, editing, objects, read, same_pixels, yolo_splits
from support.scenes import ROOT, SCENES

from sam3_triton import Box, Exemplar
from sam3_triton.workflows.label import label_folder

RELEASED = ROOT / "tests/fixtures/0.1.0"


@pytest.fixture
def inbox(tmp_path):
    return shutil.copytree(RELEASED / "photos", tmp_path / "photos")


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(RELEASED / "labels", tmp_path / "labels")


@pytest.fixture
def run(model, inbox, out):
    return lambda **options: label_folder(model, inbox, ["circle", "ring"], out, **options)


def test_a_run_keeps_its_answers_and_ids(run, model, inbox, out, picture):
    before = read(out / "annotations.json")
    picture(0).save(inbox / "0.png")
    assert run().resumed == 6
    assert model.calls == 2, "the new image, and the TIFF's second page"
    after = read(out / "annotations.json")
    for key in ("images", "annotations", "categories"):
        assert all(entry in after[key] for entry in before[key])
        assert len({entry["id"] for entry in after[key]}) == len(after[key])
    assert len(coco_ids(out)) == 8


@pytest.mark.parametrize("val", [None, 0.3])
def test_a_run_keeps_its_splits_and_corrections(run, inbox, out, val):
    (out / "labels/train/f.txt").write_text("corrected")
    splits, labels = yolo_splits(out), contents(out / "labels")
    (inbox / "c.jpg").unlink()
    summary = run(format="yolo", val=val)
    assert (summary.images, summary.kept_without_source) == (7, 1)
    assert splits.items() < yolo_splits(out).items()
    assert labels.items() < contents(out / "labels").items()
    assert not [*out.glob("edited-*"), *out.glob("replaced-*")]


def test_what_was_uploaded_before_the_upgrade_is_untouched(run, out, save):
    upload = read(out / "annotations.json") | {"info": {}}
    del upload["annotations"][0]
    run(conf=0.0001, max_detections=7, review=0)
    assert run(corrections=save("export.json", upload), review=0).corrected == 1


def test_old_answers_serve_until_they_lack_something(run, model, inbox, out):
    def ids():
        return {a["id"]: a["segmentation"] for a in read(out / "annotations.json")["annotations"]}

    before = ids()
    run()
    model.calls = 0
    strict = label_folder(model, inbox, {"round": ["circle", "ring"]}, out, conf=0.9999)
    assert 0 < strict.objects["round"] < 21 and not model.calls
    assert run(conf=0.1).resumed == 1 and before.items() <= ids().items()


def test_filtered_answers_serve_only_their_own_settings(run, out):
    with closing(sqlite3.connect(out / ".sam3-label/run.sqlite")) as database, database:
        database.execute(
            """UPDATE facts SET value = replace(value, '"min_area": 0', '"min_area": 9')"""
        )
    assert run(min_area=9).resumed == 6
    assert run().resumed == 1


def test_edits_from_before_the_upgrade_are_read(run, out):
    with editing(out / "labels/train/f.txt") as lines:
        del lines[0]
    with editing(out / "annotations.json") as coco:
        gone = coco["annotations"].pop(0)
    before = objects(RELEASED / "labels")
    assert run(conf=0.2).corrected == 2
    after = objects(out)
    assert (after["f.jpg"], after["b.jpg"]) == (before["f.jpg"][1:], before["b.jpg"][1:])
    assert gone["id"] == before["b.jpg"][0]["id"]


@pytest.mark.parametrize("split", ["val", "train"], ids=["in place", "moved by hand"])
def test_the_copies_of_a_run_lose_their_metadata(run, inbox, out, split):
    copy = (out / "images/val/b.jpg").rename(out / f"images/{split}/b.jpg")
    assert b"Exif" in copy.read_bytes()
    run(format="yolo")
    assert yolo_splits(out)["b"] == split and same_pixels(copy, inbox / "b.jpg")
    with Image.open(copy) as image:
        assert not image.getexif()


def test_an_answer_that_was_torn_is_asked_for_again(run, out):
    results = out / ".sam3-label" / "results.bin"
    results.write_bytes(results.read_bytes()[:-10])
    assert run().resumed == 5
    assert run().resumed == 7


def test_a_run_inside_its_input_gets_its_images_back(model, inbox):
    shutil.copytree(RELEASED / "labels", inbox / "day2", dirs_exist_ok=True)
    summary = label_folder(model, inbox, ["circle", "ring"], inbox / "day2")
    assert summary.resumed == 6 and "day2/e.jpg" in coco_ids(inbox / "day2")


def test_the_stored_run_is_still_of_version_1(out):
    with closing(sqlite3.connect(out / ".sam3-label/run.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)


def test_an_exemplar(pipeline):
    stored = Exemplar.load(RELEASED / "exemplar.json")
    assert json.loads(stored.to_json()) == read(RELEASED / "exemplar.json")
    fresh = pipeline.exemplar(SCENES / "scene1.png", Box(281, 9, 116, 116), "disc")
    found, wanted = (pipeline.segment(SCENES / "scene1.png", one) for one in (stored, fresh))
    assert found.labels == wanted.labels and len(found) >= 2
    np.testing.assert_allclose(found.boxes, wanted.boxes, atol=0.02)


def test_an_export(sam3):
    ask = ["--prompt", "circle", "--conf", 0, "--max-detections", 3, "--json", "--device", "cpu"]
    status, printed, _ = sam3(
        "segment", RELEASED / "photos/b.jpg", *ask, "--checkpoint", RELEASED / "export"
    )
    assert status == 0
    now, then = (
        json.loads(printed)["detections"],
        read(RELEASED / "export-answer.json")["detections"],
    )
    assert len(now) == len(then) == 3
    for key, tolerance in (("score", 1e-4), ("box", 0.02)):
        np.testing.assert_allclose([d[key] for d in now], [d[key] for d in then], atol=tolerance)
