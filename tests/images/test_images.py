import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.pictures import FAITHFUL, black_png, oriented, png_16_bit, saved, tiff_16_bit
from support.scenes import SCENE, shared

from sam3_triton import InvalidInput, images
from sam3_triton.limits import Limits

PICTURE = Image.open(SCENE).convert("RGB").resize((64, 48))
PIXELS = np.asarray(PICTURE)
GREY = np.asarray(PICTURE.convert("L"))
FILES = {kind: saved(PICTURE, kind) for kind in images.FORMATS}


def loaded(image, **limits):
    return np.asarray(images.load(image, Limits(**limits)))


def distance(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_every_orientation_comes_out_upright(kind):
    for orientation in range(1, 9):
        data = oriented(PICTURE, orientation, kind)
        assert distance(loaded(data), PIXELS) < 4, orientation


def test_a_pil_image_is_turned_once_and_left_unchanged(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(oriented(PICTURE, 6))
    with Image.open(path) as image:
        assert distance(loaded(image), PIXELS) < 4 and image.size == (48, 64)
    assert np.array_equal(loaded(images.load(path)), loaded(path))


def test_photographs_come_out_upright():
    upright = loaded(shared("images", "exif", "Portrait_1.jpg"))
    for path in shared("images", "exif").iterdir():
        assert distance(loaded(path), upright) < 4, path.name  # each shows its own number


def test_broken_exif_is_ignored():
    assert (
        distance(loaded(saved(PICTURE, "JPEG", exif=b"Exif\0\0junk", **FAITHFUL["JPEG"])), PIXELS)
        < 4
    )


def test_16_bits_are_scaled():
    assert np.array_equal(loaded(png_16_bit(PICTURE)), PIXELS)
    assert np.array_equal(loaded(tiff_16_bit(PICTURE)), PIXELS)
    for kind, order in ("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"):
        deep = Image.fromarray((GREY.astype(np.uint16) * 257).astype(order))
        assert np.array_equal(loaded(saved(deep, kind)), np.dstack([GREY] * 3))


def test_transparency_is_shown_over_white():
    rgba = Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 128], [9, 9, 9, 255]]]))
    for data in saved(rgba, "PNG"), saved(rgba.convert("LA"), "PNG"), saved(rgba, "TIFF"):
        assert loaded(data)[0].tolist() == [[255] * 3, [127] * 3, [9] * 3]
    palette = Image.fromarray(np.uint8([[0, 1]]))
    palette.putpalette([0, 0, 0, 200, 0, 0])
    for kind in "PNG", "GIF":
        assert loaded(saved(palette, kind, transparency=0))[0].tolist() == [[255] * 3, [200, 0, 0]]


def test_the_png_suite_reads_as_a_viewer_shows_it():
    folder = shared("images", "png")
    for path in folder.glob("basi*"):
        plain = loaded(folder / path.name.replace("basi", "basn"))
        assert np.array_equal(loaded(path), plain) and plain.std() > 20, path.name
    for path in [*folder.glob("tb*"), folder / "tp1n3p08.png"]:
        pixels = loaded(path)
        assert (pixels[0, 0] == 255).all() and pixels.min() < 100, path.name


