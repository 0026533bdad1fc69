import numpy as np

from sam3_triton import Detections
from sam3_triton.workflows.video.box_tracker import BoxTracker


def at(*lefts, prompts=None):
    """Boxes of 40 x 40 in one row."""
    boxes = np.array([(x, 0, x + 40, 40) for x in lefts], np.float32).reshape(-1, 4)
    indexes = np.array(prompts or [0] * len(lefts), np.int32)
    return Detections(999, 99, boxes, np.ones(len(lefts)), indexes, ["a", "b"], np.ones(2))


def test_objects_that_cross_keep_their_ids_in_any_order():
    tracker = BoxTracker()
    for step in range(21):
        order = -1 if step % 2 else 1
        lefts = (step * 15, 310 - step * 15)[::order]
        assert tracker.update(at(*lefts), step / 25) == [1, 2][::order]


def test_a_hidden_object_is_expected_where_it_was_going():
    tracker = BoxTracker()
    for step in range(3):
        tracker.update(at(step * 20), step / 25)
    assert tracker.update(at(), 8 / 25) == []
    assert tracker.update(at(600, 200), 10 / 25) == [2, 1]


def test_an_object_gone_too_long_gets_a_new_id():
    tracker = BoxTracker()
    tracker.update(at(0), 0)
    tracker.update(at(), 1.5)
    assert tracker.update(at(0), 1.6) == [2]


def test_a_long_gap_between_frames_loses_nothing():
    tracker = BoxTracker()
    assert [tracker.update(at(0), time) for time in (0, 5, 10)] == [[1]] * 3


def test_a_fast_object_is_followed_from_its_first_step():
    tracker = BoxTracker()
    assert [tracker.update(at(step * 50), step / 25) for step in range(5)] == [[1]] * 5


def test_labels_tell_objects_apart_but_may_change():
    tracker = BoxTracker()
    assert tracker.update(at(0, 0, prompts=[0, 1]), 0) == [1, 2]
    assert tracker.update(at(0, 0, prompts=[1, 0]), 0.1) == [2, 1]
    tracker = BoxTracker()
    assert [tracker.update(at(0, prompts=[n % 2]), n / 25) for n in range(3)] == [[1]] * 3
