import shutil
from dataclasses import replace
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO
from support.browser import chromium
from support.labels import SHAPES, coco_ids, contents, mask_iou, read, same_pixels, yolo_splits
from support.pictures import oriented
from support.scenes import SCENES

from sam3_triton import InvalidInput, Prompt, images
from sam3_triton.masks import rle
from sam3_triton.workflows.label import label_folder
from sam3_triton.workflows.label.formats import WRITERS

pytestmark = pytest.mark.filterwarnings("ignore:OpenCV", "ignore:Loading COCO polygon")
AWKWARD = ["<b>x</b>", "=1+1", "a: b", "../x", 'é "&" 🙂', "no"]


def answer(model, path):
    prompts = [Prompt(shape, conf=0.5) for shape in SHAPES]
    return model.segment(path.read_bytes(), prompts, one_label=False, max_detections=None)


def supervision_dataset(format, folder, out):
    dataset = pytest.importorskip("supervision").DetectionDataset
    if format.startswith("coco"):
        return dataset.from_coco(str(folder), str(out / "annotations.json"), force_masks=True)
    paths = (str(out / name) for name in ("images/train", "labels/train", "data.yaml"))
    return dataset.from_yolo(*paths)


def read_brush(data, height, width):
    """Label Studio's rle-pack, a field at a time."""
    bits = iter("".join(f"{byte:08b}" for byte in data))

    def take(count):
        return int("".join(next(bits) for _ in range(count)), 2)

    total, word = take(32), take(5) + 1
    sizes = [take(4) + 1 for _ in range(4)]
    values = bytearray()
    while len(values) < total:
        repeated, length = take(1), take(sizes[take(2)]) + 1
        values += bytes([take(word)] * length if repeated else [take(word) for _ in range(length)])
    return np.frombuffer(values, np.uint8).reshape(height, width, 4)[..., 3] > 0


@pytest.mark.parametrize(("format", "least"), [("coco", 1), ("coco-polygons", 0.97)])
def test_pycocotools_gets_the_masks_back(model, out, format, least):
    label_folder(model, SCENES, SHAPES, out, format=format)
    coco = COCO(str(out / "annotations.json"))
    assert len(coco.anns) == 36
    for image in coco.imgs.values():
        found = answer(model, SCENES / image["file_name"])
        annotations = coco.imgToAnns[image["id"]]
        assert [coco.cats[a["category_id"]]["name"] for a in annotations] == found.labels
        for row, annotation in enumerate(annotations):
            assert mask_iou(coco.annToMask(annotation) > 0, found.mask(row)) >= least
            assert annotation["area"] == found.mask(row).sum()
            assert annotation["score"] == pytest.approx(found.scores[row], abs=1e-4)
            x, y, w, h = annotation["bbox"]
            np.testing.assert_allclose([x, y, x + w, y + h], found.boxes[row], atol=0.02)


@pytest.mark.parametrize("format", ["coco", "coco-polygons", "yolo-seg", "yolo"])
def test_supervision_gets_the_masks_back(model, out, format):
    label_folder(model, SCENES, SHAPES, out, format=format, val=0)
    dataset = supervision_dataset(format, SCENES, out)
    assert dataset.classes == SHAPES and len(dataset) == 6
    for path, theirs in dataset.annotations.items():
        found = answer(model, SCENES / path.rpartition("/")[2])
        assert theirs.class_id.tolist() == found.prompt_indexes.tolist()
        if format == "yolo":
            np.testing.assert_allclose(theirs.xyxy, found.boxes, atol=0.02)
        else:
            assert min(mask_iou(mask, found.mask(n)) for n, mask in enumerate(theirs.mask)) >= 0.95


