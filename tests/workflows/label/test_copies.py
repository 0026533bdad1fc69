"""The pictures that a run writes: what the model saw, every page of it, and nothing private."""

import io
from urllib.parse import unquote

import numpy as np
import pytest
import tifffile
from imagecodecs import png_encode
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from support.labels import SHAPES, coco_ids, contents, read, same_pixels, yolo_splits
from support.scenes import SCENES

from sam3_triton import images
from sam3_triton.workflows.label import label_folder

SECRET = b"SecretPlace"


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


def private(orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist], exif[ExifTags.Base.Orientation] = SECRET.decode(), orientation
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (12.0, 34.0, 56.0)}
    return {"exif": exif.tobytes(), "xmp": SECRET, "comment": SECRET}


def test_no_output_holds_private_metadata(run, inbox, out, picture):
    text = PngImagePlugin.PngInfo()
    text.add_text("Location", SECRET.decode())
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    untouched = {
        "plain.jpg": {"icc_profile": profile, "restart_marker_blocks": 3},
        "progressive.jpg": {"progressive": True},
        "rgb.jpg": {"keep_rgb": True},
        "phone.jpg": {"format": "MPO", "save_all": True, "append_images": [picture(90)]},
        "text.png": {"pnginfo": text},
    }
    others = {"turned.jpg": private(6), "web.webp": {}, "scan.tif": {}}
    for number, (name, options) in enumerate((untouched | others).items()):
        picture(number).save(inbox / name, **private() | options)
        assert SECRET in (inbox / name).read_bytes()
    for name in untouched:  # as a motion photo's video is
        (inbox / name).write_bytes((inbox / name).read_bytes() + SECRET)
    run(val=0, overlays=True)
    assert run(format="coco", copy_images=True, review=8).images == 8
    assert not [name for name, data in contents(out).items() if SECRET in data]
    for path in out.glob("images/**/*.*"):
        with Image.open(path) as copy:
            assert not copy.getexif()
    for name in untouched:
        assert same_pixels(out / "images/train" / name, inbox / name)
    with Image.open(out / "images/plain.jpg") as copy:
        assert copy.info["icc_profile"] == profile


def test_copies_of_deep_images_are_as_bright_as_the_picture(run, inbox, out, picture):
    samples = np.asarray(picture(0)).astype(np.uint16)
    for bits in (8, 12, 16):
        tifffile.imwrite(inbox / f"tiff{bits}.tif", samples << bits - 8, photometric="rgb")
        (inbox / f"png{bits}.png").write_bytes(png_encode(samples << bits - 8))
    picture(0).save(inbox / "plain.png")
    run(val=0)
    assert len(yolo_splits(out)) == 7
    assert all(same_pixels(path, inbox / "plain.png") for path in out.glob("images/*/*"))
    (labels,) = {path.read_text() for path in out.glob("labels/*/*")}
    assert labels


@pytest.fixture
def pages(inbox):
    pictures = [images.load(SCENES / f"scene{number}.png") for number in (1, 2, 5)]
    pictures[0].save(inbox / "scan.tif", save_all=True, append_images=pictures[1:])
    return pictures


def test_each_page_of_a_tiff_is_labelled(model, folder, inbox, out, pages, tmp_path):
    label_folder(model, folder, SHAPES, tmp_path / "apart", review=0)
    label_folder(model, inbox, SHAPES, out)
    apart, together = (read(path / "annotations.json") for path in (tmp_path / "apart", out))
    assert together["annotations"] == apart["annotations"]
    for name, page in zip(coco_ids(out), pages, strict=True):
        assert images.load(inbox / name).tobytes() == page.tobytes()
    assert "scan.tif, page 3" in (out / "review.html").read_text()

    label_folder(model, inbox, SHAPES, out, format="label-studio-boxes", review=0)
    for task, page in zip(read(out / "tasks.json"), pages, strict=True):
        name = unquote(task["data"]["image"]).partition("?d=")[2]
        assert ".." not in name and images.load(tmp_path / name).tobytes() == page.tobytes()

    label_folder(model, inbox, SHAPES, out, format="yolo", review=0)
    assert set(yolo_splits(out)) == {"scan", "scan-page2", "scan-page3"}
    assert same_pixels(next(out.glob("images/*/scan-page3.png")), folder / "scene5.png")


def test_a_new_page_leaves_the_others_alone(run, model, inbox, out, picture):
    def save(*numbers):
        first, *rest = map(picture, numbers)
        first.save(inbox / "scan.tif", save_all=True, append_images=rest)

    save(0, 1)
    run(format="coco")
    save(0, 2, 1)
    model.calls = 0
    run(format="coco")
    assert list(coco_ids(out).values()) == [1, 3, 2] and model.calls == 1


def test_a_page_that_was_cut_off_is_reported(run, inbox, picture):
    data = io.BytesIO()
    picture(0).save(data, "TIFF", save_all=True, append_images=[picture(1)])
    (inbox / "scan.tif").write_bytes(data.getvalue()[:-5000])
    for _ in range(2):
        summary = run()
        assert (summary.images, list(summary.skipped)) == (1, ["scan.tif, page 2"])


@pytest.mark.parametrize("is_beside", [True, False], ids=["beside the input", "elsewhere"])
def test_label_studios_tasks_open_in_a_browser(model, picture, tmp_path, is_beside):
    pytest.importorskip("pillow_heif").register_heif_opener()
    (folder := tmp_path / "root/photos").mkdir(parents=True)
    out = tmp_path / ("root/out" if is_beside else "out")
    for number, name in enumerate(("a.heic", "b.TIF", "c.png", "d.webp")):
        picture(number).save(folder / name)
    label_folder(model, folder, "ring", out, format="label-studio-boxes", review=0)
    for task in read(out / "tasks.json"):
        name = unquote(task["data"]["image"]).partition("?d=")[2]
        with Image.open((folder.parent if is_beside else out) / name) as shown:
            assert ".." not in name and shown.format in ("JPEG", "PNG") and shown.size == (160, 120)
