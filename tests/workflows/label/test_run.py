import base64
import os
import re
import shutil
import sqlite3
import sys
import tracemalloc
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageFile
from support.labels import SHAPES, contents, read, same_pixels
from support.scenes import SCENES

from sam3_triton import (
    InvalidInput,
    Prompt,
    Sam3Error,
    ServerError,
    ServerUnavailable,
    draw,
    images,
)
from sam3_triton.masks import rle
from sam3_triton.workflows.label import label_folder, labeller, report
from sam3_triton.workflows.label.formats import WRITERS


def annotations(out):
    return read(out / "annotations.json")["annotations"]


def fail_first(model, errors):
    segment, errors = model.segment, list(errors)

    def failing(*arguments, **options):
        if errors and (error := errors.pop(0)):
            raise error
        return segment(*arguments, **options)

    model.segment = failing


def test_phrases_of_one_class_count_an_object_once(model, folder, out):
    plain = label_folder(model, folder, "circle", out).objects["circle"]
    classes = {"round": ["circle", "yellow circle"], "box": "square"}
    assert label_folder(model, folder, classes, out, restart=True).objects["round"] == plain


def test_one_label(model, folder, out):
    both = label_folder(model, folder, ["circle", "yellow circle"], out).objects
    best = label_folder(model, folder, list(both), out, one_label=True, restart=True).objects
    assert both["yellow circle"] and sum(best.values()) == both["circle"]


