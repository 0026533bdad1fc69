import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from sam3_triton.masks import rle
from sam3_triton.masks.spans import Spans

masks = arrays(bool, (5, 6))


def spans(mask):
    return Spans.from_rle(rle.encode(mask), len(mask))


@given(masks, masks)
def test_spans_agree_with_pixels(a, b):
    assert spans(a).to_rle(5, 6) == rle.encode(a)
    assert Spans.union([spans(a), spans(b)]).to_rle(5, 6) == rle.encode(a | b)
    assert spans(a).overlap(spans(b)) == (a & b).sum()
    assert (spans(a).painted((1, 2, 4, 5)) == a[2:5, 1:4]).all()
    assert spans(a).moved(2, 1).to_rle(7, 8) == rle.encode(np.pad(a, ((1, 1), (2, 0))))
    y, x = a.nonzero()
    assert spans(a).bounds == ((x.min(), y.min(), x.max() + 1, y.max() + 1) if a.any() else None)


@given(masks, st.integers(1, 3))
def test_enlarging_repeats_each_pixel(mask, factor):
    wanted = mask.repeat(factor, 0).repeat(factor, 1)
    assert (spans(mask).enlarged(factor).painted((0, 0, 6 * factor, 5 * factor)) == wanted).all()


@given(st.lists(st.integers(0, 25), min_size=1, max_size=12), st.integers(1, 7))
def test_runs_are_cut_at_each_column(runs, height):
    runs[-1] += -sum(runs) % height
    edges = np.cumsum(runs).tolist()
    wanted = [
        (x, max(start - x * height, 0), min(end - x * height, height))
        for start, end in zip(edges[::2], edges[1::2], strict=False)
        if end > start
        for x in range(start // height, (end - 1) // height + 1)
    ]
    spans = Spans.from_rle(rle.compress(np.array(runs)), height)
    assert list(zip(spans.x, spans.top, spans.bottom, strict=True)) == wanted
