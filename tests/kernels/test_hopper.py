"""The kernels that only Hopper can run, against their plain twins."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("cuda.bindings")

from sam3_triton.kernels import flash, ping_pong, residual, stand_ins
from sam3_triton.network import ops, vision
from sam3_triton.network.config import BackboneConfig
from sam3_triton.network.layers import Linear
from sam3_triton.network.weights import Weights


@pytest.fixture
def noise():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device="cuda").half()


@pytest.mark.parametrize(
    "program",
    [
        ping_pong.program(3072, 1024, "relu", 0),
        ping_pong.program(4736, 1024, "gelu", 0, moments=4),
        ping_pong.program(3072, 1024, None, 576, moments=4),
        residual.program(1024, 4736),
        flash.program(5184, 8, (32, 32), 0, 1, bf16=True),
        flash.program(5184, 1, (256, 64), 10, 2, bf16=False),
    ],
    ids=lambda program: program.path.stem,
)
def test_it_compiles(program):
    assert program.path.stem.encode() in program.compile(90)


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


@pytest.mark.gpu
def test_gelu_holds_for_any_size_of_input(noise):
    x = torch.logspace(-3, 4.8, 64 * 128, device="cuda").half().view(-1, 64)
    x, identity = torch.cat([x, -x]), torch.eye(64, device="cuda").half()
    got = ping_pong.matmul(x, identity, noise(64) * 0, "gelu").double()
    torch.testing.assert_close(got, F.gelu(x.double()), rtol=2**-11, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("scores", ["even", "peaked", "rising", "falling"])
@pytest.mark.parametrize(
    ("tokens", "heads", "width"), [(576, 3, 64), (1030, 2, 64), (1300, 2, 32), (700, 1, 256)]
)
def test_self_attention(noise, tokens, heads, width, scores):
    qkv = noise(3, tokens, 3 * heads * width)
    qkv[1] = torch.nan  # must not reach its neighbours in the batch
    q, k, v = qkv.chunk(3, -1)
    if scores == "peaked":
        q *= 8
    elif scores != "even":  # each step's best score is far from the last one's
        slope = torch.linspace(-40, 40, tokens, device="cuda") * (1 if scores == "rising" else -1)
        q[..., ::width], k[..., ::width] = 5 * width**0.5, slope[:, None]
    got = flash.self_attention(q, k, v, heads).double()
    wanted = ops.attention(q.double(), k.double(), v.double(), heads)
    assert got[1].isnan().all()
    assert (got - wanted)[::2].abs().max() < 2e-3 * wanted[::2].abs().max()


@pytest.mark.gpu
def test_self_attention_in_bf16(noise):
    q, k, v = noise(2, 576, 3 * 128).bfloat16().chunk(3, -1)
    wanted = ops.attention(q.double(), k.double(), v.double(), 2)
    assert (flash.self_attention(q, k, v, 2) - wanted).norm() < 2**-8 * wanted.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 64, 512), (2 * 5184 + 7, 4736, 1024)])
def test_a_product_joins_the_stream(noise, rows, depth, width):
    x, layer = noise(rows, depth), Linear(noise(width, depth) / depth**0.5, noise(width))
    padded, gains = noise(rows + 160, width).float() * 3, noise(width).float()
    stream, beyond = padded[:rows], padded[rows:].clone()
    wanted = stream + F.linear(x.double(), layer.weight.double(), layer.bias.double())
    scaled, moments = residual.add_product(stream, x, layer, gains)
    torch.testing.assert_close(stream.double(), wanted, rtol=2e-5, atol=1e-4)
    torch.testing.assert_close(scaled, (stream * gains).half(), rtol=0, atol=0)
    sums = torch.stack([stream.double().sum(1), stream.double().square().sum(1)], 1)
    torch.testing.assert_close(moments.double().sum(1), sums, rtol=1e-5, atol=1e-3)
    assert torch.equal(padded[rows:], beyond)


@pytest.mark.gpu
@pytest.mark.parametrize("stream_has", ["noise", "outliers", "an offset", "little"])
def test_blocks_with_split_norms_are_as_exact_as_plain_ones(noise, stream_has):
    config, device, drawn = BackboneConfig(image_size=672), torch.device("cuda"), {}

    def source(name, shape):
        scale = shape[1] ** -0.5 if shape[1:] else 0.3
        return drawn.setdefault(name, noise(*shape) * scale + ("norm" in name and "weight" in name))

    def run(dtype, replacements):
        blocks = [
            vision.Block(config, Weights(source, device, dtype) / n, n == 1) for n in range(3)
        ]
        rotations = [vision.Rotation(config, side, 24, device) for side in (24, 48, 24)]
        with ops.replaced(replacements):
            return vision.run_blocks(stream.clone(), blocks, rotations).float()

    stream = noise(2, 48**2, 1024).float() * (0.01 if stream_has == "little" else 1)
    if stream_has == "outliers":  # as trained models have them: SAM 3's reach 311
        stream[..., 7], stream[:, ::50, 100] = 311, -3000
    stream += 2 * (stream_has == "an offset")
    exact, plain = run(torch.float32, {}), run(torch.float16, {})
    fused = run(torch.float16, stand_ins.for_generation(9) | {ops.add_norm: count(norms := [])})
    assert len(norms) == 1
    usual = exact.abs() < 100
    assert (fused - exact)[usual].norm() < 1.5 * (plain - exact)[usual].norm()


def count(calls):
    return lambda *_: calls.append(1) or NotImplemented
