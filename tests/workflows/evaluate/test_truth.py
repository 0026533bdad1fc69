"""COCO truth as exporters write it."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import pytest
from support.labels import SHAPES, TRUTH, perfect, read

from sam3_triton import InvalidInput
from sam3_triton.masks import rle
from sam3_triton.workflows.evaluate import evaluate_file, evaluate_model
from sam3_triton.workflows.label import label_folder


def with_images(*names):
    """The truth of the scenes in `folder`, under these paths."""
    truth, paths = read(TRUTH), dict(zip((1, 2, 5), names, strict=True))
    truth["images"] = [
        i | {"file_name": paths[i["id"]]} for i in truth["images"] if i["id"] in paths
    ]
    truth["annotations"] = [a for a in truth["annotations"] if a["image_id"] in paths]
    return truth


def is_right(result, objects=36):
    scores = result.overall
    return (scores.objects, scores.box_ap, scores.f1) == pytest.approx((objects, 1, 1))


def move(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)


@pytest.fixture
def expected(model, folder):
    return evaluate_model(model, TRUTH, folder, SHAPES).overall


def test_where_every_mask_is_a_crowd_they_are_objects(save):
    truth, guess = read(TRUTH), save("p.json", perfect())
    for annotation in truth["annotations"]:
        mask = annotation["segmentation"]
        annotation["iscrowd"], mask["counts"] = 1, rle.decompress(mask["counts"]).tolist()
    result = evaluate_file(save("t.json", truth), guess)
    assert is_right(result) and (result.overall.mask_ap, result.ignored) == pytest.approx((1, 0))
    assert result.warnings == ["All 36 masks are marked iscrowd, so they are scored as objects"]
    result = evaluate_file(save("t.json", truth), guess, crowds="ignore")
    assert (result.overall.objects, result.ignored) == (0, 36)
    truth["annotations"][0].update(iscrowd=0, segmentation=[])  # a rectangle among the masks
    assert is_right(evaluate_file(save("t.json", truth), guess))


@pytest.mark.parametrize("marked", [1, True, "1", "true", 1.0])
def test_ignored_crowds_are_always_counted(sam3, save, marked):
    truth, guess = read(TRUTH), save("p.json", perfect())
    assert "Crowd regions ignored: 0." in sam3("evaluate", TRUTH, guess)[1]
    for annotation in truth["annotations"][:3]:
        annotation["iscrowd"] = marked
    command = ["evaluate", save("t.json", truth), guess]
    status, table, messages = sam3(*command)
    assert status == 0 and "Crowd regions ignored: 3." in table and "--crowds objects" in messages
    for options, counts in [([], (33, 3)), (["--crowds", "objects"], (36, 0))]:
        result = json.loads(sam3(*command, "--json", *options)[1])
        assert (result["overall"]["objects"], result["ignored"]) == counts


@pytest.mark.parametrize("side", [0, 1], ids=["truth", "predictions"])
def test_boxes_dragged_backwards(save, side):
    files = [read(TRUTH), perfect()]
    for number, annotation in enumerate(files[side]["annotations"]):
        x, y, w, h = annotation["bbox"]
        ways = [[x + w, y + h, -w, -h], [x + w, y, -w, h], [x, y + h, w, -h]]
        annotation["bbox"] = ways[number % 3]
    assert is_right(evaluate_file(save("t.json", files[0]), save("p.json", files[1])))


@pytest.mark.parametrize("blank", ["absent", None, ""])
@pytest.mark.parametrize(
    ("entries", "fields"),
    [
        ("images", ["width", "height"]),
        ("annotations", ["id", "area", "iscrowd"]),
        ("annotations", ["bbox"]),
        ("annotations", ["segmentation"]),
        ("masks", ["size"]),
    ],
)
def test_fields_are_worked_out(save, entries, fields, blank):
    truth = read(TRUTH)
    lists = truth | {"masks": [a["segmentation"] for a in truth["annotations"]]}
    for entry in lists[entries]:
        for field in fields:
            entry.pop(field) if blank == "absent" else entry.update({field: blank})
    result = evaluate_file(save("t.json", truth), save("p.json", perfect()["annotations"]))
    assert is_right(result)
    assert result.overall.mask_ap == (None if "segmentation" in fields else pytest.approx(1))


def test_polygons_take_their_size_from_the_file_or_the_predictions(model, save, folder):
    truth = with_images("scene1.png", "scene2.png", "scene5.png")
    for annotation in truth["annotations"]:
        x, y, w, h = annotation["bbox"]
        annotation["segmentation"] = [[x, y, x + w, y, x + w, y + h, x, y + h]]

    def scores():
        path = save("t.json", truth)
        return [
            evaluate_model(model, path, folder, SHAPES).overall,
            evaluate_file(path, save("p.json", perfect())).overall,
            evaluate_file(path, save("p.json", results)).overall,
        ]

    results = [a for a in perfect()["annotations"] if a["image_id"] in (1, 2, 5)]
    whole = scores()
    for image in truth["images"]:
        image.update(width=None, height=0)
    assert scores() == whole and all(0 < s.mask_ap < 1 for s in whole)


def test_the_only_class_and_image_need_no_naming(save):
    box = {"bbox": [10, 20, 30, 40], "category_id": None}
    truth = {
        "images": [{"id": "1", "file_name": None, "path": "/a.png"}],
        "categories": [{"id": 1.0, "name": "ring"}],
        "annotations": [box],
    }
    results = [box | {"image_id": 1, "category_id": "1", "score": 0.9}]
    assert is_right(evaluate_file(save("t.json", truth), save("p.json", results)), 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": None}, "annotation 1 has no 'category_id'"),
        ({"bbox": None, "segmentation": None}, "annotation 1 has no 'bbox'"),
        ({"bbox": [1, None, 2, 3], "segmentation": []}, "annotation 1: its bbox must be"),
        ({"iscrowd": "maybe"}, "annotation 1: its iscrowd is 'maybe'"),
    ],
)
def test_what_cannot_be_worked_out_is_named(save, change, message):
    truth = read(TRUTH)
    truth["annotations"][0].update(change)
    with pytest.raises(InvalidInput, match=message):
        evaluate_file(save("t.json", truth), save("p.json", []))


def test_boxes_in_fractions_are_refused(save):
    truth = read(TRUTH)
    truth["annotations"] = [a | {"bbox": [0.1, 0.2, 0.3, 0.4]} for a in truth["annotations"]]
    with pytest.raises(InvalidInput, match="give pixels, not fractions"):
        evaluate_file(save("t.json", truth), save("p.json", []))


@pytest.mark.parametrize(
    "names",
    [
        ["C:\\data\\scene1.png", "C:\\data\\scene2.png", "C:\\data\\scene5.png"],
        ["../images/scene1.png", "/upload/1/scene2.png", "D:\\day 2\\Scene5.PNG"],
        ["scene1.png", "./scene2.png", "other/scene5.png"],
    ],
)
def test_paths_from_another_machine(model, save, folder, expected, names):
    truth = save("t.json", with_images(*names))
    result = evaluate_model(model, truth, folder, SHAPES)
    assert (result.overall, result.skipped, result.warnings) == (expected, {}, [])
    assert is_right(evaluate_file(truth, save("p.json", perfect())), expected.objects)
    move(folder / "scene5.png", folder / "a/b/scene5.png")
    result = evaluate_model(model, truth, classes=SHAPES)
    assert (result.overall, result.skipped) == (expected, {})


def test_equal_names_are_told_apart_by_their_folders_or_left_out(model, save, folder, expected):
    move(folder / "scene1.png", folder / "a/x.png")
    move(folder / "scene2.png", folder / "b/x.png")
    truth = save("t.json", with_images("/one/a/x.png", "C:\\two\\b\\x.png", "scene5.png"))
    assert evaluate_model(model, truth, folder, SHAPES).overall == expected
    truth = save("t.json", with_images("c/x.png", "b/x.png", "scene5.png"))
    result = evaluate_model(model, truth, folder, SHAPES)
    assert result.images == 2 and "its name is not unique" in result.skipped["c/x.png"]


def test_a_runs_masks_are_not_taken_for_its_images(model, folder, out):
    label_folder(model, folder, SHAPES, out, format="png")
    label_folder(model, folder, SHAPES, out, overlays=True)
    assert (out / "masks/scene1.png").exists()
    with pytest.raises(InvalidInput, match="name their folder with --images"):
        evaluate_model(model, out)


def test_a_backslash_in_a_files_name(model, save, folder, out, expected):
    move(folder / "scene1.png", folder / "a\\b.png")
    move(folder / "scene2.png", folder / "a/b.png")
    label_folder(model, folder, SHAPES, out)
    result = evaluate_model(model, out / "annotations.json", folder, SHAPES)
    assert (result.images, result.overall.mask_ap, result.skipped) == (3, pytest.approx(1), {})
    truth = save("t.json", with_images("a\\b.png", "a/b.png", "scene5.png"))
    result = evaluate_file(truth, out / "annotations.json")
    assert (result.overall.objects, result.overall.f1, result.warnings) == (expected.objects, 1, [])
    shutil.rmtree(folder / "a")
    assert list(evaluate_model(model, truth, folder, SHAPES).skipped) == ["a/b.png"]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_classes(save):
    def peak(classes):
        objects = [
            {"image_id": n // 4, "category_id": n % classes, "bbox": [5, 5, 20, 20], "score": 0.9}
            for n in range(4000)
        ]
        truth = {
            "images": [{"id": n, "file_name": f"{n}.png"} for n in range(1000)],
            "categories": [{"id": n, "name": f"class {n}"} for n in range(classes)],
            "annotations": objects,
        }
        path = save("t.json", truth)
        tracemalloc.start()
        try:
            assert is_right(evaluate_file(path, path), 4000)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    evaluate_file(TRUTH, save("p.json", perfect()))  # so that no import is counted
    assert peak(400) < 1.3 * peak(40)


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_chinese_name_is_printed(save, encoding):
    truth = perfect()
    truth["categories"][0]["name"] = "圆形"
    path = save("t.json", truth)
    done = subprocess.run(
        [sys.executable, "-m", "sam3_triton", "evaluate", path, path],
        env=os.environ | {"PYTHONIOENCODING": encoding},
        capture_output=True,
        check=True,
    )
    assert done.stdout.decode().splitlines()[1].split()[:3] == ["圆形", "7", "1.000"]
