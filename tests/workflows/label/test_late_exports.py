"""Exports that come back out of order, or after their pictures' names have changed."""

import shlex
from copy import deepcopy

import pytest
from PIL import Image
from support.labels import Task, editing, labels, objects, read

from sam3_triton.workflows.label.summary import describe_doubts

HERE, THERE = [20, 200, 30, 30], [200, 200, 30, 30]


def studios(label, out, save):
    """Two exports of one annotation, with one object of c.png deleted and then two."""
    label(format="label-studio-boxes")
    task = read(out / "tasks.json")[2]
    task["annotations"] = task.pop("predictions")
    for day in (1, 2):
        del task["annotations"][0]["result"][0]
        task["annotations"][0]["updated_at"] = f"2025-05-0{day}T09:00:00.123456Z"
        yield save(f"{day}.json", [task])


def cvats(label, out, save):
    label()
    own = objects(out)["c.png"]
    for day in (1, 2):
        boxes = "".join(
            f'<box label="{label}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>'
            for label, (x, y, w, h) in ((a["label"], a["bbox"]) for a in own[day:])
        )
        meta = f"<task><id>7</id></task><dumped>2025-05-0{day} 09:00:00.123456+00:00</dumped>"
        (path := out.parent / f"{day}.xml").write_text(
            f'<annotations><meta>{meta}</meta><image name="c.png">{boxes}</image></annotations>'
        )
        yield path


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("tool", [studios, cvats])
def test_an_older_export_of_a_task_undoes_nothing(label, out, save, tool, together):
    older, newer = tool(label, out, save)
    if not together:
        label(corrections=newer)
    for _ in range(2):
        summary = label(corrections=[newer, older] if together else older)
        assert summary.exports[-1]["outdated"] == {str(newer): ["c.png"]}
        assert len(labels(out, "c.png")) == 4
    advice = describe_doubts(summary.exports[-1])[0].partition("run again with ")[2]
    assert shlex.split(advice) == ["--corrections", str(older), "--made-from", str(newer)]
    assert not label(corrections=older, made_from=newer).exports[0]["outdated"]
    assert len(labels(out, "c.png")) == 5


@pytest.mark.parametrize("drawn", [False, True])
def test_a_zips_date_tells_where_it_has_no_ids(label, task, out, drawn):
    task.draw("a", HERE) if drawn else task["a"].pop()
    older = task.export("monday.zip", day=1)
    task.draw("a", THERE)
    del task["c"][0]
    label(corrections=task.export("friday.zip", day=5))
    label(corrections=older)
    assert not task.differs_from(out)


def test_another_persons_older_export_is_merged(label, task, out):
    other = deepcopy(task)
    del task["c"][0], other["c"][:2]
    label(corrections=task.export("friday.zip", day=5))
    assert not label(corrections=other.export("monday.zip", day=1)).exports[0]["outdated"]
    assert not other.differs_from(out)


def refill(folder, names="abcd"):
    for path in (folder / f"{name}.png" for name in names):
        with Image.open(path) as picture:
            picture.rotate(180).save(path)


def swap(folder):
    for old, new in ("ax", "ca", "xc"):
        (folder / f"{old}.png").rename(folder / f"{new}.png")


@pytest.mark.parametrize("runs_between", [0, 1])
def test_an_export_follows_its_pictures_to_their_new_names(label, task, faded, out, runs_between):
    del task["c"][0], task["d"][0]
    swap(faded)
    (faded / "d.png").rename(faded / "e.png")
    for _ in range(runs_between):
        label()
    summary = label(corrections=task.export("first.json"))
    assert summary.exports[0]["changed"] == ["a.png", "e.png"] and not summary.unread_edits
    assert [len(own) for own in objects(out).values()] == [5, 2, 2, 4]
    task = Task(out)
    del task["c"][0]
    assert label(corrections=task.export("second.json")).exports[0]["changed"] == ["c.png"]
    assert not task.differs_from(out)


