import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco
from support.scenes import SCENE

from sam3_triton import Detections
from sam3_triton.detections import box_iou
from sam3_triton.masks import doubles, rle
from sam3_triton.masks.spans import Spans


def by_every_pair(found):
    masks = [{"size": [found.height, found.width], "counts": counts} for counts in found.rles]
    same = coco.iou(masks, masks, [0] * len(masks)) >= 0.7
    same &= box_iou(found.boxes, found.boxes) > 0
    same &= found.prompt_indexes != found.prompt_indexes[:, None]
    kept = []
    for row in np.argsort(-found.scores, kind="stable").tolist():
        if not same[row, kept].any():
            kept.append(row)
    return kept


@given(st.integers(0, 10**6), st.integers(1, 30), st.integers(1, 30))
def test_it_keeps_what_comparing_every_pair_keeps(seed, height, width):
    chance, count = np.random.default_rng(seed), 40
    shapes = chance.random((4, height, width)) < chance.choice([0, 0.02, 0.5, 1], (4, 1, 1))
    masks = shapes[chance.integers(4, size=count)]
    for mask in masks:  # cut from the sides, which moves a mask's middle the furthest
        left, right = chance.integers(0, width // 2 + 1, 2) * chance.integers(2, size=2)
        mask[:, :left] = mask[:, width - right :] = False
    corners = chance.integers(0, 4, (count, 2))
    found = Detections(
        width,
        height,
        boxes=np.hstack([corners, corners + chance.integers(0, 9, (count, 2))]).astype("f4"),
        scores=chance.random(count).round(1).astype("f4"),
        prompt_indexes=chance.integers(3, size=count, dtype="i4"),
        prompt_labels=list("abc"),
        best_scores=np.ones(3, "f4"),
        rles=list(map(rle.encode, masks)),
    )
    assert found.distinct_rows().tolist() == by_every_pair(found)
    assert len(found[:0].one_label_each()) == 0


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("pixels", "kept"), [(slice(70), 1), (slice(30, 100), 1), (slice(69), 2)])
def test_the_threshold_is_exact(pixels, kept, order):
    whole, part = np.ones((1, 100), bool), np.zeros((1, 100), bool)
    part[0, pixels] = True
    masks = [rle.encode(whole), rle.encode(part)][::order]
    assert len(doubles.distinct(masks, lambda row, others: others >= 0)) == kept


def test_the_models_own_masks(pipeline):
    phrases = ["circle", "red circle", "a circle", "ring", "blue ring", "round thing"]
    found = pipeline.segment(SCENE, phrases, conf=0.0)
    assert found.distinct_rows().tolist() == by_every_pair(found) != list(range(len(found)))


@pytest.mark.parametrize("objects", [30, 120, 480])
def test_an_object_is_compared_with_its_neighbours_only(objects):
    lefts, weighed = np.repeat(np.arange(objects) * 10, 4), []
    masks = [
        Spans(x + np.arange(12), np.full(12, 2), np.full(12, 9)).to_rle(10, 5000) for x in lefts
    ]

    def may_match(row, others):
        weighed.extend(others)
        return others >= 0

    assert doubles.distinct(masks, may_match).tolist() == list(range(0, 4 * objects, 4))
    assert len(weighed) == 3 * objects
