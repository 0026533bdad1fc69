"""An export is compared with what its author was given, and the run says where it cannot tell."""

import shlex
import sqlite3
from contextlib import closing
from copy import deepcopy

import numpy as np
import pytest
from support.labels import Task, labels, mask_of, objects, read, yolo_file

from sam3_triton import InvalidInput
from sam3_triton.workflows.label.corrections import imports
from sam3_triton.workflows.label.summary import describe_doubts, describe_export

HERE, THERE = [20, 200, 30, 30], [200, 200, 30, 30]


def doubts(summary):
    return [(x["made_from"], x["images"]) for x in summary.exports[-1]["doubts"]]


def with_masks(task, out, is_union=False):
    """As CVAT exports masks: a box ends at the last pixel's index, or also holds our box."""
    for name, own in objects(out).items():
        for theirs, ours in zip(task.images[name], own, strict=True):
            points = np.argwhere(mask_of(ours))[:, ::-1]
            x, y, w, h = ours["bbox"]
            points = np.r_[points, [(x, y), (x + w, y + h)]] if is_union else points
            box = [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]
            theirs.update(bbox=box, segmentation=ours["segmentation"], iscrowd=1)


@pytest.mark.parametrize("is_union", [False, True])
def test_a_box_that_a_tool_derives_from_a_mask_is_no_edit(label, task, out, is_union):
    with_masks(task, out, is_union)
    summary = label(corrections=task.export("same.json"))
    assert not summary.corrected
    assert describe_export(summary.exports[0]).endswith("(ring, circle at 0.5), changes nothing")
    task["c"][0]["bbox"][2] += 9
    assert label(corrections=task.export("wider.json")).exports[0]["changed"] == ["c.png"]


def test_round_two_deletes_and_moves_what_round_one_drew(label, task, out):
    for stem in "abc":
        task.draw(stem, HERE)
    del task["d"][0]
    label(corrections=task.export("first.json"))
    task = Task(out)
    del task["a"][0]
    task["b"][0]["bbox"][0] += 5
    summary = label(corrections=task.export("second.json"))
    assert not (task.differs_from(out) or summary.conflicts or doubts(summary))
    assert summary.exports[0]["changed"] == ["a.png", "b.png"]


def test_round_two_is_known_by_the_deletions_that_it_keeps(label, task, out):
    task.draw("a", HERE)
    del task["c"][0]
    label(corrections=task.export("first.json"))
    task["a"].pop()
    second = task.export("second.json")
    assert doubts(label(corrections=second)) == [("1", ["a.png"])]
    assert not task.differs_from(out)
    assert not doubts(label(corrections=second, made_from=1)), "another person's, after all"
    assert HERE in [a["bbox"] for a in objects(out)["a.png"]] and len(labels(out, "c.png")) == 5


@pytest.mark.parametrize("store", ["new", "without a list of exports", "large"])
def test_a_later_export_of_a_task_undoes_and_moves(label, task, out, store, monkeypatch):
    for stem in "abd":
        task.draw(stem, HERE)
    gone = task["c"].pop(0)
    label(conf=0.1, corrections=task.export("first.json"))
    if store == "large":
        monkeypatch.setattr(imports, "_WITNESSES", 1)
        monkeypatch.setattr(imports, "_FINALISTS", 2)
    elif store != "new":
        with closing(sqlite3.connect(out / ".sam3-label/run.sqlite")) as database, database:
            database.execute("DELETE FROM facts WHERE key = 'exports'")
    task["a"].pop()
    task["b"][-1]["bbox"] = THERE
    task["c"].append(gone)
    summary = label(corrections=task.export("second.json"))
    assert not (task.differs_from(out) or summary.conflicts or doubts(summary))
    del task["b"][-1]
    summary = label(corrections=task.export("third.json"))
    assert summary.exports[0]["changed"] == ["b.png"] and not task.differs_from(out)


def test_exports_that_share_nothing_are_merged_until_told_otherwise(label, task, out):
    other = deepcopy(task)
    task.draw("a", HERE)
    task["c"][0]["bbox"][0] += 5
    del task["d"][0]
    other.draw("a", THERE)
    other["c"][0]["bbox"][:2] = [200, 150]
    files = [task.export("first.json"), other.export("second one.json")]
    for _ in range(2):  # a run may be killed before it says so
        summary = label(corrections=files)
        assert doubts(summary) == [(str(files[0]), ["a.png", "c.png", "d.png"])]
    assert [len(own) for own in objects(out).values()] == [4, 2, 6, 4]
    (conflict,) = summary.conflicts
    assert conflict["kept"]["box"][:2] == [200, 150], "it was moved, not deleted"
    advice = describe_doubts(summary.exports[1])[0].partition("run again with ")[2]
    assert shlex.split(advice) == ["--corrections", str(files[1]), "--made-from", str(files[0])]
    assert "Exports in doubt" in (out / "review.html").read_text()
    for made_from in (files[0], files[0], None):
        summary = label(corrections=[*files, files[1]], made_from=made_from)
        assert not (other.differs_from(out) or summary.conflicts or doubts(summary))


