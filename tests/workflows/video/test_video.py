import json
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageOps
from support.clips import (
    PROMPT,
    SIZE,
    Meddling,
    moving,
    picture_at,
    read_clip,
    shapes_at,
    write_clip,
)
from support.commands import DEMO, sam3

from sam3_triton import Box, InvalidInput, Sam3Error, ServerUnavailable
from sam3_triton.detections import box_iou
from sam3_triton.masks import rle
from sam3_triton.workflows.video import Sampling, annotate, redaction, track

PHRASES = PROMPT.split(",")


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "short.mp4", moving(7))


def ids_of_shapes(line, step):
    """The id on each drawn shape, which must be found once, under its label."""
    found = line["detections"]
    wanted = shapes_at(step)
    overlap = box_iou(np.array([box for *_, box in wanted]), np.array([d["box"] for d in found]))
    assert len(found) == len(wanted) and overlap.max(1).min() > 0.7
    assert [found[row]["label"] for row in overlap.argmax(1)] == [shape[0] for shape in wanted]
    return tuple(found[row]["id"] for row in overlap.argmax(1))


def test_a_clip_keeps_its_frame_count_duration_and_ids(server, tmp_path):
    clip = write_clip(tmp_path / "in.mp4", moving(24))
    output, lines = tmp_path / "out.mp4", tmp_path / "out.jsonl"
    flags = ("--output", output, "--jsonl", lines, "--url", server.grpc)
    result = sam3("video", clip, "--prompt", PROMPT, *flags)
    assert (result.code, result.out) == (0, ""), result.err
    assert "24 frames (0.96 s)" in result.err
    assert "followed by SAM 3's tracker" in result.err
    assert "circle 2" in result.err and "square 1" in result.err

    (before, length), (after, new_length) = read_clip(clip), read_clip(output)
    assert [frame.time for frame in after] == [frame.time for frame in before]
    assert len(after) == 24 and new_length == pytest.approx(length) == pytest.approx(0.96)
    rows = [json.loads(line) for line in lines.read_text().splitlines()]
    assert [(row["version"], row["frame"]) for row in rows] == [(1, n) for n in range(24)]
    assert [row["time"] for row in rows] == pytest.approx([frame.time for frame in before])
    (ids,) = {ids_of_shapes(row, step) for step, row in enumerate(rows)}
    assert sorted(ids) == [1, 2, 3]
    marks = np.abs(np.asarray(after[5].to_image(), int) - np.asarray(picture_at(5))).max(2) > 40
    assert marks[170:230, 70:130].mean() > 0.5 and not marks[170:, 220:].any()


def test_uneven_timing_is_kept(pipeline, tmp_path):
    clip = write_clip(tmp_path / "in.mkv", moving(5), stamps=[0, 33, 500, 517, 2000])
    annotate(pipeline, clip, "square", Sampling(stride=9), output=tmp_path / "out.mp4")
    frames, seconds = read_clip(tmp_path / "out.mp4")
    assert [frame.time for frame in frames] == [0, 0.033, 0.5, 0.517, 2]
    assert seconds == pytest.approx(2.04)


