from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageDraw
from pycocotools import mask as coco
from support.labels import TRUTH, mask_iou, read

from sam3_triton.masks import polygons, rle


def outlines(mask):
    return polygons.from_rle(rle.encode(mask), *mask.shape)


def filled(shapes, height, width):
    rles = coco.frPyObjects([shape.ravel().tolist() for shape in shapes], height, width)
    return coco.decode(coco.merge(rles)).astype(bool)


def drawn(shape, height, width):
    picture = Image.new("1", (width, height))
    ImageDraw.Draw(picture).polygon(shape.astype(int).ravel().tolist(), fill=1, outline=1)
    return np.asarray(picture)


@given(arrays(bool, st.tuples(st.integers(1, 12), st.integers(1, 12))), st.integers(0, 160))
def test_polygons_cover_exactly_the_centres_of_a_masks_pixels(mask, strip):
    from matplotlib.path import Path

    centres = np.argwhere(np.ones_like(mask))[:, ::-1] + (0.501, 0.5)  # just off any slit
    covered = np.zeros(mask.size, int)
    with patch.object(polygons, "_TRACED_AT_ONCE", strip):
        shapes = outlines(mask)
    assert len(shapes) == len(outlines(mask))
    for shape in shapes:
        assert len(shape) >= 3
        assert (shape > 0).all() and (shape < mask.shape[::-1]).all()
        covered += Path(shape).contains_points(centres)
    np.testing.assert_array_equal(covered.reshape(mask.shape), mask)


def test_every_true_mask_survives_pycocotools():
    for annotation in read(TRUTH)["annotations"]:
        counts, size = annotation["segmentation"]["counts"], annotation["segmentation"]["size"]
        (shape,) = polygons.from_rle(counts, *size)
        assert mask_iou(filled([shape], *size), rle.decode(counts, *size)) >= 0.99


@pytest.mark.parametrize("adjust", [lambda shape: shape, polygons.for_rounding])
@pytest.mark.parametrize("box", [np.s_[:, :], np.s_[3:4, 4:5], np.s_[2:7, 1:2], np.s_[1:6, 2:9]])
def test_rectangles_are_exact(box, adjust):
    mask = np.zeros((8, 10), bool)
    mask[box] = True
    np.testing.assert_array_equal(filled(map(adjust, outlines(mask)), 8, 10), mask)


def test_pieces_become_one_polygon_without_far_specks():
    mask = np.zeros((100, 200), bool)
    mask[10:60, 10:60] = mask[20:70, 70:100] = True
    mask[20:50, 20:50] = False
    mask[30:40, 30:40] = True  # an island in the hole
    mask[95, 195] = True
    assert len(outlines(mask)) == 4
    result = drawn(polygons.single_from_rle(rle.encode(mask), 100, 200), 100, 200)
    assert mask_iou(result, mask) >= 0.99
    assert result[35, 35] and result[40, 80] and not result[95, 195]


def test_a_long_chain_of_holes():
    mask = np.ones((4001, 3), bool)
    mask[1::2, 1] = False
    (shape,) = outlines(mask)
    np.testing.assert_array_equal(drawn(shape, 4001, 3), mask)


def test_an_empty_mask_has_no_polygon():
    counts = rle.encode(np.zeros((4, 5), bool))
    assert polygons.from_rle(counts, 4, 5) == []
    assert polygons.single_from_rle(counts, 4, 5).shape == (0, 2)
