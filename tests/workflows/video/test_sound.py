"""All of a source's sound reaches the MP4, in step with the picture."""

import av
import pytest
from support.clips import read_claps, write_clapper

from sam3_triton.workflows.video import Sampling, annotate


@pytest.fixture
def marked(pipeline, tmp_path):
    def run(clip, seconds=None):
        output = tmp_path / "out.mp4"
        summary = annotate(pipeline, clip, "square", Sampling(999, seconds), output=output)
        assert summary.whole and not summary.warnings
        return output

    return run


def packets(path):
    with av.open(path) as container:
        codec = container.streams.audio[0].codec_context.codec.canonical_name
        return codec, [bytes(packet) for packet in container.demux(audio=0)]


def joined(path, *recordings, codec="libx264"):
    parts = (write_clapper(path, *sound, codec=codec).read_bytes() for sound in recordings)
    path.write_bytes(b"".join(parts))
    return path


def assert_whole_and_in_step(path, count):
    flashes, beeps, seconds = read_claps(path)
    assert len(flashes) == count and beeps == pytest.approx(flashes, abs=0.08)
    assert 2 * count <= seconds <= 2.2 * count


@pytest.mark.parametrize(
    ("name", "sound"), [("in.mp4", "aac"), ("in.mkv", "aac"), ("in.mp4", "mp3"), ("in.mov", "ac3")]
)
def test_sound_that_fits_is_copied(marked, tmp_path, name, sound):
    clip = write_clapper(tmp_path / name, sound)
    output = marked(clip)
    assert packets(output) == packets(clip)
    assert_whole_and_in_step(output, 1)


@pytest.mark.parametrize(
    ("name", "sound"),
    [
        ("in.mkv", ("mp3", 8_000)),
        ("in.mov", ("mp3", 11_025)),
        ("in.mkv", ("mp3", 12_000, "stereo")),
        ("in.mov", ("pcm_mulaw", 8_000)),
        ("in.mkv", ("flac", 96_000, "5.1")),
    ],
)
def test_other_sound_becomes_aac(marked, tmp_path, name, sound):
    output = marked(write_clapper(tmp_path / name, *sound))
    assert packets(output)[0] == "aac"
    assert_whole_and_in_step(output, 1)


@pytest.mark.parametrize(
    "recordings",
    [
        [("aac",), ("aac",), ("aac",)],
        [("aac",), ("aac", 22_050, "stereo"), ("aac",)],
        [("aac", 22_050), ("aac", 48_000, "stereo")],
        [("mp2",), ("mp2", 32_000, "stereo")],
        [("aac",), ("mp2",), ("ac3", 48_000, "5.1")],
        [("aac",), ("aac", 48_000, "mono", 5000), ("aac",)],
    ],
    ids=["clock", "slower", "faster", "mp2", "codecs", "leap"],
)
def test_joined_recordings_keep_their_sound(marked, tmp_path, recordings):
    output = marked(joined(tmp_path / "in.ts", *recordings))
    assert packets(output)[0] == "aac"
    assert_whole_and_in_step(output, len(recordings))


def test_sound_that_is_stored_after_its_picture_stays_with_it(marked, tmp_path):
    clip = joined(tmp_path / "in.mpg", ("mp2",), ("mp2", 32_000), codec="mpeg1video")
    assert_whole_and_in_step(marked(clip), 2)


@pytest.mark.parametrize("sounds", [("aac", None, "aac"), (None, "aac")])
def test_a_silent_recording_among_others_is_silence(marked, tmp_path, sounds):
    flashes, beeps, _ = read_claps(marked(joined(tmp_path / "in.ts", *zip(sounds))))
    loud = [flash for flash, sound in zip(flashes, sounds, strict=True) if sound]
    assert beeps == pytest.approx(loud, abs=0.08)


def test_seconds_cuts_sound_and_picture_alike(marked, tmp_path):
    clip = joined(tmp_path / "in.ts", ("aac",), ("aac",))
    flashes, beeps, seconds = read_claps(marked(clip, seconds=2.5))
    assert len(flashes) == len(beeps) == 1 and seconds == pytest.approx(2.5, abs=0.06)