def test_label_studio(model, folder, out):
    (folder / "scene5.png").rename(folder / "a b#&.png")
    for format in ("label-studio", "label-studio-boxes"):
        label_folder(model, folder, SHAPES, out, format=format)
        control = ElementTree.parse(out / "label_config.xml").getroot()[1]
        task = read(out / "tasks.json")[0]
        assert unquote(task["data"]["image"]) == "/data/local-files/?d=photos/a b#&.png"
        found, regions = answer(model, folder / "a b#&.png"), task["predictions"][0]["result"]
        assert [region["value"][control.tag.lower()][0] for region in regions] == found.labels
        for row, region in enumerate(regions):
            assert (region["from_name"], region["to_name"]) == (control.get("name"), "image")
            width, height, value = (
                region["original_width"],
                region["original_height"],
                region["value"],
            )
            if format == "label-studio":
                assert (read_brush(value["rle"], height, width) == found.mask(row)).all()
            else:
                corner = (value["x"] + value["width"], value["y"] + value["height"])
                pixels = np.multiply(corner, (width, height)) / 100
                np.testing.assert_allclose(pixels, found.boxes[row, 2:], atol=0.02)


def test_png_masks_and_overlays(model, folder, out):
    label_folder(model, folder, SHAPES, out, format="png", overlays=True)
    for entry in read(out / "masks.json")["images"]:
        found = answer(model, folder / entry["file_name"])
        classes, objects = (np.asarray(Image.open(out / entry[k])) for k in ("mask", "instances"))
        assert len(entry["objects"]) == len(found)
        for row, listed in enumerate(entry["objects"]):
            assert mask_iou(objects == listed["id"], found.mask(row)) >= 0.99
            assert set(classes[objects == listed["id"]]) == {found.prompt_indexes[row] + 1}
        assert not classes[objects == 0].any()
    overlay = np.asarray(Image.open(out / "overlays/scene5.jpg"), int)
    change = np.abs(overlay - np.asarray(images.load(folder / "scene5.png"))).max(2)
    assert np.median(change[objects > 0]) > 20 > np.median(change[objects == 0])


def test_an_object_in_pieces_is_one_annotation_and_an_empty_mask_loads(model, folder, out):
    found = answer(model, folder / "scene1.png")
    pieces = found.mask(0) | found.mask(1)
    joined = replace(found[:2], rles=[rle.encode(pieces), rle.encode(pieces & False)])
    model.segment = lambda *arguments, **options: joined
    for name in ("scene2.png", "scene5.png"):
        (folder / name).unlink()
    for format in WRITERS:
        label_folder(model, folder, SHAPES, out, format=format)
    coco = COCO(str(out / "annotations.json"))
    assert mask_iou(coco.annToMask(coco.anns[1]) > 0, pieces) >= 0.97
    assert not coco.annToMask(coco.anns[2]).any()
    (theirs,) = supervision_dataset("yolo-seg", folder, out).annotations.values()
    assert len(theirs) == 1 and mask_iou(theirs.mask[0], pieces) >= 0.97


def test_the_split(model, folder, out):
    summary = label_folder(model, folder, SHAPES, out, format="yolo", val=0.1)
    assert summary.images == 3
    assert yaml.safe_load((out / "data.yaml").read_text())["val"] == "images/val"
    for split, count in (("train", 2), ("val", 1)):
        stems = [{p.stem for p in (out / kind / split).iterdir()} for kind in ("images", "labels")]
        assert stems[0] == stems[1] and len(stems[0]) == count
    label_folder(model, folder, SHAPES, out, format="yolo-seg", val=0)
    label_folder(model, folder, SHAPES, out.with_name("fresh"), format="yolo-seg", val=0)
    assert contents(out) == contents(out.with_name("fresh")), "nothing of the old split is left"
    assert not (out / "images/train/scene1.png").samefile(folder / "scene1.png")


def test_names_do_not_collide_and_empty_images_are_kept(model, tmp_path, out):
    folder = tmp_path / "in"
    long = "/".join(["d" * 100] * 3)
    names = ["a/x.png", "b/x.png", "a__x.png", "x.png", "X.JPG", f"{long}/x.png", "caf\udce9.png"]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SCENES / "scene5.png", folder / name)
    for format in WRITERS:
        summary = label_folder(model, folder, "person", out, format=format, overlays=True, review=1)
        assert (summary.images, summary.empty) == (7, 7)
    assert [i["file_name"] for i in read(out / "annotations.json")["images"]] == sorted(names)
    assert len({task["data"]["image"] for task in read(out / "tasks.json")}) == 7
    written = contents(out)
    for kind in ("images/", "labels/", "masks/", "overlays/"):
        assert len({name.casefold() for name in written if name.startswith(kind)}) == 7
    assert {data for name, data in written.items() if name.endswith(".txt")} == {b""}


