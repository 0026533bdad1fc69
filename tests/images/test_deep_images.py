"""Depths, TIFF's layouts and pages, and open files."""

import io
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from support.pictures import STORED, png, saved
from support.scenes import SCENE

from sam3_triton import InvalidInput, images
from sam3_triton.limits import Limits

PIXELS = np.array(Image.open(SCENE).convert("RGB").resize((64, 48)))
PIXELS[0, :2] = [[0] * 3, [255] * 3]
GREY = PIXELS[..., 1]
HIDDEN = np.broadcast_to(np.arange(64) >= 40, GREY.shape)
TYPES = ["u1", "<u2", ">u2", "<u4", "<i2", ">i4", "<f2", "<f4", ">f4", "<f8"]
LAYOUTS = [{}, {"planarconfig": "separate"}, {"compression": "lzw", "tile": (16, 16)}]


def tiff(samples, photometric, **options):
    if samples.ndim == 3 and options.setdefault("planarconfig", "contig") == "separate":
        samples = samples.transpose(2, 0, 1)
    file = io.BytesIO()
    tifffile.imwrite(file, samples, photometric=photometric, **options)
    return file.getvalue()


def typed(pixels, name):
    dtype = np.dtype(name)
    if dtype.kind == "f":
        return (pixels / 255).astype(dtype)
    step = np.iinfo(dtype).max // 255 if dtype.kind == "u" else 16
    return (pixels.astype(int) * step).astype(dtype)


def shows(image, wanted, tolerance=0, **options):
    difference = np.asarray(images.load(image, **options)).astype(int) - np.atleast_3d(wanted)
    return np.abs(difference).max() <= tolerance


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("wanted", [PIXELS, GREY], ids=["colour", "grey"])
def test_fewer_bits_stored_in_16_are_scaled_by_their_own_depth(bits, wanted):
    deep = np.rint(wanted * ((2**bits - 1) / 255)).astype(np.uint16)
    kind = "rgb" if deep.ndim == 3 else "minisblack"
    files = [imagecodecs.png_encode(deep), tiff(deep, kind), tiff(deep, kind, compression="lzw")]
    for opaque in 2**bits - 1, 65535:
        with_alpha = np.dstack([deep, np.full_like(GREY, opaque, np.uint16)])
        files += [imagecodecs.png_encode(with_alpha), tiff(with_alpha, kind, extrasamples=[2])]
    unread = [Image.open(io.BytesIO(data)) for data in files[:3]]
    for number, image in enumerate([deep, deep.astype(">u2"), deep.astype(int), *files, *unread]):
        assert shows(image, wanted), number


@pytest.mark.parametrize(("largest", "shown"), [(255, 255), (256, 64), (4095, 255), (4096, 64)])
def test_the_depth_is_the_fewest_that_holds_the_largest_sample(largest, shown):
    assert shows(np.full((2, 2), largest, np.uint16), shown)


def test_a_deep_png_keeps_its_orientation_and_transparent_colour():
    exif = Image.Exif()
    exif[274] = 6
    rows = (STORED[6](PIXELS).astype(np.uint16) * 16).astype(">u2")
    packed = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    data = png(48, 64, 16, 2, packed, eXIf=exif.tobytes()[6:], tRNS=bytes(6))
    assert shows(data, np.where(PIXELS.any(2, keepdims=True), PIXELS, 255))


@pytest.mark.parametrize("layout", LAYOUTS, ids=["strips", "planes", "tiles"])
@pytest.mark.parametrize("name", TYPES)
def test_a_tiff_is_shown_as_its_tags_say(name, layout):
    alpha = np.uint8(255) * ~HIDDEN
    over_white, faded = (np.where(HIDDEN[..., None], value, PIXELS) for value in (255, 0))
    inks = np.dstack([255 - PIXELS, 0 * GREY])
    for photometric, bands, extras, wanted in [
        ("minisblack", GREY, None, GREY),
        ("miniswhite", 255 - GREY, None, GREY),
        ("miniswhite", np.dstack([255 - GREY, alpha]), [2], over_white[..., 1]),
        ("minisblack", np.dstack([faded[..., 1], alpha]), [1], over_white[..., 1]),
        ("rgb", PIXELS, None, PIXELS),
        ("rgb", np.dstack([PIXELS, alpha]), [2], over_white),
        ("rgb", np.dstack([faded, alpha]), [1], over_white),
        ("rgb", np.dstack([PIXELS, alpha, alpha]), [0, 0], PIXELS),  # such as infrared
        ("rgb", np.dstack([PIXELS, GREY, alpha]), [0, 2], over_white),
        ("separated", inks, None, PIXELS),
        ("separated", np.dstack([inks, alpha]), [2], over_white),
    ]:
        options = layout if bands.ndim == 3 or "tile" in layout else {}
        data = tiff(typed(bands, name), photometric, extrasamples=extras, **options)
        assert shows(data, wanted), (photometric, extras)


def test_packed_depths_and_palettes():
    assert shows(tiff(GREY < 128, "miniswhite"), 255 * (GREY >= 128))
    for bits, packed, wanted in (
        (4, [0x0F, 0x31], [0, 255, 51, 17]),
        (12, [0x12, 0x30, 0x45], [18, 4]),
    ):
        file = io.BytesIO(tiff(np.uint8([packed]), "minisblack", metadata=None))
        with tifffile.TiffFile(file) as edited:
            edited.pages[0].tags["BitsPerSample"].overwrite(bits)
            edited.pages[0].tags["ImageWidth"].overwrite(len(wanted))
        assert shows(file, [wanted])
    table = np.random.default_rng(0).integers(0, 256, (3, 256), np.uint16)
    for scale in 1, 257:
        assert shows(tiff(GREY, "palette", colormap=table * scale), table.T[GREY])


