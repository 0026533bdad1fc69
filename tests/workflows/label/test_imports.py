"""--corrections, with files laid out as Label Studio and CVAT export them."""

import json
import zipfile
from dataclasses import replace
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import pytest
from PIL import Image
from support.labels import contents, editing, labels, mask_iou, mask_of, objects, read, yolo_file
from support.pictures import oriented

from sam3_triton import InvalidInput
from sam3_triton.masks import brush, rle


def submitted(task, number=1, **more):
    """A task whose prediction a person has accepted."""
    annotation = {"id": number, "result": task["predictions"][0]["result"], **more}
    return {"id": number, "project": 1, "data": task["data"], "annotations": [annotation]}


def region(kind, label, size=(320, 240), **value):
    sizes = {"original_width": size[0], "original_height": size[1]}
    return {"id": f"{kind}{value}", "type": kind, **sizes, "value": value | {kind: [label]}}


def task(address, *regions, number=1):
    return {"id": number, "data": {"image": address}, "annotations": [{"result": list(regions)}]}


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def cvat_xml(out, names=("ring", "circle")):
    """The run's COCO file as CVAT has it: each mask in rows, within its bounds."""
    root = Element("annotations")
    listed = SubElement(SubElement(SubElement(root, "meta"), "task"), "labels")
    for name in names:
        SubElement(SubElement(listed, "label"), "name").text = name
    for name, own in objects(out).items():
        image = SubElement(root, "image", name=name)
        for annotation in own:
            y, x = np.nonzero(mask := mask_of(annotation))
            crop = mask[y.min() : y.max() + 1, x.min() : x.max() + 1]
            runs = ", ".join(map(str, rle.decompress(rle.encode(crop.T))))
            place = (x.min(), y.min(), *crop.shape[::-1])
            sides = dict(zip(("left", "top", "width", "height"), map(str, place), strict=True))
            SubElement(image, "mask", sides, label=annotation["label"], rle=runs)
    return root


@pytest.mark.parametrize("format", ["label-studio", "label-studio-boxes"])
def test_our_tasks_come_back_whatever_has_changed_since(label, faded, out, save, format):
    label(["ring"], format=format)
    a, b, c, _ = read(out / "tasks.json")
    del c["predictions"][0]["result"][0]
    export = save(
        "export.json", [submitted(a), submitted(b, 2, was_cancelled=True), submitted(c, 3)]
    )
    (faded / "c.png").rename(faded / "e.png")
    classes = {"hoop": "ring", "circle": "circle"}
    label(classes, conf=0.2)
    assert label(classes, conf=0.2, corrections=export).corrected == 2
    assert [len(objects(out)[name]) for name in ("a.png", "b.png")] == [2, 3]
    assert labels(out, "e.png") == ["circle"] * 3 + ["hoop"] * 2
    assert not any("corrected" in a for own in objects(out).values() for a in own)


def test_label_studios_shapes_on_a_first_run(label, model, faded, out, save):
    (faded / "a.png").rename(faded / "a b.png")
    beside = region("rectangle", "", x=50, y=50, width=10, height=10)
    regions = [
        region("polygonlabels", "Ring", points=[[10, 10], [20, 10], [20, 20], [10, 20]]),
        region("rectanglelabels", "circle", x=50, y=10, width=10, height=5, rotation=90),
        region("ellipselabels", "circle", x=80, y=80, radiusX=5, radiusY=5),
        region("keypointlabels", "ring", x=5, y=5),
        region("rectanglelabels", "dog", x=5, y=70, width=10, height=10),
        beside,
        {"id": beside["id"], "type": "labels", "value": {"labels": ["ring"]}},
    ]
    export = save("export.json", [task("/data/upload/3/0a1b2c3d-a_b.png", *regions)])
    assert label(corrections=export).objects_without_class == {"dog": 1}
    assert [(a["label"], a["bbox"]) for a in objects(out)["a b.png"]] == [
        ("ring", [32, 24, 32, 24]),
        ("circle", [148, 24, 12, 32]),
        ("circle", [240, 180, 32, 24]),
        ("ring", [160, 120, 32, 24]),
    ]
    label(["ring", "circle", "dog"])
    assert labels(out, "a b.png").count("dog") == 1 and model.boxes == 2


