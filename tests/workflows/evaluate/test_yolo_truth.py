"""YOLO data sets as the truth."""

import json
import shutil

import pytest
from PIL import ExifTags, Image
from support.labels import SHAPES, TRUTH, perfect, read
from support.scenes import SCENES

from sam3_triton import InvalidInput
from sam3_triton.workflows.evaluate import evaluate_file, evaluate_model
from sam3_triton.workflows.label import label_folder

NAMES = "\n".join(SHAPES) + "\n"
LISTED = f"names: {SHAPES}\n"
# Where the images and labels of the first two scenes go, those of the third, and the other files.
LAYOUTS = {
    "Ultralytics": (
        ("images/train", "labels/train"),
        ("images/val", "labels/val"),
        {"data.yaml": f"train: images/train\nval: images/val\ntest:\n{LISTED}"},
    ),
    "Roboflow": (
        ("train/images", "train/labels"),
        ("valid/images", "valid/labels"),
        {"data.yaml": f"train: ../train/images\nval: ../valid/images\nnc: 4\n{LISTED}"},
    ),
    "another machine's": (
        ("images/train", "labels/train"),
        ("images/val", "labels/val"),
        {"my.yml": f"path: C:\\set\ntrain: [images\\train]\nval: /content/images/val\n{LISTED}"},
    ),
    "lists of images": (
        ("images/a", "labels/a"),
        ("images/b", "labels/b"),
        {
            "data.yaml": f"train: train.txt\nval: val.txt\n{LISTED}",
            "train.txt": "./images/a/scene1.png\r\n\r\n./images/a/scene2.png\r\n",
            "val.txt": "data/images/b/scene5.png",
        },
    ),
    "Label Studio": (("images", "labels"), ("images", "labels"), {"classes.txt": NAMES}),
    "labelImg": (("images", "labels"), ("images", "labels"), {"labels/classes.txt": NAMES}),
    "Darknet": (("obj", "obj"), ("obj", "obj"), {"obj.names": NAMES}),
}


@pytest.fixture
def guess(save):
    return save("p.json", perfect())


@pytest.fixture
def make(tmp_path):
    def write(layout="Ultralytics"):
        root, truth = tmp_path / "set", read(TRUTH)
        first, last, files = LAYOUTS[layout]
        for number, (images, labels) in {1: first, 2: first, 5: last}.items():
            for name in (images, labels):
                (root / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(SCENES / f"scene{number}.png", root / images)
            width, height = (truth["images"][number - 1][key] for key in ("width", "height"))
            with (root / labels / f"scene{number}.txt").open("w") as file:
                for annotation in truth["annotations"]:
                    x, y, w, h = annotation["bbox"]
                    box = (x + w / 2) / width, (y + h / 2) / height, w / width, h / height
                    if annotation["image_id"] == number:
                        print(annotation["category_id"] - 1, *box, file=file)
        for name, text in files.items():
            (root / name).write_text(text)
        return root

    return write


def objects_in(*scenes):
    return sum(annotation["image_id"] in scenes for annotation in read(TRUTH)["annotations"])


def summary(result):
    return pytest.approx((result.images, result.overall.objects, result.overall.box_ap))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_by_its_folder_or_its_file(make, guess, layout):
    root = make(layout)
    for truth in (root, root / next(iter(LAYOUTS[layout][2]))):
        assert summary(evaluate_file(truth, guess)) == (3, objects_in(1, 2, 5), 1)


def test_a_model_scores_as_against_coco(model, make, folder):
    wanted = evaluate_model(model, TRUTH, folder)
    assert summary(evaluate_model(model, make())) == (3, objects_in(1, 2, 5), wanted.overall.box_ap)
    with pytest.raises(InvalidInput, match="--images does not apply"):
        evaluate_model(model, make(), folder)


def test_one_split(sam3, make, guess):
    result = json.loads(sam3("evaluate", make(), guess, "--split", "val", "--json")[1])
    assert (result["images"], result["overall"]["objects"]) == (1, objects_in(5))
    status, _, messages = sam3("evaluate", make(), guess, "--split", "test")
    assert status == 2 and "no split 'test'; it has train, val" in messages
    assert "--split is for a YOLO" in sam3("evaluate", TRUTH, guess, "--split", "val")[2]


def test_what_label_wrote(model, folder, out):
    for format in ("coco", "yolo-seg"):
        label_folder(model, folder, SHAPES, out / format, format=format)
    result = evaluate_file(out / "yolo-seg", out / "coco/annotations.json")
    assert (result.images, result.overall.objects) == (3, objects_in(1, 2, 5))
    assert (result.overall.f1, result.overall.mask_ap) == pytest.approx((1, 1))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace(" ", "\t").encode("utf-16"),
        lambda text: text.replace("\n", " 0.87\n").encode(),
        lambda text: (text * 2).encode(),
    ],
    ids=["Notepad", "tabs", "confidences", "repeated lines"],
)
def test_labels_saved_in_other_ways(make, guess, change):
    root = make()
    for file in root.glob("labels/*/*.txt"):
        file.write_bytes(change(file.read_text()))
    assert summary(evaluate_file(root, guess)) == (3, objects_in(1, 2, 5), 1)


