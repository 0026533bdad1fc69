"""Each stage against transformers' `Sam3Model` and `Sam3TrackerModel`."""

import pytest
import torch
from support.reference_model import (
    load_reference,
    reference_stages,
    sample_inputs,
    save_other_checkpoint,
    stage_errors,
)

from sam3_triton import Box, Point
from sam3_triton.contract import BACKBONE_FEATURES, CLICK_DECODER, CLICK_NECK, VISION
from sam3_triton.deployment import ModelOptions
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.pipeline.select import point_tensors
from sam3_triton.provision.materials import materialise
from sam3_triton.runners import open_runner
from sam3_triton.verify.click_reference import TrackerRunner, load_tracker

TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    save_other_checkpoint(folder)
    return str(folder)


def add_clicks(calls, reference):
    """Three objects, with 1, 3 and 2 points."""
    tokens = reference.run(VISION, calls[VISION].inputs)[BACKBONE_FEATURES]
    calls[VISION].outputs[BACKBONE_FEATURES] = tokens
    first = {BACKBONE_FEATURES: tokens[:1]}
    calls[CLICK_NECK] = (first, features := reference.run(CLICK_NECK, first))
    on, off = Point(31, 77), Point(99, 0, positive=False)
    objects = [(on,), (Box(5, 10, 60, 90), off), (off, on)]
    rows = [reference.run(CLICK_DECODER, features | point_tensors([x], 100, 100)) for x in objects]
    wanted = {
        name: torch.cat([row[name] for row in rows]) for name in ("click_masks", "click_scores")
    }
    calls[CLICK_DECODER] = (features | point_tensors(objects, 100, 100), wanted)


def assert_stages_match(name, size, device, precisions):
    checkpoint = Checkpoint.open(name, size)
    model = load_reference(checkpoint, device)
    calls = reference_stages(model, sample_inputs(checkpoint.spec, device))
    add_clicks(calls, TrackerRunner(load_tracker(checkpoint.folder, model)))
    del model
    for precision in precisions:
        options = ModelOptions(name, "torch", size, precision, device, max_batch=2)
        runner = open_runner(materialise(options))
        for stage, (inputs, wanted) in calls.items():
            got = runner.run(stage, inputs, list(wanted))
            errors = stage_errors({name: got[name] for name in wanted}, wanted)
            print(precision, stage, {output: f"{error:.1e}" for output, error in errors.items()})
            assert all(error < TOLERANCES[precision] for error in errors.values()), (stage, errors)


@pytest.mark.parametrize("size", [None, 196], ids=["whole windows", "padded windows"])
def test_a_sharded_hub_checkpoint_with_other_sizes(other, size):
    assert_stages_match(other, size, "cpu", ["fp32"])


def test_the_demo_checkpoint_at_another_size():
    assert_stages_match("demo", 154, "cpu", ["fp32"])


@pytest.mark.gpu
def test_the_kernels_at_sizes_that_are_no_powers_of_two(other):
    assert_stages_match(other, 196, "cuda", ["fp16"])


@pytest.mark.gpu
def test_full_size_with_random_weights():
    assert_stages_match("random", None, "cuda", ["fp32", "fp16"])
    torch.cuda.empty_cache()
