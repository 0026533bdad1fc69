"""The JPEG kernels against Pillow, byte for byte: on a GPU, and compiled for the CPU."""

import io
import shutil
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from support import pictures
from support.scenes import SCENE

pytest.importorskip("cuda.bindings")

from support.cuda_on_cpu import CpuProgram

from sam3_triton import images, kernels
from sam3_triton.kernels import jpeg, nvrtc
from sam3_triton.kernels.jpeg import ENTROPY, PIXELS
from sam3_triton.kernels.jpeg_headers import read_jpeg
from sam3_triton.limits import Limits
from sam3_triton.pipeline import preprocess

END = b"\xff\xd9"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "cpu":
            if not shutil.which("g++"):
                pytest.skip("needs g++")
            folder = tmp_path_factory.mktemp("kernels")
            for name in ("ENTROPY", "PIXELS"):
                patch.setattr(jpeg, name, CpuProgram(getattr(jpeg, name), folder))
        yield torch.device(request.param)


@pytest.fixture(scope="module")
def decode(device):
    def on_device(data):
        if not (found := read_jpeg(data)):
            return None
        file = torch.frombuffer(bytearray(found.data), dtype=torch.uint8).to(device)
        pixels, unsound = jpeg.decode_jpeg(file, found)
        return None if unsound else pixels.cpu().numpy()

    return on_device


def saved(pixels, **options):
    return pictures.saved(Image.fromarray(pixels), "JPEG", **options)


def picture(width, height, grain=12):
    scene = np.asarray(Image.open(SCENE).convert("RGB").resize((width, height)))
    noise = np.random.default_rng(0).normal(0, grain, scene.shape)
    return (scene + noise).clip(0, 255).astype(np.uint8)


def assert_exact(decode, data):
    pixels = decode(data)
    assert pixels is not None
    assert np.array_equal(pixels, images.load(data))


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("size", [(5, 1), (6, 2), (16, 16), (17, 33), (31, 15), (402, 299)])
def test_every_size_and_subsampling(decode, size, subsampling):
    assert_exact(decode, saved(picture(*size), quality=90, subsampling=subsampling))


@pytest.mark.parametrize(
    "options",
    [
        {"quality": 1},
        {"quality": 100},
        {"quality": 95, "optimize": True},
        {"quality": 5, "optimize": True},
        {"restart_marker_rows": 1},
        {"restart_marker_blocks": 1, "quality": 10},
        {"restart_marker_blocks": 7, "quality": 98, "subsampling": 1},
        {"restart_marker_blocks": 60_000},
    ],
    ids=str,
)
@pytest.mark.parametrize("grain", [0, 30])
def test_every_way_of_saving(decode, options, grain):
    assert_exact(decode, saved(picture(330, 250, grain), **options))


@pytest.mark.parametrize("optimize", [False, True])
def test_flat_and_extreme_pictures(decode, optimize):
    boxed = np.pad(picture(640, 100), ((200, 200), (0, 0), (0, 0)))
    harsh = np.random.default_rng(0).integers(0, 2, (96, 96, 3), np.uint8) * 255
    for pixels in (boxed, 255 - boxed, harsh, np.full((480, 640, 3), 128, np.uint8)):
        assert_exact(decode, saved(pixels, quality=92, optimize=optimize))
        assert_exact(decode, saved(pixels[..., 1], quality=92, optimize=optimize))


@pytest.mark.parametrize("size", [(5, 1), (17, 33), (402, 299)])
@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 2, "optimize": True}, {"restart_marker_blocks": 3}], ids=str
)
def test_grey(decode, size, options):
    assert_exact(decode, saved(picture(*size)[..., 1], quality=90, **options))


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_what_follows_the_picture_is_left_on_the_host(decode, device, mode, monkeypatch):
    monkeypatch.setattr(kernels, "decodes_jpeg", lambda device: True)
    image, exif = Image.fromarray(picture(90, 60)).convert(mode), Image.Exif()
    exif[0x0112] = 6
    for data in pictures.with_trailers(image, exif=exif).values():
        taken = preprocess.inspect(data, device, Limits())
        assert taken.orientation == 6 and len(taken.file.data) < len(data)
        assert np.array_equal(np.rot90(decode(data), -1), images.load(data))


