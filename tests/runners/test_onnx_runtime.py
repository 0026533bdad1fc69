"""The `onnx` runtime, on our exports."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import onnxruntime
import pytest
import torch
from support.exports import export_folder, exported
from support.scenes import CASES, FP16, FP32, ask, assert_matches
from support.tracks import TRUTH, check_clip

from sam3_triton.artifacts.tensors import shape_of
from sam3_triton.contract import (
    DECODER,
    DETECTOR,
    MEMORY_ATTENTION,
    TRACKING,
    VISION,
    axis_ranges,
    stage_specs,
)
from sam3_triton.errors import SetupError
from sam3_triton.local import load
from sam3_triton.runners import onnx, open_runner


@pytest.fixture(scope="module")
def runners():
    return open_runner(exported()), open_runner(replace(exported(), runtime="torch"))


def inputs_at(stage, bound):
    spec = exported().spec
    sizes = {axis: getattr(sizes, bound) for axis, sizes in axis_ranges(spec).items()}
    generator, inputs = torch.Generator().manual_seed(0), {}
    for tensor in stage_specs(spec)[stage].inputs:
        noise = torch.rand(shape_of(tensor, sizes), generator=generator)
        top = {"input_ids": 500, "mask_ranks": spec.queries, "track_kinds": 3}.get(tensor.name, 2)
        inputs[tensor.name] = noise if "float" in tensor.dtype else (noise * top).long()
        inputs[tensor.name] = inputs[tensor.name].to(getattr(torch, tensor.dtype))
    return inputs


@pytest.mark.parametrize("bound", ["min", "max"])
@pytest.mark.parametrize("stage", [*DETECTOR, *TRACKING])
def test_each_stage_equals_pytorch_at_both_ends_of_its_profile(runners, stage, bound):
    inputs = inputs_at(stage, bound)
    got, wanted = (runner.run(stage, inputs) for runner in runners)
    torch.testing.assert_close(got, wanted, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(("precision", "bounds"), [("fp32", FP32), ("fp16", FP16)])
def test_an_export_folder_gives_the_reference_answers(precision, bounds):
    model = load(str(export_folder(precision)), device="cpu", gate=False)
    assert (model.info().runtime, model.info().precision) == ("onnx", precision)
    for case in CASES:
        assert_matches(ask(model, case), case, **bounds)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRUTH)
def test_an_fp16_export_follows_the_clips(name):
    check_clip(load(str(export_folder("fp16")), device="cpu", gate=False), name)


@pytest.mark.parametrize("stage", [VISION, DECODER, MEMORY_ATTENTION])
def test_a_batch_too_large_for_memory_goes_in_slices(runners, stage, monkeypatch):
    inputs = inputs_at(stage, "max")
    wanted = runners[0].run(stage, inputs)
    monkeypatch.setattr(onnx, "ATTENTION_ENTRIES", 3 * 18**4)
    torch.testing.assert_close(runners[0].run(stage, inputs), wanted, atol=2e-3, rtol=1e-3)


def test_any_layout_and_type_from_many_threads(runners):
    images = inputs_at(VISION, "max")["images"]
    wanted = runners[1].run(VISION, {"images": images})["fpn_feat_2"]
    odd = images.double().contiguous(memory_format=torch.channels_last).split(1)
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda x: runners[0].run(VISION, {"images": x})["fpn_feat_2"], odd))
    torch.testing.assert_close(torch.cat(got), wanted, atol=1e-4, rtol=1e-3)


def test_masks_default_to_every_query(runners):
    inputs = inputs_at(DECODER, "opt")
    del inputs["mask_ranks"]
    assert runners[0].run(DECODER, inputs)["pred_masks"].shape[1] == 30


@pytest.mark.parametrize(
    ("starts", "has_code", "cause"),
    [(False, True, "did not start"), (True, False, "no kernel image"), (True, True, "")],
)
def test_a_gpu_is_only_used_once_a_graph_has_run_on_it(monkeypatch, starts, has_code, cause):
    class Session(onnxruntime.InferenceSession):
        """Runs on the CPU, and answers as a build for CUDA does."""

        def __init__(self, path, options, providers, **more):
            super().__init__(path, options, providers[1:], **more)

        def get_providers(self):
            return [onnx.CUDA] * starts + super().get_providers()

        def run(self, *arguments):
            if not has_code:
                raise RuntimeError("no kernel image is available for execution on the device")
            return super().run(*arguments)

    deployment = exported()
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnx, "current_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(onnx, "gpu_obstacle", onnx.gpu_obstacle.__wrapped__)
    if cause:
        with pytest.raises(SetupError, match=f"{cause}.*--runtime torch"):
            onnx.OnnxRunner(deployment, [VISION])
    else:
        assert onnx.OnnxRunner(deployment, [VISION]).device.type == "cuda"