def box(name):
    return region("rectanglelabels", name, x=1, y=1, width=9, height=9)


def test_an_export_corrects_only_the_classes_that_it_shows_it_had(label, out, save, caplog):
    label()
    point = region("keypointlabels", "circle", x=5, y=5)
    elsewhere = task("a.png", box("circle"), number=2) | {"project": 2}
    label(corrections=save("export.json", [task("c.png", box("ring"), point), elsewhere]))
    assert labels(out, "c.png") == ["circle"] * 3 + ["ring"]
    assert labels(out, "a.png") == ["circle", "ring", "ring"]
    assert "has no circle at all, so it leaves the 3 in its images alone" in caplog.text
    label(conf=1)
    assert labels(out, "c.png") == ["ring"], "the circles are not frozen"
    assert label(corrections=save("empty.json", [task("b.png", number=3)])).corrected == 2


@pytest.mark.parametrize("where", ["annotations", "drafts", "predictions"])
def test_a_class_that_any_task_has_was_offered_in_all(label, out, save, where):
    label()
    other = task("a.png", number=2) | {where: [{"result": [box("circle")]}]}
    label(corrections=save("export.json", [task("c.png", box("ring")), other]))
    assert labels(out, "c.png") == ["ring"]


def test_a_later_export_can_delete_the_last_object_of_a_class(label, out, save):
    label()
    for names in (["circle", "ring"], ["ring"], []):
        label(corrections=save("export.json", [task("c.png", *map(box, names))]))
        assert labels(out, "c.png") == names


@pytest.mark.parametrize("is_ours", [True, False])
def test_only_this_outputs_tasks_have_offered_all_its_classes(label, out, tmp_path, save, is_ours):
    place = out if is_ours else tmp_path / "other"
    label(["ring", "circle"] if is_ours else ["ring"], place, format="label-studio-boxes")
    label()
    c = read(place / "tasks.json")[2]
    regions = c["predictions"][0]["result"]
    regions[:] = [x for x in regions if x["value"]["rectanglelabels"] == ["ring"]]
    label(corrections=save("export.json", [submitted(c)]))
    assert labels(out, "c.png") == ["circle"] * (0 if is_ours else 3) + ["ring"] * 3


@pytest.mark.parametrize("listing", ["without it", "as a tag", "none"])
def test_cvat_corrects_only_the_classes_that_it_had(label, out, tmp_path, listing):
    label()
    root = cvat_xml(out, ["ring"] if listing == "without it" else ["ring", "circle"])
    if listing == "as a tag":
        SubElement(root.findall("meta/task/labels/label")[1], "type").text = "tag"
    elif listing == "none":
        root.remove(root.find("meta"))
    for image in root.iter("image"):
        image[:] = image.findall("mask[@label='ring']")
    del root.find("image[@name='c.png']")[0]
    assert label(corrections=saved(root, tmp_path)).corrected == 1
    assert labels(out, "c.png") == ["circle"] * 3 + ["ring"] * 2


def saved(upload, folder):
    is_xml = isinstance(upload, Element)
    (folder / "export").write_bytes(tostring(upload) if is_xml else json.dumps(upload).encode())
    return folder / "export"


def uploaded(out, tool):
    """The labels in a tool that has both classes. Also what deletes an image's weakest object."""
    if tool == "cvat":
        root = cvat_xml(out)
        return root, lambda name: root.find(f"image[@name='{name}']").__delitem__(-1)
    coco = read(out / "annotations.json") | {"info": {}}
    coco["categories"] = [{"id": 1, "name": "ring"}, {"id": 2, "name": "circle"}]
    weakest = {name: own[-1]["id"] for name, own in objects(out).items() if own}

    def delete(name):
        coco["annotations"] = [a for a in coco["annotations"] if a["id"] != weakest[name]]

    return coco, delete