@pytest.mark.parametrize("names", ["a", "abcd"], ids=["edited", "refilled"])
def test_an_export_does_not_reach_a_new_picture_of_the_same_name(label, task, faded, out, names):
    task.draw("a", HERE)
    earlier = {path: path.read_bytes() for path in faded.iterdir()}
    refill(faded, names)
    label()
    before = objects(out)
    label(corrections=task.export("export.json"))
    assert objects(out) == before
    for path, data in earlier.items():
        path.write_bytes(data)
    label()
    assert not task.differs_from(out), "its edit has waited for the picture"


@pytest.mark.parametrize("days", [(None, None), (1, 5)], ids=["undated", "dated"])
def test_an_export_that_only_undoes_may_be_older_unless_dated(label, task, out, days):
    task.draw("a", HERE)
    less = task.export("less.zip", day=days[1])
    del task["c"][0]
    label(corrections=task.export("more.zip", day=days[0]))
    (export,) = label(corrections=less).exports
    assert task.differs_from(out) == ["c.png"]
    assert [doubt["made_from"] for doubt in export["doubts"]] == ([] if days[0] else ["1"])
    label(corrections=less, made_from=1)
    assert not task.differs_from(out)


@pytest.mark.parametrize("option", ["prune", "restart"])
def test_an_export_of_forgotten_pictures_does_not_reach_their_namesakes(
    label, task, faded, out, option
):
    del task["c"][0]
    refill(faded)
    label()
    label(**{option: True})
    before = objects(out)
    summary = label(corrections=task.export("late.json"))
    assert objects(out) == before and len(summary.unread_edits) == 4
    assert all("pruned or discarded" in reason for reason in summary.unread_edits.values())
    task = Task(out)
    del task["c"][0]
    assert not (label(corrections=task.export("new.json")).unread_edits or task.differs_from(out))
    task.images = {"d.png": []}
    task.draw("d", HERE)
    (reason,) = label(corrections=(drawn := task.export("drawn.json"))).unread_edits.values()
    label(corrections=drawn, made_from=int(reason.rpartition(" ")[2]))
    assert [a["bbox"] for a in objects(out)["d.png"]] == [HERE]


def test_former_names_outlive_a_restart(label, task, faded, out):
    del task["c"][0]
    swap(faded)
    label(restart=True)
    for _ in range(2):
        assert not label(corrections=task.export("late.json")).unread_edits
        assert [len(own) for own in objects(out).values()] == [5, 2, 2, 5]
        label(restart=True)


def test_an_export_finds_the_copies_that_a_refill_has_left(label, faded, out):
    label(copy_images=True)
    task = Task(out)
    del task["c"][0]
    refill(faded)
    summary = label(copy_images=True, corrections=task.export("late.json"))
    assert summary.exports[0]["changed"] == ["the earlier c.png"] and not summary.unread_edits
    assert len(labels(out, "c.png")) == 5


def test_an_emptied_image_that_was_retouched_is_asked_about(label, task, faded):
    task["c"].clear()
    refill(faded, "c")
    (reason,) = label(corrections=task.export("late.json")).unread_edits.values()
    assert "several pictures" in reason


@pytest.mark.parametrize("change", [swap, refill])
def test_our_coco_file_saved_from_an_old_copy_keeps_its_pictures(label, faded, out, save, change):
    label()
    held = save("held.json", read(out / "annotations.json"))
    change(faded)
    label()
    before = objects(out)
    with editing(held, out / "annotations.json") as coco:
        del coco["annotations"][0]  # of the first a.png
    assert not label().excluded
    assert objects(out) == before | ({"c.png": before["c.png"][1:]} if change is swap else {})


def test_an_old_copy_of_our_coco_file_undoes_no_edit_made_in_it_since(label, out, save, caplog):
    label()
    held = save("held.json", read(out / "annotations.json"))
    with editing(out / "annotations.json") as coco:
        del coco["annotations"][-1]
    label()
    with editing(held, out / "annotations.json") as coco:
        del coco["annotations"][0]
    label()
    assert [len(own) for own in objects(out).values()] == [1, 2, 6, 4]
    assert "lacks the corrections of d.png" in caplog.text
