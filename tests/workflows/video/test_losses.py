"""A file that has lost frames is damaged, and one that only pauses is not."""

import av
import numpy as np
import pytest
from PIL import Image
from support.clips import read_source, write_clip

from sam3_triton import Sam3Error
from sam3_triton.workflows.video import Sampling, annotate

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
    assert read_source(path) == (COUNT, [])
    for share in np.linspace(0.3, 0.7, 12):
        path.write_bytes(with_a_hole(whole, share))
        count, faults = read_source(path)
        assert faults or count == COUNT, share
        losses += count < COUNT
    assert losses


@pytest.mark.parametrize("name", ["in.ts", "in.m2ts", "in.mkv", "in.flv"])
def test_a_pause_is_no_fault(tmp_path, name):
    stamps = [40 * n + 1000 * (n // 10) for n in range(30)]
    pictures = [Image.effect_noise((64, 48), 60).convert("RGB")] * 30
    sound = None if name == "in.m2ts" else "aac"
    assert read_source(write_clip(tmp_path / name, pictures, stamps, sound=sound)) == (30, [])


@pytest.mark.parametrize("last_is_empty", [False, True])
def test_an_avi_that_dropped_frames_has_no_fault(tmp_path, last_is_empty):
    with av.open(path := tmp_path / "in.avi", "w") as container:
        stream = container.add_stream("mjpeg", 25, width=64, height=48, pix_fmt="yuvj420p")
        for place in (0, 1, 2, 100, 101, 102):
            frame = av.VideoFrame.from_image(Image.new("RGB", (64, 48)))
            frame.pts = place
            (packet,) = stream.encode(frame)
            if last_is_empty and place == 102:
                packet = av.Packet(0)
                packet.stream, packet.time_base = stream, stream.time_base
                packet.pts = packet.dts = place
            container.mux(packet)
    assert read_source(path) == (6 - last_is_empty, [])


def test_it_replaces_no_whole_result(pipeline, tmp_path):
    clip, lines = noisy(tmp_path / "in.ts", "libx264"), tmp_path / "out.jsonl"
    lines.write_text("earlier")
    clip.write_bytes(with_a_hole(clip.read_bytes(), 0.5))
    with pytest.raises(Sam3Error, match="damaged or missing frames"):
        annotate(pipeline, clip, "square", Sampling(stride=99), lines=lines)
    assert lines.read_text() == "earlier"