@pytest.mark.parametrize(
    ("tool", "between"),
    [
        ("cvat", {"conf": 0.2}),
        ("coco", {"conf": 0.95, "min_area": 50}),
        ("coco", {"conf": 0.2, "restart": True}),
        ("cvat", "another model"),
    ],
    ids=str,
)
def test_an_export_is_read_against_the_run_that_it_came_from(
    label, model, out, tmp_path, tool, between
):
    label(["ring"], conf=0.1)
    label(["ring"])
    upload, delete = uploaded(out, tool)
    delete("c.png")
    if between == "another model":
        other, segment, between = replace(model.info(), fingerprint="other"), model.segment, {}
        model.info = lambda: other
        model.segment = lambda *given, **options: segment(*given, **options)[1:]
    classes, later = {"hoop": "ring", "circle": "circle"}, between | {"restart": False}
    label(classes, **between)
    before = objects(out)
    assert label(classes, **later, corrections=saved(upload, tmp_path)).corrected == 1
    assert objects(out) | {"c.png": []} == before | {"c.png": []}
    circles = [a["label"] for a in before["c.png"] if a["label"] == "circle"]
    assert circles and labels(out, "c.png") == [*circles, "hoop", "hoop"]
    assert not any("corrected" in a for a in objects(out)["c.png"])


@pytest.mark.parametrize("tool", ["cvat", "coco"])
def test_deleting_what_a_lower_threshold_added_is_an_edit(label, out, tmp_path, tool):
    """It leaves a.png as the first run had it, but b.png shows what was uploaded."""
    label()
    label(conf=0.2)
    upload, delete = uploaded(out, tool)
    delete("a.png")
    assert label(conf=0.1, corrections=saved(upload, tmp_path)).corrected == 1
    assert (len(labels(out, "a.png")), len(labels(out, "b.png"))) == (2, 4)


@pytest.mark.parametrize("tasks", [1, 2])
def test_images_from_several_runs_are_untouched(label, model, out, tmp_path, tasks):
    label(conf=0.2)
    root = cvat_xml(out)
    if tasks == 1:
        other, segment = replace(model.info(), fingerprint="other"), model.segment
        model.info = lambda: other
        model.segment = lambda *given, **options: segment(*given, **options)[1:]
    label(conf=0.1 if tasks == 1 else 0.5)
    root[1] = cvat_xml(out)[1]
    if tasks == 2:
        root[1].set("task_id", "2")
    label(conf=0.7)
    assert not label(corrections=saved(root, tmp_path)).corrected


def test_labels_made_by_hand_settle_every_class_that_they_list(label, out, save):
    label(["ring"])
    label()
    coco = {
        "images": [{"id": 1, "file_name": "c.png"}],
        "categories": [{"id": 1, "name": "ring"}, {"id": 2, "name": "circle"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9]}],
    }
    label(corrections=save("truth.json", coco))
    assert labels(out, "c.png") == ["ring"]


def test_a_smart_clicks_two_results_are_one_object(label, out, save):
    mask = np.zeros((240, 320), bool)
    mask[10:30, 40:50] = True
    parts = [
        region(kind, name, rle=brush.encode(mask), x=1, y=1, width=9, height=9) | {"id": "same"}
        for kind, name in (("rectanglelabels", "circle"), ("brushlabels", "ring"))
    ]
    label(corrections=save("export.json", [task("a.png", *parts)]))
    (annotation,) = objects(out)["a.png"]
    assert annotation["label"] == "ring" and (mask_of(annotation) == mask).all()


