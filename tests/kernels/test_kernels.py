"""Each kernel against its plain twin: compiled on a GPU, interpreted without one."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

pytest.importorskip("triton")

from sam3_triton.kernels import (
    attention,
    boxes,
    matmul,
    norm,
    pixels,
    recall,
    resize,
    rotary,
    run_lengths,
    shrink,
    stand_ins,
)
from sam3_triton.kernels.small_linear import small_linear
from sam3_triton.masks import rle
from sam3_triton.network import clicks, masks, memory, ops, queries
from sam3_triton.network.layers import Conv, Linear, Norm
from sam3_triton.network.weights import Weights
from sam3_triton.pipeline import mask_rle, preprocess

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
twin = (lambda test: test) if INTERPRETED else pytest.mark.gpu


@pytest.mark.skipif(INTERPRETED or torch.cuda.is_available(), reason="the twins run directly")
def test_kernels_in_the_interpreter():
    # In a process of its own, since triton reads this setting once, on import.
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
    assert " 1 skipped" in done.stdout


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def noise(*shape, dtype=torch.float16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def exact(*shape):
    return noise(*shape, dtype=torch.float32)


def assert_close(got, wanted, tolerance):
    assert got.shape == wanted.shape
    error = (got.double() - wanted.double()).abs().max() / wanted.double().abs().max()
    assert error < tolerance


@twin
@pytest.mark.parametrize(
    ("width", "shared", "update", "position", "post"),
    [
        (1024, False, True, False, False),
        (96, True, True, True, True),
        (256, True, False, True, False),
    ],
)
def test_add_norm(width, shared, update, position, post):
    arguments = (
        exact(1 if shared else 3, 7, width) * 50 + 100,
        noise(3, 7, width) if update else None,
        noise(1, 7, width) if position else None,
        *(exact(width), exact(width), 1e-6, torch.float16, post),
    )
    got, wanted = norm.add_norm(*arguments), ops.add_norm(*arguments)
    for ours, plain, tolerance in zip(got, wanted, (1e-5, 1e-3, 1e-3), strict=True):
        assert ours.dtype == plain.dtype
        assert_close(ours, plain, tolerance)


@twin
def test_add_without_a_norm():
    arguments = (exact(1, 7, 96), noise(3, 7, 96), noise(1, 7, 96), None, None, 0.0, torch.float16)
    for got, wanted in zip(
        norm.add_norm(*arguments, False), ops.add_norm(*arguments, False), strict=True
    ):
        assert torch.equal(got, wanted)


@twin
@pytest.mark.parametrize(
    "kind", ["none", "padding", "causal", "grid", "many keys", "wide grid", "grids"]
)
def test_attention(kind):
    grid = 72 if kind == "wide grid" else 11
    keys = {"grid": grid**2, "wide grid": grid * 10, "grids": grid * 5, "many keys": 1300}.get(
        kind, 65
    )
    batch, heads, count, width = 4 if kind == "grids" else 2, 2, 65, 48 if kind == "causal" else 64
    q = noise(1, count, width).expand(batch, -1, -1)
    k, v = noise(batch, keys, 2 * width).chunk(2, -1)
    biases = {
        "padding": [ops.padding_bias(exact(batch, keys) > 0)],
        "causal": [torch.full((1, 1, count, keys), ops.MASKED, device=DEVICE).triu(1)],
    }.get(kind, [])
    if "grid" in kind:
        biases = [exact(batch, heads, count, side) * 3 for side in (grid, keys // grid)]
    wanted = ops.attention(q.float(), k.float(), v.float(), heads, *biases)
    assert_close(attention.attention(q, k, v, heads, *biases), wanted, 2e-3)


@twin
@pytest.mark.parametrize("shared", [False, True])
def test_recall(shared):
    tokens, width = (150, 32) if INTERPRETED else (72**2, 256)
    real = torch.tensor([[True, False, True], [False, True, False]], device=DEVICE)
    past = memory.Past(
        *(noise(2, 3, tokens, 64), exact(tokens, 64), exact(2, 3, 64), real),
        *(noise(2, 40, 64), noise(2, 40, 64) * 3, exact(2, 40) > 0),
    )
    x, angles = noise(1 if shared else 2, tokens, width), exact(tokens, width // 2)
    layers = [Linear(noise(width, n) * n**-0.5, noise(width)) for n in (width, 64)]
    got = recall.recall(x, past, *layers, angles.cos(), angles.sin())
    wide = memory.Past(*(part.float() if part.is_floating_point() else part for part in past))
    exact_layers = [layer.float() for layer in layers]
    wanted = memory.recall(x.float(), wide, *exact_layers, angles.cos(), angles.sin())
    assert_close(got, wanted, 5e-3)


@twin
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 4), (4, 16)])
def test_shrink(inputs, outputs):
    conv = {"weight": noise(outputs, inputs, 3, 3), "bias": noise(outputs)}
    gains = {"weight": exact(outputs), "bias": exact(outputs)}

    def layers(dtype):
        def weights(named):
            return Weights(named.get, torch.device(DEVICE), dtype)

        return Conv(weights(conv), inputs, outputs, 3, 2, 1), Norm(weights(gains), outputs, 1e-6)

    x = noise(2, 26, 26, inputs)
    wanted = memory.shrink(x, *layers(torch.float32))
    assert_close(shrink.shrink(x, *layers(torch.float16)), wanted, 1e-3)


@twin
def test_one_row_attends_for_every_object():
    few, many = noise(2, 9, 32), noise(1, 700, 32)
    for q, k, padding in ((few, many, None), (many, few, ops.padding_bias(exact(2, 9) > -1))):
        wanted = clicks.attend(q.float(), k.float(), k.float(), 2, padding)
        assert_close(stand_ins.attend(q, k, k, 2, padding), wanted, 2e-3)


@twin
def test_move_boxes():
    start = torch.rand(9, 4, device=DEVICE)
    start[0] = torch.tensor([0.0, 1.0, 1e-5, 0.5])
    arguments = (start, exact(9, 4), 96, torch.float32)
    for got, wanted in zip(
        boxes.move_boxes(*arguments), queries.move_boxes(*arguments), strict=True
    ):
        assert_close(got, wanted, 1e-5)


@twin
def test_edge_bias():
    edges = torch.rand(2, 9, 4, device=DEVICE)[..., 1::2]
    weights = (exact(96, 2), exact(96), exact(3, 96), exact(3))
    assert_close(boxes.edge_bias(edges, 14, weights), ops.edge_bias(edges, 14, weights), 1e-5)


@twin
def test_refine_pixels_and_paint(monkeypatch):
    monkeypatch.setattr(pixels, "_PARTS", 4)
    coarse, skip = noise(1, 96, 7, 7), noise(1, 96, 14, 14)
    conv, affine = (noise(96, 96, 3, 3) / 30, noise(96) + 5), (exact(96), exact(96))
    got = pixels.refine_pixels(coarse, skip, conv, affine)
    wide = tuple(x.float() for x in conv)
    assert_close(got, masks.refine_pixels(coarse.float(), skip.float(), wide, affine), 2e-3)

    filters, painted = exact(35, 97), torch.full((35, 14, 14), torch.nan, device=DEVICE).half()
    pixels.paint(filters, got, painted)
    assert_close(painted, masks.MaskHead.paint(filters[None], got.float())[0], 2e-3)


@twin
def test_conv3x3_and_laid_out():
    x = stand_ins.laid_out(noise(1, 24, 9, 9).permute(0, 2, 3, 1).contiguous().transpose(1, 2))
    assert x.is_contiguous()
    assert torch.equal(stand_ins.laid_out(x.transpose(1, 2)), x.transpose(1, 2))
    arguments = (x.permute(0, 3, 1, 2), noise(24, 24, 3, 3), noise(24) * 9)
    assert_close(pixels.conv3x3(*arguments), ops.conv3x3(*(x.float() for x in arguments)), 2e-3)


@twin
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(21, 262, 4), (510, 40, 511), (9, 1100, 20)]
)
def test_small_linear(rows, inputs, outputs):
    x, weight, bias = exact(1, rows, inputs), exact(outputs, inputs), exact(outputs)
    wanted = F.linear(x.double(), weight.double(), bias.double())
    assert_close(small_linear(x, weight, bias, None), wanted, 2e-6)
    assert_close(small_linear(x, weight, bias, "relu"), wanted.relu(), 2e-6)
    half = [tensor.half() for tensor in (x, weight / inputs**0.5, bias)]
    wanted = F.gelu(F.linear(*(tensor.double() for tensor in half)))
    assert_close(small_linear(*half, "gelu"), wanted, 5e-4)


@twin
@pytest.mark.parametrize("room", [10_000, 100])
def test_early_run_lengths_are_the_same_or_left_out(room, monkeypatch):
    monkeypatch.setattr(run_lengths, "_EARLY_RUNS", room)
    arguments = (noise(4, 8, 8), *mask_rle.tables((8, 8), 50, 70, torch.device(DEVICE)), 50)
    wanted = torch.tensor([False, True, False, True], device=DEVICE)
    _, second, _, fourth = run_lengths.encode(*arguments)[0]
    expected = [b"", second, b"", fourth] if room > 100 else [b""] * 4
    for unasked in (0, len(second), 10**6):
        assert run_lengths.Encoding(*arguments, unasked, wanted=wanted).texts() == expected
    assert run_lengths.encode(*arguments, lend=True)[0][1::2] == [second, fourth]
    assert second and fourth


def rotated(qkv, cos, sin):
    return torch.cat(ops.project_rotated(qkv, lambda x: x.chunk(3, -1), cos, sin), -1)


@twin
@pytest.mark.parametrize("pairs", [32, 8, 10])
def test_rotate(pairs):
    qkv, angles = noise(3, 9, 3 * 160 * (1 + (pairs == 32))), exact(9, pairs)
    wanted = rotated(qkv.float(), angles.cos(), angles.sin())
    assert_close(rotary.rotate(qkv, angles.cos(), angles.sin()), wanted, 1e-3)


@twin
@pytest.mark.parametrize("ending", ["gelu", "rotary", "scaled"])
def test_matmul(ending):
    x, weight, bias = noise(3, 50, 208), noise(384, 208) / 5, noise(384)
    if not INTERPRETED and not matmul.suits(x, weight):
        pytest.skip("needs a Hopper GPU")
    angles, scale = exact(50, 32), exact(384)
    product = F.linear(x.double(), weight.double())
    rotation = (angles.cos(), angles.sin())
    options, wanted = {
        "gelu": ({"gelu": True}, F.gelu(product + bias)),
        "rotary": ({"rotation": rotation}, rotated(product + bias, *rotation)),
        "scaled": ({"scale": scale}, product * scale + bias),
    }[ending]
    assert_close(matmul.matmul(x, weight, bias, **options), wanted, 5e-4)


@twin
def test_fused_gelu_is_the_erf_form():
    x, identity = torch.linspace(-9, 9, 128 * 128, device=DEVICE).half(), torch.eye(128).to(DEVICE)
    if not INTERPRETED and not matmul.suits(x, identity.half()):
        pytest.skip("needs a Hopper GPU")
    got = matmul.matmul(x.view(128, 128), identity.half(), noise(128) * 0, gelu=True).flatten()
    # One rounding to FP16. The tanh form would be a hundred times further off near -3.
    torch.testing.assert_close(got.double(), F.gelu(x.double()), rtol=2**-11, atol=1e-6)


@twin
@pytest.mark.parametrize(
    ("orientation", "width", "height"),
    [*((n, 61, 19) for n in range(1, 9)), (1, 1, 1), (1, 1000, 10), (6, 28, 28)],
)
def test_resize_is_pillows(orientation, width, height):
    stored = torch.randint(0, 256, (3, height, width), dtype=torch.uint8).permute(1, 2, 0)
    image = Image.fromarray(stored.numpy())
    image.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(image)
    got, *size = resize.resize(stored.to(DEVICE), orientation, 28)
    assert tuple(size) == upright.size
    assert (got.cpu() - preprocess.to_model_input(upright, 28)).abs().max() < 1.01 / 127.5
    # Pillow chooses the order of its two passes. In ours, only an exact half may round apart.
    narrow = upright.resize((28, upright.height), Image.Resampling.BILINEAR)
    assert (got.cpu() - preprocess.to_model_input(narrow, 28)).abs().mean() < 0.05 / 127.5


@twin
@pytest.mark.parametrize(("height", "width"), [(97, 131), (1, 1), (5, 300), (40_000, 40), (16, 64)])
def test_run_lengths(height, width, monkeypatch):
    monkeypatch.setattr(run_lengths, "_CELLS_AT_ONCE", 7000)
    logits = noise(5, 16, 16)
    logits[1], logits[2], logits[4] = 1, -1, -3
    logits[4, 3:9, 5:12] = noise(6, 7)
    tables = (mask_rle._columns(16, width), mask_rle._bands(16, height))
    got, bounds = run_lengths.encode(logits, *(table.to(DEVICE) for table in tables), height)
    assert bounds.tolist() == rle.bounds(list(map(bytes, got)), height, width).tolist()
    full = F.interpolate(logits[None].cpu().double(), (height, width), mode="bilinear")[0].numpy()
    for counts, values in zip(rle.Packed(got), full, strict=True):
        mask = rle.decode(counts, height, width)
        assert counts == rle.encode(mask)
        assert np.abs(values[mask != (values > 0)]).max(initial=0) < 1e-5