def test_a_file_of_the_same_name_replaces_the_last_and_says_so(label, task, out):
    other = deepcopy(task)
    task.draw("a", HERE)
    label(corrections=task.export("export.json"))
    other.draw("b", HERE)
    export = other.export("export.json")
    assert doubts(label(corrections=export)) == [("1", ["a.png"])] and not other.differs_from(out)
    label(corrections=export, made_from=1)
    assert [len(labels(out, name)) for name in ("a.png", "b.png")] == [3, 3]


def test_people_who_relabel_one_object_alike_are_still_two(label, task, out):
    task["c"][0]["category_id"] = 3 - task["c"][0]["category_id"]
    other = deepcopy(task)
    del task["d"][0]
    label(corrections=[task.export("first.json"), other.export("second.json")])
    assert not task.differs_from(out)


@pytest.mark.parametrize("later", [["ring", "circle"], ["ring", "circle", "square"]], ids=len)
def test_deletions_that_a_higher_threshold_also_makes(label, task, out, later):
    """The tool's classes can tell the runs apart. Otherwise only the user can."""
    del task["b"][-1]
    export = task.export("export.json")
    label(later, conf=0.7)
    summary = label(later, conf=0.7, corrections=export)
    assert doubts(summary) == [("1" if len(later) == 2 else "2", ["b.png"])]
    if len(later) == 2:
        assert not summary.corrected
        label(later, corrections=export, made_from=1)
    label(later, conf=0.3)
    assert labels(out, "b.png") == ["ring"]


def test_another_base_leaves_later_edits_alone(label, task, out):
    first, other = deepcopy(task), deepcopy(task)
    first.draw("a", HERE)
    other.draw("a", THERE)
    files = [first.export("first.json"), other.export("second.json")]
    label(corrections=files)
    task = Task(out)
    del task["a"][-1]
    label(corrections=task.export("third.json"))
    summary = label(corrections=files[1], made_from=files[0])
    assert "edited since" in summary.unread_edits[f"{files[1]}: a.png"]
    for options in ({"made_from": 99}, {"made_from": files[1]}, {"corrections": None}):
        with pytest.raises(InvalidInput, match="made from"):
            label(**{"corrections": files[1], "made_from": 1} | options)
    assert not task.differs_from(out)


def test_label_studios_third_round_deletes_what_its_second_drew(label, out, save):
    def submit(project, edit):
        label(format="label-studio-boxes")
        tasks = read(out / "tasks.json")
        for number, task in enumerate(tasks):
            task.update(id=number, project=project, annotations=task.pop("predictions"))
        edit(*(task["annotations"][0]["result"] for task in tasks))
        return label(corrections=save(f"{project}.json", tasks))

    def draw(*images):
        for own in images:
            own.append(own[0] | {"id": "new", "value": own[0]["value"] | {"y": 85, "height": 9}})

    submit(1, lambda *_: None)
    assert submit(2, lambda a, b, *_: draw(a, b)).images_without_masks == ["a.png", "b.png"]
    assert not doubts(submit(3, lambda a, *_: a.pop(0)))
    assert [len(labels(out, name)) for name in ("a.png", "b.png")] == [2, 3]


@pytest.mark.parametrize("name", ["export.json", "day{}.json"])
def test_a_task_that_is_back_in_an_earlier_state_is_read_again(label, task, out, name):
    task.draw("a", HERE)
    for day in range(3):
        task["c"][0]["category_id"] = 3 - task["c"][0]["category_id"]
        summary = label(corrections=(export := task.export(name.format(day))))
    if "day" in name:  # it could as well be a copy of the first
        ((base, images),) = doubts(summary)
        assert images == ["c.png"]
        assert not label(corrections=export, made_from=base).unread_edits
    assert not task.differs_from(out)
    assert not label(corrections=export).exports[0]["is_new"]


@pytest.mark.parametrize("base", [1, 2])
def test_another_base_keeps_a_resubmitted_tasks_edits(label, out, save, base):
    label(format="yolo")
    yolo_file(out, "c").write_text("\n".join(yolo_file(out, "c").read_text().splitlines()[1:]))
    label(format="label-studio-boxes")
    tasks = read(out / "tasks.json")
    for number, task in enumerate(tasks):
        task.update(id=number, annotations=task.pop("predictions"))
    for name, sent in (("first.json", tasks[2:3]), ("second.json", tasks)):
        del tasks[2]["annotations"][0]["result"][0]
        label(corrections=(export := save(name, sent)))
    label(corrections=export, made_from=base)
    assert len(labels(out, "c.png")) == 3
