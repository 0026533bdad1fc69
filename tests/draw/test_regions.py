import numpy as np
import pytest
from scipy.ndimage import binary_dilation

from sam3_triton.draw.regions import grown, painted
from sam3_triton.masks import rle
from sam3_triton.masks.spans import Spans


@pytest.mark.parametrize("share", [0, 0.1, 0.9, 1])
@pytest.mark.parametrize("rect", [(0, 0, 21, 13), (3, 2, 11, 9), (20, 12, 21, 13)])
def test_a_mask_is_painted_as_it_was(share, rect):
    mask = np.random.default_rng(0).random((13, 21)) < share
    part = mask[rect[1] : rect[3], rect[0] : rect[2]]
    assert np.array_equal(painted(Spans.from_rle(rle.encode(mask), 13), rect), part)


def test_spans_that_touch_are_one():
    mask = Spans.from_rle(rle.compress(np.array([1, 1, 0, 2, 1])), 5)
    assert painted(mask, (0, 0, 1, 5)).ravel().tolist() == [False, True, True, True, False]


@pytest.mark.parametrize("beyond", [False, True])
@pytest.mark.parametrize("reach", [0, 1, 2, 5, 60])
def test_growing_is_dilation_by_a_square(reach, beyond):
    mask = np.random.default_rng(0).random((37, 51)) < 0.005
    wanted = binary_dilation(mask, np.ones((3, 3)), reach, border_value=beyond) if reach else mask
    assert np.array_equal(grown(mask, reach, beyond), wanted)