@pytest.mark.parametrize("name", ["in.h264", "in.ts", "10:30 é.mov"])
def test_clocks_that_are_absent_or_start_late(pipeline, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_clip(name, moving(6), stamps=range(5000, 5240, 40))
    annotate(pipeline, name, "square", Sampling(stride=9), output="11:45.mp4")
    times = [frame.time for frame in read_clip("11:45.mp4")[0]]
    assert times == pytest.approx(np.arange(6) * 0.04)


def test_joined_recordings_of_two_sizes_play_on(pipeline, tmp_path):
    sizes = [(64, 48), (128, 96)]
    parts = [write_clip(tmp_path / f"{s[0]}.ts", [Image.new("RGB", s)] * 30) for s in sizes]
    (tmp_path / "in.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    annotate(pipeline, tmp_path / "in.ts", "square", Sampling(99), output=tmp_path / "out.mp4")
    frames, seconds = read_clip(tmp_path / "out.mp4")
    assert (len(frames), seconds, frames[-1].width) == (60, pytest.approx(2.4), 64)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_rotation_is_kept_and_the_model_sees_it_upright(pipeline, tmp_path, degrees, mirrored):
    upright = picture_at(0)
    stored = (ImageOps.mirror(upright) if mirrored else upright).rotate(-degrees, expand=True)
    clip = write_clip(tmp_path / "in.mp4", [stored], turn=(degrees, mirrored))
    annotate(pipeline, clip, PHRASES, output=tmp_path / "out.mp4", lines=tmp_path / "out.jsonl")
    line = json.loads((tmp_path / "out.jsonl").read_text())
    assert (line["width"], line["height"]) == SIZE and len(ids_of_shapes(line, 0)) == 3
    (before,), (after,) = read_clip(clip)[0], read_clip(tmp_path / "out.mp4")[0]
    matrices = [bytes(frame.side_data.get("DISPLAYMATRIX") or b"") for frame in (before, after)]
    assert matrices[0] == matrices[1]
    was_shape = np.ptp(np.asarray(stored), axis=2) > 100
    assert (np.ptp(np.asarray(after.to_image()), axis=2)[was_shape] > 30).mean() > 0.8


def test_colours_and_odd_sizes_survive(pipeline, tmp_path):
    picture = picture_at(0, (321, 241))
    clip = write_clip(tmp_path / "in.mp4", [picture])
    annotate(pipeline, clip, "person", output=tmp_path / "once.mp4")
    annotate(pipeline, tmp_path / "once.mp4", "person", output=tmp_path / "twice.mp4")
    (frame,), _ = read_clip(tmp_path / "twice.mp4")
    assert (frame.width, frame.height, frame.format.name) == (322, 242, "yuv420p")
    luma = 16 + np.dot((0.2126, 0.7152, 0.0722), picture.getpixel((34, 39))) * 219 / 255
    assert frame.to_ndarray()[39, 34] == pytest.approx(luma, abs=4)  # BT.709, as it is tagged
    for place in [(34, 39), (64, 194), (200, 200)]:
        np.testing.assert_allclose(
            frame.to_image().getpixel(place), picture.getpixel(place), atol=7
        )


@pytest.mark.parametrize(("name", "codec"), [("in.mp4", "aac"), ("in.mkv", "pcm_s16le")])
def test_sound_is_kept_unless_refused(pipeline, tmp_path, name, codec):
    clip = write_clip(tmp_path / name, moving(12), sound=codec)
    for audio in (True, False):
        output = tmp_path / f"{audio}.mp4"
        annotate(pipeline, clip, "square", Sampling(stride=99), output=output, audio=audio)
    with av.open(tmp_path / "True.mp4") as loud, av.open(tmp_path / "False.mp4") as silent:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in loud.decode(audio=0)])
        assert len(samples) / 48_000 == pytest.approx(0.48, abs=0.03) and samples.std() > 0.3
        assert not silent.streams.audio


def test_stride_keeps_every_frame_and_the_ids(short, tmp_path):
    flags = ("--stride", 3, "--json", "--output", tmp_path / "out.mp4", *DEMO)
    result = sam3("video", short, "--prompt", PROMPT, *flags)
    rows = [json.loads(line) for line in result.out.splitlines()]
    assert [row["frame"] for row in rows] == [0, 3, 6]
    assert len({ids_of_shapes(row, row["frame"]) for row in rows}) == 1
    assert len(read_clip(tmp_path / "out.mp4")[0]) == 7


def test_track_yields_frames_until_told_to_stop(pipeline, short):
    frames = list(track(pipeline, short, "square", Sampling(seconds=0.1), masks=False))
    assert [(f.index, f.ids, f.found.rles) for f in frames] == [(n, [1], None) for n in range(3)]
    (tiled,) = track(pipeline, short, PHRASES, Sampling(stride=9, tile=240))
    assert len(ids_of_shapes(json.loads(tiled.to_json()), 0)) == 3


def sharpest_edge(frame, box):
    """Inside the box, and so not where the blurred area ends."""
    left, top, right, bottom = box
    green = np.asarray(frame.to_image(), int)[top + 3 : bottom - 3, left + 3 : right - 3, 1]
    return max(np.abs(np.diff(green, axis=axis)).max() for axis in (0, 1))


