"""Streams in this process, with the demo model."""

from dataclasses import replace

import numpy as np
import pytest
from support import tracks
from support.masks import mask_iou

from sam3_triton import Box, InvalidInput, Point, Step
from sam3_triton.errors import OutOfOrder, Overloaded, UnknownStream, Unsupported
from sam3_triton.limits import Limits
from sam3_triton.pipeline import Pipeline
from sam3_triton.request import TrackRequest

CIRCLE, SQUARE, RING = (Point(*point) for point in tracks.REFERENCE["drift"]["points"])


@pytest.fixture(scope="module")
def frames():
    return tracks.frames_of("drift")


def is_object(found, track, frame, number):
    truth = tracks.listed(tracks.TRUTH["drift"])[frame][number]
    return tracks.ious([found.rles[found.ids.tolist().index(track)]], [truth])[0, 0] > 0.8


def test_tracks_start_and_end_at_any_frame_and_keep_their_own_masks(pipeline, frames):
    with pipeline.track() as stream:
        assert len(stream.step(frames[0])) == 0
        stream.step(frames[1], add=[[CIRCLE], [SQUARE]])
        stream.remove(1)
        found = stream.step(frames[2], prompts="ring")
    assert dict(zip(found.ids.tolist(), found.labels, strict=True)) == {2: "object", 3: "ring"}
    assert is_object(found, 2, 2, 2) and is_object(found, 3, 2, 3)
    assert found.to_supervision().tracker_id.tolist() == found.ids.tolist()


def test_an_exemplar_starts_tracks(pipeline, frames):
    left, top, right, bottom = pipeline.segment(frames[0], "ring").boxes[0]
    nut = pipeline.exemplar(frames[0], Box(left, top, right - left, bottom - top), "nut")
    with pipeline.track(nut) as stream:
        found = list(stream.steps(frames[4:6]))[-1]
    assert found.labels == ["nut"] and is_object(found, 1, 5, 3)


def test_a_box_moves_only_its_own_track_for_good(pipeline, frames):
    left, top, right, bottom = pipeline.segment(frames[1], "ring").boxes[0]
    with pipeline.track() as stream:
        stream.step(frames[0], add=[[CIRCLE], [SQUARE]])
        stream.step(frames[1], correct={1: Box(left, top, right - left, bottom - top)})
        found = stream.step(frames[2])
    assert is_object(found, 1, 2, 3) and is_object(found, 2, 2, 2)


def test_a_click_refines_only_its_own_track(pipeline, frames):
    def follow(**changes):
        with pipeline.track() as stream:
            stream.step(frames[0], add=[[CIRCLE], [SQUARE]])
            return tracks.summary(stream.step(frames[1], **changes))

    plain, corrected = follow(), follow(correct={1: Point(CIRCLE.x + 20, CIRCLE.y, positive=False)})
    assert corrected.get(1) != plain[1] and mask_iou(corrected[2], plain[2]) > 0.999


def test_seeds_carry_tracks_into_another_stream(pipeline, frames):
    with pipeline.track(["circle", "ring"]) as stream:
        before = stream.step(frames[0])
    with pipeline.track("ring") as stream:
        stream.step(frames[0], seeds=before)
        found = stream.step(frames[2], add=SQUARE)
    assert sorted(found.ids) == [1, 2, 3] and is_object(found, 3, 2, 2)
    assert is_object(found, before["ring"].ids[0], 2, 3)


@pytest.mark.parametrize(
    ("frame", "changes", "words"),
    [
        (b"no image", {}, "image"),
        (None, {"add": Point(900, 5)}, "outside"),
        (None, {"add": Point(9, 5, positive=False)}, "object 1"),
        (None, {"correct": {7: CIRCLE}}, "no track 7"),
        (None, {"add": [[SQUARE], [RING]]}, "max_objects is 2"),
        (None, {"prompts": "word " * 40}, "tokens"),
    ],
)
def test_a_refused_frame_changes_nothing(pipeline, frames, frame, changes, words):
    with pipeline.track(max_objects=2) as plain, pipeline.track(max_objects=2) as troubled:
        for stream in (plain, troubled):
            stream.step(frames[0], add=CIRCLE)
        with pytest.raises(InvalidInput, match=words):
            troubled.step(frame or frames[30], **changes)
        assert troubled.step(frames[1]).rles == plain.step(frames[1]).rles


