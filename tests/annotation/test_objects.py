import numpy as np
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from support.annotation import POLYGON, filled, truth

from sam3_triton import Detections
from sam3_triton.annotation.objects import outline
from sam3_triton.masks import rle


def outline_of(mask):
    one = np.zeros(1)
    return outline(Detections(*mask.shape[::-1], one, one, one, [""], one, [rle.encode(mask)]), 0)


def test_an_outline_has_few_corners_and_keeps_its_hole():
    for _, mask in truth(1):
        corners = outline_of(mask)
        inside = filled(corners, *mask.shape)
        assert len(corners) < 60 and (inside & mask).sum() / (inside | mask).sum() >= POLYGON


@settings(max_examples=40)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=8)).filter(np.any))
def test_any_speck_is_a_polygon_within_the_picture(mask):
    corners = outline_of(mask)
    assert len(corners) >= 3 and (corners >= 0).all() and (corners <= mask.shape[::-1]).all()
