"""transformers' FP32 answers to 36 sets of clicks and boxes on the drawn scenes."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np

from sam3_triton import Box, Point
from support.masks import mask_iou
from support.scenes import SCENES

CASES = json.loads((SCENES / "clicks.json").read_text())


def hints_of(case):
    return [Point(*point) for point in case["points"]] + (
        [Box(*case["box"])] if case["box"] else []
    )


def assert_matches(found, masks):
    for counts, score, wanted in zip(found.rles, found.scores, masks, strict=True):
        assert mask_iou(counts, wanted["mask"]) >= 0.97
        assert abs(score - wanted["score"]) <= 0.03


def check_all_clicks(segmenter, threads=4):
    """Each alone, with a single click's alternatives, and then all of an image together."""

    def check(case):
        image, hints = SCENES / case["image"], hints_of(case)
        assert_matches(alone := segmenter.select(image, hints), case["masks"][:1])
        if len(case["masks"]) == 3:
            assert_matches(segmenter.select(image, hints, alternatives=True), case["masks"])
        return alone

    with ThreadPoolExecutor(threads) as pool:
        answers = list(zip(CASES, pool.map(check, CASES), strict=True))
    assert len(answers) == 36
    for image, own in groupby(answers, lambda pair: pair[0]["image"]):
        cases, alone = zip(*list(own) * 2, strict=True)  # more than one call takes
        together = segmenter.select(SCENES / image, map(hints_of, cases), use_cache=False)
        assert together.prompt_indexes.tolist() == list(range(len(cases)))
        np.testing.assert_allclose(together.scores, [x.scores[0] for x in alone], atol=2e-3)
        assert all(
            mask_iou(a, b.rles[0]) > 0.995 for a, b in zip(together.rles, alone, strict=True)
        )
