import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from sam3_triton.masks import rle
from sam3_triton.pipeline.mask_rle import encode_masks


@given(st.integers(1, 150), st.integers(1, 150), st.integers(1, 20), st.integers(0, 99))
def test_equals_upsampling_and_then_encoding(height, width, side, seed):
    logits = torch.randn(3, side, side, generator=torch.Generator().manual_seed(seed))
    logits[1], logits[2] = logits[1].abs(), 0
    full = F.interpolate(logits[None].double(), (height, width), mode="bilinear")[0].numpy()
    for counts, values in zip(encode_masks(logits, height, width), full, strict=True):
        mask = rle.decode(counts, height, width)
        assert counts == rle.encode(mask)
        assert np.abs(values[mask != (values > 0)]).max(initial=0) < 1e-5
    assert not mask.any()


@pytest.mark.gpu
def test_200_masks_of_48_megapixels_need_under_a_gigabyte():
    torch.manual_seed(0)
    logits = torch.randn(200, 288, 288, device="cuda").half()  # noise has the most runs
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    encoded = encode_masks(logits, 6000, 8000)
    extra = torch.cuda.max_memory_allocated() - before
    print(f"extra GPU memory {extra / 1e9:.2f} GB, strings {sum(map(len, encoded)) / 1e9:.2f} GB")
    assert extra < 1e9
    wanted = F.interpolate(logits[None, -1:].float(), (6000, 8000), mode="bilinear")[0, 0] > 0
    assert (rle.decode(encoded[-1], 6000, 8000) != wanted.cpu().numpy()).mean() < 1e-4
