"""Which GPUs are used, on machines with odd ones."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from support.drivers import fake_driver

from sam3_triton.deployment import ModelOptions
from sam3_triton.host import gpus
from sam3_triton.host.gpus import Gpu
from sam3_triton.provision.materials import materialise
from sam3_triton.server.serve import serving_gpus

PASCAL = Gpu("GTX 1080", (6, 1), 8 * 10**9)
DISPLAY = Gpu("T400", (7, 5), 2 * 10**9)
T4, L4 = Gpu("T4", (7, 5), 16 * 10**9), Gpu("L4", (8, 9), 24 * 10**9)
# What we choose, and then what PyTorch would be shown in the same process.
CLAIM = """
import ctypes
from sam3_triton.host import gpus
print(*[gpu.name for gpu in gpus.usable_gpus()])
print(*[card[0] for card in gpus._describe(ctypes.CDLL("libcuda.so.1"))[1]])
"""


def run(environment, *arguments):
    shown = {name: x for name, x in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=shown | environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("cards", "visible", "used", "named"),
    [
        ([PASCAL, L4, DISPLAY, T4], {}, "L4 T4", ["GTX 1080 (compute 6.1) is older", "only 2 GB"]),
        ([L4, T4, PASCAL], {"CUDA_VISIBLE_DEVICES": "2,1"}, "T4", ["GTX 1080"]),
        ([DISPLAY], {}, "T400", []),
    ],
)
def test_the_gpus_that_can_work_are_used_and_the_others_named(
    tmp_path, cards, visible, used, named
):
    done = run(fake_driver(tmp_path, *cards) | visible, "-c", CLAIM)
    assert done.stdout.splitlines() == [used, used]
    lines = done.stderr.splitlines()
    assert all(words in line for words, line in zip(named, lines, strict=True))


def test_a_gpu_that_is_too_old_is_refused_before_the_download(tmp_path):
    environment = fake_driver(tmp_path, PASCAL) | {"HF_HUB_OFFLINE": "1"}
    options = ("--device=cuda", f"--output-dir={tmp_path / 'out'}")
    done = run(environment, "-m", "sam3_triton", "export", *options)
    assert done.returncode == 1
    assert "the GTX 1080 (compute 6.1) is older than Turing" in done.stderr


def test_plans_are_served_only_on_their_type_of_gpu():
    model = replace(materialise(ModelOptions("demo", device="cpu")), device="cuda")
    assert serving_gpus(model, [L4, T4, L4]) == [0, 1, 2]
    assert serving_gpus(replace(model, runtime="tensorrt"), [L4, T4, L4]) == [0, 2]


@pytest.mark.gpu
def test_free_memory_follows_the_gpu():
    import torch

    torch.zeros(1, device="cuda")
    torch.cuda.empty_cache()
    before, taken = gpus.free_memory(), torch.empty(2**31, dtype=torch.uint8, device="cuda")
    assert before - gpus.free_memory() == pytest.approx(taken.nbytes, rel=0.1)