def test_a_repeated_or_early_frame_cannot_corrupt_a_track(pipeline, frames):
    def send(number, frame, **more):
        request = TrackRequest(frames[frame], frame_number=number, **more)
        return pipeline.run_frame(request, pipeline.streams.admit(5, request, number == 1))

    with pipeline.track() as stream:
        wanted = list(stream.steps([Step(frames[0], add=CIRCLE), *frames[1:5]]))
    send(1, 0, objects=((CIRCLE,),))
    assert list(send(2, 1).rles) == list(send(2, 40).rles) == wanted[1].rles
    with pytest.raises(OutOfOrder, match="frame 4 has come too soon"):
        send(4, 3)
    send(3, 2), send(4, 3)
    with pytest.raises(OutOfOrder, match="frame 2 has been tracked already"):
        send(2, 1)
    assert list(send(5, 4).rles) == wanted[4].rles
    pipeline.streams.close(5)
    with pytest.raises(UnknownStream):
        send(6, 5)


def test_a_stream_that_is_lost_goes_on_with_its_trials(pipeline, frames):
    with pipeline.track("ring") as stream:
        before = list(stream.steps(frames[:3]))[-1]
        assert pipeline.streams.close_idle(0)
        after = stream.step(frames[3])
    assert (after.trial_records - before.trial_records).tolist() == [[1, 0, 1, 0, 0, 0]]


def test_steps_refuses_one_frame_or_a_file(pipeline, frames):
    for wrong in (frames[0], "clip.mp4"):
        with pipeline.track() as stream, pytest.raises(InvalidInput, match="many frames"):
            next(stream.steps(wrong))


def test_the_budget_refuses_a_stream_until_another_has_closed(pipeline, frames):
    small = Pipeline(pipeline.runner, pipeline.deployment, Limits(max_track_mb=100))
    with pytest.raises(InvalidInput, match="Lower max_objects"):
        small.track(max_objects=10_000).step(frames[0])
    with small.track() as first:
        first.step(frames[0])
        with pytest.raises(Overloaded, match="1 streams leave"):
            small.track().step(frames[0])
    assert len(small.track().step(frames[0], add=CIRCLE)) == 1


def test_passing_the_limit_on_objects_is_reported_and_hides_no_detection(pipeline, frames):
    phrases = ["circle", "square", "ring"]
    with pipeline.track(phrases, max_objects=1, untracked=True, masks=False) as stream:
        found = stream.step(frames[0])
    assert found.ids.tolist() == [1, 0, 0, 0] and found.scores[0] == found.scores.max()
    assert "the limit of 1 objects" in found.warnings[0] and found.rles is None


def test_a_reused_array_is_not_read_again(pipeline, frames):
    def camera(buffer):
        for frame in frames[:9:4]:
            np.copyto(buffer, frame)
            yield buffer

    with pipeline.track("ring") as reused, pipeline.track("ring") as fresh:
        answers = reused.steps(camera(np.empty_like(frames[0]))), fresh.steps(frames[:9:4])
        assert all(mask_iou(a.rles[0], b.rles[0]) == 1 for a, b in zip(*answers, strict=True))


def test_a_model_without_the_tracker_says_so(pipeline):
    precisions = pipeline.deployment.only("detect").precisions
    with pytest.raises(Unsupported, match="cannot track: it lacks click-neck and memory-attention"):
        Pipeline(pipeline.runner, replace(pipeline.deployment, precisions=precisions)).track()