@pytest.mark.parametrize("compression", ["lzw", "zlib", "zstd", "lzma"])
def test_predictors_are_undone(compression):
    for name in "u1", "u2", "f4":
        data = tiff(typed(PIXELS, name), "rgb", compression=compression, predictor=True)
        assert shows(data, PIXELS)


def test_what_pillow_writes_is_read():
    picture, ink = Image.fromarray(PIXELS), Image.fromarray(GREY > 128)
    for compression in None, "packbits", "group3", "group4":
        assert shows(saved(ink, "TIFF", compression=compression), 255 * (GREY > 128))
    for mode in "RGB", "YCbCr", "LAB", "CMYK", "P":
        other = picture.convert(mode)
        for compression in None, "tiff_adobe_deflate":
            data = saved(other, "TIFF", compression=compression)
            assert shows(data, np.asarray(other.convert("RGB")), tolerance=2), (mode, compression)
    data = tiff(
        PIXELS, "rgb", compression="jpeg", compressionargs={"level": 100}, subsampling=(1, 1)
    )
    assert shows(data, PIXELS, tolerance=4)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_comes_out_upright(orientation):
    stored, tags = STORED[orientation](PIXELS), [(274, "H", 1, orientation)]
    assert shows(tiff(typed(stored, "f4"), "rgb", extratags=tags), PIXELS)
    # In video's range, which the file states.
    luma = np.rint(16 + stored[..., 1] * (219 / 255)).astype(np.uint8)
    grey, video = np.full_like(luma, 128), (16, 1, 235, 1, *(128, 1, 240, 1) * 2)
    file = io.BytesIO(tiff(np.dstack([luma, grey, grey]), "ycbcr", extratags=tags))
    with tifffile.TiffFile(file) as edited:
        edited.pages[0].tags["ReferenceBlackWhite"].overwrite(video)
    assert shows(file, GREY, tolerance=2)


@pytest.mark.parametrize(
    ("samples", "photometric", "message"),
    [
        (PIXELS, "minisblack", "3 bands of uint8 samples .*MINISBLACK"),
        (np.zeros((4, 4, 5), "u2"), "minisblack", "5 bands of uint16 samples"),
        (typed(PIXELS, "u2"), "cielab", "3 bands of uint16 samples .*CIELAB"),
        (GREY.astype("i2") - 100, "minisblack", "1 band of int16 samples from -100 to 155"),
        (GREY.astype("i1"), "minisblack", "1 band of int8 samples from -"),
        (PIXELS * np.float32(10), "rgb", "3 bands of float32 samples from 0 to 2550"),
        (GREY.astype("c8"), "minisblack", "1 band of complex64 samples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tiff_that_is_no_picture_is_named_by_type_and_bands(samples, photometric, message):
    with pytest.raises(InvalidInput, match=message):
        images.load(tiff(samples, photometric))


def test_a_tiff_is_refused_by_what_it_unpacks_to():
    data = tiff(np.zeros((48, 64, 100), np.uint8), "rgb", compression="zlib")
    with pytest.raises(InvalidInput, match="unpack to 307,200 bytes; the limit is 160,000"):
        images.inspect(data, Limits(max_pixels=10_000))


@pytest.mark.parametrize("big", [False, True])
def test_pages_are_counted_and_loaded_without_thumbnails(big):
    with tifffile.TiffWriter(file := io.BytesIO(), bigtiff=big) as writer:
        writer.write(PIXELS[::8, ::8], subfiletype=1)
        writer.write(typed(PIXELS, "f4"), photometric="rgb")
        writer.write(PIXELS[::8, ::8], subfiletype=1)
        writer.write(GREY[::-1], compression="jpeg", compressionargs={"level": 100})
        writer.write(GREY.T)
    first, second, third = images.pages(file)
    assert shows(file, PIXELS) and shows(file, PIXELS, page=first)
    assert shows(file, GREY[::-1], tolerance=2, page=second) and shows(file, GREY.T, page=third)
    assert images.pages(SCENE) == [0]


def test_pages_that_were_cut_off_are_an_error():
    picture = Image.fromarray(PIXELS)
    data = saved(picture, "TIFF", save_all=True, append_images=[picture] * 2)
    data = data[: Image.open(io.BytesIO(data)).tag_v2.next]
    whole, cut = images.pages(data)
    assert shows(data, PIXELS, page=whole)
    with pytest.raises(InvalidInput, match="truncated"):
        images.load(data, page=cut)


def test_an_open_file_is_read_whole_each_time(tmp_path):
    Image.fromarray(PIXELS).save(buffer := io.BytesIO(), "PNG")
    (path := tmp_path / "a.png").write_bytes(buffer.getvalue())
    with path.open("rb") as file:
        assert all(shows(image, PIXELS) for image in (buffer, buffer, file, file))
    with pytest.raises(InvalidInput, match="closed file"):
        images.load(file)
    with path.open() as file, pytest.raises(InvalidInput, match="open it with 'rb'"):
        images.load(file)
    path.write_bytes(b"")
    with path.open("rb") as file, pytest.raises(InvalidInput, match=r"a\.png: the image is empty"):
        images.load(file)
