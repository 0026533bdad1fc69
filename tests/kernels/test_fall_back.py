"""What runs where a compiler is absent or broken, and on GPUs before Hopper."""

import os
import subprocess
import sys
import sysconfig

import pytest
import torch
from support.scenes import CASES, FP16, ask, assert_matches

pytest.importorskip("triton")

from sam3_triton import kernels
from sam3_triton.host import compiler
from sam3_triton.kernels import attention, boxes, pixels, small_linear, stand_ins, trial
from sam3_triton.local import load
from sam3_triton.network import ops


@pytest.fixture
def said(monkeypatch):
    lines = []
    for module in ("sam3_triton.kernels", "sam3_triton.runners.tuned"):
        monkeypatch.setattr(f"{module}.log.warning", lambda text, *x: lines.append(text % x))
    return lines


def test_a_missing_c_compiler_is_named(monkeypatch, said):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert not kernels.available.__wrapped__()
    assert "plain PyTorch, which is slower: there is no C compiler (no-such-compiler)" in said[0]


def test_a_python_without_its_headers_is_named(monkeypatch, said, tmp_path):
    if compiler.compiler_fault():
        pytest.skip("no working C compiler")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert not kernels.available.__wrapped__()
    assert "cannot compile Python.h" in said[0] and "python3-dev" in said[0]


def test_a_gpu_that_the_assembler_lacks_is_named(monkeypatch, said):
    """The real ptxas is asked for a GPU that it does not know, as on a Jetson Thor."""
    import triton
    from triton.backends.compiler import GPUTarget

    source = triton.compiler.ASTSource(trial._count, {"out": "*i32"})
    monkeypatch.setattr(kernels, "compiler_fault", lambda: "")
    monkeypatch.setattr(
        trial, "launch", lambda: triton.compile(source, target=GPUTarget("cuda", 110, 32))
    )
    assert not kernels.available.__wrapped__()
    assert "a trial kernel failed (PTXASError" in said[0]


def test_turing_leaves_products_to_cublas_and_attention_to_pytorch():
    ours = {stand_ins.linear, attention.attention, boxes.edge_bias}
    assert ours <= set(stand_ins.for_generation(8).values())
    assert not ours & set(stand_ins.for_generation(7).values())
    x, weight, bias = torch.randn(3, 5, 8), torch.randn(4, 8), torch.randn(4)
    for activation in (None, "relu", "gelu", "quick_gelu"):
        with ops.replaced(stand_ins.for_generation(7)):
            got = ops.linear(x, weight, bias, activation)
        torch.testing.assert_close(got, ops.linear(x, weight, bias, activation))


def assert_right_answers():
    model = load("demo", device="cuda", gate=False, max_batch=1)
    for case in CASES[:16]:
        assert_matches(ask(model, case), case, **FP16)


@pytest.mark.gpu
def test_a_turing_gpu_launches_no_matrix_kernel(monkeypatch, said):
    monkeypatch.setenv("SAM3_KERNELS", "turing")
    for module, name in [
        (small_linear, "_linear"),
        (attention, "_attend"),
        (boxes, "_edge_bias"),
        (pixels, "_paint"),
    ]:
        monkeypatch.setattr(module, name, None)
    assert_right_answers()
    assert said == []


@pytest.mark.gpu
def test_one_kernel_that_fails_leaves_plain_pytorch(monkeypatch, said):
    monkeypatch.setattr(boxes, "_edge_bias", None)
    assert_right_answers()
    assert "plain PyTorch, which is slower: a kernel failed (TypeError" in said[0]


@pytest.mark.gpu
def test_a_compiler_that_fails_only_when_it_links_leaves_plain_pytorch(tmp_path):
    (cc := tmp_path / "cc").write_text('#!/bin/sh\n[ "$1" = -fsyntax-only ]\n')
    cc.chmod(0o755)
    script = "from sam3_triton import demo, local\n"
    script += "print(len(local.load('demo', gate=False).segment(demo.SAMPLE, 'circle')))"
    environment = os.environ | {"CC": str(cc), "TRITON_CACHE_DIR": str(tmp_path / "kernels")}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert "a trial kernel failed (CalledProcessError" in done.stderr
    assert int(done.stdout) > 0
