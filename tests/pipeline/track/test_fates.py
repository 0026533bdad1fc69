"""The rules, on masks that are spans of a line."""

import numpy as np
import pytest
import torch

from sam3_triton.pipeline.track.fates import Judge, Sightings, Track, least_to_start
from sam3_triton.pipeline.track.memories import Remembered, past_tensors, remember
from sam3_triton.request import BY_HAND, TrackRequest
from sam3_triton.tracker_rules import TrackerRules

RULES = TrackerRules()
HERE, THERE, AFAR, HIDDEN = range(10), range(20, 30), range(40, 50), range(0)


def track(number=1, prompt=0, on_trial=False):
    return Track(number, prompt, 0.9, 0.0, on_trial, 30)


def judge(tracks, spans, found=(), frame=1, rate=10, **options):
    """`found` are (span, score, prompt)."""
    for each in tracks:
        each.age += 1
    lines = np.array([np.isin(range(60), x) for x in (*spans, *(x[0] for x in found))], "f4")
    scores, prompts = np.array([x[1] for x in found], "f4"), np.array([x[2] for x in found], int)
    candidates = Sightings(scores, prompts, scores >= RULES.new_det_thresh)
    arguments = frame, frame / rate, tracks, candidates, lines @ lines.T
    return Judge(RULES, TrackRequest(b"", **options), *arguments).decide(np.ones(len(tracks)))


def last_frame(tracks, spans, found=(), **options):
    """On which the last of these tracks ends."""
    fates = (judge(tracks, spans, found, frame, **options) for frame in range(1, 400))
    return next((frame for frame, x in enumerate(fates, 1) if len(tracks) - 1 in x.ended), None)


def test_only_a_detection_that_is_new_to_its_prompt_starts_a_track():
    found = [(HERE, 0.9, 0), (HERE, 0.9, 1), (THERE, 0.8, 0), (THERE, 0.75, 0), (AFAR, 0.6, 0)]
    assert judge([track()], [HERE], found).born == [1, 2]
    assert judge([track()], [HERE], found, one_label=True).born == [2]
    assert judge([], [], found).born == [0, 1, 2, 4]


def test_a_young_track_dies_if_nothing_bears_it_out_or_it_doubles_an_older_one():
    assert last_frame([track(on_trial=True)], [HERE]) == 8
    assert last_frame([track(), track(2, on_trial=True)], [HERE] * 2, [(HERE, 0.9, 0)]) == 8
    assert last_frame([track(on_trial=True)], [HIDDEN]) == 9
    assert last_frame([track(on_trial=True)], [HERE], [(HERE, 0.9, 0)]) is None
    assert last_frame([track(prompt=BY_HAND)], [HERE]) is None


@pytest.mark.parametrize(("span", "end"), [(HERE, 8), (HIDDEN, 9)])
def test_a_trial_that_is_taken_up_elsewhere_has_the_same_verdict(span, end):
    first = track(on_trial=True)
    for frame in range(1, 6):
        judge([first], [span], frame=frame)
    assert last_frame([track().resumed(first.record)], [span]) == end - 5


def test_a_track_ends_once_it_has_been_gone_for_both_the_time_and_the_frames():
    assert last_frame([track()], [HIDDEN], rate=1) == 60
    assert last_frame([track()], [HIDDEN], rate=32) == 1 + 5 * 32


def test_the_track_that_was_hidden_last_gives_way():
    tracks = [track(), track(2)]
    tracks[0].last_hidden, tracks[1].last_hidden = 7, 3
    assert judge(tracks, [HERE, HERE], frame=9).blanked == {0}
    assert not judge([track(), track(2)], [HERE, HERE], frame=9).blanked


def test_every_sixteenth_frame_a_sure_detection_anchors_its_track():
    found = [(THERE, 0.9, 0), (HERE, 0.75, 0)]
    anchored = [judge([track(), track(2)], [HERE, THERE], found, x).anchored for x in (16, 17)]
    assert anchored == [{1: 0}, {}]


def test_where_room_is_short_hidden_tracks_go_first_and_then_the_weakest():
    found = [(THERE, 0.9, 0), (AFAR, 0.8, 0)]
    fates = judge([track(), track(2)], [HERE, HIDDEN], found, max_objects=2)
    assert (fates.ended, fates.born, fates.dropped) == ({1}, [0], 2)


def test_conf_moves_both_thresholds():
    assert [round(least_to_start(x, RULES), 2) for x in (0.25, 0.5, 0.75)] == [0.35, 0.7, 0.85]


def test_a_track_keeps_only_what_will_be_read():
    past = ()
    for frame in range(10_000):
        past = remember(
            past, Remembered(frame, torch.ones(1), torch.ones(1), not frame % 16), RULES
        )
        assert len(past) <= RULES.most_pointers
        assert sum(x.memory is not None for x in past) <= RULES.most_memories
    read = past_tensors([past], 10_000, RULES)
    assert read["memory_ages"].tolist() == [[0, 0, 0, 0, 6, 5, 4, 3, 2, 1]]
    assert read["pointer_ages"].tolist() == [[64, 48, 32, 16, *range(15, 0, -1)]]
