"""What was labelled outlives its file, and keeps its id."""

import shutil

import pytest
from PIL import Image, PngImagePlugin
from support.labels import coco_ids, contents, read, same_pixels, yolo_file, yolo_splits

from sam3_triton import InvalidInput, ServerError
from sam3_triton.workflows.evaluate import evaluate_file
from sam3_triton.workflows.label import label_folder

CORRECTED = "0 0.5 0.5 0.1 0.1\n"


def empty(folder):
    for path in folder.iterdir():
        path.unlink()


def dataset(out):
    return {name: data for name, data in contents(out).items() if "/" in name}


@pytest.mark.parametrize("names", [("a", "b"), ("0", "1")], ids=["new names", "names used again"])
def test_an_emptied_inbox_adds_to_the_set(run, inbox, out, picture, names):
    run()
    before = dataset(out)
    empty(inbox)
    for number, name in enumerate(names, 10):
        picture(number).save(inbox / f"{name}.png")
    summary = run(review=12)
    assert (summary.images, len(yolo_splits(out))) == (12, 12)
    assert before.items() <= dataset(out).items()
    assert read(out / "summary.json")["kept_without_source"] == 10
    assert (out / "review.html").read_text().count("<img") == 12
    summary = run(prune=True)
    assert (summary.images, summary.pruned, set(yolo_splits(out))) == (2, 10, set(names))


@pytest.mark.parametrize("stay", [0, 1])
def test_a_refill_under_all_the_old_names_adds_to_the_set(run, inbox, out, picture, stay):
    run()
    before, held = dataset(out), yolo_splits(out)
    for number, path in enumerate(sorted(inbox.iterdir())[stay:], 10):
        picture(number).save(path)
    assert run().images == 20 - stay
    assert before.items() <= dataset(out).items()
    assert all(split == held[stem.split("-")[0]] for stem, split in yolo_splits(out).items())


def test_two_runs_on_one_inbox_are_paired_by_picture(run, inbox, out, picture, tmp_path):
    reused = min(inbox.iterdir())
    (inbox / "day").mkdir()
    picture(10).save(inbox / "day" / "scan.tif")
    run()
    reused.unlink()
    run()
    picture(11).save(reused)
    run(format="coco")
    coco = shutil.copytree(out, tmp_path / "coco")
    run()
    (out / "labels" / yolo_splits(out)[reused.stem] / f"{reused.stem}.txt").write_text("")
    result = evaluate_file(out, coco / "annotations.json")
    assert result.overall.box_ap == pytest.approx(1)
    (unpaired,) = (text for text in result.warnings if text.startswith("Images"))
    assert unpaired.startswith("Images with no predictions") and unpaired.count("images/") == 1
    assert f"/{reused.name}'" in unpaired


def test_an_empty_folder_deletes_nothing(run, inbox, out):
    run()
    before = dataset(out)
    empty(inbox)
    for options in ({"prune": True}, {"restart": True}, {"format": "coco"}):
        with pytest.raises(InvalidInput, match="has no images"):
            run(**options)
    assert run().kept_without_source == 10 and dataset(out) == before
    assert run(format="coco", copy_images=True).images == 10
    assert all((out / "images" / name).is_file() for name in coco_ids(out))


@pytest.mark.parametrize("length", [0, 500])
def test_a_truncated_source_keeps_its_copy(run, model, inbox, out, length):
    run()
    yolo_file(out, "3").write_text(CORRECTED)
    before, whole = dataset(out), (inbox / "3.png").read_bytes()
    (inbox / "3.png").write_bytes(whole[:length])
    summary = run(prune=True)
    assert (summary.images, summary.kept_without_source) == (10, 1)
    assert list(summary.skipped) == ["3.png"] and dataset(out) == before
    (inbox / "3.png").write_bytes(whole)
    model.calls = 0
    assert not run().kept_without_source and not model.calls and dataset(out) == before


@pytest.mark.parametrize(
    ("format", "index"),
    [("coco", "annotations.json"), ("label-studio", "tasks.json"), ("png", "masks.json")],
)
def test_an_image_with_no_file_waits_in_the_store(run, model, inbox, out, tmp_path, format, index):
    (inbox / "disk").mkdir()
    (inbox / "3.png").rename(inbox / "disk/3.png")
    run(format=format)
    before = contents(out)
    (inbox / "disk").rename(tmp_path / "unmounted")
    summary = run(format=format)
    assert (summary.images, read(out / "summary.json")["left_out"]) == (9, 1)
    assert "3.png" not in (out / index).read_text()
    (tmp_path / "unmounted").rename(inbox / "disk")
    model.calls = 0
    run(format=format)
    assert contents(out) == before and not model.calls


