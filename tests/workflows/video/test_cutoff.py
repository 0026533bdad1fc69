"""A file that is cut off is a fault, and a whole one is not, however it was written."""

import re
import struct
import threading
from contextlib import closing, suppress
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from support.clips import read_source

from sam3_triton import InvalidInput, Sam3Error
from sam3_triton.workflows.video import Sampling, annotate
from sam3_triton.workflows.video.opening import open_source

COUNT = 24
FRAGMENTS = {"movflags": "frag_keyframe+empty_moov"}
KINDS = {  # the container, its picture and sound, and its options
    "avi": ("avi", "mpeg4", "mp2", {}),
    "flv": ("flv", "flv", "aac", {}),
    "mpg": ("mpeg", "mpeg1video", "mp2", {}),
    "vob": ("dvd", "mpeg2video", "ac3", {}),
    "ts": ("mpegts", "libx264", "aac", {}),
    "m2ts": ("mpegts", "libx264", "ac3", {"mpegts_m2ts_mode": "1"}),
    "wmv": ("asf", "wmv2", "mp2", {}),
    "ogv": ("ogg", "libvpx", "libopus", {"page_duration": "100000"}),
    "mov": ("mov", "libx264", "aac", {"movflags": "faststart"}),
    "mp4": ("mp4", "libx264", "aac", FRAGMENTS),
    "webm": ("webm", "libvpx", "libopus", {}),
    "gif": ("gif", "gif", None, {}),
}
WAYS = [
    (kind, piped) for kind in KINDS for piped in (False, True) if (kind, piped) != ("mov", True)
]


def write(folder, kind, piped=False, sound=0, places=range(COUNT), **tags):
    """`sound` is in seconds, and `places` are in frames."""
    muxer, codec, sound_codec, options = KINDS[kind]
    noise = np.random.default_rng(0).integers(0, 256, (COUNT, 32, 48, 3), np.uint8)
    with (path := folder / f"in.{kind}").open("wb") as file:
        target = SimpleNamespace(write=file.write) if piped else str(path)
        with av.open(target, "w", muxer, container_options=options) as container:
            video = container.add_stream(codec, 25, {"g": "8"}, width=48, height=32)
            video.pix_fmt = "rgb8" if kind == "gif" else "yuv420p"
            video.metadata.update(tags)
            if sound and sound_codec:
                audio = container.add_stream(sound_codec, 48_000, layout="mono")
                tone = np.sin(np.arange(48_000 * sound) / 20, dtype=np.float32)[None] / 2
                heard = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
                heard.sample_rate, heard.pts = 48_000, 1920 * places[0]
                container.mux(audio.encode(heard) + audio.encode(None))
            for pixels, place in zip(noise, places, strict=True):
                frame = av.VideoFrame.from_ndarray(pixels)
                frame.pts, frame.time_base = place, Fraction(1, 25)
                container.mux(video.encode(frame))
            container.mux(video.encode(None))
    return path


def passed_as_whole(path, lengths):
    whole, passed = path.read_bytes(), []
    assert lengths and read_source(path) == (COUNT, [])
    for length in lengths:
        path.write_bytes(whole[:length])
        with suppress(InvalidInput):
            count, faults = read_source(path)
            passed += [length] * (count < COUNT and not faults)
    return passed


def packets(path):
    """The place and size of each, of any track."""
    with av.open(path) as container:
        return sorted({(x.pos, x.size) for x in container.demux() if x.pos and x.size})


