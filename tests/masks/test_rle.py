import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco

from sam3_triton import InvalidInput
from sam3_triton.masks import rle

shapes = array_shapes(min_dims=2, max_dims=2, max_side=40)
masks = arrays(bool, shapes)


def by_coco(mask):
    return coco.encode(np.asfortranarray(mask, dtype=np.uint8))


@given(masks)
def test_masks_are_written_and_read_as_pycocotools_does(mask):
    counts = by_coco(mask)["counts"].decode()
    assert rle.encode(mask) == counts
    assert np.array_equal(rle.decode(counts, *mask.shape), mask)
    assert rle.area(counts) == mask.sum()


@given(st.integers(0, 10**7), st.lists(st.integers(1, 10**7), max_size=12))
def test_long_runs_are_compressed_as_pycocotools_does(first, rest):
    runs = [first, *rest]
    size = [1, sum(runs)]
    counts = coco.frPyObjects({"size": size, "counts": runs}, *size)["counts"].decode()
    assert rle.compress(np.array(runs)) == counts
    assert rle.decompress(counts).tolist() == runs
    assert rle.area(counts) == sum(runs[1::2])


@given(st.text() | st.text([chr(code) for code in range(48, 112)]))
def test_any_text_is_a_mask_or_a_clear_error(text):
    try:
        assert rle.decode(text, 4, 5).shape == (4, 5)
    except InvalidInput as error:
        assert "run" in str(error)


@pytest.mark.parametrize("counts", ["", "5 5", "5o", "5O", "5" + "o" * 20 + "0"])
def test_damaged_counts_have_no_area(counts):
    with pytest.raises(InvalidInput, match="not a COCO run-length string"):
        rle.area(counts)
    with pytest.raises(InvalidInput, match="not a COCO run-length string"):
        rle.decompress(counts)
