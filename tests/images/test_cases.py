"""Images, prompts and boxes as users give them, through each way of asking a real server."""

import json

import httpx
import numpy as np
import pytest
from PIL import Image
from support.masks import mask_iou
from support.pictures import FAITHFUL, black_png, oriented, png_16_bit, saved, tiff_16_bit
from support.scenes import SCENE, shared

from sam3_triton import Client, InvalidInput
from sam3_triton.cli.main import main
from sam3_triton.contract import MAX_PROMPTS
from sam3_triton.masks import rle
from sam3_triton.prompts import parse_prompts

PICTURE = Image.open(SCENE).convert("RGB")
YELLOW_CIRCLE = "pos:281,9,116,116"


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc) as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.http, timeout=120, trust_env=False) as http:
        yield http


@pytest.fixture(params=["client", "command", "form"])
def ask(request, server, client, http, capsys, tmp_path):
    """Gives the JSON as a dict, or raises InvalidInput with the message that the user sees."""

    def by_client(path, prompt, boxes, options):
        return client.segment(path, parse_prompts(prompt, boxes), **options).to_dict()

    def by_command(path, prompt, boxes, options):
        flags = [
            "--" + name.replace("_", "-") + ("" if value is True else f"={value}")
            for name, value in options.items()
        ]
        flags += [f"--prompt={prompt}", f"--boxes={boxes}", f"--url={server.grpc}", "--json"]
        with pytest.raises(SystemExit) as end:
            main(["segment", str(path), *flags])
        out, error = capsys.readouterr()
        if end.value.code == 2 and not out:
            raise InvalidInput(error)
        assert end.value.code == 0, error
        return json.loads(out)

    def by_form(path, prompt, boxes, options):
        fields = {"prompt": prompt, "boxes": boxes, **options}
        reply = http.post(
            "/v1/segment", data=fields, files={"image": (path.name, path.read_bytes())}
        )
        if reply.status_code in (400, 413):
            raise InvalidInput(reply.json()["error"])
        found = reply.raise_for_status().json()
        return {name: value for name, value in found.items() if name != "image_id"}

    way = {"client": by_client, "command": by_command, "form": by_form}[request.param]

    def ask(prompt="", boxes="", image=SCENE, name="picture.png", **options):
        if isinstance(image, bytes):
            (tmp_path / name).write_bytes(image)
            image = tmp_path / name
        return way(image, prompt, boxes, options)

    return ask


@pytest.fixture(scope="module")
def circles(client):
    found = client.segment(SCENE, "circle").to_dict()
    assert len(found["detections"]) == 3
    return found


def labels(found):
    return sorted(entry["label"] for entry in found["detections"])


def assert_same(found, wanted, min_iou=0.999, score_tolerance=1e-3):
    assert (found["width"], found["height"]) == (wanted["width"], wanted["height"])
    assert labels(found) == labels(wanted)
    for entry in wanted["detections"]:
        assert any(
            other["label"] == entry["label"]
            and mask_iou(other["mask"]["counts"], entry["mask"]["counts"]) >= min_iou
            and abs(other["score"] - entry["score"]) <= score_tolerance
            for other in found["detections"]
        )


def only(found, label):
    return found | {"detections": [e for e in found["detections"] if e["label"] == label]}


def heic():
    pytest.importorskip("pillow_heif").register_heif_opener()
    return saved(PICTURE, "HEIF", quality=90, enc_params={"preset": "ultrafast"})


def animation():
    first = PICTURE.quantize(dither=Image.Dither.NONE)
    return saved(first, "GIF", save_all=True, append_images=[first.rotate(180)])


SAME_PICTURE = {
    **{f"exif-{n}.jpg": lambda n=n: oriented(PICTURE, n) for n in range(2, 9)},
    "16-bit.png": lambda: png_16_bit(PICTURE),
    "16-bit.tif": lambda: tiff_16_bit(PICTURE),
    "cmyk.jpg": lambda: saved(PICTURE.convert("CMYK"), "JPEG", quality=95),
    "progressive.JPG": lambda: saved(PICTURE, "JPEG", progressive=True, **FAITHFUL["JPEG"]),
    "a.webp": lambda: saved(PICTURE, "WEBP", **FAITHFUL["WEBP"]),
    "a.bmp": lambda: saved(PICTURE, "BMP"),
    "a.tiff": lambda: saved(PICTURE, "TIFF", compression="tiff_lzw"),
    "a.avif": lambda: saved(PICTURE, "AVIF", **FAITHFUL["AVIF"]),
    "a.heic": heic,
    "two frames.gif": animation,
    "really a png, é.jpg": lambda: saved(PICTURE, "PNG"),
}


