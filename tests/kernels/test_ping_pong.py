"""The matrix kernel in CUDA C++ against its plain twin. Only Hopper can run it."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("cuda.bindings")

from sam3_triton.kernels import ping_pong
from sam3_triton.network import ops


@pytest.fixture
def noise():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device="cuda").half()


@pytest.mark.parametrize(("activation", "tokens"), [("gelu", 0), ("relu", 0), (None, 576)])
def test_it_compiles(activation, tokens):
    assert b"ping_pong" in ping_pong.program(3072, 1024, activation, tokens).compile(90)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["gelu", "relu"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (150, 208, 392), (2 * 5184 + 1, 1024, 4736)])
def test_activations(noise, shape, activation):
    rows, inputs, outputs = shape
    x, weight, bias = noise(rows, inputs), noise(outputs, inputs) / inputs**0.5, noise(outputs)
    x[rows // 2, 0] = torch.nan  # must stay in its row, and not be lost
    wanted = getattr(F, activation)(F.linear(x.double(), weight.double(), bias.double()))
    got = ping_pong.matmul(x, weight, bias, activation).double()
    torch.testing.assert_close(got, wanted, rtol=2**-11, atol=2e-5, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "width", "pairs"), [(50, 64, 8), (576, 1024, 32)])
def test_rotation(noise, tokens, width, pairs):
    x, weight, bias = noise(9, tokens, width), noise(3 * width, width) / 32, noise(3 * width)
    angles = noise(tokens, pairs).float()
    rotation = (angles.cos(), angles.sin())
    assert ping_pong.suits(weight, rotation)
    product = F.linear(x.double(), weight.double(), bias.double())
    wanted = torch.cat(ops.project_rotated(product, lambda x: x.chunk(3, -1), *rotation), -1)
    got = ping_pong.matmul(x, weight, bias, rotation=rotation).double()
    torch.testing.assert_close(got, wanted, rtol=2**-11, atol=2e-5)


@pytest.mark.parametrize(("width", "pairs"), [(96, 16), (320, 10), (128, 64)])
def test_heads_that_straddle_an_outbox_are_declined(width, pairs):
    angles = torch.zeros(9, pairs)
    assert not ping_pong.suits(torch.zeros(3 * width, width).half(), (angles, angles))
