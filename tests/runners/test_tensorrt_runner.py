"""The `tensorrt` runtime. Where no plan can run, PyTorch stands behind TensorRT's interface."""

import ctypes
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import MagicMock, create_autospec

import pytest
import torch
from support import tracks
from support.clicks import check_all_clicks
from support.exports import built, exported
from support.scenes import CASES, FP16, ask, assert_matches

from sam3_triton.artifacts.tensors import output_shapes
from sam3_triton.artifacts.toolkit import find_toolkit
from sam3_triton.contract import STAGES, TEXT, ModelSpec, axis_ranges, stage_specs
from sam3_triton.errors import ServerError, SetupError
from sam3_triton.local import load
from sam3_triton.pipeline import Pipeline
from sam3_triton.runners import open_runner, tensorrt

trt = pytest.importorskip("tensorrt_rtx_bindings")


def context_for(stage, runner):
    """Has only the methods of the real class, and sees only shapes and addresses."""
    context, shapes, addresses = create_autospec(trt.IExecutionContext, instance=True), {}, {}

    def view(tensor, shape):
        dtype = getattr(torch, tensor.dtype)
        memory = ctypes.c_char * (torch.Size(shape).numel() * dtype.itemsize)
        return torch.frombuffer(memory.from_address(addresses[tensor.name]), dtype=dtype).view(
            shape
        )

    def execute(stream):
        results = runner.run(
            stage.name,
            {x.name: view(x, shapes[x.name]) for x in stage.inputs},
            stage.all_output_names,
        )
        for tensor in stage.outputs:
            view(tensor, results[tensor.name].shape).copy_(results[tensor.name])
        return True

    context.set_input_shape.side_effect = lambda name, shape: not shapes.update({name: shape})
    context.set_tensor_address.side_effect = lambda name, at: not addresses.update({name: at})
    context.get_tensor_shape.side_effect = lambda name: trt.Dims(
        output_shapes(stage, axis_ranges(ModelSpec()), shapes)[name]
    )
    context.execute_async_v3.side_effect = execute
    return context


@pytest.fixture
def on_cpu(monkeypatch):
    deployment = replace(built("fp16"), device="cpu")
    monkeypatch.setattr(torch.cuda, "Stream", MagicMock())
    monkeypatch.setattr(torch.cuda, "current_stream", MagicMock())
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    behind, engines = open_runner(replace(exported(), runtime="torch")), []
    for stage in stage_specs(deployment.spec, "fp16").values():
        engines.append(create_autospec(trt.ICudaEngine, instance=True))
        engines[-1].create_execution_context.return_value = context_for(stage, behind)
    runtime = create_autospec(trt.Runtime, instance=True)
    runtime.deserialize_cuda_engine.side_effect = engines
    bindings = MagicMock(Runtime=lambda _: runtime), MagicMock(errors=[])
    monkeypatch.setattr(tensorrt, "load_bindings", lambda *_: bindings)
    return deployment, runtime, dict(zip(STAGES, engines, strict=True))


def test_buffers_reach_the_plans_and_come_back(on_cpu):
    model = Pipeline(open_runner(on_cpu[0]), on_cpu[0])
    for case in CASES[:8]:
        assert_matches(ask(model, case), case, **FP16)
    check_all_clicks(model, threads=1)
    with model.track() as stream:
        first, *_, last = stream.steps(tracks.few_steps())
    tracks.assert_same_objects(first, last, "drift", (0, 6))


def test_a_plan_with_other_shapes_is_not_run(on_cpu):
    runner, context = open_runner(on_cpu[0]), on_cpu[2][TEXT].create_execution_context()
    context.get_tensor_shape.side_effect = lambda _: trt.Dims([1, 77, 64])
    tokens = torch.ones(1, 32)
    with pytest.raises(ServerError, match="could not run text-encoder"):
        runner.run(TEXT, {"input_ids": tokens, "attention_mask": tokens})
    context.execute_async_v3.assert_not_called()


def test_a_plan_that_does_not_load_is_named(on_cpu):
    on_cpu[1].deserialize_cuda_engine.side_effect = [None]
    with pytest.raises(SetupError, match=r"cannot load .*vision-encoder/1/model\.plan"):
        open_runner(on_cpu[0])


@pytest.mark.gpu
def test_real_plans_give_the_reference_answers():
    if find_toolkit().rtx and "RTX" not in torch.cuda.get_device_name():
        pytest.skip("TensorRT-RTX does not run on this GPU")
    model = load("demo", runtime="tensorrt", gate=False)
    for case in CASES:
        assert_matches(ask(model, case), case, **FP16)
    check_all_clicks(model)
    tracks.check_clip(model, "meet")
