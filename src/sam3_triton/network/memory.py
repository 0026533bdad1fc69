"""The tracker's memory: a frame and a mask made into one, and attention to those of the past."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sam3_triton.contract import MEMORY_WIDTH, PADDING_LABEL
from sam3_triton.errors import CheckpointError
from sam3_triton.network import ops
from sam3_triton.network.config import Config, MemoryConfig
from sam3_triton.network.layers import Conv, Linear, Norm, SelfAttention
from sam3_triton.network.weights import Weights

_QUERIES_AT_ONCE = 768  # all of them would have 0.5 GB of scores for each object


class ConvNeXtBlock(nn.Module):
    def __init__(self, config: MemoryConfig, w: Weights, width: int) -> None:
        super().__init__()
        inner, kernel = config.memory_fuser_intermediate_dim, config.memory_fuser_kernel_size
        self.mix = Conv(w / "depthwise_conv", width, width, kernel, 1, kernel // 2, groups=width)
        self.norm = Norm(w / "layer_norm", width, eps=1e-6)
        self.widen = Linear.read(
            w / "pointwise_conv1", width, inner, config.memory_fuser_hidden_act
        )
        narrow, scale = (
            Linear.read(w.exact / "pointwise_conv2", inner, width),
            w.exact.read("scale", width),
        )
        self.narrow = Linear(
            (narrow.weight * scale[:, None]).to(w.dtype), (narrow.bias * scale).to(w.dtype)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.narrow(self.widen(self.norm(self.mix(x)).value))


@ops.replaceable
def shrink(x: Tensor, conv: Any, norm: Any) -> Tensor:
    return ops.ACTIVATIONS["gelu"](norm(conv(x)).value)


class MemoryEncoder(nn.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        own, width, model = config.memory, config.width, weights / "tracker_model"
        w, stride = model / "memory_encoder", own.mask_downsampler_stride
        steps = round(math.log(own.mask_downsampler_total_stride, stride))
        widths = [stride ** (2 * step) for step in range(steps + 1)]
        shape = own.mask_downsampler_kernel_size, stride, own.mask_downsampler_padding
        layers = [w / "mask_downsampler.layers" / step for step in range(steps)]
        self.shrink = nn.ModuleList(
            Conv(x / "conv", widths[n], widths[n + 1], *shape) for n, x in enumerate(layers)
        )
        self.norms = nn.ModuleList(
            Norm(x / "layer_norm", widths[n + 1], eps=1e-6) for n, x in enumerate(layers)
        )
        self.of_mask = Linear.read_1x1(w / "mask_downsampler.final_conv", widths[-1], width)
        self.of_image = Linear.read_1x1(w / "feature_projection", width, width)
        blocks = (w / "memory_fuser.layers" / n for n in range(own.memory_fuser_num_layers))
        self.fuse = nn.Sequential(*(ConvNeXtBlock(own, block, width) for block in blocks))
        self.project = Linear.read_1x1(w / "projection", width, MEMORY_WIDTH)
        self.hidden = nn.Buffer(
            model.read("occlusion_spatial_embedding_parameter", 1, MEMORY_WIDTH)
            if own.enable_occlusion_spatial_embedding
            else self.project.bias.new_zeros(1, MEMORY_WIDTH)
        )
        self.config, self.side = own, config.backbone.grid * own.mask_downsampler_total_stride

    def forward(self, click_feat_2: Tensor, masks: Tensor, prompted: Tensor) -> tuple[Tensor]:
        logits = F.interpolate(masks[:, None], (self.side, self.side), mode="bilinear")
        share = torch.where(prompted[:, None, None, None], (logits > 0).float(), logits.sigmoid())
        x = share * self.config.sigmoid_scale_for_mem_enc + self.config.sigmoid_bias_for_mem_enc
        x = x.permute(0, 2, 3, 1)
        for conv, norm in zip(self.shrink, self.norms, strict=True):
            x = shrink(x, conv, norm)
        x = self.of_mask(x).float() + self.of_image(click_feat_2.permute(0, 2, 3, 1))
        memory = self.project(self.fuse(x)).flatten(1, 2)
        is_empty = masks.flatten(1).amax(1) <= 0
        return (memory + is_empty[:, None, None].to(memory.dtype) * self.hidden,)


class Past(NamedTuple):
    """What each object remembers. Keys are made from the values, their places and their times."""

    memories: Tensor  # [tracks, memories, tokens, memory width]
    places: Tensor  # [tokens, memory width]
    times: Tensor  # [tracks, memories, memory width]
    real: Tensor  # [tracks, memories]
    pointers: Tensor  # [tracks, pointer tokens, memory width]
    timed_pointers: Tensor
    real_pointers: Tensor  # [tracks, pointer tokens]


@ops.replaceable
def recall(x: Tensor, past: Past, q: Linear, k: Linear, cos: Tensor, sin: Tensor) -> Tensor:
    """Attention to the past, with one head. `x` may be one row that serves every object.

    The values are the narrow memories themselves: projecting their mixture afterwards is exact.
    """
    tracks, tokens = past.memories.shape[0], past.memories.shape[2]
    asking = ops.turned(q(x), cos, sin).expand(tracks, -1, -1).contiguous()  # for cuDNN
    placed = past.memories.float() + past.places + past.times[:, :, None]
    keys = torch.cat([ops.turned(k(placed), cos, sin).flatten(1, 2), k(past.timed_pointers)], 1)
    values = torch.cat([past.memories.flatten(1, 2), past.pointers], 1)
    real = past.real[:, :, None].expand(-1, -1, tokens).flatten(1)
    padding = ops.padding_bias(torch.cat([real, past.real_pointers], 1))
    parts = asking.split(_QUERIES_AT_ONCE, 1)
    return torch.cat([ops.attention(part, keys, values, 1, padding) for part in parts], 1)


class MemoryLayer(nn.Module):
    def __init__(self, config: MemoryConfig, w: Weights, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2, self.norm3 = (Norm(w / f"layer_norm{n}", width) for n in (1, 2, 3))
        self.among, cross = SelfAttention(w / "self_attn", width, 1), w / "cross_attn_image"
        self.q = Linear.read(cross / "q_proj", width, width)
        self.k = Linear.read(cross / "k_proj", MEMORY_WIDTH, width)
        v = Linear.read(cross.exact / "v_proj", MEMORY_WIDTH, width)
        out = Linear.read(cross.exact / "o_proj", width, width)
        weight, bias = out.weight @ v.weight, out.weight @ v.bias + out.bias
        self.output = Linear(weight.to(w.dtype), bias.to(w.dtype))
        inner = config.memory_attention_feed_forward_hidden_size
        self.mlp = nn.Sequential(
            Linear.read(
                w / "linear1", width, inner, config.memory_attention_feed_forward_hidden_act
            ),
            Linear.read(w / "linear2", inner, width),
        )

    def forward(
        self, stream: Tensor, update: Tensor | None, past: Past, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the stream and the update that is still to be added to it."""
        stream, x, _ = self.norm1(stream, update)
        q, k, v = ops.project_rotated(x, self.among.qkv, cos, sin)
        stream, x, _ = self.norm2(stream, self.among.output(ops.attention(q, k, v, 1)))
        stream, x, _ = self.norm3(stream, self.output(recall(x, past, self.q, self.k, cos, sin)))
        return stream, self.mlp(x)