@pytest.fixture(scope="module", params=SAME_PICTURE)
def same_picture(request):
    return {"name": request.param, "image": SAME_PICTURE[request.param]()}


def test_every_kind_of_file_gives_the_answer_of_the_png(ask, same_picture, circles):
    assert_same(ask("circle", **same_picture), circles, min_iou=0.98, score_tolerance=0.02)


@pytest.mark.parametrize("kind", ["alpha", "palette", "1-bit", "grey", "16-bit grey"])
def test_other_modes_give_the_answer_of_what_a_viewer_shows(ask, client, kind):
    pixels, grey = np.array(PICTURE), np.asarray(PICTURE.convert("L"))
    hidden = np.zeros_like(grey, bool)
    hidden[:, 200:] = True
    if kind in ("alpha", "palette"):
        shown = np.where(hidden[..., None], np.uint8(255), pixels)
        file = Image.fromarray(np.dstack([pixels, np.uint8(255) * ~hidden]))
        if kind == "palette":
            file = file.quantize(dither=Image.Dither.NONE)
            shown = np.where(
                hidden[..., None], np.uint8(255), np.asarray(file.convert("RGBA"))[..., :3]
            )
    elif kind == "1-bit":
        shown, file = np.uint8(255) * (grey > 150), Image.fromarray(grey > 150)
    else:
        shown, file = grey, Image.fromarray(grey if kind == "grey" else grey * np.uint16(257))
    # With no threshold, even a picture in which nothing is found has an answer to compare.
    options = {"conf": 0, "max_detections": 3}
    wanted = client.segment(shown, "circle", **options).to_dict()
    assert ask("circle", image=saved(file, "PNG"), **options) == wanted


def test_an_interlaced_png_gives_the_answer_of_the_plain_one(ask):
    interlaced, plain = (shared("images", "png", f"bas{kind}6a16.png") for kind in "in")
    options = {"conf": 0, "max_detections": 3}
    assert ask("ring", image=interlaced, **options) == ask("ring", image=plain, **options)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (saved(PICTURE, "JPEG")[:5000], "is truncated"),
        (saved(PICTURE, "JPEG")[:5000] + b"\xff\xd9", "is truncated"),
        (SCENE.read_bytes()[:2000], "is truncated"),
        (b"", "is empty"),
        (b"%PDF-1.7\n\xe2\xe3", "is damaged or in none of these formats"),
    ],
    ids=["cut JPEG", "closed JPEG", "cut PNG", "empty", "PDF"],
)
def test_a_bad_file_is_named_with_its_cause(ask, data, cause):
    with pytest.raises(InvalidInput, match=rf"holiday\.jpg: the image {cause}"):
        ask("circle", image=data, name="holiday.jpg")


def test_too_many_pixels_or_bytes_are_refused(ask):
    with pytest.raises(InvalidInput, match=r"121,000,000 pixels .* the limit is 120,000,000"):
        ask("circle", image=black_png(11_000)[:100])  # no more than a header
    with pytest.raises(InvalidInput, match="64,000,001 bytes; the limit is 64,000,000"):
        ask("circle", image=SCENE.read_bytes().ljust(64_000_001, b"\0"))


@pytest.mark.parametrize("size", [(1, 1), (10_000, 10), (10, 10_000)])
def test_extreme_shapes_work(ask, size):
    found = ask("circle", image=saved(PICTURE.resize(size), "PNG"), conf=0, max_detections=2)
    assert (found["width"], found["height"], len(found["detections"])) == (*size, 2)
    for entry in found["detections"]:
        assert rle.decompress(entry["mask"]["counts"]).sum() == size[0] * size[1]


def test_arrays_and_pil_images_give_the_answer_of_the_file(client, circles):
    pixels = np.asarray(PICTURE)
    for image in PICTURE, pixels, pixels.transpose(2, 0, 1)[None] / 255:
        assert_same(client.segment(image, "circle").to_dict(), circles)