def test_a_webcams_frame_without_huffman_tables(decode):
    data = saved(picture(96, 64), subsampling=1)
    assert_exact(decode, data[: data.index(b"\xff\xc4")] + data[data.index(b"\xff\xda") :])


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "quality"), [((1920, 1080), 85), ((8000, 6000), 97)])
def test_large_files_on_busy_streams(size, quality):
    data = saved(picture(*size, grain=6), quality=quality)
    file, wanted = torch.frombuffer(bytearray(data), dtype=torch.uint8).cuda(), images.load(data)
    wanted, results = torch.from_numpy(np.array(wanted)).cuda(), []
    for stream in [torch.cuda.Stream() for _ in range(4)] * 3:
        with torch.cuda.stream(stream):
            pixels, unsound = jpeg.decode_jpeg(file, read_jpeg(data))
            results.append((pixels != wanted).sum() + unsound)
    torch.cuda.synchronize()
    assert [int(wrong) for wrong in results] == [0] * 12


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 3}])
def test_a_file_that_is_cut_or_overlong_is_flagged(decode, options):
    data = saved(picture(200, 120), **options)
    for end in (len(data) // 3, len(data) - 40, len(data) - 4):
        assert decode(data[:end] + END) is None
    assert decode(data[:-2] + b"\x12\x34" * 40 + END) is None
    assert decode(data[:-2] + data) is None
    assert decode(data[:-40] + END + data) is None


@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (..., {"optimize": True}),
        (..., {"restart_marker_blocks": 2}),
        pytest.param((..., 1), {}, marks=pytest.mark.slow),
    ],
)
def test_a_damaged_file_is_flagged_or_decoded_as_pillow_does(decode, channels, options):
    whole = saved(picture(56, 40)[channels], **options)
    random, decoded = np.random.default_rng(0), 0
    for _ in range(400):
        data, at = bytearray(whole), random.integers(20, len(whole) - 2)
        damage = [b"", b"\xff", b"\xff\xd1", b"\0", random.bytes(1), random.bytes(2)]
        data[at : at + random.integers(3)] = damage[random.integers(len(damage))]
        found = read_jpeg(bytes(data))
        small = found and found.frame.width * found.frame.height < 20_000
        if small and found.bare and (pixels := decode(bytes(data))) is not None:
            assert np.array_equal(pixels, Image.open(io.BytesIO(data)).convert("RGB")), at
            decoded += 1
    assert 20 < decoded < 380


@pytest.mark.slow
def test_a_long_run_of_erased_bytes_is_flagged(decode):
    # Were each thread to look for data up to the run's end, this would take minutes on a CPU.
    data = saved(picture(200, 120))
    assert decode(data[:2000] + b"\xff" * 2**23 + data[2000:]) is None


def with_rounds(rounds, monkeypatch, folder):
    hasty = nvrtc.Program("jpeg_entropy", THREADS=256, CHUNK=64, MOST_ROUNDS=rounds)
    on_cpu = isinstance(jpeg.ENTROPY, CpuProgram)
    monkeypatch.setattr(jpeg, "ENTROPY", CpuProgram(hasty, folder) if on_cpu else hasty)


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.slow
def test_flat_areas_take_few_rounds(decode, subsampling, monkeypatch, tmp_path):
    with_rounds(80, monkeypatch, tmp_path)
    for bars in ((1000, 0), (0, 1000)):
        boxed = np.pad(picture(1920, 24), (bars, (0, 0), (0, 0)))
        assert_exact(decode, saved(boxed, subsampling=subsampling))


def test_a_file_that_takes_too_many_rounds_is_flagged(decode, monkeypatch, tmp_path):
    with_rounds(2, monkeypatch, tmp_path)
    assert decode(saved(picture(200, 120), quality=95)) is None


@pytest.mark.parametrize("fault", [None, "pixel", "flag"])
def test_a_gpu_that_fails_the_trial_decodes_nothing(device, fault, monkeypatch, caplog):
    def faulty(*arguments, real=jpeg.decode_jpeg):
        pixels, unsound = real(*arguments)
        pixels[-1, -1, 2] ^= fault == "pixel"
        return pixels, unsound | (fault == "flag")

    monkeypatch.setattr(jpeg, "decode_jpeg", faulty)
    monkeypatch.setattr(kernels, "compiles_cuda", lambda device: True)
    monkeypatch.setattr(kernels, "decodes_jpeg", kernels.decodes_jpeg.__wrapped__)
    taken = preprocess.inspect(saved(picture(16, 16)), device, Limits())
    assert (taken is None) == bool(fault) == ("decoded on the CPU" in caplog.text)


def test_headers_that_pillow_must_judge():
    data = saved(picture(16, 16))
    size = data.index(b"\xff\xc0") + 5
    for height, width, filling in ((8, 65_503, 10**5), (10_000, 10_000, 0)):
        claimed = data[:size] + struct.pack(">HH", height, width) + data[size + 4 : -2]
        assert read_jpeg(claimed + bytes(filling) + END) is None
    assert not read_jpeg(data[:2] + b"\xff\xe0\0\7JFIF\0" + data[20:]).bare


def test_only_a_whole_baseline_file_is_taken():
    pixels, exif = np.zeros((9, 7, 3), np.uint8), Image.Exif()
    exif[0x0112] = 6
    data = saved(pixels)
    assert read_jpeg(data).bare
    assert not read_jpeg(saved(pixels, exif=exif)).bare
    assert not read_jpeg(saved(pixels, keep_rgb=True)).bare
    others = [saved(pixels, progressive=True), saved(pixels[:, :4])]
    others += [pictures.saved(Image.new("CMYK", (9, 7)), "JPEG")]
    cut = [data[:end] + END for end in range(read_jpeg(data).scan.start + 1)]
    assert not any(map(read_jpeg, [*others, *cut, data[:-2]]))


@pytest.mark.parametrize("capability", [75, 90, 120])
def test_the_kernels_compile(capability):
    assert nvrtc.knows(divmod(capability, 10))
    assert b"decode_entropy" in ENTROPY.compile(capability)
    assert b"to_rgb" in PIXELS.compile(capability)
