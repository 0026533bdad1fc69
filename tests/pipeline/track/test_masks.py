import shutil

import numpy as np
import pytest
import torch
from scipy import ndimage

from sam3_triton.pipeline.track import masks
from sam3_triton.request import BY_HAND


def cleaned_by_scipy(inside, largest):
    def small(marked, most):
        pieces, _ = ndimage.label(marked, np.ones((3, 3)))
        return marked & (np.bincount(pieces.ravel())[pieces] <= most)

    filled = inside | small(~inside, largest)
    return filled & ~small(filled, min(largest, filled.sum() // 2))


@pytest.mark.parametrize("largest", [1, 5, 16])
def test_holes_and_specks_are_those_that_scipy_finds(largest):
    shares = np.linspace(0.02, 0.98, 25)[:, None, None]
    inside = np.random.default_rng(largest).random((25, 40, 40)) < shares
    inside[0], inside[1] = False, np.eye(40, dtype=bool)
    inside[0, 3, 2 : 2 + largest] = inside[0, 9, 2 : 3 + largest] = True  # the longest pieces
    got = masks.cleaned(torch.from_numpy(inside) * 2.0 - 1, largest) > 0
    assert (got.numpy() != inside).any()
    for ours, mask in zip(got.numpy(), inside, strict=True):
        np.testing.assert_array_equal(ours, cleaned_by_scipy(mask, largest))


@pytest.mark.parametrize("largest", [1, 16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kernel_finds_the_same_pieces(device, largest, monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings")
    from support.cuda_on_cpu import CpuProgram

    from sam3_triton.kernels import pieces

    if device == "cpu":
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        program = CpuProgram(pieces.program(largest), tmp_path)
        monkeypatch.setattr(pieces, "program", lambda _: program)
    shares = np.linspace(0, 1, 12)[:, None, None]
    marked = torch.from_numpy(np.random.default_rng(0).random((12, 40, 40)) < shares)
    marked[0, 3, :largest] = marked[0, 9, -largest - 1 :] = marked[0, -largest:, 20] = True
    wanted = masks._piece_sizes(marked, largest).clamp(max=largest + 1)
    assert torch.equal(pieces.piece_sizes(marked.to(device), largest).cpu(), wanted)


def test_only_tracks_of_one_prompt_compete_for_a_pixel():
    logits = torch.ones(5, 2, 2)
    apart = masks.kept_apart(logits, [0, 0, 1, BY_HAND, BY_HAND], [0.2, 0.9, 0.1, 0.5, 0.6])
    assert (apart > 0).all(2).all(1).tolist() == [False, True, True, True, True]


def test_a_mask_that_loses_most_of_its_pixels_is_remembered_as_empty():
    logits = torch.full((3, 1, 10), -1.0)
    logits[0, 0, :8], logits[1, 0, :9], logits[2, 0, 6:] = 5, 1, 2
    kept = masks.without_crowded_out(logits, [0, 0, 0])
    assert (kept > 0).sum((1, 2)).tolist() == [8, 0, 4]