@pytest.mark.parametrize(
    ("orientation", "kind"), [(3, "JPEG"), (5, "JPEG"), (6, "JPEG"), (8, "PNG")]
)
def test_exif_rotation(model, tmp_path, out, orientation, kind):
    folder, upright = tmp_path / "in", images.load(SCENES / "scene5.png")
    folder.mkdir()
    (folder / f"x.{kind}").write_bytes(oriented(upright, orientation, kind, quality=95))
    truth = answer(model, SCENES / "scene5.png")
    everything = np.any([truth.mask(row) for row in range(len(truth))], 0)
    for format in ("coco", "yolo-seg"):
        summary = label_folder(model, folder, SHAPES, out, format=format)
        assert bool(summary.warnings) == (format == "coco" and kind == "JPEG")
        ((_, pixels, theirs),) = supervision_dataset(format, folder, out)
        assert np.abs(pixels[..., ::-1] - np.asarray(upright, int)).mean() < 4
        assert mask_iou(theirs.mask.any(0), everything) >= 0.9

    label_folder(model, folder, SHAPES, out, copy_images=True)
    name = read(out / "annotations.json")["images"][0]["file_name"]
    with Image.open(out / "images" / name) as copy:  # as torchvision reads it: no rotation
        assert np.abs(np.asarray(copy) - np.asarray(upright, int)).mean() < 4
        assert not copy.getexif()


def test_a_backslash_is_part_of_a_name(model, folder, out):
    (folder / "a").mkdir()
    (folder / "scene1.png").rename(folder / "a\\b.png")
    (folder / "scene2.png").rename(folder / "a/b.png")
    for copy_images, root in ((False, folder), (True, out / "images")):
        label_folder(model, folder, SHAPES, out, copy_images=copy_images, review=0)
        assert list(coco_ids(out)) == ["a/b.png", "a\\b.png", "scene5.png"]
        assert same_pixels(root / "a\\b.png", SCENES / "scene1.png")
    label_folder(model, folder, SHAPES, out / "yolo", format="yolo", review=0)
    assert set(yolo_splits(out / "yolo")) == {"a__b", "a\\b", "scene5"}


@pytest.mark.parametrize("character", ["\x01", "\x1b", "\uffff"])
def test_a_class_name_that_xml_cannot_hold_is_refused(model, folder, out, character):
    with pytest.raises(InvalidInput, match=r"control character|U\+[0-9A-F]{4}"):
        label_folder(model, folder, {f"a{character}b": "ring"}, out, format="label-studio")
    assert not out.exists()


def test_names_stay_text(model, folder, out):
    classes = dict(zip(AWKWARD, [*SHAPES, "person", "bus"], strict=True))
    (folder / "scene1.png").rename(folder / '"><b>y.png')
    (folder / "<b>z.png").touch()
    for format in WRITERS:
        label_folder(model, folder, classes, out, format=format)
    assert [c["name"] for c in read(out / "annotations.json")["categories"]] == AWKWARD
    assert list(yaml.safe_load((out / "data.yaml").read_bytes())["names"].values()) == AWKWARD
    labels = ElementTree.parse(out / "label_config.xml").iter("Label")
    assert [label.get("value") for label in labels] == AWKWARD
    assert sorted(path.name for path in out.parent.iterdir()) == ["out", "photos"]
    with chromium() as browser:
        page = browser.new_page()
        page.goto((out / "review.html").as_uri())
        assert page.locator("td:first-child").all_inner_texts() == AWKWARD
        assert '"><b>y.png' in page.locator("figcaption b").all_inner_texts()
        assert page.locator("b").count() == 3
        assert page.locator("li").inner_text().startswith("<b>z.png: ")
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 3
