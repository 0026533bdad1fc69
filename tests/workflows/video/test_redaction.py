"""What is left of the objects in the pixels of a redacted video."""

import os
import threading

import numpy as np
import pytest
from PIL import Image
from support.clips import Meddling, moving, read_clip, rtsp_camera, shapes_at, write_clip
from support.commands import sam3
from support.tracks import CLIPS, REFERENCE, SIZE, TRUTH, frames_of

from sam3_triton import Overloaded, Point, Sam3Error
from sam3_triton.masks import rle
from sam3_triton.workflows.video import Sampling, annotate, redaction


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "short.mp4", moving(5))


def pixels_in(path):
    return [frame.to_ndarray(format="rgb24") for frame in read_clip(path)[0]]


def steps_across(mask, pixels):
    """The change of colour over 3 pixels, at each place where they cross the mask's outline."""
    views = (mask, pixels.astype(int)), (mask.T, pixels.astype(int).swapaxes(0, 1))
    return np.concatenate([abs(p[3:] - p[:-3])[m[2:-1] != m[1:-2]].max(1) for m, p in views])


def quarter_visible(name):
    """The frame and the mask of each sighting of a quarter of an object or more."""
    sightings = [(n, entry) for n, entries in enumerate(TRUTH[name]) for entry in entries]
    whole = {x["id"]: rle.area(x["mask"]) for _, x in sorted(sightings, key=_area)}
    for index, entry in sightings:
        asked = entry["label"] in REFERENCE[name]["phrases"]
        if asked and rle.area(entry["mask"]) * 4 >= whole[entry["id"]]:
            yield index, rle.decode(entry["mask"], *SIZE)


def sharp_shares(name, pictures):
    """How much of each one's outline still shows."""
    for index, mask in quarter_visible(name):
        before, after = (steps_across(mask, x[index]) for x in (frames_of(name), pictures))
        yield (after > before / 2)[before > 60].mean()


def _area(sighting):
    return rle.area(sighting[1]["mask"])


def redacted(server, folder, name, *flags):
    output, phrases = folder / "out.mp4", ",".join(REFERENCE[name]["phrases"])
    flags = (*flags, "--output", output, "--url", server.grpc)
    result = sam3("video", CLIPS / f"{name}.mp4", "--prompt", phrases, *flags)
    assert result.code == 0, result.err
    return pixels_in(output), result.err


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "wall")) for name in TRUTH]
)
def test_no_object_that_is_a_quarter_visible_is_left_sharp(server, tmp_path, name):
    pictures, said = redacted(server, tmp_path, name, "--blur")
    shares = list(sharp_shares(name, pictures))
    print(f"{name}: {len(shares)} sightings, at most {max(shares):.1%} of an outline")
    assert len(shares) > 100 and max(shares) < 0.01
    assert name != "wall" or "an object was found late" in said.partition("Review these")[2]


@pytest.mark.slow
@pytest.mark.parametrize("name", TRUTH)
@pytest.mark.parametrize("tracker", ["sam3", "boxes"])
def test_every_pixel_of_those_is_covered(server, tmp_path, name, tracker):
    pictures, _ = redacted(server, tmp_path, name, "--fill", "--tracker", tracker)
    assert max(pictures[index][mask].max() for index, mask in quarter_visible(name)) < 64


def test_objects_that_are_not_blurred_measure_as_sharp(pipeline, tmp_path):
    annotate(pipeline, CLIPS / "wall.mp4", "person", Sampling(99), output=tmp_path / "out.mp4")
    shares = sharp_shares("wall", pixels_in(tmp_path / "out.mp4"))
    assert min(shares) > 0.5  # the encoder itself softens some coloured edges


def filled(path, shape):
    """In each frame, whether nothing is left of this shape's colour."""
    verdicts = []
    for step, pixels in enumerate(pixels_in(path)):
        left, top, right, bottom = shapes_at(step)[shape][2]
        verdicts.append(bool(np.ptp(pixels[top:bottom, left:right], axis=2).max() < 40))
    return verdicts


@pytest.mark.parametrize(
    "limit",
    [
        {"max_objects": 1},
        {"max_detections": 1, "masks": False},
        {"max_detections": 1, "tracker": "boxes"},
    ],
)
def test_no_limit_uncovers_an_object(pipeline, short, tmp_path, limit):
    output, lines = tmp_path / "out.mp4", tmp_path / "out.jsonl"
    sampling = Sampling(seconds=0.1)
    annotate(pipeline, short, "circle", sampling, output=output, lines=lines, fill=True, **limit)
    assert [filled(output, shape) for shape in range(3)] == [[True] * 3, [True] * 3, [False] * 3]
    assert [line.count('"id"') for line in lines.read_text().splitlines()] == [1] * 3


