"""The stages that turn clicks into masks: a second neck, and SAM 2's prompt and mask decoder."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sam3_triton.contract import CLICK_MASKS, PADDING_LABEL
from sam3_triton.network import ops
from sam3_triton.network.config import ClickConfig, Config
from sam3_triton.network.layers import Linear, Norm, perceptron
from sam3_triton.network.vision import PyramidLevel
from sam3_triton.network.weights import Weights


class ClickNeck(nn.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        w, decoder = weights / "tracker_neck.fpn_layers", weights / "tracker_model.mask_decoder"
        narrowing = ((decoder / "conv_s0", 8), (decoder / "conv_s1", 4), None)
        self.levels = nn.ModuleList(
            PyramidLevel(config, w / index, 2 - index, then) for index, then in enumerate(narrowing)
        )

    def forward(self, backbone_features: Tensor) -> tuple[Tensor, ...]:
        return tuple(level(backbone_features) for level in self.levels)


class PointEncoder(nn.Module):
    """All in FP32 and with no matrix product, which a GPU may round to ten bits."""

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        width, grid, w = config.width, config.backbone.grid, weights.exact
        rates = "positional_embedding", 2, width // 2
        self.rates = nn.Buffer((w / "prompt_encoder.shared_embedding").read(*rates))
        self.kinds = nn.Buffer(w.read("prompt_encoder.point_embed.weight", 4, width))
        self.labels = nn.Buffer(torch.arange(4, device=w.device)[:, None])
        self.half_pixel = 0.5 / config.backbone.image_size
        centres = (torch.arange(grid, device=w.device) + 0.5) / grid
        places = torch.cartesian_prod(centres, centres).flip(1)[None]
        self.of_image = nn.Buffer(_waves(places, (w / "shared_image_embedding").read(*rates)))

    def forward(self, points: Tensor, labels: Tensor) -> Tensor:
        kinds = ((labels[..., None, None] == self.labels).float() * self.kinds).sum(2)
        return _waves(points + self.half_pixel, self.rates) + kinds


def _waves(places: Tensor, rates: Tensor) -> Tensor:
    x, y = (2 * places - 1).split(1, -1)
    angles = 2 * math.pi * (x * rates[0] + y * rates[1])
    return torch.cat([angles.sin(), angles.cos()], -1)


@ops.replaceable
def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, padding: Tensor | None) -> Tensor:
    """`ops.attention`, where the queries or the keys may be one row that serves every object."""
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (q, k, v))
    bias = None if padding is None else padding.to(q.dtype)
    return ops.spelled_out_attention(q, k, v, bias).transpose(1, 2).flatten(2)


class NarrowAttention(nn.Module):
    """Between a few tokens and many."""

    def __init__(self, w: Weights, width: int, heads: int, narrowing: int) -> None:
        super().__init__()
        inner = width // narrowing
        self.q, self.k, self.v = (Linear.read(w / f"{x}_proj", width, inner) for x in "qkv")
        self.output, self.heads = Linear.read(w / "o_proj", inner, width), heads

    def forward(self, x: ops.Normed, other: ops.Normed, padding: Tensor | None = None) -> Tensor:
        q, k, v = self.q(x.placed), self.k(other.placed), self.v(other.value)
        return self.output(attend(q, k, v, self.heads, padding))


class TwoWayLayer(nn.Module):
    def __init__(self, config: ClickConfig, w: Weights, width: int, first: bool) -> None:
        super().__init__()
        heads, narrowing = config.num_attention_heads, config.attention_downsample_rate
        self.among = NarrowAttention(w / "self_attn", width, heads, 1)
        self.to_image = NarrowAttention(w / "cross_attn_token_to_image", width, heads, narrowing)
        self.to_tokens = NarrowAttention(w / "cross_attn_image_to_token", width, heads, narrowing)
        # transformers gives it as many layers as the transformer has.
        self.mlp = head(w / "mlp", width, config.mlp_dim, width, config.num_hidden_layers)
        self.norm1, self.norm2, self.norm3, self.norm4 = (
            Norm(w / f"layer_norm{n}", width, post=True) for n in (1, 2, 3, 4)
        )
        self.first = first

    def forward(
        self, x: ops.Normed, image: ops.Normed, places: tuple[Tensor, Tensor], padding: Tensor
    ) -> tuple[ops.Normed, ops.Normed]:
        update = self.among(x, x, padding)
        x = self.norm1(*((update, None) if self.first else (x.stream, update)), places[0])
        x = self.norm2(x.stream, self.to_image(x, image))
        x = self.norm3(x.stream, self.mlp(x.value), places[0])
        return x, self.norm4(image.stream, self.to_tokens(image, x, padding), places[1])


def head(w: Weights, inputs: int, inner: int, outputs: int, depth: int = 3) -> nn.Sequential:
    names = ["proj_in", *(f"layers.{n}" for n in range(depth - 2)), "proj_out"]
    return perceptron(w, inputs, *[inner] * (len(names) - 1), outputs, names=names)


class Doubling(nn.Module):
    """A 2 x 2 transposed convolution on [objects, side, side, width], plus the image's detail."""

    def __init__(self, w: Weights, inputs: int, outputs: int) -> None:
        super().__init__()
        weight = w.read("weight", inputs, outputs, 2, 2).permute(2, 3, 1, 0).reshape(-1, inputs)
        self.linear = Linear(weight.contiguous(), w.read("bias", outputs).repeat(4))

    def forward(self, x: Tensor, detail: Tensor) -> Tensor:
        width, side = detail.shape[1:3]
        x = self.linear(x).reshape(-1, side // 2, side // 2, 2, 2, width).transpose(2, 3)
        return x.reshape(-1, side, side, width).float() + detail.permute(0, 2, 3, 1).float()


class ClickDecoder(nn.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        own, width, model = config.clicks, config.width, weights / "tracker_model"
        w, heads = model / "mask_decoder", own.num_attention_heads
        self.points = PointEncoder(config, model)
        counts = {"obj_score_token": 1, "iou_token": 1, "mask_tokens": CLICK_MASKS}
        fixed = [w.exact.read(f"{name}.weight", count, width) for name, count in counts.items()]
        # The reference appends this one. Attention knows no order, so it can precede any padding.
        fixed.append(model.exact.read("prompt_encoder.not_a_point_embed.weight", 1, width))
        self.fixed = nn.Buffer(torch.cat(fixed)[None])
        no_mask = model.exact.read("prompt_encoder.no_mask_embed.weight", 1, width)
        self.unseen = nn.Buffer(model.exact.read("no_memory_embedding", 1, 1, width) + no_mask)

        self.layers = nn.ModuleList(
            TwoWayLayer(own, w / "transformer.layers" / index, width, first=not index)
            for index in range(own.num_hidden_layers)
        )
        last = w / "transformer.final_attn_token_to_image"
        self.last_look = NarrowAttention(last, width, heads, own.attention_downsample_rate)
        self.last_norm = Norm(w / "transformer.layer_norm_final_attn", width, post=True)

        self.first_step = Doubling(w / "upscale_conv1", width, width // 4)
        self.pixel_norm = Norm(w.exact / "upscale_layer_norm", width // 4, eps=1e-6)
        self.second_step = Doubling(w / "upscale_conv2", width // 4, width // 8)
        self.filters = nn.ModuleList(
            head(w / "output_hypernetworks_mlps" / index, width, width, width // 8)
            for index in range(CLICK_MASKS)
        )
        sizes = width, own.iou_head_hidden_dim, CLICK_MASKS, own.iou_head_depth
        self.judge = head(w / "iou_prediction_head", *sizes)
        self.config, self.grid, self.dtype = own, config.backbone.grid, weights.dtype

    def forward(
        self,
        click_feat_0: Tensor,
        click_feat_1: Tensor,
        click_feat_2: Tensor,
        points: Tensor,
        point_labels: Tensor,
    ) -> tuple[Tensor, ...]:
        seen = ops.tokens(click_feat_2).float() + self.unseen
        hints = self.points(points, point_labels)
        return self.decode(click_feat_0, click_feat_1, seen, hints, point_labels)[:-1]

    def decode(
        self, fine: Tensor, middle: Tensor, seen: Tensor, hints: Tensor, labels: Tensor
    ) -> tuple[Tensor, ...]:
        """The stage's outputs, and then the tokens that they were read from."""
        tokens = torch.cat([self.fixed.expand(hints.shape[0], -1, -1), hints], 1)
        real = F.pad(labels, (self.fixed.shape[1], 0)) != PADDING_LABEL
        padding, places = ops.padding_bias(real), (tokens, self.points.of_image)
        x, image = ops.Normed(tokens, tokens, tokens), ops.Normed(seen, seen, seen + places[1])
        for layer in self.layers:
            x, image = layer(x, image, places, padding)
        said = self.last_norm(x.stream, self.last_look(x, image)).value

        pixels = self.first_step(image.value.unflatten(1, (self.grid, self.grid)), middle)
        pixels = F.gelu(self.second_step(F.gelu(self.pixel_norm(pixels).value), fine))
        filters = torch.stack([mlp(said[:, 2 + n]) for n, mlp in enumerate(self.filters)], 1)
        masks = filters @ pixels.to(self.dtype).flatten(1, 2).transpose(1, 2)
        scores = self.judge(said[:, 1]).float()
        scores = scores.sigmoid() if self.config.iou_prediction_use_sigmoid else scores
        margin = self._margin(masks[:, :1].float())
        return masks.unflatten(2, pixels.shape[1:3]), scores, margin, said

    def _margin(self, logits: Tensor) -> Tensor:
        """A mask is stable if a slightly higher threshold keeps nearly all of a lower one's."""
        config = self.config
        least = config.dynamic_multimask_stability_thresh * config.dynamic_multimask_via_stability
        delta = config.dynamic_multimask_stability_delta
        inner, outer = ((logits > level).float().mean(2) for level in (delta, -delta))
        return inner - least * outer
