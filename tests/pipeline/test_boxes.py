"""Boxes without text: each gives the object in it."""

import json

import numpy as np
import pytest
from PIL import Image
from support.commands import DEMO, sam3
from support.masks import mask_iou
from support.scenes import SCENE, SCENES

from sam3_triton import Box, InvalidInput, Prompt
from sam3_triton.limits import Limits
from sam3_triton.pipeline import Pipeline
from sam3_triton.request import DetectRequest
from sam3_triton.workflows.tiles import segment_tiled

MIDDLE, LEFT, EMPTY = Box(286, 168, 107, 107), Box(29, 34, 119, 119), Box(600, 440, 30, 30)
BOTH = Prompt(boxes=[MIDDLE, LEFT])
TRUTH = json.loads((SCENES / "truth.json").read_text())


def corners(found):
    return np.array(sorted(found.boxes[:, :2].tolist()))


def assert_both(found):
    assert found.labels == ["object"] * 2
    np.testing.assert_allclose(corners(found), [[29, 34], [286, 168]], atol=8)


@pytest.mark.parametrize("image", TRUTH["images"][:3], ids=lambda image: image["file_name"])
def test_boxes_together_give_what_each_gives_alone(pipeline, image):
    path = SCENES / image["file_name"]
    boxes = [Box(*a["bbox"]) for a in TRUTH["annotations"] if a["image_id"] == image["id"]]
    together = pipeline.segment(path, Prompt(boxes=boxes))
    assert len(together) == len(boxes) > 1
    assert (np.diff(together.scores) <= 0).all()
    for box in boxes:
        (alone,) = pipeline.segment(path, box).rles
        assert max(mask_iou(alone, counts) for counts in together.rles) > 0.995


def test_blurring_hides_the_object_in_each_box(tmp_path):
    output = tmp_path / "blurred.png"
    sam3("segment", SCENE, "--boxes", f"{MIDDLE} {LEFT}", "--blur", "--output", output, *DEMO)
    changed = (np.asarray(Image.open(output)) != np.asarray(Image.open(SCENE))).any(2)
    assert changed[168:275, 286:393].mean() > 0.5 and changed[34:153, 29:148].mean() > 0.5


@pytest.mark.parametrize("tile", [400, 1000])
def test_other_prompts_keep_their_places(pipeline, tile):
    found = segment_tiled(pipeline, SCENE, ["person", BOTH, "circle"], tile, semantic=True)
    assert found.prompt_labels == ["person", "object", "circle"]
    assert (found.best_scores > 0.5).tolist() == [False, True, True]
    assert_both(found["object"])
    assert len(found["circle"]) == 3 and len(found.semantic_rles) == 3
    for row in range(2):
        assert found.semantic_mask(1)[found["object"].mask(row)].mean() > 0.9


def test_options_apply_to_the_joined_answer(pipeline):
    twice = Prompt(boxes=[MIDDLE, Box(284, 166, 110, 110), LEFT])
    assert_both(pipeline.segment(SCENE, twice, max_detections=2, masks=False))
    assert len(pipeline.segment(SCENE, twice, max_detections=1)) == 1
    assert len(pipeline.segment(SCENE, [BOTH, "circle"], one_label=True, masks=False)) == 3
    (exemplar,) = pipeline.run(
        DetectRequest(SCENE.read_bytes(), (BOTH,), make_exemplars=True)
    ).exemplars
    np.testing.assert_allclose(exemplar.features, pipeline.exemplar(SCENE, BOTH.boxes).features)
    assert len(exemplar.features) == 3  # a token for each box, and their summary


@pytest.mark.parametrize("tile", [400, 1000])
def test_a_box_that_holds_nothing_is_named(pipeline, tile):
    found = segment_tiled(pipeline, SCENE, Prompt(boxes=[MIDDLE, EMPTY, LEFT]), tile)
    assert_both(found)
    assert found.warnings == ["nothing was found in the box pos:600,440,30,30"]


def test_each_box_counts_as_a_prompt(pipeline):
    limited = Pipeline(pipeline.runner, pipeline.deployment, Limits(max_prompts=2))
    assert_both(limited.segment(SCENE, BOTH))
    with pytest.raises(InvalidInput, match=r"3 prompts, counting each positive box.*limit is 2"):
        limited.segment(SCENE, [BOTH, "ring"])
