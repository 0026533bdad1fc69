"""Building blocks. Each reads its own tensors from the checkpoint as it is constructed."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sam3_triton.errors import CheckpointError
from sam3_triton.network import ops
from sam3_triton.network.config import BackboneConfig, HeadConfig, TextConfig
from sam3_triton.network.weights import Weights


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor, activation: str | None = None) -> None:
        super().__init__()
        if activation is not None and activation not in ops.ACTIVATIONS:
            known = ", ".join(ops.ACTIVATIONS)
            raise CheckpointError(f"config.json has hidden_act {activation!r}; known: {known}")
        self.weight, self.bias, self.activation = nn.Buffer(weight), nn.Buffer(bias), activation

    @classmethod
    def read(cls, w: Weights, inputs: int, outputs: int, activation: str | None = None) -> "Linear":
        return cls(w.read("weight", outputs, inputs), w.read("bias", outputs), activation)

    @classmethod
    def read_1x1(cls, w: Weights, inputs: int, outputs: int) -> "Linear":
        """A convolution of one pixel."""
        return cls(w.read("weight", outputs, inputs, 1, 1).flatten(1), w.read("bias", outputs))

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x.to(self.weight.dtype), self.weight, self.bias, self.activation)


class PackedLinear(nn.Module):
    """Square projections of one input: one product when running, separate ones when exported."""

    def __init__(self, parts: Sequence[Weights], width: int) -> None:
        super().__init__()
        weight = torch.cat([part.read("weight", width, width) for part in parts])
        bias = torch.cat([part.read("bias", width) for part in parts])
        self.whole = Linear(weight, bias)
        self.parts = nn.ModuleList(map(Linear, weight.split(width), bias.split(width)))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        if torch.compiler.is_exporting():  # TensorRT has miscompiled SAM 3 with q, k and v joined
            return tuple(part(x) for part in self.parts)
        return tuple(self.whole(x).chunk(len(self.parts), -1))


class Norm(nn.Module):
    """Layer norm, joined with the residual sum before it and the position sum after it."""

    def __init__(self, w: Weights, width: int, eps: float = 1e-5, post: bool = False) -> None:
        super().__init__()
        self.weight = nn.Buffer(w.exact.read("weight", width))
        self.bias = nn.Buffer(w.exact.read("bias", width))
        self.eps, self.dtype, self.post = eps, w.dtype, post

    def forward(
        self, stream: Tensor, update: Tensor | None = None, position: Tensor | None = None
    ) -> ops.Normed:
        return ops.add_norm(
            stream, update, position, self.weight, self.bias, self.eps, self.dtype, self.post
        )


class Conv(nn.Module):
    """On [batch, rows, columns, width]."""

    def __init__(
        self,
        w: Weights,
        inputs: int,
        outputs: int,
        size: int,
        stride: int,
        padding: int = 0,
        groups: int = 1,
    ) -> None:
        super().__init__()
        weight = w.read("weight", outputs, inputs // groups, size, size)
        self.weight = nn.Buffer(weight.contiguous(memory_format=torch.channels_last))
        self.bias, self.shape = nn.Buffer(w.read("bias", outputs)), (stride, padding, 1, groups)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype).permute(0, 3, 1, 2)
        return F.conv2d(x, self.weight, self.bias, *self.shape).permute(0, 2, 3, 1)


class Conv3x3(nn.Module):
    def __init__(self, w: Weights, width: int, then: tuple[Weights, int] | None = None) -> None:
        """`then` is a 1 x 1 convolution to fold into it, and the factor by which that narrows."""
        super().__init__()
        weight, bias = w.exact.read("weight", width, width, 3, 3), w.exact.read("bias", width)
        if then:
            after, outputs = then[0].exact, width // then[1]
            mix = after.read("weight", outputs, width, 1, 1).flatten(1)
            weight = (mix @ weight.flatten(1)).view(outputs, width, 3, 3)
            bias = mix @ bias + after.read("bias", outputs)
        self.weight = nn.Buffer(weight.to(w.dtype).contiguous(memory_format=torch.channels_last))
        self.bias = nn.Buffer(bias.to(w.dtype))

    def forward(self, x: Tensor) -> Tensor:
        return ops.conv3x3(x, self.weight, self.bias)


class SelfAttention(nn.Module):
    def __init__(self, w: Weights, width: int, heads: int, output: str = "o_proj") -> None:
        super().__init__()
        self.qkv = PackedLinear([w / "q_proj", w / "k_proj", w / "v_proj"], width)
        self.output, self.heads = Linear.read(w / output, width, width), heads

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        q, k, v = self.qkv(x)
        return self.output(ops.attention(q, k, v, self.heads, bias))


class PlacedSelfAttention(nn.Module):
    """Self-attention whose queries and keys carry a position, and whose values do not."""

    def __init__(self, w: Weights, width: int, heads: int) -> None:
        super().__init__()
        self.qk = PackedLinear([w / "q_proj", w / "k_proj"], width)
        self.v = Linear.read(w / "v_proj", width, width)
        self.output, self.heads = Linear.read(w / "o_proj", width, width), heads

    def forward(self, x: ops.Normed) -> Tensor:
        q, k = self.qk(x.placed)
        return self.output(ops.attention(q, k, self.v(x.value), self.heads))


class PromptAttention(nn.Module):
    """Attention to each prompt's tokens. One set of queries may serve every prompt."""

    def __init__(self, w: Weights, width: int, heads: int) -> None:
        super().__init__()
        self.q = Linear.read(w / "q_proj", width, width)
        self.kv = PackedLinear([w / "k_proj", w / "v_proj"], width)
        self.output, self.heads = Linear.read(w / "o_proj", width, width), heads

    def forward(self, x: Tensor, prompt: Tensor, padding: Tensor) -> Tensor:
        k, v = self.kv(prompt)
        return self.attend(x, k, v, padding)

    def attend(self, x: Tensor, k: Tensor, v: Tensor, padding: Tensor) -> Tensor:
        q = self.q(x).expand(k.shape[0], -1, -1)
        return self.output(ops.attention(q, k, v, self.heads, padding))


class ImageAttention(nn.Module):
    """Attention to the image's tokens, whose keys carry their position."""

    def __init__(self, w: Weights, width: int, heads: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.output = (
            Linear.read(w / f"{name}_proj", width, width) for name in "qkvo"
        )
        self.heads = heads

    def forward(self, x: Tensor, image: Tensor, placed: Tensor) -> Tensor:
        return self.attend(x, *self.keys_and_values(image, placed))

    def keys_and_values(self, image: Tensor, placed: Tensor) -> tuple[Tensor, Tensor]:
        return self.k(placed), self.v(image)

    def attend(self, x: Tensor, k: Tensor, v: Tensor, *biases: Tensor) -> Tensor:
        return self.output(ops.attention(self.q(x), k, v, self.heads, *biases))


def feed_forward(w: Weights, config: BackboneConfig | TextConfig | HeadConfig) -> nn.Sequential:
    width, inner = config.hidden_size, config.intermediate_size
    return nn.Sequential(
        Linear.read(w / "fc1", width, inner, config.hidden_act),
        Linear.read(w / "fc2", inner, width),
    )


def perceptron(w: Weights, *widths: int, names: Sequence[str | int] = ()) -> nn.Sequential:
    """Layers of these widths with ReLU between them."""
    last = len(widths) - 2
    return nn.Sequential(
        *(
            Linear.read(
                w / name, widths[index], widths[index + 1], "relu" if index < last else None
            )
            for index, name in enumerate(names or [f"layer{n + 1}" for n in range(last + 1)])
        )
    )