class MemoryAttention(nn.Module):
    """Until its first look at the past, one row serves every object."""

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        own, width, grid = config.memory, config.width, config.backbone.grid
        model, device = weights / "tracker_model", weights.device
        if own.memory_attention_num_attention_heads * own.memory_attention_downsample_rate != 1:
            raise CheckpointError(
                "config.json's memory attention must have one head, at full width"
            )
        layers = (
            model / "memory_attention.layers" / n for n in range(own.memory_attention_num_layers)
        )
        self.layers = nn.ModuleList(MemoryLayer(own, layer, width) for layer in layers)
        self.norm = Norm(model / "memory_attention.layer_norm", width)

        self.position = nn.Buffer(0.1 * ops.grid_embedding(grid, width).to(device))
        self.places = nn.Buffer(ops.grid_embedding(grid, MEMORY_WIDTH).to(device))
        count = config.tracker.num_maskmem
        times = model.exact.read("memory_temporal_positional_encoding", count, 1, 1, MEMORY_WIDTH)
        self.times = nn.Buffer(times.flatten(1).roll(1, 0))  # a conditioning frame's is the last
        self.pointer_time = (
            Linear.read(
                model.exact / "temporal_positional_encoding_projection_layer", width, MEMORY_WIDTH
            )
            if own.enable_temporal_pos_encoding_for_object_pointers
            else Linear(
                self.times.new_zeros(MEMORY_WIDTH, width), self.times.new_zeros(MEMORY_WIDTH)
            )
        )
        span = config.tracker.max_object_pointers_in_encoder - 1
        pairs = torch.arange(width // 2, device=device) // 2
        self.pointer_rates = nn.Buffer(1 / 10000 ** (4 * pairs / width) / span)

        rates = 1.0 / own.rope_theta ** (torch.arange(0, width // 2, 2) / (width // 2))
        xy = torch.cartesian_prod(torch.arange(grid), torch.arange(grid)).flip(1)
        angles = (xy[..., None] * rates).flatten(1).to(device)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        self.grid, self.width, self.dtype = grid, width, weights.dtype

    def forward(
        self,
        click_feat_2: Tensor,
        memories: Tensor,
        memory_ages: Tensor,
        pointers: Tensor,
        pointer_ages: Tensor,
    ) -> tuple[Tensor]:
        past = self._past(memories, memory_ages, pointers, pointer_ages)
        stream, update = ops.tokens(click_feat_2).float() + self.position, None
        for layer in self.layers:
            stream, update = layer(stream, update, past, self.cos, self.sin)
        features = self.norm(stream, update).value
        return (features.unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2),)

    def _past(self, memories: Tensor, ages: Tensor, pointers: Tensor, pointer_ages: Tensor) -> Past:
        """A pointer is as wide as the image's features, and is cut into several tokens."""
        parts = pointers.unflatten(2, (self.width // MEMORY_WIDTH, MEMORY_WIDTH))
        angles = pointer_ages[..., None].float() * self.pointer_rates
        times = self.pointer_time(torch.cat([angles.sin(), angles.cos()], -1))
        real = (pointer_ages != PADDING_LABEL)[..., None].expand(-1, -1, parts.shape[2])
        return Past(
            memories.to(self.dtype),
            self.places,
            F.embedding(ages.clamp(0, len(self.times) - 1), self.times),
            ages != PADDING_LABEL,
            parts.flatten(1, 2).to(self.dtype),
            (parts + times[:, :, None]).flatten(1, 2).to(self.dtype),
            real.flatten(1),
        )