def test_yolo_has_no_labels_without_an_image(run, inbox, out, tmp_path):
    run(val=0.3)
    before = dataset(out)
    stem = next(stem for stem, split in yolo_splits(out).items() if split == "val")
    shutil.rmtree(out / "images")
    away = (inbox / f"{stem}.png").rename(tmp_path / "away.png")
    assert run().left_out == 1 and len(yolo_splits(out)) == 9
    away.rename(inbox / f"{stem}.png")
    run()
    assert dataset(out) == before


@pytest.mark.parametrize("later", [{}, {"restart": True}], ids=["no copies", "restart"])
def test_the_last_copy_of_an_image_survives(run, inbox, out, tmp_path, later):
    run(format="coco", copy_images=True)
    away = (inbox / "3.png").rename(tmp_path / "3.png")
    assert run(format="coco", **later).images == 9
    (copy,) = out.rglob("*.png")
    assert same_pixels(copy, away)


def test_a_renamed_or_retagged_image_keeps_its_corrections(run, model, inbox, out, picture):
    run(overlays=True)
    for stem in "1234":
        yolo_file(out, stem).write_text(stem)
    (inbox / "sub").mkdir()
    (inbox / "1.png").rename(inbox / "sub/one.png")
    for old, new in (("2", "spare"), ("3", "2"), ("spare", "3")):
        (inbox / f"{old}.png").rename(inbox / f"{new}.png")
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Author", "someone")
    picture(4).save(inbox / "4.png", pnginfo=tags)
    model.calls = 0
    summary = run(overlays=True)
    assert (summary.images, summary.kept_without_source, model.calls) == (10, 0, 0)
    assert [yolo_file(out, stem).read_text() for stem in ("sub__one", *"324")] == [*"1234"]
    assert same_pixels(next(out.glob("images/*/2.png")), inbox / "2.png")
    assert len(yolo_splits(out)) == len(list(out.glob("overlays/**/*.jpg"))) == 10
    assert not list(out.glob("edited-*"))


def test_labels_that_cannot_be_renewed_do_not_keep_old_class_numbers(run, model, inbox, out):
    run()
    segment, unlucky = model.segment, (inbox / "3.png").read_bytes()

    def failing(image, *arguments, **options):
        if image == unlucky:
            raise ServerError("out of memory")
        return segment(image, *arguments, **options)

    model.segment = failing
    assert (
        label_folder(model, inbox, ["ring", "circle"], out, format="yolo", review=0).left_out == 1
    )
    assert len(yolo_splits(out)) == 9
    model.segment = segment
    assert run().images == 10


def test_ids_are_for_ever(run, inbox, out, picture):
    def objects():
        return {a["id"]: a for a in read(out / "annotations.json")["annotations"]}

    run(format="coco")
    ids, before = coco_ids(out), objects()
    (inbox / "9.png").unlink()
    run(format="coco", prune=True)
    picture(10).save(inbox / "00.png")
    shutil.copy(inbox / "5.png", inbox / "0 twin.png")
    (inbox / "4.png").rename(inbox / "z.png")
    Image.new("RGB", (64, 64)).save(inbox / "2.png")
    run(format="coco")
    ids["z.png"], pruned = ids.pop("4.png"), ids.pop("9.png")
    assert coco_ids(out) == ids | {"0 twin.png": 11, "00.png": 12}
    same = {n: a for n, a in before.items() if a["image_id"] not in (pruned, ids["2.png"])}
    assert same and {n: a for n, a in objects().items() if n <= max(before)} == same


def test_the_command_says_what_it_keeps_and_prunes(sam3, server, folder, out):
    command = ["label", folder, "--prompt", "ring", "--output", out, "--url", server.grpc]
    assert "Splits: 2 train, 1 val" in sam3(*command, "--format", "yolo")[2]
    (folder / "scene1.png").unlink()
    assert "1 kept without their source" in sam3(*command, "--format", "yolo")[2]
    assert "left out until their files return: 1" in sam3(*command)[2]
    status, _, messages = sam3(*command, "--format", "yolo", "--prune")
    assert status == 0 and "files are gone: 1" in messages and len(yolo_splits(out)) == 2
