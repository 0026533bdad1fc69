"""No training picture reaches validation, and no image changes sides unasked."""

import shutil

import pytest
import yaml
from PIL import Image
from support.labels import yolo_splits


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
