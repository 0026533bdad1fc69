"""A runtime that the real Triton cannot load."""

import pytest
from support.exports import export_folder
from support.scenes import SCENE
from support.servers import holdable

from sam3_triton import Client

FLAGS = ("--checkpoint=demo", "--device=cpu", "--runtime=onnx", "--no-gate")


@pytest.mark.slow
def test_a_stage_that_will_not_load_steps_down_and_is_not_tried_on_the_next_start(tmp_path):
    cache = tmp_path / "own cache"
    cache.mkdir()
    (cache / "exports").symlink_to(export_folder().parent)
    broken = {"SAM3_CACHE": str(cache), "FAILING_RUNTIME": "onnx"}
    for failed in ("failed: the server did not start", "failed on an earlier start"):
        with holdable(*FLAGS, env=broken) as server, Client(server.grpc) as client:
            assert client.info().runtime == "torch" and len(client.segment(SCENE, "circle"))
            reason = next(x for x in server.log().splitlines() if f"onnx runtime {failed}" in x)
            assert "this stage will not load" in reason and "`sam3 retry`" in server.log()
            assert "STEPPING DOWN to the torch runtime." in server.log().splitlines()
            assert server.log().count("onnx runtime failed") == 1
