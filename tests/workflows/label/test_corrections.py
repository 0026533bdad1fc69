"""What a person changes in the output reaches every format, and outlives every later run."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from support.labels import contents, editing, labels, mask_iou, mask_of, objects, read, yolo_file

from sam3_triton import Point
from sam3_triton.masks import rle

MISSED = "0 0.485 0.835 0.17 0.23"  # a ring of a.png that the model passes over
RINGS_AND_CIRCLES = ["circle"] * 3 + ["ring"] * 3  # in c.png


def annotations_of(coco, name):
    (image,) = (image["id"] for image in coco["images"] if image["file_name"] == name)
    return [a for a in coco["annotations"] if a["image_id"] == image]


@pytest.fixture
def corrected(label, out):
    """In a.png, the second ring is deleted and a missed one is drawn. Returns its annotations."""
    label(format="yolo")
    with editing(yolo_file(out, "a")) as lines:
        lines[1] = MISSED
    label()
    return objects(out)["a.png"]


def test_an_edit_reaches_every_format_and_is_marked(corrected, label, model, faded, out):
    drawn, kept = corrected
    assert (drawn["corrected"], drawn["score"], "corrected" in kept) == (True, 1, False)
    assert drawn["bbox"] == pytest.approx([128, 172.8, 54.4, 55.2]) and kept["score"] < 0.95
    images = read(out / "annotations.json")["images"]
    assert [image.get("corrected") for image in images] == [True, None, None, None]
    assert (out / "corrected.txt").read_text().splitlines()[1:] == ["a.png"]
    assert 0 < drawn["area"] == mask_of(drawn).sum() < 54 * 55 and model.boxes == 1
    for format in ("png", "label-studio", "yolo-seg"):
        assert label(format=format, conf=0.1).corrected == 1
    assert (np.asarray(Image.open(out / "instances/a.png")) == 1).sum() == drawn["area"]
    assert read(out / "masks.json")["images"][0]["corrected"]
    (prediction,) = read(out / "tasks.json")[0]["predictions"]
    assert (prediction["model_version"], len(prediction["result"])) == ("corrected", 2)
    assert len(yolo_file(out, "a").read_text().splitlines()) == 2
    assert len(yolo_file(out, "b").read_text().splitlines()) == 4 and model.boxes == 1


@pytest.mark.parametrize(
    "later",
    [{"conf": 0.1}, {"conf": 0.99, "min_area": 10**5, "max_detections": 1}, {"restart": True}],
    ids=str,
)
def test_a_correction_outlives_other_settings(corrected, label, out, later):
    label(**later)
    assert [a | {"id": 0} for a in objects(out)["a.png"]] == [a | {"id": 0} for a in corrected]


def test_a_correction_outlives_the_model_and_its_file(
    corrected, label, model, faded, out, tmp_path
):
    def shapes(name):
        return [(a["bbox"], a["segmentation"]) for a in objects(out)[name]]

    wanted, other = shapes("a.png"), replace(model.info(), fingerprint="other")
    model.info = lambda: other
    assert label(conf=0.1).resumed == 0 and shapes("a.png") == wanted
    away = (faded / "a.png").rename(tmp_path / "away.png")
    summary = label(prune=True)
    assert (summary.pruned, summary.corrected, summary.corrections_waiting) == (1, 0, 1)
    label(restart=True)
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Author", "someone")
    Image.open(away).save(faded / "back.png", pnginfo=tags)
    assert not label().corrections_waiting and shapes("back.png") == wanted
    Image.open(away).rotate(180).save(faded / "back.png")
    summary = label()
    assert (summary.corrected, summary.corrections_waiting) == (0, 1)
    shutil.copy(away, faded / "back.png")
    assert label().corrected == 1 and shapes("back.png") == wanted
    Image.open(away).rotate(180).save(faded / "back.png")
    label()
    shutil.copy(away, faded / "again.png")
    assert label().corrected == 1 and shapes("again.png") == wanted


@pytest.mark.parametrize("later", [{"restart": True}, {"prune": True}], ids=str)
def test_an_edit_is_read_before_anything_is_discarded(label, faded, out, tmp_path, later):
    label(format="yolo")
    yolo_file(out, "c").write_text("")
    away = (faded / "c.png").rename(tmp_path / "c.png")
    label(format="yolo", **later)
    away.rename(faded / "c.png")
    assert label().corrected == 1 and labels(out, "c.png") == []


def test_only_new_classes_add_objects(label, out):
    label(["ring"], format="yolo")
    yolo_file(out, "c").write_text("")
    label(["circle", "ring"], format="yolo")
    assert [line[0] for line in yolo_file(out, "c").read_text().splitlines()] == ["0"] * 3
    with editing(yolo_file(out, "c")) as lines:
        lines[0] = f"1{lines[0][1:]}"
    label({"hoop": "ring", "round": ["circle", "yellow circle"]})
    assert labels(out, "c.png") == ["hoop", "round", "round"]


def test_corrections_follow_their_classes(label, out):
    label(format="yolo")
    with editing(yolo_file(out, "c")) as lines:
        lines.append("0 0.2 0.9 0.1 0.1")
    for classes, wanted, waiting in [
        ({"circle": "ring", "ring": "circle"}, {"circle": 4, "ring": 3}, 0),  # swapped
        ({"hoop": "ring", "disc": "circle"}, {"hoop": 4, "disc": 3}, 0),
        ({"hoop": "red ring", "disc": "circle"}, {"hoop": 4, "disc": 3}, 0),
        ({"round": ["ring", "circle"]}, {"round": 7}, 0),
        (["circle"], {"circle": 3}, 4),
        (["ring", "circle"], {"ring": 4, "circle": 3}, 0),
    ]:
        summary = label(classes)
        assert labels(out, "c.png") == sorted(
            x for x, count in wanted.items() for _ in range(count)
        )
        assert summary.objects_without_class.total() == waiting


def test_a_class_that_is_split_keeps_what_it_can_tell(label, out):
    label({"round": ["ring", "circle"]}, format="yolo")
    with editing(yolo_file(out, "c")) as lines:
        lines.append("0 0.2 0.9 0.1 0.1")
    assert label().objects_without_class == {"round": 1}
    assert labels(out, "c.png") == RINGS_AND_CIRCLES


@pytest.mark.parametrize(
    ("format", "digits", "encoding"),
    [
        ("yolo", 2, "utf-8"),
        ("yolo", 4, "utf-16"),
        ("yolo-seg", 3, "utf-8-sig"),
        ("yolo-seg", 9, "utf-8"),
    ],
)
def test_yolo_files_that_are_only_saved_again_are_no_edits(label, out, format, digits, encoding):
    label(format=format, conf=0.05)
    for path in out.glob("labels/*/*"):
        rows = [line.split() for line in reversed(path.read_text().splitlines())]
        lines = [" ".join([row[0], *(f"{float(x):.{digits}f}" for x in row[1:])]) for row in rows]
        path.write_bytes("\r\n".join(lines).encode(encoding))
    summary = label(format=format)
    assert not (summary.corrected or summary.unread_edits or list(out.glob("edited-*")))
    assert len(yolo_file(out, "a").read_text().splitlines()) == 2


@pytest.mark.parametrize("format", ["coco", "coco-polygons"])
def test_a_coco_file_that_is_only_saved_again_is_no_edit(label, out, format):
    label(format=format, conf=0.05)
    before, coco = contents(out), read(out / "annotations.json")
    for number, annotation in enumerate(coco["annotations"]):
        shape = annotation["segmentation"]
        if format == "coco":
            shape["counts"] = rle.decompress(shape["counts"]).tolist()
        else:
            shape[:] = [[round(x) for x in piece] for piece in shape]
        annotation.update(id=number, bbox=[int(x) for x in annotation["bbox"]])
    coco["annotations"].reverse()
    (out / "annotations.json").write_text(json.dumps(coco, indent=1), "utf-8-sig", newline="\r\n")
    label(format=format, conf=0.05)
    assert contents(out) == before


def test_a_small_edit_is_one(label, out):
    label(format="yolo-seg")
    with editing(yolo_file(out, "d")) as lines:
        index, *numbers = lines[0].split()
        lines[0] = " ".join([index, *(f"{float(x) + 0.01:.6f}" for x in numbers)])
    label()
    with editing(out / "annotations.json") as coco:
        first, second, *_ = annotations_of(coco, "c.png")
        first["bbox"][2] += 2
        (mask := mask_of(second))[0, 0] = True
        second["segmentation"]["counts"] = rle.encode(mask)
    label()
    marked = {name: sum("corrected" in a for a in own) for name, own in objects(out).items()}
    assert marked == {"a.png": 0, "b.png": 0, "c.png": 2, "d.png": 1}
    now = {a["id"]: a for a in objects(out)["c.png"]}
    assert all(now[a["id"]]["segmentation"] == a["segmentation"] for a in (first, second))
    assert now[first["id"]]["bbox"] == pytest.approx(first["bbox"])


def test_an_edit_that_is_undone_brings_the_object_back(label, out):
    label()
    before = objects(out)["c.png"]
    label(format="yolo")
    original = yolo_file(out, "c").read_text()
    yolo_file(out, "c").write_text("")
    label(format="yolo")
    yolo_file(out, "c").write_text(original)
    label()
    assert objects(out)["c.png"] == before


def test_a_tool_that_saves_an_old_version_undoes_nothing(label, faded, out, tmp_path, caplog):
    label(format="yolo")
    label()
    held = shutil.copy(out / "annotations.json", tmp_path / "held.json")
    yolo_file(out, "c").write_text("")
    shutil.copy(faded / "a.png", faded / "e.png")
    assert "earlier labels" not in caplog.text
    label(conf=0.3)
    assert "data.yaml has earlier labels" in caplog.text
    with editing(held, out / "annotations.json") as coco:
        coco["annotations"].remove(annotations_of(coco, "d.png")[0])
    assert label(conf=0.3).corrected == 2
    assert [len(own) for own in objects(out).values()] == [2, 3, 0, 4, 2]


@pytest.mark.parametrize("mode", ["P", "RGB"])
def test_painting_in_the_class_mask(label, out, mode):
    label()
    erased, relabelled, grown, *untouched = objects(out)["c.png"]
    label(format="png")
    with Image.open(out / "masks/c.png") as picture:
        pixels, palette = np.array(picture), picture.getpalette()
    pixels[mask_of(erased)], pixels[mask_of(relabelled)] = 0, 3 - relabelled["category_id"]
    x, y, w, h = map(int, grown["bbox"])
    pixels[y : y + h, x : x + w] = grown["category_id"]
    pixels[230:236, 2:8] = pixels[230:236, 12:18] = 2
    (picture := Image.fromarray(pixels)).putpalette(palette)
    picture.convert(mode).save(out / "masks/c.png")
    Image.open(out / "masks/d.png").convert(mode).save(out / "masks/d.png", optimize=True)
    assert label(format="png").corrected == 1
    assert (np.asarray(Image.open(out / "masks/c.png")) == pixels).all()
    label()
    now = {a["id"]: a for a in objects(out)["c.png"]}
    assert erased["id"] not in now and all(now.pop(a["id"]) == a for a in untouched)
    assert now[relabelled["id"]]["label"] != relabelled["label"]
    assert now.pop(relabelled["id"])["segmentation"] == relabelled["segmentation"]
    assert now.pop(grown["id"])["area"] >= w * h
    assert [(a["label"], a["area"]) for a in now.values()] == [("circle", 36)] * 2


def test_painting_in_the_instance_mask(label, out):
    label(format="png")
    ids = np.array(Image.open(out / "instances/c.png"))
    left = ids == 1
    left[:, int(np.nonzero(left)[1].mean()) :] = False
    ids[left], ids[ids == 2] = 40, 0
    Image.fromarray(ids).save(out / "instances/c.png")
    label()
    masks = list(map(mask_of, objects(out)["c.png"]))
    assert len(masks) == 6
    assert [max(mask_iou(mask, ids == n) for mask in masks) for n in (1, 40)] == [1, 1]


def test_a_box_stays_a_box_until_a_model_can_select(label, model, out):
    whole = model.info()
    model.info = lambda: replace(whole, tasks=("detect",))
    label(format="yolo")
    yolo_file(out, "a").write_text(MISSED)
    assert label(format="yolo-seg").boxes_without_masks == 1
    assert len(yolo_file(out, "a").read_text().split()) == 9
    label()
    drawn = objects(out)["a.png"][0]
    filled = rle.area(drawn["segmentation"]["counts"]) / np.prod(drawn["bbox"][2:])
    assert filled == pytest.approx(1, abs=0.03) and not model.boxes
    model.info = lambda: whole
    assert not label().boxes_without_masks
    assert objects(out)["a.png"][0]["segmentation"] != drawn["segmentation"]


@pytest.mark.parametrize("fault", ["elsewhere", "a speck"])
def test_a_box_gets_no_mask_that_does_not_fit_it(label, model, pipeline, out, fault):
    select = model.select

    def elsewhere(image, _):
        return select(image, [[Point(44, 47)]])

    model.select = elsewhere if fault == "elsewhere" else pipeline.select  # of the faded picture
    label(format="yolo")
    yolo_file(out, "a").write_text(MISSED)
    assert label().boxes_without_masks == 1


def test_a_box_that_is_moved_off_its_mask_gets_another(label, out):
    label()
    with editing(out / "annotations.json") as coco:
        annotations_of(coco, "a.png")[0]["bbox"] = [128, 173, 54, 55]  # onto the missed ring
    label()
    mask = mask_of(objects(out)["a.png"][0])
    assert mask[173:228, 128:182].sum() > max(0.9 * mask.sum(), 500)


def test_with_tiles_a_box_is_outlined_in_its_place(label, faded, out):
    for name in "abc":
        (faded / f"{name}.png").unlink()
    label(["ring"], format="yolo", tile=240)
    yolo_file(out, "d").write_text(f"0 {162 / 320} {117 / 241} {66 / 320} {66 / 241}")  # a circle
    label(["ring", "circle"], tile=240)
    drawn, *circles = map(mask_of, objects(out)["d.png"])
    assert max(mask_iou(drawn, circle) for circle in circles) > 0.9


def test_edits_in_two_files_are_merged_and_a_conflict_is_reported(label, out):
    label(format="yolo")
    label()
    with editing(yolo_file(out, "c")) as lines:
        lines[0] = "0 0.2 0.55 0.2 0.25"
        del lines[1]
    os.utime(yolo_file(out, "c"), (1, 1))
    with editing(out / "annotations.json") as coco:
        first, second, third, *_ = annotations_of(coco, "c.png")
        coco["annotations"].remove(third)
        first["bbox"][0] += 9
    for format in ("coco", "yolo", "coco"):
        (conflict,) = label(format=format).conflicts
    now = {a["id"]: a for a in objects(out)["c.png"]}
    assert len(now) == 4 and not {second["id"], third["id"]} & now.keys()
    assert now[first["id"]]["bbox"] == pytest.approx(first["bbox"])
    assert (conflict["image"], conflict["kept"]["file"]) == ("c.png", "annotations.json")
    assert conflict["other"]["box"] == [32, 102, 96, 162]
    assert "0 0.2 0.55" in next(out.glob("edited-*/labels/*/c.txt")).read_text()
    assert "Edits that disagree" in (out / "review.html").read_text()


def test_an_edit_that_cannot_be_read_is_named_and_kept(label, out):
    label(format="yolo", val=0)
    label(format="png")
    label()
    yolo_file(out, "a").write_text(f"{MISSED}\n7 0.5 0.5 0.1 0.1\n")
    Image.new("L", (5, 5)).save(out / "masks/b.png")
    (out / "annotations.json").write_text("{")
    summary = label(format="yolo")
    assert summary.unread_edits["labels/train/a.txt"] == "line 2: the class 7 has no name"
    assert "it is 5 x 5" in summary.unread_edits["masks/b.png"]
    assert "not JSON" in summary.unread_edits["annotations.json"] and not summary.corrected
    with editing(yolo_file(out, "a")) as lines:
        lines[1] = "2 0.5 0.5 0.1 0.1"
    label(["ring", "circle", "square"])
    assert labels(out, "a.png") == ["ring", "square"]
    assert (out / "edited-1/annotations.json").read_text() == "{"


def test_a_file_that_a_power_cut_emptied_is_no_edit(label, out):
    label(format="yolo")
    path = yolo_file(out, "c")
    before, status = path.read_text(), path.stat()
    path.write_text("")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not label(format="yolo").corrected and path.read_text() == before


def test_the_list_hands_an_image_back_to_the_model(corrected, label, out):
    (out / "corrected.txt").write_text("")
    label(format="yolo")
    assert not (out / "corrected.txt").exists() and MISSED not in yolo_file(out, "a").read_text()
    (out / "corrected.txt").write_bytes("a.png\r\n".encode("utf-8-sig"))
    label()
    assert objects(out)["a.png"] == corrected and not list(out.glob("edited-*/corrected.txt"))
    (out / "corrected.txt").write_text("# my note")
    label()
    assert [path.read_text() for path in out.glob("edited-*/corrected.txt")] == ["# my note"]


def test_deleting_a_copy_excludes_its_image(label, faded, out):
    label(format="png", copy_images=True)
    label(format="yolo")
    next(out.glob("images/*/a.png")).unlink()
    (faded / "b.png").unlink()
    for options in ({"format": "yolo"}, {"copy_images": True, "conf": 0.2}):
        summary = label(**options)
        assert (summary.images, summary.excluded, summary.kept_without_source) == (3, 1, 1)
        assert not list(out.rglob("a.*"))
    assert label(restart=True).excluded == 1
    with editing(out / "excluded.txt") as lines:
        lines[1:] = ["c.png"]
    label()
    assert list(objects(out)) == ["a.png", "d.png"]
    with editing(out / "annotations.json") as coco:
        del coco["images"][1]
    assert label(format="yolo").excluded == 2


def test_a_copy_that_is_put_back_or_a_cleared_folder_excludes_nothing(label, out, tmp_path):
    label(format="yolo")
    before, copy = contents(out), next(out.glob("images/train/*"))
    copy.rename(tmp_path / "away.png")
    assert label(format="yolo").excluded == 1
    (tmp_path / "away.png").rename(copy)
    label(format="yolo")
    assert contents(out) == before
    shutil.rmtree(out / "images")
    label(format="yolo")
    assert contents(out) == before
