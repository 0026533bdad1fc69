"""A file that has lost frames is damaged, and one that only pauses is not."""

import threading
from contextlib import closing

import av
import numpy as np
import pytest
from PIL import Image
from support.clips import write_clip

from sam3_triton import Sam3Error
from sam3_triton.workflows.video import Sampling, annotate
from sam3_triton.workflows.video.opening import open_source
from sam3_triton.workflows.video.source import Frame

COUNT = 48


def noisy(path, codec):
    noise = np.random.default_rng(0).integers(0, 256, (COUNT, 48, 64, 3), np.uint8)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, {"g": "8"}, width=64, height=48)
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for pixels in noise:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


def read(path):
    with closing(open_source(path, None)) as video:
        items = video.read(1, None, threading.Event())
        return sum(isinstance(item, Frame) for item in items), video.faults


def with_a_hole(data, share):
    start = int(len(data) * share)
    return data[:start] + bytes(4096) + data[start + 4096 :]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("in.ts", "libx264"),
        ("in.m2ts", "libx264"),
        ("in.mkv", "libx264"),
        ("in.webm", "libvpx"),
        ("in.flv", "libx264"),
        ("in.avi", "mjpeg"),
    ],
)
def test_a_block_that_takes_frames_with_it_is_a_fault(tmp_path, name, codec):
    path = noisy(tmp_path / name, codec)
    whole, losses = path.read_bytes(), 0
    assert read(path) == (COUNT, [])
    for share in np.linspace(0.3, 0.7, 12):
        path.write_bytes(with_a_hole(whole, share))
        count, faults = read(path)
        assert faults or count == COUNT, share
        losses += count < COUNT
    assert losses


@pytest.mark.parametrize("name", ["in.ts", "in.m2ts", "in.mkv", "in.flv"])
def test_a_pause_is_no_fault(tmp_path, name):
    stamps = [40 * n + 1000 * (n // 10) for n in range(30)]
    pictures = [Image.effect_noise((64, 48), 60).convert("RGB")] * 30
    sound = None if name == "in.m2ts" else "aac"
    assert read(write_clip(tmp_path / name, pictures, stamps, sound=sound)) == (30, [])


@pytest.mark.parametrize("name", ["in.ts", "in.m2ts"])
def test_a_transport_stream_that_is_cut_off_is_a_fault(tmp_path, name):
    whole = (path := noisy(tmp_path / name, "libx264")).read_bytes()
    for length in range(len(whole) // 2 | 1, len(whole), 4096):
        path.write_bytes(whole[:length])
        assert read(path)[1], length


def test_it_replaces_no_whole_result(pipeline, tmp_path):
    clip, lines = noisy(tmp_path / "in.ts", "libx264"), tmp_path / "out.jsonl"
    lines.write_text("earlier")
    clip.write_bytes(with_a_hole(clip.read_bytes(), 0.5))
    with pytest.raises(Sam3Error, match="damaged or missing frames"):
        annotate(pipeline, clip, "square", Sampling(stride=99), lines=lines)
    assert lines.read_text() == "earlier"
