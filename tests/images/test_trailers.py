"""JPEG files with more after their first picture."""

import numpy as np
import pytest
from PIL import Image
from support.pictures import saved, with_trailers

from sam3_triton import Client, InvalidInput, images
from sam3_triton.images import jpeg
from sam3_triton.protocol import compact

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 80, 3), np.uint8))
FILM = np.random.default_rng(0).bytes(600_000)


def test_the_end_is_found_at_any_place_in_a_block(monkeypatch):
    monkeypatch.setattr(jpeg, "_BLOCK", 8)
    for length in range(20):
        scan = jpeg.END + b"\xd9\xff\0" * (length // 3) + bytes(length % 3)
        for trailer in b"", b"\xff", jpeg.END, b"\0" + jpeg.END:
            assert jpeg.only_scan_end(scan + jpeg.END + trailer, 2) == length + 4
        assert jpeg.only_scan_end(scan + b"\xff", 2) is None


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_thumbnails_end_is_not_the_pictures(options):
    data = saved(NOISE, "JPEG", comment=saved(NOISE.reduce(8), "JPEG"), **options)
    assert jpeg.last_scan_stop(data + FILM) == len(data) - 2
    assert jpeg.without_trailer(data + FILM) == (data + FILM if "progressive" in options else data)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_first_picture_that_ends_early_is_refused(mode):
    for data in with_trailers(NOISE.convert(mode)).values():
        stop = jpeg.last_scan_stop(data)
        for gap in b"", b"\xff", b"\xff\xfe\0\2":  # padding, or a comment
            with pytest.raises(InvalidInput, match="its data ends too early"):
                images.load(data[: stop - 900] + gap + data[stop:])


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_a_whole_grey_picture_is_not_taken_for_a_cut_one(options):
    for data in with_trailers(Image.new("RGB", (40, 30), (128,) * 3), **options).values():
        assert images.load(data).getextrema() == ((128, 128),) * 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_file_reads_the_same_without_its_trailer(monkeypatch):
    def outcome(data):
        try:
            return images.load(data).tobytes()
        except InvalidInput as error:
            return str(error)

    monkeypatch.setattr(jpeg, "_SMALL_FILE", 0)
    random, trimmed = np.random.default_rng(0), 0
    for whole in with_trailers(NOISE.reduce(2), restart_marker_blocks=2).values():
        for _ in range(100):
            data, at = bytearray(whole), random.integers(jpeg.last_scan_stop(whole))
            data[at : at + random.integers(3)] = b"\xff" * random.integers(2) + random.bytes(1)
            picture = jpeg.without_trailer(bytes(data))
            trimmed += len(picture) < len(data)
            assert outcome(picture) == outcome(bytes(data)), at
    assert trimmed > 300


def test_the_client_sends_no_film(server, monkeypatch):
    sent, encode, data = [], compact.encode_request, saved(NOISE, "JPEG")
    monkeypatch.setattr(compact, "encode_request", lambda x: sent.append(x.image) or encode(x))
    with Client(server.grpc) as client:
        assert client.segment(data + FILM, "ring").width == 80
    assert sent == [data]