def test_a_false_track_is_covered_but_not_counted(pipeline, tmp_path):
    pictures = [*moving(1), *[Image.new("RGB", (320, 240), (200, 200, 200))] * 10]
    clip, output = write_clip(tmp_path / "in.mp4", pictures), tmp_path / "out.mp4"
    summary = annotate(pipeline, clip, "square", output=output, fill=True)
    assert summary.objects == {} and summary.covered and filled(output, 2)[0]


def late(model, frames):
    return Meddling(model, lambda call, found: found[:0] if call <= frames else found)


def test_an_object_is_followed_back_from_its_first_sighting(pipeline, short, tmp_path):
    """It is seen on the last frame alone, so nothing but the tracker knows where it came from."""
    output = tmp_path / "out.mp4"
    summary = annotate(late(pipeline, 4), short, "square", output=output, fill=True)
    assert summary.with_objects == 1 and all(filled(output, 2)) and not any(filled(output, 0))


def test_an_object_found_just_after_the_last_second_is_covered(pipeline, short, tmp_path):
    output, sampling = tmp_path / "out.mp4", Sampling(seconds=0.1)
    assert annotate(late(pipeline, 4), short, "square", sampling, output=output, fill=True).whole
    assert filled(output, 2) == [True] * 3


def test_a_pipe_is_looked_at_beyond_the_last_second_too(pipeline, tmp_path):
    clip, output = write_clip(tmp_path / "in.mkv", moving(5)), tmp_path / "out.mp4"
    os.mkfifo(pipe := tmp_path / "pipe.mkv")
    threading.Thread(target=pipe.write_bytes, args=[clip.read_bytes()], daemon=True).start()
    annotate(late(pipeline, 4), pipe, "square", Sampling(seconds=0.1), output=output, fill=True)
    assert filled(output, 2) == [True] * 3


def test_a_run_that_is_stopped_writes_no_frame_that_it_has_not_looked_beyond(
    pipeline, short, tmp_path
):
    stop = threading.Event()
    model = Meddling(pipeline, lambda call, found: stop.set() or found[:0])
    summary = annotate(model, short, "square", output=tmp_path / "out.mp4", fill=True, stop=stop)
    assert (summary.frames, summary.files) == (0, [])


def test_an_object_that_goes_back_past_the_held_frames_is_a_doubt(
    pipeline, short, tmp_path, monkeypatch
):
    monkeypatch.setattr(redaction, "LOOK_BACK", 0)
    monkeypatch.setattr(redaction, "_FEWEST_AHEAD", 1)
    summary = annotate(late(pipeline, 4), short, "square", output=tmp_path / "out.mp4", fill=True)
    assert "not followed back any further" in str(summary.doubts[0])


def test_a_model_with_no_room_to_follow_back_leaves_a_doubt(pipeline, short, tmp_path):
    model = late(pipeline, 4)
    forwards = model.track

    def only_one_stream(prompts, **options):
        if not prompts:
            raise Overloaded("there is no room")
        return forwards(prompts, **options)

    model.track = only_one_stream
    summary = annotate(model, short, "square", output=tmp_path / "out.mp4", fill=True)
    assert summary.warnings == ["some objects could not be followed backwards: there is no room"]
    assert [(doubt.first, doubt.last) for doubt in summary.doubts] == [(0, 3)]


def test_a_clicked_object_is_covered_before_its_frame_too(server, short, tmp_path):
    flags = ("--at", 3, "--fill", "--output", tmp_path / "out.mp4", "--url", server.grpc)
    result = sam3("video", short, "--object", "70,45", *flags)
    assert "with 1 object filled in 5 of 5 analysed frames" in result.err
    assert all(filled(tmp_path / "out.mp4", 0)) and not any(filled(tmp_path / "out.mp4", 2))


def test_nothing_is_written_if_the_clicked_frame_is_not_reached(pipeline, tmp_path):
    noise = [Image.effect_noise((64, 64), 60).convert("RGB") for _ in range(50)]
    clip = write_clip(tmp_path / "in.mkv", noise)
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    with pytest.raises(Sam3Error, match=r"cannot reach frame 40: .* cut short"):
        annotate(pipeline, clip, objects=Point(9, 9), at=40, output=tmp_path / "a.mp4", blur=True)
    assert list(tmp_path.iterdir()) == [clip]


def test_a_live_source_is_covered_from_its_first_frame(pipeline, tmp_path):
    output, stop = tmp_path / "out.mp4", threading.Event()
    how = {"output": output, "fill": True, "stop": stop, "progress": lambda _: stop.set()}
    with rtsp_camera(frames=3000) as address:
        annotate(pipeline, f"rtsp://{address}/camera", "square", **how)
    (pixels,) = pixels_in(output)
    assert np.ptp(pixels[160:], axis=2).max() < 40 < np.ptp(pixels[:160], axis=2).max()
