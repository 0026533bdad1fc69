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
from support.clips import moving, read_source, write_clip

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
KINDS |= {  # for a test or two
    "mkv": ("matroska", "libx264", "aac", {}),
    "dash": ("mp4", "libx264", "aac", {"movflags": "frag_keyframe+empty_moov+default_base_moof"}),
    "mxf": ("mxf", "mpeg2video", None, {}),
    "y4m": ("yuv4mpegpipe", "rawvideo", None, {}),
    "mjpeg": ("mjpeg", "mjpeg", None, {}),
    "ivf": ("ivf", "libvpx", None, {}),
}
ID3 = b"TAG" + b"Holiday".ljust(125, b"\0")
SAMSUNG = b"\0\0\1\x0a\x0e\0\0\0Image_UTC_Data1600000000000SEFH" + struct.pack(
    "<6I4s", 107, 1, 0x0A010000, 35, 35, 24, b"SEFT"
)
HEIF = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"


def write(folder, kind, piped=False, sound=0, places=range(COUNT), **tags):
    """`sound` is in seconds, and `places` are in frames."""
    muxer, codec, sound_codec, options = KINDS[kind]
    noise = np.random.default_rng(0).integers(0, 256, (COUNT, 32, 48, 3), np.uint8)
    with (path := folder / f"in.{kind}").open("wb") as file:
        target = SimpleNamespace(write=file.write) if piped else str(path)
        with av.open(target, "w", muxer, container_options=options) as container:
            video = container.add_stream(codec, 25, {"g": "8"}, width=48, height=32)
            video.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(kind, "yuv420p")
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


def passed_as_whole(path, lengths, zero_filled=False):
    whole, passed = path.read_bytes(), []
    assert lengths and read_source(path) == (COUNT, [])
    for length in lengths:
        path.write_bytes(whole[:length].ljust(len(whole) * zero_filled, b"\0"))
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


@pytest.mark.parametrize("sound", [0, 1])
@pytest.mark.parametrize("kind", ["avi", "flv", "wmv", "ogv", "mov", "webm", "gif", "mxf"])
def test_zeros_from_anywhere_on_are_a_fault_where_the_end_is_stated(tmp_path, kind, sound):
    size = (path := write(tmp_path, kind, sound=sound)).stat().st_size
    assert passed_as_whole(path, range(size // 2, size, size // 50), zero_filled=True) == []


@pytest.mark.parametrize("kind", ["avi", "flv", "ts", "m2ts", "mp4", "webm", "mkv", "ivf"])
def test_zeros_from_within_a_picture_on_are_a_fault_in_a_stream(tmp_path, kind):
    path = write(tmp_path, kind, piped=True)
    lengths = [place + min(size // 2, 99) for place, size in packets(path)]
    assert passed_as_whole(path, lengths[-16:], zero_filled=True) == []


def test_zeros_from_within_a_table_or_a_header_on_are_a_fault(tmp_path):
    data = (path := write(tmp_path, "ts")).read_bytes()
    tables = [n + 99 for n in range(0, len(data), 188) if data[n : n + 3] == b"G\x40\0"]
    headers = [place + 4 for place, _ in packets(path)]
    assert passed_as_whole(path, tables[1:] + headers[-8:], zero_filled=True) == []


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    ("muxer", "sound_codec"),
    [
        ("avi", None),
        ("matroska", None),
        ("avi", "pcm_s16le"),
        ("asf", "pcm_s16le"),
        ("avi", "adpcm_ima_wav"),
        ("matroska", "mp2"),
    ],
)
def test_black_and_silence_may_end_a_file_in_zeros(tmp_path, muxer, sound_codec, piped):
    with (
        (path := tmp_path / "in").open("wb") as file,
        av.open(SimpleNamespace(write=file.write) if piped else file, "w", muxer) as container,
    ):
        video = container.add_stream("rawvideo", 25, width=48, height=32, pix_fmt="gray")
        audio = sound_codec and container.add_stream(sound_codec, 48_000, layout="mono")
        for shade in (200, 100, 0):
            pixels = np.full((32, 48), shade, np.uint8)
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "gray")))
        if audio:
            heard = av.AudioFrame.from_ndarray(np.zeros((1, 9600), np.int16), "s16", "mono")
            heard.sample_rate, heard.pts = 48_000, 0
            container.mux(audio.encode(heard) + audio.encode(None))
    whole = path.read_bytes()
    for padding in (0, 5000):
        path.write_bytes(whole + bytes(padding))
        assert read_source(path) == (3, [])


