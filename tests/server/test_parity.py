"""The reference prompts and clicks through a real Triton, in each way that it can run here."""

import pytest
from support import scenes
from support.servers import check_all_cases, metric, serve


def test_torch(server, pipeline):
    counts = [metric(server, f"nv_inference_{name}count") for name in ("", "exec_")]
    assert check_all_cases(server, scenes.FP32) == pipeline.info()
    requests, batches = (metric(server, f"nv_inference_{name}count") for name in ("", "exec_"))
    assert batches - counts[1] < requests - counts[0], "no requests shared a batch"


@pytest.mark.parametrize(("runtime", "split"), [("torch", True), ("onnx", False), ("onnx", True)])
def test_other_runtimes(runtime, split, request):
    if runtime == "torch":
        info = check_all_cases(request.getfixturevalue("split_server"), scenes.FP32)
    else:
        flags = ["--checkpoint=demo", "--device=cpu", f"--runtime={runtime}", *["--split"] * split]
        with serve(*flags) as server:
            info = check_all_cases(server, scenes.FP32)
            assert (metric(server, "nv_inference_count", model="decoder") >= 48) == split
    assert (info.runtime, info.split, info.precision) == (runtime, split, "fp32")