def test_label_studios_coco_of_a_rotated_photograph(label, out, save, caplog):
    """It has the size as stored, with polygons stretched to that, and boxes upright."""
    label()
    coco = {
        "info": {"contributor": "Label Studio"},
        "images": [
            {"id": 0, "file_name": "../upload/1/0a1b2c3d-a.png", "width": 240, "height": 320},
            {"id": 1, "file_name": "c.png", "width": None, "height": None},  # not annotated yet
        ],
        "categories": [{"id": 0, "name": "ring"}],
        "annotations": [
            {"image_id": 0, "category_id": 0, "segmentation": [[24, 32, 48, 32, 48, 64, 24, 64]]},
            {"image_id": 0, "category_id": 0, "segmentation": [], "bbox": [280, 10, 30, 30]},
        ],
    }
    label(corrections=save("result.json", coco))
    assert [a["bbox"] for a in objects(out)["a.png"]] == [[32, 24, 32, 24], [280, 10, 30, 30]]
    assert len(labels(out, "c.png")) == 6 and "these 1 keep their labels" in caplog.text


def test_cvats_xml_changes_only_what_was_changed(label, out, tmp_path):
    label()
    before, root = objects(out), cvat_xml(out)
    image = root.find("image[@name='c.png']")
    image.attrib |= {"width": "320", "height": "240"}
    image.remove(image[0])
    image[0].set("label", "circle")
    for points in ("2,200;12,200;12,210;2,210", "22,200;32,200;32,210;22,210"):
        SubElement(image, "polygon", label="ring", points=points, group_id="1")
    SubElement(image, "box", label="ring", xtl="250", ytl="190", xbr="300", ybr="230")
    export = zipped(tmp_path / "task.zip", {"annotations.xml": tostring(root), "images/c.png": ""})
    assert label(corrections=export).corrected == 1
    changed = [a for a in objects(out)["c.png"] if "corrected" in a]
    assert [a["bbox"] for a in changed[1:]] == [[2, 200, 30, 10], [250, 190, 50, 40]]
    assert (changed[0]["label"], changed[1]["area"]) == ("circle", 200)
    assert mask_iou(mask_of(changed[0]), mask_of(before["c.png"][1])) == 1

    # Neither the same file nor a later export freezes what nobody has touched.
    label(conf=0.2, corrections=export)
    image.remove(image[-1])
    later = zipped(tmp_path / "later.zip", {"annotations.xml": tostring(root)})
    summary = label(conf=0.2, corrections=[export, later])
    assert (summary.corrected, summary.conflicts) == (1, [])
    assert [len(own) for own in objects(out).values()] == [3, 3, 6, 5]


def test_a_coco_zip_settles_only_its_own_classes_and_undoes_nothing(label, out, tmp_path):
    label(format="yolo")
    label()
    coco = read(out / "annotations.json") | {"info": {}}
    coco["categories"] = coco["categories"][:1]
    rings = [a | {"iscrowd": 1} for a in coco["annotations"] if a["category_id"] == 1]
    coco["annotations"] = rings[:-1]
    export = zipped(tmp_path / "x.zip", {"annotations/instances_default.json": json.dumps(coco)})
    yolo_file(out, "c").write_text("")
    label()
    assert label(corrections=export).corrected == 2
    assert (labels(out, "c.png"), labels(out, "d.png")) == ([], ["circle"] * 2 + ["ring"] * 2)
    label(format="yolo")
    yolo_file(out, "d").write_text("")
    for restart in (False, True, False):
        label(corrections=export, restart=restart)
        assert labels(out, "d.png") == []


def test_two_people_who_disagree_are_reported(label, out, tmp_path):
    label()
    with editing(out / "annotations.json", tmp_path / "first.json") as coco:
        coco["annotations"][0]["category_id"] = 2
    with editing(out / "annotations.json", tmp_path / "second.json") as coco:
        del coco["annotations"][0]
    label(corrections=tmp_path / "first.json")
    (conflict,) = label(corrections=tmp_path / "second.json").conflicts
    assert conflict["kept"] == {"file": str(tmp_path / "second.json"), "deleted": True}
    assert conflict["other"]["class"] == "circle" and labels(out, "a.png") == ["ring"]
    for name, other in (("disc", "ring"), ("ring", "circle"), ("circle", "ring")):
        (conflict,) = label({other: "ring", name: "circle"}).conflicts
        assert conflict["other"]["class"] == name
        assert f"has {name} at" in (out / "review.html").read_text()


