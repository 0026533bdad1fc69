"""The GPU's JPEG decoder against Pillow. Both answers come from one model on the GPU."""

import numpy as np
import pytest
from PIL import Image
from support.pictures import FAITHFUL, oriented, saved, with_trailers
from support.scenes import SCENE

from sam3_triton import InvalidInput, images, local
from sam3_triton.pipeline import preprocess
from sam3_triton.protocol import compact, splicing
from sam3_triton.request import DetectRequest

pytestmark = pytest.mark.gpu
PICTURE = Image.open(SCENE).convert("RGB")
JPEG = saved(PICTURE, "JPEG", quality=95)


@pytest.fixture(scope="module")
def model():
    return local.load("demo", device="cuda", gate=False)


def test_the_gpu_and_the_cpu_decode_jpegs_alike(model, monkeypatch):
    plain = {f"orientation {n}": oriented(PICTURE, n) for n in range(1, 9)} | {"4:2:0": JPEG}
    plain |= with_trailers(PICTURE) | {"grey": saved(PICTURE.convert("L"), "JPEG", quality=95)}
    others = {
        "progressive": saved(PICTURE, "JPEG", progressive=True, **FAITHFUL["JPEG"]),
        "turned PNG": oriented(PICTURE, 6, "PNG"),
        "turned grey PNG": oriented(PICTURE.convert("L"), 7, "PNG"),
        "RGBA PNG": saved(PICTURE.convert("RGBA"), "PNG"),
        "WebP": saved(PICTURE, "WEBP"),
        "CMYK": saved(PICTURE.convert("CMYK"), "JPEG", quality=95),
        "bytes to spare": JPEG[:-2] + b"\x12\x34" * 40 + JPEG[-2:],
    }
    wanted = {name: ask(model, images.load(data)) for name, data in (plain | others).items()}
    on_cpu, decode = [], preprocess.decode_on_host
    monkeypatch.setattr(
        preprocess, "decode_on_host", lambda data, *a: on_cpu.append(data) or decode(data, *a)
    )
    for name, data in (plain | others).items():
        assert ask(model, data) == wanted[name], name
    assert on_cpu == list(others.values())


def ask(model, image):
    return model.segment(image, ["circle", "ring"], conf=0, max_detections=6).to_dict()


def test_quick_requests_are_those_that_leave_the_cpu_little(model):
    progressive = saved(PICTURE, "JPEG", progressive=True)
    huge = saved(PICTURE.resize((5000, 2000)), "JPEG")
    files = [JPEG, PICTURE, saved(PICTURE, "PNG"), progressive, huge]
    assert [model.is_quick(DetectRequest.of(file, "ring")) for file in files] == [1, 1, 0, 0, 0]
    assert not model.is_quick(DetectRequest.of(JPEG, list("abcde")))


def test_masks_go_from_the_gpu_into_the_reply_uncopied(model, monkeypatch):
    monkeypatch.setattr(splicing, "_WORTHWHILE", 0)
    (found,) = model.run_batch([DetectRequest.of(JPEG, ["circle", "ring"])])
    wanted, reply = found.to_dict(), compact.encode_answer(found)
    assert np.shares_memory(reply[compact.OUTPUT.name], found.rles.parts[0].obj)
    assert compact.decode_answer(reply).to_dict() == wanted


def test_a_cut_file_fails_alone_and_is_not_cached(model):
    files = [JPEG, JPEG[: len(JPEG) // 2], JPEG[: len(JPEG) // 2] + b"\xff\xd9", JPEG]
    for _ in range(2):
        first, *cut, last = model.run_batch([DetectRequest.of(data, "circle") for data in files])
        assert len(first) == len(last) == 3
        for error in cut:
            assert isinstance(error, InvalidInput)
            assert "truncated" in str(error)
