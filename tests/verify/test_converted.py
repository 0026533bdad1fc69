"""Converted checkpoints through the gate, an export and a server."""

import pytest
import torch
from support.checkpoints import CLICK, beside_demo, demo_as_metas
from support.commands import sam3
from support.scenes import SCENE
from support.servers import serve

from sam3_triton import Client
from sam3_triton.errors import Unsupported
from sam3_triton.local import load


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    """SAM 3.1, whose click scores pass 1 here, and without a mask head."""
    metas = {name: x for name, x in demo_as_metas("3.1").items() if "segmentation_head" not in name}
    metas["tracker.model.interactive_sam_mask_decoder.iou_prediction_head.layers.2.bias"] += 1
    return beside_demo(tmp_path_factory.mktemp("unusual"), metas)


def test_a_conversion_is_checked_even_in_fp32(quick, unusual):
    assert load(str(unusual), device="cpu").info().verdict == "passed"
    assert len(quick) == 1


@pytest.mark.slow
def test_it_is_served_and_exported(unusual, tmp_path, pipeline):
    flags = (f"--checkpoint={unusual}", "--device=cpu")
    assert sam3("export", *flags, "--precision=fp16", f"--output-dir={tmp_path}").code == 0
    wanted = pipeline.segment(SCENE, "circle")
    for checkpoint in (unusual, tmp_path):
        with serve(f"--checkpoint={checkpoint}", "--device=cpu") as up, Client(up.grpc) as client:
            info = client.info()
            assert (info.checkpoint, info.verdict) == ("checkpoint.pt", "passed")
            assert (info.tasks, info.masks) == (("detect", "select"), False)
            found = client.segment(SCENE, "circle", masks=False)
            torch.testing.assert_close(found.scores, wanted.scores, atol=0.04, rtol=0)
            assert client.select(SCENE, CLICK).areas[0] > 0
            with pytest.raises(Unsupported, match="no mask head"):
                client.segment(SCENE, "circle")
