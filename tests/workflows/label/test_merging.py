"""Merging classes leaves a corrected image with each of its objects, once."""

import pytest
from support.labels import Task, editing, labels, objects, yolo_file

BOTH = ["ring", "circle"]


def delete(out, stem, row=0):
    with editing(yolo_file(out, stem)) as lines:
        del lines[row]


@pytest.mark.parametrize("name", ["round", "ring", "circle"])
def test_a_class_that_was_added_later_keeps_its_objects(label, out, name):
    label(["ring"], format="yolo")
    delete(out, "c")
    label(BOTH)
    before = sorted(a["bbox"] for a in objects(out)["c.png"])
    label({name: BOTH})
    assert sorted(a["bbox"] for a in objects(out)["c.png"]) == before and len(before) == 5
    label({name: BOTH}, conf=1)
    assert len(labels(out, "c.png")) == 2, "the circles still follow the threshold"
    label({name: BOTH}, format="yolo")
    delete(out, "c")
    label({name: BOTH}, conf=1)
    assert len(labels(out, "c.png")) == 4, "until the merged class is corrected"


@pytest.mark.parametrize(("name", "count"), [("round", 5), ("ring", 2)])
def test_a_new_phrase_adds_objects_only_under_a_new_name(label, out, name, count):
    label(["ring"], format="yolo")
    delete(out, "c")
    label({name: [*BOTH, "red ring", "green ring", "blue ring", "yellow ring"]})
    assert len(labels(out, "c.png")) == count, "and none brings the deleted ring back"


def test_an_object_of_a_frozen_class_and_a_later_one_counts_once(label, out):
    label(["circle"], format="yolo")
    with editing(yolo_file(out, "c")) as lines:
        lines.append("0 0.2 0.9 0.1 0.1")
    label(["circle", "yellow circle"])
    assert "yellow circle" in labels(out, "c.png")
    label({"round": ["circle", "yellow circle"]})
    assert labels(out, "c.png") == ["round"] * 4


def test_an_object_that_both_classes_had_counts_once_and_is_deleted_once(label, out):
    apart = ["circle", "yellow circle", "ring"]
    merged = {"round": apart[:2], "ring": "ring"}
    label(apart, format="yolo")
    with editing(yolo_file(out, "c")) as lines:
        lines[:] = [line for line in lines if line[0] != "2"]
    label(apart)
    before = labels(out, "c.png")
    assert before.count("circle") == 3 and "yellow circle" in before
    label(merged)
    assert labels(out, "c.png") == ["round"] * 3
    label(apart)
    assert labels(out, "c.png") == before
    label(merged, format="yolo")
    yolo_file(out, "c").write_text("")
    for classes in (merged, apart):
        label(classes)
        assert not labels(out, "c.png")


WITH_COLOURS = [*BOTH, *(f"{x} circle" for x in ("red", "green", "blue", "yellow"))]


@pytest.mark.parametrize("name", ["round", "ring"])
def test_a_split_sorts_out_what_a_dropped_phrase_found(label, out, name):
    label({name: WITH_COLOURS}, format="yolo")
    with editing(yolo_file(out, "c")) as lines:
        lines.append("0 0.2 0.9 0.1 0.1")  # where no phrase finds anything
    summary = label()
    assert labels(out, "c.png") == ["circle"] * 3 + ["ring"] * (4 if name == "ring" else 3)
    assert summary.objects_without_class == ({} if name == "ring" else {"round": 1})
    with editing(out / "annotations.json") as coco:
        for annotation in coco["annotations"]:
            annotation["bbox"][0] += 40
    label()
    assert labels(out, "c.png").count("circle") == 3, "also once they are moved off those places"


def test_a_late_export_meets_its_objects_under_other_phrases(label, task, out):
    task["c"][-1]["bbox"][2] += 4
    merged = {"round": WITH_COLOURS}
    label(merged, format="yolo")
    yolo_file(out, "c").write_text("")
    label(merged)
    label(merged, corrections=task.export("late.json"))
    assert len(labels(out, "c.png")) == 1


def test_an_export_keeps_the_classes_that_were_merged_while_it_was_out(label, out):
    label()
    task = Task(out)
    task["c"][0]["category_id"] = 3 - task["c"][0]["category_id"]
    label({"round": BOTH})
    label({"round": BOTH}, corrections=task.export("late.json"))
    label()
    assert not task.differs_from(out)