@pytest.mark.parametrize("sound", [0, 1])
@pytest.mark.parametrize(("kind", "piped"), WAYS)
def test_a_cut_within_a_packet_is_a_fault(tmp_path, kind, piped, sound):
    path = write(tmp_path, kind, piped, sound)
    lengths = [place + min(size // 2, 99) for place, size in packets(path) if size > 20]
    assert passed_as_whole(path, lengths[-16:]) == []


@pytest.mark.parametrize("sound", [0, 1])
@pytest.mark.parametrize("kind", ["avi", "flv", "wmv", "ogv", "mov", "webm", "gif"])
def test_a_cut_between_packets_is_a_fault_where_the_end_is_stated(tmp_path, kind, sound):
    path = write(tmp_path, kind, sound=sound)
    ends = kind in ("avi", "mov")  # their places are those of the data, and not of a header
    assert passed_as_whole(path, [place + size * ends for place, size in packets(path)][-16:]) == []


def test_a_fragment_without_its_data_is_a_fault(tmp_path):
    path = write(tmp_path, "mp4")
    lengths = [found.start() - 4 for found in re.finditer(b"mdat", path.read_bytes())]
    assert passed_as_whole(path, lengths[1:]) == []


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"sound": 3},
        {"places": [n + 50 * (n // 10) for n in range(COUNT)]},
        {"places": range(750, 750 + COUNT), "sound": 1},
    ],
    ids=["plain", "longer sound", "pauses", "late start"],
)
@pytest.mark.parametrize(("kind", "piped"), WAYS)
def test_a_whole_file_has_no_fault(tmp_path, kind, piped, how):
    whole = (path := write(tmp_path, kind, piped, **how)).read_bytes()
    for padding in (b"", bytes(1), bytes(3000), b"\xff" * 777):
        path.write_bytes(whole + padding)
        assert read_source(path) == (COUNT, []), len(padding)


@pytest.mark.parametrize("size", [0, 0xFFFFEFF8, 0xFFFFFFFF])
def test_a_streamed_avi_may_state_any_stand_in_for_its_size(tmp_path, size):
    data = bytearray((path := write(tmp_path, "avi", piped=True)).read_bytes())
    for place in (4, data.index(b"movi") - 4):
        struct.pack_into("<I", data, place, size)
    path.write_bytes(data)
    assert passed_as_whole(path, [place - 2 for place, _ in packets(path)[1:]]) == []


def test_an_opendml_avi_needs_all_its_riffs(tmp_path):
    """FFmpeg starts another only after a gigabyte, so this one's is added by hand."""
    first = bytearray((path := write(tmp_path, "avi")).read_bytes())
    index = b"ix00" + struct.pack("<IHBBI4s12x", 24, 2, 0, 1, 0, b"00dc")
    movi = b"LIST" + struct.pack("<I", 4 + len(index)) + b"movi" + index
    second = b"RIFF" + struct.pack("<I", 4 + len(movi)) + b"AVIX" + movi
    spare = first.index(b"JUNK")  # kept for the list of indexes
    first[spare : spare + 4] = b"indx"
    struct.pack_into("<I16xQI", first, spare + 12, 1, len(first) + 24, len(index))
    for kept in (len(second), len(second) - 2, 12, 0):
        path.write_bytes(first + second[:kept])
        assert bool(read_source(path)[1]) == (kept < len(second)), kept


def test_a_streamed_flv_needs_no_size_after_its_last_tag(tmp_path):
    path = write(tmp_path, "flv", piped=True)
    path.write_bytes(path.read_bytes()[:-4])
    assert read_source(path) == (COUNT, [])


def test_a_streamed_matroska_may_overstate_its_duration(tmp_path):
    path = write(tmp_path, "webm", piped=True, DURATION="00:00:09.000")
    with av.open(path) as container:
        assert container.duration == 9 * av.time_base
    assert read_source(path) == (COUNT, [])


def test_a_transport_stream_may_have_error_correction(tmp_path):
    data = (path := write(tmp_path, "ts", sound=1)).read_bytes()
    path.write_bytes(b"".join(data[n : n + 188] + bytes(16) for n in range(0, len(data), 188)))
    assert passed_as_whole(path, [place + 99 for place, _ in packets(path)[-8:]]) == []


def test_a_file_may_be_moved_while_it_is_read(tmp_path):
    with closing(open_source(path := write(tmp_path, "webm"), None)) as video:
        path.rename(tmp_path / "done.webm")
        assert len(list(video.read(1, None, threading.Event()))) == COUNT and not video.faults


@pytest.mark.parametrize("kind", ["avi", "flv", "vob"])
def test_it_replaces_no_result_unless_the_part_asked_for_is_there(pipeline, tmp_path, kind):
    clip, lines = write(tmp_path, kind), tmp_path / "out.jsonl"
    lines.write_text("earlier")
    clip.write_bytes(clip.read_bytes()[: packets(clip)[-2][0] + 5])
    with pytest.raises(Sam3Error, match="is cut short: it ends after"):
        annotate(pipeline, clip, "square", Sampling(stride=99), lines=lines)
    assert lines.read_text() == "earlier"
    assert annotate(pipeline, clip, "square", Sampling(stride=99, seconds=0.2), lines=lines).whole
