"""The full-size click decoder against transformers, with SAM 2.1's weights on photographs."""

from dataclasses import replace

import onnxruntime
import pytest
import torch
from PIL import Image
from support import sam2
from support.scenes import shared

from sam3_triton import Box, Point, kernels
from sam3_triton.contract import CLICK_DECODER, ModelSpec, axis_ranges, stage_specs
from sam3_triton.export import tracing
from sam3_triton.network import ops
from sam3_triton.network.clicks import ClickDecoder
from sam3_triton.network.config import Config
from sam3_triton.network.weights import DTYPES, Weights, safetensors_source
from sam3_triton.pipeline.select import point_tensors
from sam3_triton.verify.click_reference import TrackerRunner
from sam3_triton.verify.distances import output_errors
from sam3_triton.verify.expected import model_input
from sam3_triton.verify.report import BOUNDS

pytestmark = pytest.mark.slow

SPEC = ModelSpec(image_size=1024, grid=64)
PHOTOGRAPHS = {
    "coffee.jpg": [
        (Point(290, 140),),
        (Box(170, 15, 245, 290), Point(360, 280, positive=False), Point(290, 230)),
    ],
    "astronaut.jpg": [(Point(225, 120), Point(190, 330)), (Box(275, 345, 230, 165),)],
}


@pytest.fixture(scope="module")
def folder():
    shared("images", "photos")
    return sam2.download()


@pytest.fixture(scope="module")
def calls(folder):
    """The inputs of all of a photograph's objects, and transformers' outputs for each alone."""
    from transformers import Sam2Model

    model, found = Sam2Model.from_pretrained(folder).eval(), []
    for name, objects in PHOTOGRAPHS.items():
        image = Image.open(shared("images", "photos", name)).convert("RGB")
        mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
            ..., None, None
        ]
        levels = model.get_image_embeddings(
            ((model_input(image, 1024) + 1) / 2 - mean)[None] / deviation
        )
        levels[-1] = levels[-1] - model.no_memory_embedding.detach().view(1, -1, 1, 1)
        features = {f"click_feat_{n}": level.contiguous() for n, level in enumerate(levels)}
        rows = [
            TrackerRunner(model).run(CLICK_DECODER, features | point_tensors([x], *image.size))
            for x in objects
        ]
        wanted = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        assert wanted["click_scores"].amax(1).min() > 0.7, "these are to be real objects"
        found.append((features | point_tensors(objects, *image.size), wanted))
    return found


def decoder(folder, precision, device="cpu"):
    source, config = (
        safetensors_source([folder / "model.safetensors"]),
        Config.parse({"model_type": "sam3"}),
    )
    weights = Weights(
        lambda name, shape: source(name.removeprefix("tracker_model."), shape),
        torch.device(device),
        DTYPES[precision],
    )
    backbone = replace(config.backbone, image_size=1024, patch_size=16)
    return ClickDecoder(replace(config, backbone=backbone), weights).eval()


def assert_within_bounds(run, calls, precision):
    bounds = BOUNDS[precision]
    for inputs, wanted in calls:
        got = dict(zip(wanted, (x.float().cpu() for x in run(inputs)), strict=True))
        errors = output_errors(got, wanted)
        ours, theirs = got["click_masks"] > 0, wanted["click_masks"] > 0
        iou = ((ours & theirs).sum((2, 3)) / (ours | theirs).sum((2, 3))).min()
        gap = (got["click_scores"] - wanted["click_scores"]).abs().max()
        print(precision, f"error {max(errors.values()):.1e}, IoU {iou:.4f}, score {gap:.1e}")
        assert max(errors.values()) <= bounds.error and iou >= bounds.iou and gap <= bounds.score


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@torch.no_grad()
def test_real_weights_in_pytorch(folder, calls, precision, device):
    module = decoder(folder, precision, device)
    replacements = {}
    if device == "cuda":
        from sam3_triton.kernels.stand_ins import for_generation

        replacements = for_generation(kernels.generation(torch.device(device)))
    with ops.replaced(replacements):
        assert_within_bounds(
            lambda x: module(*(y.to(device) for y in x.values())), calls, precision
        )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@torch.no_grad()
def test_real_weights_as_onnx(folder, calls, precision):
    import onnx_ir

    stage = stage_specs(SPEC, precision)[CLICK_DECODER]
    module = tracing.Typed(decoder(folder, precision), stage).eval()
    graph = tracing._trace(module, stage, axis_ranges(SPEC), tracing.OPSETS[precision], "cpu")
    session = onnxruntime.InferenceSession(onnx_ir.to_proto(graph).SerializeToString())

    def run(inputs):
        arrays = {x.name: inputs[x.name].numpy().astype(x.dtype) for x in stage.inputs}
        return map(torch.from_numpy, session.run(None, arrays))

    assert_within_bounds(run, calls, precision)