@pytest.mark.parametrize(
    "array",
    [
        PIXELS.transpose(2, 0, 1),
        PIXELS[None],
        PIXELS / 255,
        PIXELS.transpose(2, 0, 1)[None].astype(np.float32) / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
        np.dstack([PIXELS, np.full_like(GREY, 255)]),
        PIXELS[..., ::-1].copy()[..., ::-1],
    ],
)
def test_arrays_are_converted(array):
    pixels = images.read(array)
    assert np.array_equal(pixels, PIXELS) and pixels.dtype == np.uint8 and pixels.flags.c_contiguous


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.stack([PIXELS, PIXELS]), r"shape \(2, 48, 64, 3\); give one H x W x 3 uint8"),
        (np.zeros((48, 64, 2), np.uint8), "H x W x 3"),
        (np.zeros((0, 64, 3), np.uint8), "H x W x 3"),
        (np.zeros(5, np.uint8), "H x W x 3"),
        (PIXELS / 127.5 - 1, "floats from 0 to 1"),
        (PIXELS / 100, "floats from 0 to 1"),
        (np.full((4, 4, 3), np.nan), "floats from 0 to 1"),
        (np.full((4, 4, 3), "a"), "uint8 is wanted"),
        (None, "got NoneType"),
        ("absent.jpg", "cannot read absent.jpg: No such file"),
        (".", "Is a directory"),
        ("http://localhost/a.jpg", "URLs are not fetched"),
        (saved(PICTURE, "PPM"), "none of these formats: JPEG, PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n", "none of these formats"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_refused(image, message):
    with pytest.raises(InvalidInput, match=message):
        images.load(image)


@pytest.mark.parametrize("kind", images.FORMATS)
def test_a_file_cut_anywhere_is_refused_or_whole(kind):
    data = FILES[kind]
    for length in np.linspace(0, len(data) - 1, 40).astype(int):
        try:
            assert np.array_equal(loaded(data[:length]), loaded(data)), length
        except InvalidInput as error:
            assert str(error).startswith("the image ")


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_closed_early_is_refused_but_a_grey_one_is_not(mode):
    data = saved(Image.open(SCENE).convert(mode), "JPEG")
    with pytest.raises(InvalidInput, match="its data ends too early"):
        loaded(data[: len(data) // 2] + b"\xff\xd9")
    assert (loaded(saved(Image.new("RGB", (99, 77), "#808080").convert(mode), "JPEG")) == 128).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(
    st.sampled_from(images.FORMATS), st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)))
)
def test_a_damaged_file_gives_pixels_or_a_clear_error(kind, changes):
    data = bytearray(FILES[kind])
    for place, value in changes:
        data[place] = value
    try:
        assert loaded(bytes(data), max_pixels=100_000).shape[2] == 3
    except InvalidInput as error:
        assert str(error).startswith("the image ")


def test_heic_without_its_extra_names_the_extra(monkeypatch):
    pytest.importorskip("pillow_heif").register_heif_opener()
    data = saved(PICTURE, "HEIF")
    monkeypatch.setattr(images, "_formats", lambda: images.FORMATS)
    with pytest.raises(InvalidInput, match="HEIC, which needs the 'heic' extra"):
        loaded(data)


def test_limits_are_checked_from_the_header():
    header = FILES["JPEG"][:700]
    with pytest.raises(InvalidInput, match=r"3,072 pixels \(64 x 48\); the limit is 3,071"):
        loaded(header, max_pixels=3071)
    with pytest.raises(InvalidInput, match="700 bytes; the limit is 699"):
        loaded(header, max_bytes=699)
    with pytest.raises(InvalidInput, match="the limit is 3,071"):
        loaded(PIXELS, max_pixels=3071)
    with pytest.raises(InvalidInput, match="65,535 pixels a side"):
        loaded(np.zeros((1, 65_536, 3), np.uint8))
    assert loaded(FILES["PNG"], max_pixels=3072, max_bytes=len(FILES["PNG"])).any()


def test_a_gif_frame_past_its_screen_is_refused_before_pillow_allocates_it(monkeypatch):
    screen = b"GIF89a" + struct.pack("<HHBBB", 1, 1, 0, 0, 0)
    clear_afterwards = b"!\xf9\x04\x08\0\0\0\0"
    frame = b"," + struct.pack("<4HB", 0, 0, 60_000, 60_000, 0) + b"\x02\0;"
    monkeypatch.delattr(Image, "open")
    for data in screen + clear_afterwards + frame, black_png(20_000):
        with pytest.raises(InvalidInput, match="the limit is 120,000,000"):
            images.inspect(data, Limits())


def test_a_huge_file_is_not_read(tmp_path):
    with (path := tmp_path / "film.jpg").open("wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(InvalidInput, match=r"film\.jpg: it has 3,000,000,000 bytes"):
        images.read(path)


def test_only_plain_jpegs_are_offered_to_gpu_decoders():
    def header(data):
        return images.inspect(data, Limits())

    assert header(oriented(PICTURE, 6)) == images.Header(6, plain_jpeg=True, size=(48, 64))
    others = [saved(PICTURE.convert("CMYK"), "JPEG"), saved(PICTURE, "JPEG", keep_rgb=True)]
    others += [FILES["PNG"]]
    assert not any(header(data).plain_jpeg for data in others)
