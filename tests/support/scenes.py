"""The drawn scenes, and transformers' FP32 answers to 48 prompts on them."""

import json
from pathlib import Path

import numpy as np
import pytest

from sam3_triton import Box, Prompt
from support.masks import mask_iou

ROOT = Path(__file__).parents[2]
SCENES = ROOT / "tests" / "scenes"
SCENE = SCENES / "scene1.png"
CASES = json.loads((SCENES / "reference.json").read_text())
FP32 = {"min_iou": 0.98, "score_tolerance": 0.02}
FP16 = {"min_iou": 0.97, "score_tolerance": 0.04}


def shared(*parts):
    """Other people's data, which is not in the repository. Skips the test without it."""
    path = ROOT.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"../shared/{'/'.join(parts)} is absent")
    return path


def case_prompt(case):
    return Prompt(case["text"], [Box(*box[:4], positive=bool(box[4])) for box in case["boxes"]])


def ask(segmenter, case, **options):
    return segmenter.segment(
        SCENES / case["image"], case_prompt(case), group_similar=True, **options
    )


def assert_matches(found, case, min_iou=0.98, score_tolerance=0.02):
    """The same objects as the reference. Only one that scores at the threshold may differ."""
    name = f"{case['image']} {case['text']!r} {case['boxes']}"
    unmatched = set(range(len(found)))
    for wanted in case["detections"]:
        ious = {row: mask_iou(found.rles[row], wanted["mask"]["counts"]) for row in unmatched}
        good = [row for row, iou in ious.items() if iou >= min_iou]
        if not good:
            assert wanted["score"] < 0.5 + score_tolerance, f"{name}: missed an object; IoU {ious}"
            continue
        row = min(good, key=lambda row: abs(found.scores[row] - wanted["score"]))
        unmatched.remove(row)
        assert abs(found.scores[row] - wanted["score"]) <= score_tolerance, name
        slack = 0.01 * max(found.width, found.height)
        np.testing.assert_allclose(found.boxes[row], wanted["box"], atol=slack, err_msg=name)
    assert all(found.scores[row] < 0.5 + score_tolerance for row in unmatched), f"{name}: extra"
