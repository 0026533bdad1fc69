from dataclasses import replace

import numpy as np
import pytest
from support.labels import SHAPES
from support.scenes import SCENE, SCENES

from sam3_triton import Detections, InvalidInput, images


@pytest.fixture(scope="module")
def found(pipeline):
    return pipeline.segment(SCENES / "scene1.png", [*SHAPES, "person"])


def test_it_indexes_like_an_array(found):
    keep = found.areas > np.median(found.areas)
    for index in (keep, [2, 0], slice(1, None), slice(None, None, -1), -1, []):
        rows = np.atleast_1d(np.arange(len(found))[index])
        assert found[index].labels == [found.labels[row] for row in rows]
        assert found[index].areas.tolist() == [found.mask(row).sum() for row in rows]
        np.testing.assert_array_equal(found[index].boxes, found.boxes[rows])
    assert [one.labels[0] for one in found] == found.labels


def test_it_filters_by_label(found):
    assert found["circle"].labels == ["circle"] * 3
    assert len(found["person"]) == 0
    with pytest.raises(KeyError, match="no prompt is labelled 'cirlce'"):
        found["cirlce"]
    with pytest.raises(TypeError, match="for one label"):
        found[found.labels == "circle"]


@pytest.mark.filterwarnings("ignore:OpenCV")
def test_to_supervision(found):
    supervision = pytest.importorskip("supervision")
    theirs = found.to_supervision()
    assert theirs["class_name"].tolist() == found.labels
    assert theirs.class_id.tolist() == found.prompt_indexes.tolist()
    np.testing.assert_array_equal(theirs.xyxy, found.boxes)
    np.testing.assert_array_equal(theirs.confidence, found.scores)
    np.testing.assert_array_equal(theirs.mask[-1], found.mask(-1))
    pixels = np.array(images.load(SCENES / "scene1.png"))
    assert (supervision.MaskAnnotator().annotate(pixels.copy(), theirs) != pixels).any()
    assert len(found["person"].to_supervision()) == 0
    assert replace(found, rles=None).to_supervision().mask is None


def test_merged_answers_are_those_of_one_request(pipeline):
    phrases = [["circle"], ["person"], ["ring", "square"]]
    merged = Detections.merge(pipeline.segment(SCENE, each, semantic=True) for each in phrases)
    wanted = pipeline.segment(SCENE, [phrase for each in phrases for phrase in each], semantic=True)
    assert merged.prompt_labels == wanted.prompt_labels and len(merged.semantic_rles) == 4
    assert merged.scores.tolist() == sorted(merged.scores, reverse=True)
    np.testing.assert_allclose(merged.best_scores, wanted.best_scores, atol=1e-4)
    for label in wanted.prompt_labels:
        np.testing.assert_allclose(sorted(merged[label].areas), sorted(wanted[label].areas), atol=2)


def test_answers_that_do_not_belong_together_are_not_merged(pipeline):
    found = pipeline.segment(SCENE, "circle")
    for others, message in [
        ([replace(found, width=9)], r"got the sizes \[\(9, "),
        ([replace(found, rles=None)], "only some of the answers have masks"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            Detections.merge([found, *others])
