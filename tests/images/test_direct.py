"""The quick decoders against `images.decode`: the same pixels, or they decline."""

import struct
import zlib
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageFile, PngImagePlugin
from support import pictures
from support.pictures import oriented, saved
from support.scenes import SCENE, shared

from sam3_triton import InvalidInput, images
from sam3_triton.images import direct, png
from sam3_triton.limits import Limits

GRAIN = np.random.default_rng(0).integers(0, 20, (50, 67, 3), np.uint8)
PICTURE = Image.fromarray(np.array(Image.open(SCENE).convert("RGB").resize((67, 50))) // 2 + GRAIN)
VEILED = Image.merge("RGBA", [*PICTURE.split(), Image.linear_gradient("L").resize(PICTURE.size)])
PNG = saved(PICTURE, "PNG")
PLAIN = {
    "PNG": PNG,
    "grey PNG": saved(PICTURE.convert("L"), "PNG"),
    "opaque PNG": saved(PICTURE.convert("RGBA"), "PNG"),
    "veiled PNG": oriented(VEILED, 6, "PNG"),
    "progressive": oriented(PICTURE, 8, progressive=True),
    "grey progressive": saved(PICTURE.convert("L"), "JPEG", progressive=True),
    "MPO": saved(PICTURE, "MPO", save_all=True, append_images=[PICTURE.rotate(90)]),
    "WebP": saved(PICTURE, "WEBP"),
    "lossless WebP": oriented(PICTURE, 3, "WEBP"),
    "veiled WebP": saved(VEILED, "WEBP"),
    "veiled lossless WebP": saved(VEILED, "WEBP", lossless=True),
}


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(png, "_BAND_BYTES", 500)


def is_taken(data):
    limits = Limits(max_pixels=100_000)
    # As memory that is used again: none of it may show through.
    decode = partial(direct.decode, data, limits, lambda shape: np.full(shape, 77, np.uint8))
    alone = decode()
    with png._one_in_bands:
        in_company = decode()
    for stored in filter(None, (alone, in_company)):
        assert np.array_equal(stored.upright(), images.decode(data, limits))
    assert in_company or not alone
    return bool(alone)


def chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + zlib.crc32(name + content).to_bytes(4)


@pytest.mark.parametrize("name", PLAIN)
def test_the_usual_kinds_are_taken(name):
    assert is_taken(PLAIN[name]) and is_taken(PLAIN[name] + b"more")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_every_orientation(kind):
    assert all(is_taken(oriented(PICTURE, number, kind)) for number in range(1, 9))


@pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (2, 3), (6, 4)])
@pytest.mark.parametrize("size", [(1, 1), (1, 49), (40, 16), (33, 97)])
def test_every_filter_across_bands(size, colour_type, channels):
    rows = np.random.default_rng(0).integers(0, 256, (size[1], 1 + size[0] * channels), np.uint8)
    rows[:, 0] = (np.arange(size[1]) + 4) % 5
    assert is_taken(pictures.png(*size, 8, colour_type, zlib.compress(rows)))


def test_png_suite():
    files = sorted(shared("images", "png").glob("*.png"))
    taken = {file.stem for file in files if is_taken(file.read_bytes())}
    assert taken >= {"basn0g08", "basn2c08", "basn6a08", "exif2c08"}


def test_metadata_counts_wherever_it_stands():
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    text.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="3"/>')
    assert is_taken(saved(PICTURE, "PNG", pnginfo=text))
    late = PNG[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + PNG[-12:]
    assert is_taken(late) and images.load(late).size == (50, 67)
    for content in chunk(b"tRNS", bytes(6)), chunk(b"tEXt", b"interlace\0yes"), chunk(b"gAMA", b""):
        assert not any(is_taken(PNG[:at] + content + PNG[at:]) for at in (33, -12))


def test_unusual_kinds_are_declined(monkeypatch):
    frames = {"save_all": True, "append_images": [PICTURE.rotate(90)]}
    files = [saved(PICTURE, kind, **frames) for kind in ("PNG", "WEBP", "GIF", "TIFF")]
    files += [saved(PICTURE.convert(mode), "PNG") for mode in ("P", "LA", "1")]
    files += [saved(PICTURE.convert("CMYK"), "JPEG"), pictures.png_16_bit(PICTURE), b""]
    assert not any(map(is_taken, files))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert not is_taken(PLAIN["MPO"][:900])


def test_a_png_with_too_few_or_too_many_rows_is_declined():
    for rows in (39, 41, 10**5):
        assert not is_taken(pictures.png(9, 40, 8, 0, zlib.compress(bytes(10 * rows))))
    assert not is_taken(pictures.png(9, 40, 8, 0, zlib.compress(b"\5" * 400)))


def test_a_png_whose_stream_ends_badly_is_declined_or_read_alike():
    stream = zlib.compress(np.random.default_rng(0).integers(0, 5, 400, np.uint8))
    for at in range(-12, 0):
        for end in (b"", bytes([stream[at] ^ 1]) + stream[at:][1:], stream[at:] + b"more"):
            is_taken(pictures.png(9, 40, 8, 0, stream[:at] + end))
    assert is_taken(pictures.png(9, 40, 8, 0, stream))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", PLAIN)
def test_a_damaged_file_is_declined_or_read_alike(name):
    whole, random, taken = PLAIN[name], np.random.default_rng(0), 0
    for turn in range(100):
        data, at = bytearray(whole), random.integers(60 if turn % 3 == 0 else len(whole))
        data[at : None if turn % 10 == 1 else at + random.integers(3)] = random.bytes(turn % 4 % 3)
        taken += is_taken(bytes(data))
    assert 0 < taken < 100


def test_a_jpeg_that_is_cut_is_declined():
    data = PLAIN["MPO"]
    assert not is_taken(data[: data.index(b"\xff\xda")])
    for mode in ("L", "RGB"):
        assert not is_taken(saved(PICTURE.convert(mode), "JPEG")[:-200] + b"\xff\xd9more")


@pytest.mark.parametrize("name", PLAIN)
def test_nothing_is_allocated_past_a_limit(name):
    for limits in Limits(max_pixels=67 * 50 - 1), Limits(max_bytes=len(PLAIN[name]) - 1):
        assert direct.decode(PLAIN[name], limits, pytest.fail) is None
        with pytest.raises(InvalidInput, match="the limit is"):
            images.decode(PLAIN[name], limits)