def test_commas_separate_prompts(ask, circles):
    found = ask(" Circle , RING,")
    assert labels(found) == ["Circle"] * 3 + ["RING"] * 3
    assert_same(only(ask("circle,ring"), "circle"), circles)


def test_an_escaped_comma_stays_in_its_phrase(ask, client):
    options = {"conf": 0, "max_detections": 1}
    found = ask(r"red\, circle", **options)
    assert labels(found) == ["red, circle"]
    assert found == client.segment(SCENE, "red, circle", **options).to_dict()


@pytest.mark.parametrize("text", ["“café”", "a &amp; b", "猫", "🐈", "<b>x</b>", "=1+1", "a;b"])
def test_any_script_reaches_the_model_unchanged(ask, pipeline, text):
    options = {"conf": 0, "max_detections": 1}
    wanted = pipeline.segment(SCENE, text, **options).to_dict()["detections"][0]
    found = ask(text, **options)["detections"][0]
    assert found["label"] == text and found["box"] == pytest.approx(wanted["box"], abs=0.1)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("ring," + "a " * 41, "prompt 2 has 41 tokens; the limit is 30"),
        (" , ", "0 prompts given; give at least 1"),
        ("", "0 prompts given; give at least 1"),
        (",".join(map(str, range(257))), "257 prompts; the limit is 256"),
    ],
    ids=["long", "blank", "none", "many"],
)
def test_too_much_or_no_text_is_refused(ask, prompt, message):
    with pytest.raises(InvalidInput, match=message):
        ask(prompt)


def test_earlier_and_neighbouring_prompts_change_nothing(ask, circles):
    many = ",".join([*(f"ring {n}" for n in range(MAX_PROMPTS)), "circle"])  # two chunks
    for prompt in "circle", "yellow ring,circle,a blue ring", "circle", many:
        assert_same(only(ask(prompt), "circle"), circles)


def test_an_object_has_every_label_or_only_its_best(ask):
    assert labels(ask("circle,red circle")) == ["circle"] * 3 + ["red circle"]
    assert len(labels(ask("circle,red circle", one_label=True))) == 3


def test_the_cap_on_objects_is_reported(ask):
    found = ask("circle", conf=0, image=saved(PICTURE.reduce(8), "PNG"))
    (warning,) = found["warnings"]
    assert f"cap of {len(found['detections'])} objects" in warning and "tile" in warning


def test_finding_nothing_is_no_error(ask):
    assert ask("person") == {"width": 640, "height": 480, "detections": []}


def test_a_box_means_this_object_or_all_like_it(ask):
    (entry,) = ask(boxes=YELLOW_CIRCLE)["detections"]
    assert entry["label"] == "object" and entry["box"] == pytest.approx([281, 9, 397, 125], abs=6)
    assert labels(ask(boxes=YELLOW_CIRCLE, group_similar=True)) == ["object"] * 2


def test_a_box_partly_outside_is_clipped(ask):
    found = ask(boxes="281,-50,116,175")
    assert len(found["detections"]) == 1
    assert_same(found, ask(boxes="281,0,116,125"))


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ("700,10,50,50", r"pos:700,10,50,50 lies wholly outside .*640 x 480"),
        ("10,10,0,50", r"pos:10,10,0,50 has no area.*640 x 480"),
        ("60,60,-50,-50", r"pos:60,60,-50,-50 has no area.*640 x 480"),
        ("nan,10,50,50", r"pos:nan,10,50,50 has a number that is not finite.*640 x 480"),
        ("0.4,0.1,0.2,0.2", r"pos:0.4,0.1,0.2,0.2 .*boxes are in pixels"),
        ("neg:281,9,116,116", "only negative boxes; give it text or at least 1 positive box"),
        (";".join([YELLOW_CIRCLE] * 33), "33 boxes; the limit is 32"),
    ],
    ids=["outside", "flat", "backwards", "NaN", "fractions", "negative", "many"],
)
def test_a_bad_box_is_named(ask, boxes, message):
    with pytest.raises(InvalidInput, match=message):
        ask(boxes=boxes)


@pytest.mark.parametrize("conf", [50, -1, float("nan")])
def test_conf_out_of_range_is_refused(ask, conf):
    with pytest.raises(InvalidInput, match=r"conf is .* between 0 and 1"):
        ask("circle", conf=conf)
