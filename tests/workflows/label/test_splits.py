"""No training picture reaches validation, and no image changes sides unasked."""

import shutil

import pytest
import yaml
from PIL import Image
from support.labels import editing, objects, read, yolo_splits

from sam3_triton import InvalidInput


def held(out):
    return {stem for stem, split in yolo_splits(out).items() if split == "val"}


def described(out):
    return yaml.safe_load((out / "data.yaml").read_text())


def test_a_tenth_is_held_out_as_the_set_grows(run, inbox, out, picture):
    run()
    assert len(held(out)) == 1 and described(out)["val"] == "images/val"
    for number in range(10, 20):
        before = yolo_splits(out)
        picture(number).save(inbox / f"{number}.png")
        summary = run()
        assert before.items() < yolo_splits(out).items()
    assert summary.splits == {"train": 18, "val": 2}


def test_the_share_stays_until_another_is_given(run, out, caplog):
    run(val=0.3)
    three = held(out)
    run(format="yolo-seg")
    assert held(out) == three and len(three) == 3
    run(val=0.5)
    assert three < held(out) and len(held(out)) == 5 and "held out" not in caplog.text
    run(val=0)
    assert not held(out) and "validates on the training images" in caplog.text


@pytest.mark.parametrize("later", [False, True], ids=["at once", "added later"])
@pytest.mark.parametrize("twin", ["copy.jpg", "tagged.jpg", "decoded.png", "decoded.bmp"])
def test_identical_pictures_share_a_split(run, inbox, out, picture, twin, later):
    for number in range(10):
        (inbox / f"{number}.png").unlink()
        picture(number).save(inbox / f"{number}.jpg")
    if later:
        run(val=0.5)
    for number in range(10):
        original, path = inbox / f"{number}.jpg", inbox / f"{number}-{twin}"
        if twin == "copy.jpg":
            shutil.copy(original, path)
        elif twin == "tagged.jpg":
            picture(number).save(path, comment="mine")
        else:
            with Image.open(original) as image:
                image.save(path)
    assert run(val=0.5).splits == {"train": 10, "val": 10}
    assert len({(stem[0], split) for stem, split in yolo_splits(out).items()}) == 10


def test_renamed_images_keep_their_splits(run, inbox, out):
    run(val=0.5)
    before = yolo_splits(out)
    for path in list(inbox.iterdir()):
        path.rename(inbox / f"x{path.name}")
    run(val=0.5)
    assert yolo_splits(out) == {f"x{stem}": split for stem, split in before.items()}


@pytest.mark.parametrize("how", [shutil.move, shutil.copy])
@pytest.mark.parametrize(
    ("kinds", "split"), [(["images", "labels"], "val"), (["images"], "val"), (["labels"], "test")]
)
def test_a_move_by_hand_holds(run, inbox, out, how, kinds, split):
    run()
    stem = min(yolo_splits(out).keys() - held(out))
    (out / f"labels/train/{stem}.txt").write_text("corrected")
    wanted = yolo_splits(out) | {stem: split, "twin": split}
    for kind in kinds:
        (out / kind / split).mkdir(exist_ok=True)
        how(next(out.glob(f"{kind}/train/{stem}.*")), out / kind / split)
    shutil.copy(inbox / f"{stem}.png", inbox / "twin.png")
    for _ in range(2):
        run()
        assert yolo_splits(out) == wanted
    assert (out / f"labels/{split}/{stem}.txt").read_text() == "corrected"
    assert described(out)[split] == f"images/{split}"


def test_damaged_files_do_not_stand_in_for_held_out_images(run, inbox, out, picture):
    for path in inbox.glob("[2-9].png"):
        picture(int(path.stem)).save(cut := path.with_suffix(".jpg"))
        cut.write_bytes(cut.read_bytes()[:900])
        path.unlink()
    summary = run()
    assert (len(summary.skipped), summary.splits) == (8, {"train": 1, "val": 1})
    assert len(held(out)) == 1 and described(out)["val"] == "images/val"


def test_every_format_has_the_same_splits(run, out):
    assert not run(format="coco").splits and not (out / "train.json").exists()
    run(format="coco", val=0.1)
    assert run(format="coco", val=0.3, test=0.2).splits == {"train": 5, "val": 3, "test": 2}
    parts = {split: objects(out, f"{split}.json") for split in ("train", "val", "test")}
    assert parts["train"] | parts["val"] | parts["test"] == objects(out)
    wanted = {name[0]: split for split, part in parts.items() for name in part}
    for format in ("png", "label-studio-boxes", "yolo"):
        run(format=format)
    assert yolo_splits(out) == wanted and described(out)["test"] == "images/test"
    assert {x["file_name"][0]: x["split"] for x in read(out / "masks.json")["images"]} == wanted
    assert {x["data"]["image"][-5]: x["data"]["split"] for x in read(out / "tasks.json")} == wanted
    with pytest.raises(InvalidInput, match="none is left to train on"):
        run(test=0.7)
    run(format="coco", val=0, test=0)
    assert not any((out / f"{split}.json").exists() for split in parts)


def test_an_image_moves_between_the_coco_files_with_its_edits(run, out):
    run(format="coco", val=0.3)
    with editing(out / "train.json") as train, editing(out / "val.json") as val:
        val["images"].append(image := train["images"].pop())
    summary = run(format="coco")
    assert (summary.splits, summary.excluded) == ({"train": 6, "val": 4}, 0)
    assert objects(out, "val.json")[image["file_name"]] == []


def test_a_folder_can_be_kept_together(run, inbox, out, picture):
    for number in range(10):
        (inbox / f"day{number // 2}").mkdir(exist_ok=True)
        (inbox / f"{number}.png").rename(inbox / f"day{number // 2}/{number}.png")
    run(val=0.4, test=0.2)
    assert run(keep_together="folder").splits == {"train": 4, "val": 4, "test": 2}
    before = yolo_splits(out)
    for day in range(5):
        picture(10 + day).save(inbox / f"day{day}/late.png")
    run()
    assert before.items() < yolo_splits(out).items()
    assert len({(stem[:4], split) for stem, split in yolo_splits(out).items()}) == 5