def test_thresholds_areas_and_counts(model, folder, out):
    everything = label_folder(model, folder, SHAPES, out).objects
    areas = sorted(annotation["area"] for annotation in annotations(out))
    least = areas[len(areas) // 2]
    label_folder(model, folder, SHAPES, out, min_area=least, restart=True)
    large = annotations(out)
    assert sorted(a["area"] for a in large) == [area for area in areas if area >= least]
    label_folder(model, folder, SHAPES, out, min_area=least, max_detections=1, restart=True)
    best = {a["image_id"]: a["bbox"] for a in reversed(large)}
    assert {a["image_id"]: a["bbox"] for a in annotations(out)} == best
    strict = [Prompt("circle", conf=1), "ring"]
    counts = label_folder(model, folder, strict, out, restart=True).objects
    assert everything["circle"] and counts == {"circle": 0, "ring": everything["ring"]}


def test_the_walk(model, folder, out, tmp_path):
    (folder / "._scene1.png").write_bytes(b"resource fork")
    (folder / "notes.txt").touch()
    (folder / "loop").symlink_to(folder)
    (folder / "gone.png").symlink_to("nowhere")
    os.mkfifo(folder / "pipe.png")
    (tmp_path / "more").mkdir()
    (folder / "scene2.png").rename(tmp_path / "more" / "scene2.PNG")
    (folder / "linked").symlink_to(tmp_path / "more")
    summary = label_folder(model, folder, SHAPES, out)
    names = [image["file_name"] for image in read(out / "annotations.json")["images"]]
    assert names == ["linked/scene2.PNG", "scene1.png", "scene5.png"]
    assert list(summary.skipped) == ["gone.png", "pipe.png"]
    assert read(out / "summary.json")["ignored"] == {
        "._scene1.png": "hidden",
        "loop": "a folder met already",
        "notes.txt": "not named as an image",
    }


def test_only_new_and_changed_images_are_asked_about(model, folder, out):
    options = {"format": "yolo", "val": 0, "overlays": True}
    label_folder(model, folder, SHAPES, out, **options)
    shutil.copy(SCENES / "scene3.png", folder / "scene1.png")
    shutil.copy(SCENES / "scene4.png", folder / "new.png")
    model.calls = 0
    assert label_folder(model, folder, SHAPES, out, **options).resumed == 2
    assert model.calls == 2
    label_folder(model, folder, SHAPES, out.with_name("fresh"), **options)
    earlier = shutil.move(out / "replaced-1", out.parent)
    assert contents(out) == contents(out.with_name("fresh"))
    assert same_pixels(f"{earlier}/images/train/scene1.png", SCENES / "scene1.png")


def test_a_corrected_label_file_is_kept(model, folder, out):
    label_folder(model, folder, SHAPES, out, format="yolo", val=0)
    (out / "labels/train/scene1.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    label_folder(model, folder, SHAPES, out, format="yolo")
    assert (out / "labels/train/scene1.txt").read_text() == "0 0.5 0.5 0.1 0.1\n"


def test_a_copied_folder_keeps_its_answers_and_corrections(model, folder, out):
    label_folder(model, folder, SHAPES, out, format="yolo", val=0, review=0)
    (out / "labels/train/scene1.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    label_folder(model, folder, SHAPES, out, format="yolo", review=0)
    before, model.calls = contents(out), 0
    for image in folder.iterdir():
        os.utime(image, (1, 1))
    assert label_folder(model, folder, SHAPES, out, format="yolo", review=0).resumed == 3
    assert contents(out) == before and model.calls == 0


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda image: shutil.copy(SCENES / "scene3.png", image), {}),
        (os.remove, {"prune": True}),
        (str, {"format": "yolo-seg"}),
        (str, {"restart": True}),
    ],
    ids=["changed", "pruned", "format", "restart"],
)
def test_edited_files_that_cannot_stay_are_moved_aside(model, folder, out, change, options, caplog):
    given = {"format": "yolo", "val": 0, "review": 0}
    label_folder(model, folder, SHAPES, out, **given)
    (out / "labels/train/scene1.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    (out / "data.yaml").write_text("mine")
    change(folder / "scene1.png")
    label_folder(model, folder, SHAPES, out, **given | options)
    assert set(contents(out / "edited-1")) == {"data.yaml", "labels/train/scene1.txt"}
    assert (out / "edited-1/labels/train/scene1.txt").read_text() == "0 0.5 0.5 0.1 0.1\n"
    assert caplog.text.count("edited-1") == 1
    (out / "data.yaml").write_text("mine again")
    label_folder(model, folder, SHAPES, out, **given)
    assert [(out / f"edited-{n}/data.yaml").read_text() for n in (1, 2)] == ["mine", "mine again"]


@pytest.mark.parametrize("format", WRITERS)
def test_a_run_does_not_take_its_own_files_for_corrections(model, folder, out, format):
    given = {"format": format, "overlays": True, "copy_images": True}
    label_folder(model, folder, SHAPES, out, **given)
    label_folder(model, folder, SHAPES, out, **given, restart=True)
    assert list(out.glob("overlays/*"))
    assert not list(out.glob("edited-*"))


def test_a_torn_answer_is_asked_for_again(model, folder, out):
    label_folder(model, folder, SHAPES, out)
    before, results = contents(out), out / ".sam3-label" / "results.bin"
    results.write_bytes(results.read_bytes()[:-10])
    assert label_folder(model, folder, SHAPES, out).resumed == 2
    assert contents(out) == before


def test_another_folder_is_refused(model, folder, out):
    label_folder(model, folder, SHAPES, out, review=0)
    before = contents(out)
    with pytest.raises(InvalidInput, match="the folder was"):
        label_folder(model, SCENES, SHAPES, out)
    assert contents(out) == before
    assert label_folder(model, folder, SHAPES, out, review=0).resumed == 3


def test_a_moved_run_resumes_and_a_newer_one_is_refused(model, folder, out):
    label_folder(model, folder, SHAPES, out)
    folder, out = folder.rename(folder.with_name("a")), out.rename(out.with_name("b"))
    assert label_folder(model, folder, SHAPES, out).resumed == 3
    with closing(sqlite3.connect(out / ".sam3-label" / "run.sqlite")) as database:
        database.execute("PRAGMA user_version = 4")
    with pytest.raises(InvalidInput, match="format version 4"):
        label_folder(model, folder, SHAPES, out)


def test_a_second_run_is_kept_out(model, folder, out):
    def intrude(done, total):
        with pytest.raises(Sam3Error, match="another run is writing"):
            label_folder(model, folder, SHAPES, out)

    for resumed in (0, 3):
        assert label_folder(model, folder, SHAPES, out, progress=intrude).resumed == resumed


def test_inputs_and_strangers_are_never_written_over(model, folder, tmp_path):
    folder = folder.rename(tmp_path / "images")
    (tmp_path / "annotations.json").write_text("mine")
    before = contents(tmp_path)
    for output, format, message in [
        (folder, "png", "a folder of its own"),
        (tmp_path, "yolo", "where the input is"),
        (tmp_path, "coco", "annotations.json exists"),
        (folder / "scene1.png", "coco", "is a file"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            label_folder(model, folder, SHAPES, output, format=format, restart=True)
    assert contents(tmp_path) == before and not (tmp_path / ".sam3-label").exists()


def test_an_output_inside_the_input_is_not_labelled(model, folder):
    out = folder / "out"
    for _ in range(2):
        assert label_folder(model, folder, SHAPES, out, format="yolo", overlays=True).images == 3
    with pytest.raises(InvalidInput, match="where the input is"):
        label_folder(model, out / "images", SHAPES, out, restart=True)
    (out / "labels" / "mine.txt").touch()
    label_folder(model, folder, SHAPES, out, restart=True)
    assert set(contents(out)) == {
        "annotations.json",
        "summary.json",
        "review.html",
        "labels/mine.txt",
    }


@pytest.mark.parametrize("place", ["day2", "day2/morning"])
def test_an_output_that_holds_inputs_is_refused_at_once(model, folder, tmp_path, place):
    (folder / place).mkdir(parents=True)
    (folder / "scene1.png").rename(folder / place / "scene1.png")
    (tmp_path / "link").symlink_to(folder / "day2")
    before = sorted(folder.rglob("*"))
    for output in (folder / "day2", tmp_path / "link"):
        with pytest.raises(InvalidInput, match=f"holds images of the input, such as {place}/"):
            label_folder(model, folder, SHAPES, output)
    assert sorted(folder.rglob("*")) == before


def test_images_that_arrive_in_the_output_are_listed(model, folder):
    label_folder(model, folder, SHAPES, folder / "out", overlays=True, review=0)
    shutil.copy(SCENES / "scene3.png", folder / "out/late.png")
    summary = label_folder(model, folder, SHAPES, folder / "out", overlays=True, review=0)
    assert (summary.images, summary.ignored) == (3, {"out/late.png": "in the output folder"})


def test_a_failure_skips_one_image_and_the_next_run_mends_it(model, folder, out):
    fail_first(model, [ServerError("out of memory"), ServerUnavailable("restarting")])
    summary = label_folder(model, folder, SHAPES, out, concurrency=1)
    assert (summary.images, summary.skipped) == (2, {"scene1.png": "out of memory"})
    summary = label_folder(model, folder, SHAPES, out)
    assert (summary.images, summary.resumed, summary.skipped) == (3, 2, {})


def test_a_lost_server_stops_the_run_and_leaves_no_half_file(model, folder, out, monkeypatch):
    monkeypatch.setattr(labeller, "PATIENCE", -1)
    fail_first(model, [None, ServerUnavailable("down"), ServerUnavailable("down")])
    with pytest.raises(ServerUnavailable):
        label_folder(model, folder, SHAPES, out, concurrency=1)
    assert not contents(out)
    assert label_folder(model, folder, SHAPES, out).resumed == 1


def test_a_server_that_returns_with_other_weights_is_noticed(model, folder, out):
    infos = [model.info(), replace(model.info(), fingerprint="other")]
    model.info = lambda: infos.pop(0) if len(infos) > 1 else infos[0]
    fail_first(model, [ServerUnavailable("restarting")])
    with pytest.raises(InvalidInput, match="another model"):
        label_folder(model, folder, SHAPES, out, concurrency=1)
    assert model.calls == 0, "the images that were waiting must not reach the other model"


@pytest.mark.parametrize(
    "options",
    [
        *({"conf": 50}, {"min_area": -1}, {"max_detections": 0}, {"tile": 1}, {"review": -1}),
        *({"concurrency": 0}, {"format": "voc"}, {"val": 20}, {"test": -1}),
        *({"val": 0.5, "test": 0.5}, {"keep_together": "day"}, {"every": -1}),
    ],
    ids=str,
)
def test_bad_options_write_nothing(model, folder, out, options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        label_folder(model, folder, SHAPES, out, **options)
    assert not out.exists()


def test_thumbnails_paint_the_masks_in_their_places(model, folder, out, monkeypatch):
    monkeypatch.setattr(report, "_MISSES", 0)
    label_folder(model, folder, SHAPES, out)
    cards = re.findall(
        r'alt="(.*?)" src="data:image/jpeg;base64,(.*?)"', (out / "review.html").read_text()
    )
    assert len(cards) == 3
    for name, data in cards:
        found = model.segment((folder / name).read_bytes(), SHAPES)
        shown = images.load(base64.b64decode(data))
        wanted = draw.draw(images.load(folder / name), found, highlight=int(found.scores.argmin()))
        assert np.abs(np.asarray(shown, int) - np.asarray(wanted.resize(shown.size))).mean() < 5


def test_a_thumbnail_paints_only_so_much(model, folder, out, monkeypatch):
    monkeypatch.setattr(report, "_MASK_BYTES", 1)
    label_folder(model, folder, SHAPES, out)
    assert (out / "review.html").read_text().count("Masks drawn: the 1 least confident") == 3


def test_coco_decodes_nothing_and_holds_nothing(model, tmp_path, monkeypatch):
    folder = tmp_path / "in"
    folder.mkdir()
    Image.open(SCENES / "scene5.png").save(folder / "0.jpg")
    label_folder(model, folder, SHAPES, tmp_path / "one", conf=0, max_detections=30)
    each = (tmp_path / "one" / "annotations.json").stat().st_size
    for owner, name in ((ImageFile.ImageFile, "load"), (rle, "decode")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("decoded"))

    def only_for_areas(counts, decompress=rle.decompress):
        assert sys._getframe(1).f_code is rle.area.__code__, "decoded"
        return decompress(counts)

    monkeypatch.setattr(rle, "decompress", only_for_areas)
    peaks = []
    for count in (20, 120):
        for number in range(len(list(folder.iterdir())), count):
            shutil.copy(folder / "0.jpg", folder / f"{number}.jpg")
        tracemalloc.start()
        options = {"conf": 0, "max_detections": 30, "review": 0, "concurrency": 1}
        summary = label_folder(model, folder, SHAPES, tmp_path / str(count), **options)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert summary.images == count
    assert peaks[1] - peaks[0] < 100 * each / 5