def test_a_list_of_names_with_ids_or_gaps(make, guess):
    root = make("Label Studio")
    (root / "classes.txt").write_text("".join(f"{n}: {name}\n" for n, name in enumerate(SHAPES)))
    assert summary(evaluate_file(root, guess)) == (3, objects_in(1, 2, 5), 1)
    for text, message in [("", "names no classes"), (NAMES.replace("square", ""), "1 has no name")]:
        (root / "classes.txt").write_text(text)
        with pytest.raises(InvalidInput, match=message):
            evaluate_file(root, guess)


def test_a_turned_photograph_is_measured_upright(make, save):
    root, guess = make(), perfect()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    with Image.open(file := root / "images/val/scene5.png") as scene:
        scene.rotate(90, expand=True).save(file.with_suffix(".jpg"), exif=exif)
    file.unlink()
    guess["images"][4]["file_name"] = "scene5.jpg"
    assert summary(evaluate_file(root, save("p.json", guess))) == (3, objects_in(1, 2, 5), 1)


def test_missing_labels_and_damaged_images_are_reported(make, guess):
    root = make()
    (root / "labels/train/scene2.txt").unlink()
    (root / "labels/val/scene5.txt").write_text("")
    result = evaluate_file(root, guess)
    assert (result.images, result.overall.objects) == (3, objects_in(1))
    assert result.warnings[0].endswith("count as empty: 'images/train/scene2.png'")
    shutil.rmtree(root / "labels/val")
    (root / "images/train/scene2.png").write_text("no picture")
    result = evaluate_file(root, guess)
    assert summary(result) == (1, objects_in(1), 1) and "'val' is left out" in result.warnings[0]
    assert "damaged" in result.skipped["images/train/scene2.png"]


def test_other_pictures_in_the_folder_are_no_part_of_it(make, guess):
    root = make("Label Studio")
    shutil.copytree(root / "images", root / "previews")
    assert summary(evaluate_file(root, guess)) == (3, objects_in(1, 2, 5), 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("4 0.5 0.5 0.1 0.1", "the class 4 has no name"),
        ("0 0.5 0.5", "expected a class, and then a box"),
        ("0 120 80 30 30", "coordinates must be fractions"),
        ("0 nan 0.5 0.1 0.1", "coordinates must be fractions"),
        ("ring 0.5 0.5 0.1 0.1", "'ring'"),
    ],
)
def test_a_bad_line_is_named(make, guess, line, message):
    root = make()
    (root / "labels/val/scene5.txt").write_text(f"\n{line}\n")
    with pytest.raises(InvalidInput, match=rf"scene5\.txt, line 2: .*{message}"):
        evaluate_file(root, guess)
