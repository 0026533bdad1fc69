"""Uploads and downloads, through the app's routes."""

import io
import json
import zipfile

import httpx
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from support.browser import running_app
from support.pictures import saved
from support.scenes import CASES, SCENE, assert_matches, shared

from sam3_triton import Box, images
from sam3_triton.limits import Limits

pytest.importorskip("gradio")

from sam3_triton.app.pictures import Picture, Pictures
from sam3_triton.app.screen import Controls, render
from sam3_triton.cutouts import safe_stem

UPRIGHT = Image.open(SCENE).convert("RGB")
RINGS = next(case for case in CASES if (case["image"], case["text"]) == (SCENE.name, "ring"))
STORED_AS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # EXIF's orientation: Pillow's transpose


@pytest.fixture(scope="module")
def app(backend):
    with running_app(backend) as url, httpx.Client(base_url=url, trust_env=False) as http:
        http.timeout = 60
        yield http


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = UPRIGHT.transpose(STORED_AS[orientation])
    return saved(stored, "JPEG", exif=exif, quality=98, subsampling=0)


def heic():
    pytest.importorskip("pillow_heif").register_heif_opener()
    return saved(UPRIGHT, "HEIF", quality=95, chroma=444)


FILES = {
    **{f"exif-{n}": lambda n=n: turned(n) for n in STORED_AS},
    **{kind: lambda kind=kind: saved(UPRIGHT, kind) for kind in ("BMP", "TIFF")},
    "GIF": lambda: saved(UPRIGHT, "GIF", save_all=True, append_images=[UPRIGHT.rotate(90)]),
    "WebP": lambda: saved(UPRIGHT, "WEBP", lossless=True),
    "AVIF": lambda: saved(UPRIGHT, "AVIF", quality=95, subsampling="4:4:4", speed=10),
    "CMYK": lambda: saved(UPRIGHT.convert("CMYK"), "JPEG", quality=98),
    "progressive": lambda: saved(UPRIGHT, "JPEG", progressive=True, quality=98, subsampling=0),
    "HEIC": heic,
}


def upload(app, data, name="wrong.PNG"):
    return app.put("/sam3/pictures", params={"name": name}, content=data)


def preview(app, data):
    token = upload(app, data).json()["token"]
    return token, Image.open(io.BytesIO(app.get(f"/sam3/pictures/{token}/preview").content))


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second)).mean()


@pytest.mark.parametrize("kind", FILES)
def test_every_format_is_shown_upright_and_answered_alike(app, backend, kind):
    token, shown = preview(app, FILES[kind]())
    assert difference(shown, UPRIGHT) < 2
    assert 0x0112 not in shown.getexif()  # or the browser would turn it again
    render(backend, Controls(token, "ring"))
    assert_matches(backend.pictures.get(token).shown.found, RINGS)


@pytest.mark.parametrize(
    ("image", "grey"),
    [
        (Image.fromarray(np.full((8, 8), 0x8000, np.uint16)), 128),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), 255),
        (Image.new("1", (8, 8), 1), 255),
    ],
)
def test_deep_and_transparent_pictures_look_as_in_a_viewer(app, image, grey):
    assert difference(preview(app, saved(image, "PNG"))[1], grey) <= 1


def test_other_peoples_files_look_as_the_model_sees_them(app):
    for path in [*shared("images", "png").glob("[!x]*.png"), *shared("images", "exif").iterdir()]:
        shown = preview(app, path.read_bytes())[1]
        assert difference(shown, images.load(path).resize(shown.size)) < 6, path.name


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"<svg/>", "none of these formats"), (turned(6)[:5000], "truncated")],
    ids=["empty", "svg", "truncated"],
)
def test_a_bad_file_is_named_with_its_cause(app, data, cause):
    reply = upload(app, data, "holiday.jpg")
    assert reply.status_code == 400
    assert reply.json()["error"].startswith("holiday.jpg: ") and cause in reply.json()["error"]


def test_limits(app):
    chunks = [bytes(1_000_000)] * 65
    for body in (b"".join(chunks), iter(chunks)):  # with and without Content-Length
        reply = upload(app, body)
        assert reply.status_code == 413 and "64,000,000" in reply.json()["error"]
    huge = saved(Image.new("1", (12_000, 11_000)), "PNG")
    assert "120,000,000" in upload(app, huge).json()["error"]
    assert app.post("/gradio_api/upload", files={"files": ("a.png", b"x")}).status_code == 413


def test_downloads(app, backend, tmp_path):
    token = upload(app, turned(6), '../a"\r\nb; é.jpg').json()["token"]
    route = f"/sam3/pictures/{token}/downloads"
    assert app.get(f"{route}/coco").status_code == 404
    render(backend, Controls(token, "../x, <b>x</b>, =1+1, circle", (Box(281, 9, 116, 116),), 0.05))
    found = backend.pictures.get(token).shown.found
    assert "../x" in found.labels

    reply = app.get(f"{route}/coco")
    assert reply.headers["content-disposition"].endswith("''a-__b-%C3%A9-coco.json")
    (tmp_path / "coco.json").write_text(json.dumps(reply.json()))
    coco = COCO(tmp_path / "coco.json")
    for row, annotation in enumerate(coco.loadAnns(coco.getAnnIds())):
        assert coco.cats[annotation["category_id"]]["name"] == found.labels[row]
        np.testing.assert_array_equal(coco.annToMask(annotation), found.mask(row))

    with zipfile.ZipFile(io.BytesIO(app.get(f"{route}/cutouts").content)) as archive:
        assert len(archive.namelist()) == len(found)
        stems = {name[4:] for name in archive.namelist()}
        assert "x.png" in stems and stems <= {"x.png", "b-x-b.png", "1-1.png", "circle.png"}
        cutout = np.asarray(Image.open(archive.open(archive.namelist()[0])))
    opaque = cutout[cutout[..., 3] == 255, :3]
    np.testing.assert_array_equal(opaque, np.asarray(images.load(turned(6)))[found.mask(0)])


@pytest.mark.parametrize(
    ("text", "stem"), [("..", "untitled"), ("-rf *", "rf"), ("猫" * 99, "猫" * 33)]
)
def test_safe_stem(text, stem):
    assert safe_stem(text) == stem


def test_the_least_recently_used_picture_makes_room():
    first, second, third = (Picture.decode("a", SCENE.read_bytes(), Limits()) for _ in range(3))
    pictures = Pictures(max_bytes=2 * (len(first.data) + len(first.preview)))
    pictures.add(first)
    pictures.add(second)
    pictures.get(first.token)
    pictures.add(third)
    assert [pictures.get(each.token) for each in (first, second, third)] == [first, None, third]
    first.last_used -= 601
    pictures.remove_idle()
    assert [pictures.get(each.token) for each in (first, third)] == [None, third]