def test_a_task_that_cannot_be_used_is_named_and_the_others_go_on(label, faded, out, save):
    for folder in ("x", "y"):
        (faded / folder).mkdir()
        (faded / folder / "twin.png").write_bytes((faded / "a.png").read_bytes())
    (faded / "turned.webp").write_bytes(oriented(Image.open(faded / "a.png"), 3, "WEBP"))
    box = {"x": 1, "y": 1, "width": 9, "height": 9}
    tasks = {
        "/data/local-files/?d=faded/x/twin.png": ([], None),
        "/data/upload/1/0a1b2c3d-twin.png": ([], "it could be x/twin.png or y/twin.png"),
        "s3://bucket/z/twin.png": ([], "no such image"),
        "a.png": ([region("rectanglelabels", "ring", (240, 320), **box)], "EXIF rotation"),
        "turned.webp": ([], "browsers ignore"),
        "c.png": ([region("brushlabels", "ring", rle=[1, 2])], "damaged"),
        "d.png": ([region("bitmasklabels", "ring")], "a bitmask is not read"),
    }
    label()
    export = save("e.json", [task(name, *regions) for name, (regions, _) in tasks.items()])
    summary = label(corrections=export)
    assert summary.corrected == 1 and labels(out, "x/twin.png") == []
    for name, (_, reason) in list(tasks.items())[1:]:
        assert reason in summary.unread_edits[f"{export}: {name}"]


def test_a_file_that_cannot_be_used_changes_nothing(label, out, tmp_path):
    label(format="label-studio-boxes")
    before = contents(out)
    brushes = {"info": {"contributor": "Label Studio Converter"}}
    brushes |= {key: [] for key in ("images", "annotations", "categories")}
    for data, message in [
        ("", "is none of COCO"),
        ("PK\3\4", "cannot unpack"),
        ('{"images": [', "is not JSON"),
        ('{"images": []}', "no list 'annotations'"),
        ('[{"image": "a.png"}]', "not JSON-MIN"),
        (json.dumps(brushes), "Export as JSON"),
        ((out / "tasks.json").read_text(), "submit some tasks"),
        (json.dumps([task("other.png")]), "names no image of"),
        ("<annotations><track/></annotations>", "CVAT for images"),
        ("<!DOCTYPE a []><annotations/>", "DOCTYPE"),
    ]:
        (tmp_path / "export").write_text(data)
        with pytest.raises(InvalidInput, match=message):
            label(format="label-studio-boxes", corrections=tmp_path / "export")
    assert contents(out) == before


def test_datumaros_zip_is_read_and_other_xml_is_passed_over(label, out, tmp_path):
    label()
    root = cvat_xml(out)
    root.find("image").remove(root.find("image/mask"))
    assert label(corrections=zipped(tmp_path / "a.zip", {"default.xml": tostring(root)})).corrected
    members = {"annotations.xml": tostring(root), "label_config.xml": "<View/>"}
    assert not label(corrections=zipped(tmp_path / "b.zip", members)).unread_edits


def test_a_hole_that_a_tools_polygon_fills_is_no_edit(label, out, save):
    cv2 = pytest.importorskip("cv2")
    label()
    coco = read(out / "annotations.json")
    for annotation in coco["annotations"]:
        mask = np.ascontiguousarray(mask_of(annotation), np.uint8)
        contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_KCOS)
        annotation["segmentation"] = [x.ravel().tolist() for x in contours]  # as Datumaro does
    before = objects(out)
    del coco["info"], coco["annotations"][0]
    summary = label(corrections=save("export.json", coco))
    assert summary.exports[0]["changed"] == ["a.png"]
    assert objects(out) == before | {"a.png": before["a.png"][1:]}
