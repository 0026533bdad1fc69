"""The vision encoder: a windowed ViT, and a neck that makes a feature pyramid from it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sam3_triton.network import ops
from sam3_triton.network.config import BackboneConfig, Config
from sam3_triton.network.layers import Conv3x3, Linear, Norm, SelfAttention, feed_forward
from sam3_triton.network.weights import Weights


def to_windows(x: Tensor, grid: int, window: int) -> Tensor:
    """[batch, grid², width] by rows, to [batch x windows, window², width], padded with zeros."""
    width, count = x.shape[-1], -(-grid // window)
    if padding := count * window - grid:
        x = F.pad(x.reshape(-1, grid, grid, width), (0, 0, 0, padding, 0, padding))
    x = x.reshape(-1, count, window, count, window, width).transpose(2, 3)
    return x.reshape(-1, window * window, width)


def from_windows(x: Tensor, grid: int, window: int) -> Tensor:
    width, count = x.shape[-1], -(-grid // window)
    x = x.reshape(-1, count, count, window, window, width).transpose(2, 3)
    x = x.reshape(-1, count * window, count * window, width)
    return x[:, :grid, :grid].reshape(-1, grid * grid, width)


class Rotation(nn.Module):
    """The 2-D rotary embedding of a square of tokens, listed window by window."""

    def __init__(self, config: BackboneConfig, side: int, order: int, device: torch.device) -> None:
        super().__init__()
        half = config.hidden_size // config.num_attention_heads // 2
        rates = 1.0 / config.rope_theta ** (torch.arange(0, half, 2) / half)
        places = torch.arange(side) * (config.window_size / side)
        xy = torch.cartesian_prod(places, places).flip(1)
        angles = (to_windows(xy[None], side, order).reshape(-1, 2, 1) * rates).flatten(1)
        self.cos, self.sin = nn.Buffer(angles.cos().to(device)), nn.Buffer(angles.sin().to(device))


class Block(nn.Module):
    def __init__(self, config: BackboneConfig, w: Weights, is_global: bool) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.layer_norm_eps
        self.norm1 = Norm(w / "layer_norm1", width, eps)
        self.attention = SelfAttention(w / "attention", width, config.num_attention_heads)
        self.norm2 = Norm(w / "layer_norm2", width, eps)
        self.mlp = feed_forward(w / "mlp", config)
        self.grid, self.window, self.is_global = config.grid, config.window_size, is_global

    def forward(
        self, stream: Tensor, update: Tensor | None, rotation: Rotation
    ) -> tuple[Tensor, Tensor]:
        """Returns the stream and the update that is still to be added to it."""
        stream, x, _ = self.norm1(stream, update)
        if self.is_global:
            update = self._attend(x, rotation)
        elif self.grid % self.window:
            windows = to_windows(x, self.grid, self.window)
            update = from_windows(self._attend(windows, rotation), self.grid, self.window)
        else:
            update = self._attend(x.reshape(-1, self.window**2, x.shape[-1]), rotation)
        stream, x, _ = self.norm2(stream, update.reshape(-1, *stream.shape[1:]))
        return stream, self.mlp(x)

    def _attend(self, x: Tensor, rotation: Rotation) -> Tensor:
        q, k, v = ops.project_rotated(x, self.attention.qkv, rotation.cos, rotation.sin)
        return self.attention.output(ops.attention(q, k, v, self.attention.heads))


@ops.replaceable
def run_blocks(stream: Tensor, blocks: Sequence[Any], rotations: Sequence[Rotation]) -> Tensor:
    """The stream after every block, narrowed."""
    update: Any = None
    for block, rotation in zip(blocks, rotations, strict=True):
        stream, update = block(stream, update, rotation)
    return (stream + update).to(update.dtype)


class Backbone(nn.Module):
    def __init__(self, config: BackboneConfig, w: Weights) -> None:
        super().__init__()
        width, grid, window = config.hidden_size, config.grid, config.window_size
        self.grid, self.patch = grid, config.patch_size
        # Where windows tile the grid, tokens stay in window order and are never moved again.
        self.order = grid if grid % window else window

        kernel = w.read(
            "embeddings.patch_embeddings.projection.weight", width, 3, *[self.patch] * 2
        )
        self.padding = -kernel[0].numel() % 8  # tensor cores want rows of 16 bytes
        self.embedding = nn.Buffer(F.pad(kernel.flatten(1), (0, self.padding)))
        side = config.pretrain_image_size // self.patch
        position = w.exact.read("embeddings.position_embeddings", 1, side * side, width)
        # Tiled, not interpolated, as in training.
        repeats = -(-grid // side)
        position = position.view(side, side, width).tile(repeats, repeats, 1)[:grid, :grid]
        self.position = nn.Buffer(to_windows(position, grid, self.order).reshape(1, -1, width))

        self.norm = Norm(w / "layer_norm", width, config.layer_norm_eps, post=True)
        self.window_rotation = Rotation(config, window, window, w.device)
        self.global_rotation = Rotation(config, grid, self.order, w.device)
        self.blocks = nn.ModuleList(
            Block(config, w / "layers" / index, index in config.global_attn_indexes)
            for index in range(config.num_hidden_layers)
        )

    def forward(self, images: Tensor) -> Tensor:
        """[batch, 3, size, size] to [batch, grid², width], by rows."""
        count, order, patch = self.grid // self.order, self.order, self.patch
        x = images.to(self.embedding.dtype).reshape(-1, 3, count, order, patch, count, order, patch)
        x = x.permute(0, 2, 5, 3, 6, 1, 4, 7).reshape(-1, self.grid**2, 3 * patch * patch)
        patches = F.linear(F.pad(x, (0, self.padding)), self.embedding)
        stream, blocks = self.norm(self.position, patches).stream, list(self.blocks)
        rotations = [self.global_rotation if x.is_global else self.window_rotation for x in blocks]
        return from_windows(run_blocks(stream, blocks, rotations), self.grid, order)


class PyramidLevel(nn.Module):
    """Doubles the resolution `steps` times, then projects to the pyramid's width.

    A 2 x 2 transposed convolution is a linear layer that gives four pixels for one. The last
    of them and the 1 x 1 convolution after it are multiplied out into a single layer.
    """

    def __init__(
        self, config: Config, w: Weights, steps: int, then: tuple[Weights, int] | None = None
    ) -> None:
        super().__init__()
        channels = config.backbone.hidden_size
        outputs = channels >> steps
        project = w.exact.read("proj1.weight", config.width, outputs, 1, 1).flatten(1)
        offset = w.exact.read("proj1.bias", config.width)
        layers = [] if steps else [Linear(project.to(w.dtype), offset.to(w.dtype))]
        for step in range(steps):
            scale, inputs, last = w.exact / "scale_layers" / (2 * step), channels >> step, steps - 1
            weight = scale.read("weight", inputs, inputs // 2, 2, 2).permute(2, 3, 1, 0)
            bias = scale.read("bias", inputs // 2)
            if step == last:
                weight, bias = project @ weight, project @ bias + offset
            weight, bias = weight.reshape(-1, inputs).contiguous(), bias.repeat(4)
            activation = None if step == last else "gelu"
            layers.append(Linear(weight.to(w.dtype), bias.to(w.dtype), activation))
        self.layers = nn.ModuleList(layers)
        self.smooth = Conv3x3(w / "proj2", config.width, then)
        self.grid, self.steps, self.width = config.backbone.grid, steps, config.width

    def forward(self, x: Tensor) -> Tensor:
        layer: Any
        for layer in self.layers:
            x = layer(x.reshape(-1, layer.weight.shape[1]))
        x = x.reshape(-1, self.grid, self.grid, *[2, 2] * self.steps, self.width)
        rows, columns = range(3, x.ndim - 1, 2), range(4, x.ndim - 1, 2)
        side = self.grid << self.steps
        x = ops.laid_out(x.permute(0, 1, *rows, 2, *columns, x.ndim - 1))
        x = x.reshape(-1, side, side, self.width)
        return self.smooth(x.permute(0, 3, 1, 2))


class Neck(nn.Module):
    def __init__(self, config: Config, w: Weights) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            PyramidLevel(config, w / "fpn_layers" / index, steps=2 - index) for index in range(3)
        )
        grid = config.backbone.grid
        position = (
            ops.grid_embedding(grid, config.width).view(1, grid, grid, -1).permute(0, 3, 1, 2)
        )
        self.position = nn.Buffer(position.to(w.device, w.dtype))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        features = [level(x) for level in self.levels]
        return *features, self.position.expand(x.shape[0], -1, -1, -1)


class VisionEncoder(nn.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        self.backbone = Backbone(config.backbone, weights / "vision_encoder.backbone")
        self.neck = Neck(config, weights / "vision_encoder.neck")

    def forward(self, images: Tensor, all_outputs: bool = False) -> tuple[Tensor, ...]:
        tokens = self.backbone(images)
        return *self.neck(tokens), *[tokens] * all_outputs
