import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from sam3_triton import InvalidInput
from sam3_triton.limits import Limits
from sam3_triton.masks import brush

WIDTHS = (3, 4, 8, 16)  # of lengths, as the editor writes them


def packed(total, runs, word=8):
    """A run is a list of values, or a value and its count."""
    bits = f"{total:032b}{word - 1:05b}" + "".join(f"{width - 1:04b}" for width in WIDTHS)
    for run in runs:
        repeated = isinstance(run, tuple)
        values, length = ([run[0]], run[1]) if repeated else (run, len(run))
        choice = next(n for n, width in enumerate(WIDTHS) if length <= 2**width)
        bits += f"{repeated:b}{choice:02b}{length - 1:0{WIDTHS[choice]}b}"
        bits += "".join(f"{value:0{word}b}" for value in values)
    return np.packbits([int(bit) for bit in bits]).tolist()


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=30)))
def test_a_mask_comes_back(mask):
    assert np.array_equal(brush.decode(brush.encode(mask), *mask.shape), mask)


def test_runs_longer_than_a_length_can_say_come_back():
    mask = np.zeros((300, 400), bool)
    mask[100:250] = True
    assert np.array_equal(brush.decode(brush.encode(mask), 300, 400), mask)


def test_runs_of_both_kinds_may_start_anywhere_in_a_pixel():
    runs = [[9, 9], (255, 7), [1, 2, 0, 7, 7, 7, 255, 3], (0, 19), (200, 3), [200]]
    assert brush.decode(packed(40, runs), 2, 5).tolist() == [[1, 1, 0, 1, 0], [0, 0, 0, 0, 1]]


@pytest.mark.parametrize("full", [255, 100])
def test_a_soft_edge_is_cut_at_half_its_opacity(full):
    runs = [(round(share * full), 4) for share in (0, 0.1, 0.45, 0.55, 1)]
    assert brush.decode(packed(20, runs), 1, 5).tolist() == [[0, 0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("rle", "side", "cause"),
    [
        (packed(4 * 30_000**2, [(255, 2**16)] * 99), 30_000, "1 to 120,000,000 pixels"),
        (packed(4 * 30_000**2, [(255, 2**16)] * 99), 10, "900,000,000 pixels, not 10 x 10"),
        (packed(4 * 10_000**2, [(255, 2**16)] * 999), 10_000, "end too early"),
        (packed(4, [(1, 4)], word=16), 1, "16 bits"),
        (packed(4, [(1, 4)]), -1, "-1 x -1"),
        ([], 10, "end too early"),
        (10**10, 10, "not a list"),
        ("0,0,1", 10, "not a list"),
        ([0, 256], 10, "not a list"),
        ([0, 1.5], 10, "not a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bombs_and_damage_are_refused_before_anything_is_painted(rle, side, cause):
    tracemalloc.start()
    with pytest.raises(InvalidInput, match=cause):
        brush.decode(rle, side, side)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


@given(st.binary(max_size=40))
def test_any_runs_are_a_mask_or_a_clear_error(tail):
    try:
        assert brush.decode(packed(24, []) + list(tail), 2, 3).shape == (2, 3)
    except InvalidInput as error:
        assert "brush mask" in str(error)


def test_the_limit_is_that_of_images():
    assert Limits.max_pixels == brush.MAX_PIXELS