@pytest.mark.parametrize(("stride", "tracker"), [(1, "boxes"), (3, "boxes"), (3, "sam3")])
def test_blur_leaks_neither_on_a_missed_frame_nor_between_strides(
    pipeline, tmp_path, stride, tracker
):
    pictures = moving(7)
    for step, picture in enumerate(pictures):  # a detail to hide, on the square
        left, top, *_ = shapes_at(step)[2][2]
        picture.paste((40, 230, 220), (left + 22, top + 22, left + 26, top + 26))
    clip = write_clip(tmp_path / "in.mp4", pictures)
    blinking = Meddling(pipeline, lambda call, found: found[:0] if call == 3 else found)
    sampling, how = Sampling(stride, concurrency=1), {"blur": True, "tracker": tracker}
    annotate(blinking, clip, "square", sampling, output=tmp_path / "out.mp4", **how)
    pairs = zip(read_clip(clip)[0], read_clip(tmp_path / "out.mp4")[0], strict=True)
    for step, (before, after) in enumerate(pairs):
        box = shapes_at(step // stride * stride)[2][2]
        assert sharpest_edge(before, box) > 80 and sharpest_edge(after, box) < 30
        if step % stride == 0:  # the circles are not touched
            assert sharpest_edge(after, shapes_at(step)[0][2]) > 80


@pytest.mark.parametrize("how", [{}, {"tracker": "boxes"}, {"blur": True}])
def test_a_failure_half_way_leaves_a_playable_video(pipeline, short, tmp_path, how, monkeypatch):
    monkeypatch.setattr(redaction, "LOOK_BACK", 0)
    monkeypatch.setattr(redaction, "_FEWEST_AHEAD", 1)  # so only the last frame is in doubt

    def fail(call, found):
        if call == 4:
            raise ServerUnavailable("gone")
        return found

    with pytest.raises(ServerUnavailable):
        sampling = Sampling(concurrency=1)
        failing = Meddling(pipeline, fail)
        annotate(failing, short, "square", sampling, output=tmp_path / "out.mp4", **how)
    assert len(read_clip(tmp_path / "out.mp4")[0]) == 3 - ("blur" in how)


def test_a_failure_at_once_leaves_old_results_alone(pipeline, short, tmp_path):
    old = {"output": tmp_path / "out.mp4", "lines": tmp_path / "out.jsonl"}
    for path in old.values():
        path.write_text("yesterday's")
    with pytest.raises(InvalidInput, match="tokens"):
        annotate(pipeline, short, "circle " * 40, **old)
    with pytest.raises(InvalidInput, match="exemplar"):
        annotate(pipeline, short, Box(10, 10, 40, 40), **old)
    assert [path.read_text() for path in old.values()] == ["yesterday's"] * 2


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv"])
def test_a_truncated_file_is_an_error_and_its_frames_are_kept(pipeline, tmp_path, name):
    noise = [Image.effect_noise((64, 64), 60).convert("RGB") for _ in range(50)]
    muxing = {"movflags": "faststart"} if name == "in.mp4" else {}
    clip = write_clip(tmp_path / name, noise, **muxing)
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    with pytest.raises(Sam3Error, match=r"cut short: it ends at .* of 2.0 s"):
        annotate(pipeline, clip, "square", Sampling(stride=99), output=tmp_path / "out.mp4")
    assert 15 < len(read_clip(tmp_path / "out.mp4")[0]) < 35


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.mp4", "--json"], "absent.mp4: there is no such file"),
        (["text.mp4", "--json"], "text.mp4: it is damaged, or not a video"),
        (["gopher://127.0.0.1/x", "--json"], "the protocols are rtsp"),
        (["in.mp4"], "give --output"),
        (["in.mp4", "--json", "--blur"], "--blur needs --output"),
        (["in.mp4", "--output", "link.mp4"], "it is the input in.mp4"),
        (["in.mp4", "--jsonl", "in.mp4"], "it is the input in.mp4"),
        (["in.mp4", "--output", "a.mp4", "--jsonl", "a.mp4"], "cannot write both"),
        (["in.mp4", "--output", "out.avi"], "must end in .mp4"),
        (["in.mp4", "--json", "--stride", "0"], "stride is 0"),
        (["in.mp4", "--json", "--seconds", "nan"], "seconds is nan"),
        (["in.mp4", "--json", "--fps", "10"], "in.mp4 has its own timing"),
        ([".", "--json", "--fps", "0"], "fps is 0"),
        ([".", "--json"], "it has no pictures"),
        (["in.mp4", "--json", "--conf", "50"], "between 0 and 1"),
        (["in.mp4", "--json", "--fill"], "--fill needs --output"),
        (["in.mp4", "--mot", "in.mp4"], "it is the input in.mp4"),
        (["in.mp4", "--mot", "a.txt", "--jsonl", "a.txt"], "cannot write both"),
        (["in.mp4", "--json", "--object", "5"], "object 1"),
        (["in.mp4", "--json", "--object", "5,999"], "320 x 240"),
        (["in.mp4", "--json", "--object", "5,5", "--at", "7"], "last frame of in.mp4 is 6"),
        (["in.mp4", "--json", "--object", "5,5", "--at", "-1"], "at is -1"),
        (["in.mp4", "--json", "--at", "2"], "none is given"),
        (["in.mp4", "--json", "--object", "5,5", "--tracker", "boxes"], "leave one out"),
        (["in.mp4", "--json", "--tracker", "sam3", "--tile", "256"], "leave one out"),
        (["in.mp4", "--json", "--max-objects", "0"], "max_objects is 0"),
        (["in.mp4", "--json", "--max-objects=1", *["--object=5,5"] * 2], "2 objects are given"),
        (["in.mp4", "--json", "--reconnect", "-1"], "reconnect is -1"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(
    short, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.mp4").write_bytes(short.read_bytes())
    (tmp_path / "link.mp4").symlink_to("in.mp4")
    (tmp_path / "text.mp4").write_text("not a video")
    result = sam3("video", *arguments, "--prompt", "circle", "--checkpoint", tmp_path)
    assert result.code == 2 and message in result.err
    assert (tmp_path / "in.mp4").read_bytes() == short.read_bytes()


def test_an_exemplar_is_not_written_over(pipeline, short, tmp_path):
    saved = tmp_path / "example.json"
    pipeline.exemplar(picture_at(0), Box(10, 10, 60, 60)).save(saved)
    before = saved.read_bytes()
    result = sam3("video", short, "--exemplar", saved, "--jsonl", saved, *DEMO)
    assert result.code == 2 and "it is the input" in result.err and saved.read_bytes() == before


@pytest.mark.parametrize(
    ("phrase", "count"),
    [("person", "nothing blurred"), ("circle", "2 objects blurred in 2 of 2 analysed frames")],
)
def test_what_was_blurred_is_counted(short, tmp_path, phrase, count):
    flags = ("--blur", "--stride", "4", "--output", tmp_path / "out.mp4")
    result = sam3("video", short, "--prompt", phrase, *flags, *DEMO)
    assert result.code == 0 and result.err.endswith(f"out.mp4, with {count}\n")
    assert ("Warning: nothing was found" in result.err) == (phrase == "person")


@pytest.mark.parametrize("tracker", ["sam3", "boxes"])
def test_released_json_lines_are_read_and_still_written(pipeline, tmp_path, tracker):
    """The file is from the first release: `sam3 video` on this clip, with these phrases."""
    clip = write_clip(tmp_path / "in.mp4", moving(2))
    annotate(pipeline, clip, PHRASES, lines=tmp_path / "out.jsonl", tracker=tracker)
    files = (Path(__file__).with_name("released.jsonl"), tmp_path / "out.jsonl")
    old, new = ([json.loads(line) for line in file.read_text().splitlines()] for file in files)
    assert len(old) == 2
    for step, (before, after) in enumerate(zip(old, new, strict=True)):
        assert before | {"detections": []} == after | {"detections": []}
        assert list(before["detections"][0]) == list(after["detections"][0])
        assert set(ids_of_shapes(before, step)) == set(ids_of_shapes(after, step)) == {1, 2, 3}
        if tracker == "sam3" and step:  # from here on its masks are its own, not the detector's
            continue
        masks = [
            sum(rle.decode(d["mask"]["counts"], *d["mask"]["size"]) for d in line["detections"]) > 0
            for line in (before, after)
        ]
        assert (masks[0] & masks[1]).sum() > 0.99 * (masks[0] | masks[1]).sum() > 0