@pytest.mark.parametrize("kind", ["mxf", "y4m", "mjpeg"])
def test_a_cut_is_a_fault_in_rarer_formats(tmp_path, kind):
    size = (path := write(tmp_path, kind)).stat().st_size
    assert passed_as_whole(path, range(size // 2, size, size // 31)) == []


def test_a_dv_file_needs_all_of_its_last_frame(tmp_path):
    with av.open(path := tmp_path / "in.dv", "w") as container:
        video = container.add_stream("dvvideo", 25, width=720, height=576, pix_fmt="yuv420p")
        frame = av.VideoFrame.from_ndarray(np.zeros((576, 720, 3), np.uint8))
        for frame.pts in range(3):
            container.mux(video.encode(frame))
    whole = path.read_bytes()
    for data in (whole, whole + bytes(500), whole + ID3):
        path.write_bytes(data)
        assert read_source(path)[1] == []
    for data in (whole[:-150_000], whole[:-80], whole[:-500] + bytes(500)):
        path.write_bytes(data)
        assert "cut short" in read_source(path)[1][-1]


@pytest.mark.parametrize("kept", [1, 4])
def test_a_cut_in_the_time_stamp_of_an_m2ts_cell_is_a_fault(tmp_path, kept):
    data = (path := write(tmp_path, "m2ts")).read_bytes()
    lengths = [place + kept for place, _ in packets(path)[8:] if data[place] not in b"\0\r\n"]
    assert passed_as_whole(path, lengths) == []


@pytest.mark.parametrize(("kind", "cell"), [("ts", 188), ("m2ts", 192)])
def test_a_cut_between_the_cells_of_a_packet_of_sound_is_a_fault(tmp_path, kind, cell):
    with av.open(path := write(tmp_path, kind, sound=1)) as container:
        ends = [packet.pos + cell for packet in container.demux(audio=0) if packet.pos]
    data, flags = path.read_bytes(), cell - 187
    lengths = [end for end in ends if end < len(data) and not data[end + flags] & 0x40]  # goes on
    assert passed_as_whole(path, lengths) == []


@pytest.mark.parametrize("field", [b"filesize", b"whatever"])
def test_a_trailer_that_ffmpeg_fails_on_is_no_fault(tmp_path, field):
    path = write_clip(tmp_path / "in.flv", moving(1) * 150, sound="aac")  # longer than its probe
    path.write_bytes(path.read_bytes().replace(b"filesize", field) + SAMSUNG)
    assert read_source(path) == (150, [])


@pytest.mark.parametrize("between", [b"", ID3, bytes(5000)], ids=["nothing", "a tag", "zeros"])
@pytest.mark.parametrize(("kind", "piped"), [*WAYS, ("mkv", False), ("mkv", True)])
def test_joined_recordings_are_all_read_or_named_as_the_fault(tmp_path, kind, piped, between):
    first = write(tmp_path, kind, piped, sound=1).read_bytes()
    path = write(tmp_path, kind, piped, sound=1)
    path.write_bytes(first + between + path.read_bytes())
    count, faults = read_source(path)
    if count == 2 * COUNT:
        assert faults == []
    else:
        assert kind not in ("avi", "mpg", "vob", "ts", "m2ts", "webm", "mkv") or between
        assert len(faults) == 1 and "put end to end" in faults[0] and "-f concat" in faults[0]


def test_a_long_hole_in_a_transport_stream_is_no_trailer(tmp_path):
    data = (path := write(tmp_path, "ts")).read_bytes()
    path.write_bytes(data + bytes(300_000) + data)
    assert "it is damaged" in read_source(path)[1][0]


def test_joined_matroskas_need_not_share_a_clock(tmp_path):
    first = write(tmp_path, "mkv").read_bytes()
    path = write(tmp_path, "mkv", places=range(100, 100 + COUNT))
    path.write_bytes(first + path.read_bytes())
    assert read_source(path) == (2 * COUNT, [])


@pytest.mark.parametrize("kind", ["avi", "wmv", "webm", "mkv", "gif"])
def test_the_last_of_joined_recordings_may_be_cut_off(tmp_path, kind):
    whole = (path := write(tmp_path, kind, piped=kind == "wmv")).read_bytes()
    path.write_bytes(whole + whole[: len(whole) * 3 // 5])
    assert "cut short" in read_source(path)[1][-1]


@pytest.mark.parametrize("kind", ["webm", "mkv"])
def test_a_cut_matroska_is_not_made_whole_by_another(tmp_path, kind):
    whole = (path := write(tmp_path, kind)).read_bytes()
    path.write_bytes(whole[: len(whole) * 3 // 5] + whole)
    assert read_source(path)[1]


def test_joined_fragments_are_a_fault_before_the_end(pipeline, tmp_path):
    path = write(tmp_path, "mp4")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(Sam3Error, match="put end to end"):
        annotate(pipeline, path, "square", Sampling(stride=99, seconds=1.2))


def test_a_repeated_header_is_no_further_recording(tmp_path):
    data = (path := write(tmp_path, "avi", piped=True)).read_bytes()
    path.write_bytes(data + data[: data.index(b"movi") + 4])
    assert read_source(path) == (COUNT, [])
    data = (path := write(tmp_path, "dash")).read_bytes()
    first, second, *_ = (found.start() - 4 for found in re.finditer(b"moof", data))
    path.write_bytes(data[:second] + data[:first] + data[second:])
    assert read_source(path) == (COUNT, [])


def test_a_preview_in_a_box_of_its_own_is_no_further_recording(tmp_path):
    data = (path := write(tmp_path, "mov")).read_bytes()
    path.write_bytes(data + struct.pack(">I4s", 8 + len(data), b"mpvd") + data)
    assert read_source(path) == (COUNT, [])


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
    for padding in (
        b"",
        bytes(1),
        bytes(3000),
        bytes(300_000),
        b"\xff" * 777,
        b"\n",
        ID3,
        SAMSUNG,
        HEIF,
    ):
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
