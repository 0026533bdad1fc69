"""The mask head: features for each pixel, and one linear filter over them for each query."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sam3_triton.network import ops
from sam3_triton.network.config import Config
from sam3_triton.network.layers import Conv3x3, Linear, Norm, PromptAttention, perceptron
from sam3_triton.network.weights import Weights

GROUPS = 8


@ops.replaceable
def refine_pixels(
    coarse: Tensor,  # [prompts, width, side, side]
    skip: Tensor,  # [1, width, 2 x side, 2 x side]
    conv: tuple[Tensor, Tensor],
    norm: tuple[Tensor, Tensor],
) -> Tensor:
    x = F.interpolate(coarse, scale_factor=2.0, mode="nearest") + skip
    x = F.group_norm(F.conv2d(x, *conv, padding=1).float(), GROUPS, *norm)
    return x.relu().to(coarse.dtype)


class PixelStage(nn.Module):
    def __init__(self, w: Weights, index: int, width: int) -> None:
        super().__init__()
        self.conv = Conv3x3(w / "conv_layers" / index, width)
        self.scale = nn.Buffer(w.exact.read(f"norms.{index}.weight", width))
        self.shift = nn.Buffer(w.exact.read(f"norms.{index}.bias", width))

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        conv = (self.conv.weight, self.conv.bias)
        return refine_pixels(coarse, skip.to(coarse.dtype), conv, (self.scale, self.shift))


class MaskHead(nn.Module):
    def __init__(self, config: Config, w: Weights) -> None:
        super().__init__()
        width, exact = config.width, w.exact
        self.norm = Norm(w / "prompt_cross_attn_norm", width)
        self.attention = PromptAttention(
            w / "prompt_cross_attn", width, config.masks.num_attention_heads
        )
        self.stages = nn.ModuleList(PixelStage(w / "pixel_decoder", n, width) for n in range(2))
        self.embedder = perceptron(w / "mask_embedder.layers", *[width] * 4, names=(0, 1, 2))
        # The 1 x 1 convolution before the masks is applied to the few queries, not to every pixel.
        weight = exact.read("instance_projection.weight", width, width, 1, 1).flatten(1)
        bias = exact.read("instance_projection.bias", width)
        self.to_filter = Linear(torch.cat([weight.T, bias[None]]), bias.new_zeros(width + 1))
        weight = exact.read("semantic_projection.weight", 1, width, 1, 1).flatten()
        bias = exact.read("semantic_projection.bias", 1)
        self.semantic_filter = nn.Buffer(torch.cat([weight, bias])[None, None])
        self.grid = config.backbone.grid

    def filters(self, queries: Tensor) -> Tensor:
        """[prompts, queries, width + 1]: weights over a pixel's features, then a bias."""
        return self.to_filter(self.embedder(queries))

    def coarse(self, fused: Tensor, prompt: Tensor, padding: Tensor) -> Tensor:
        """The fused image after a last look at the prompt: [prompts, width, grid, grid]."""
        update = self.attention(self.norm(fused).value, prompt, padding)
        x = ops.add(fused, update, None, prompt.dtype).value
        return x.unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2)

    def pixels(self, coarse: Tensor, fpn_feat_0: Tensor, fpn_feat_1: Tensor) -> Tensor:
        return self.stages[1](self.stages[0](coarse, fpn_feat_1), fpn_feat_0)

    @staticmethod
    def paint(filters: Tensor, pixels: Tensor) -> Tensor:
        """Mask logits, [prompts, filters, side, side]."""
        filters = filters.to(pixels.dtype)
        logits = filters[..., :-1] @ pixels.flatten(2) + filters[..., -1:]
        return logits.unflatten(2, pixels.shape[2:])
