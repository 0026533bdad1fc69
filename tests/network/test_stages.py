"""Each stage against transformers' `Sam3Model`."""

import pytest
import torch
from support.reference_model import (
    load_reference,
    reference_stages,
    sample_inputs,
    save_other_checkpoint,
    stage_errors,
)

from sam3_triton.deployment import ModelOptions
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.provision.materials import materialise
from sam3_triton.runners import open_runner

TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    save_other_checkpoint(folder)
    return str(folder)


def assert_stages_match(name, size, device, precisions):
    checkpoint = Checkpoint.open(name, size)
    calls = reference_stages(
        load_reference(checkpoint, device), sample_inputs(checkpoint.spec, device)
    )
    for precision in precisions:
        options = ModelOptions(name, "torch", size, precision, device, max_batch=2)
        runner = open_runner(materialise(options))
        for stage, (inputs, wanted) in calls.items():
            errors = stage_errors(runner.run(stage, inputs), wanted)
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
