"""The query decoder, which refines one box for each query, and the scores of those boxes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sam3_triton.network import ops
from sam3_triton.network.config import Config, HeadConfig
from sam3_triton.network.layers import (
    ImageAttention,
    Linear,
    Norm,
    PlacedSelfAttention,
    PromptAttention,
    feed_forward,
    perceptron,
)
from sam3_triton.network.weights import Weights


def code_boxes(boxes: Tensor, width: int) -> Tensor:
    """[boxes, 4], cxcywh, as sine codes of y, x, w and h: [boxes, 2 x width]."""
    ordered = torch.cat([boxes[:, :2].flip(1), boxes[:, 2:]], 1)
    return ops.sine_embedding(ordered, width // 2).flatten(1)


@ops.replaceable
def move_boxes(
    boxes: Tensor, change: Tensor, width: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Shift [boxes, 4] in logit space. Returns them as cxcywh, as xyxy and as sine codes."""
    logits = torch.log(boxes.clamp(min=1e-3) / (1 - boxes).clamp(min=1e-3))
    moved = (logits + change).sigmoid()
    return moved, ops.corners(moved), code_boxes(moved, width).to(dtype)


class QueryLayer(nn.Module):
    def __init__(self, config: HeadConfig, w: Weights) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        self.self_attention = PlacedSelfAttention(w / "self_attn", width, heads)
        self.norm1 = Norm(w / "self_attn_layer_norm", width, post=True)
        self.prompt_attention = PromptAttention(w / "text_cross_attn", width, heads)
        self.norm2 = Norm(w / "text_cross_attn_layer_norm", width, post=True)
        self.image_attention = ImageAttention(w / "vision_cross_attn", width, heads)
        self.norm3 = Norm(w.exact / "vision_cross_attn_layer_norm", width)
        self.mlp = feed_forward(w.exact / "mlp", config)  # Meta keeps this one in FP32 too
        self.norm4 = Norm(w / "mlp_layer_norm", width, post=True)

    def read_prompt(
        self, x: ops.Normed, position: Tensor, prompt: Tensor, padding: Tensor
    ) -> ops.Normed:
        x = ops.add(x.stream, None, position, x.value.dtype)
        x = self.norm1(x.stream, self.self_attention(x), position)
        return self.norm2(x.stream, self.prompt_attention(x.placed, prompt, padding), position)

    def read_image(self, x: ops.Normed, *seen: Tensor) -> ops.Normed:
        """`seen` is the image's keys and values, then the column and row biases."""
        stream = self.norm3(x.stream, self.image_attention.attend(x.placed, *seen)).value
        return self.norm4(stream, self.mlp(stream))


class QueryDecoder(nn.Module):
    """Row 0 is the presence token. It carries a dummy box, so that no layer has to slice."""

    def __init__(self, config: Config, w: Weights) -> None:
        super().__init__()
        width, count, exact = config.width, config.queries.num_queries, w.exact
        self.grid, self.width, self.dtype = config.backbone.grid, width, w.dtype
        presence = exact.read("presence_token.weight", 1, width)
        self.start = nn.Buffer(
            torch.cat([presence, exact.read("query_embed.weight", count, width)])
        )
        boxes = exact.read("reference_points.weight", count, 4).sigmoid()
        boxes = torch.cat([boxes[:1], boxes])
        self.boxes, self.corners = nn.Buffer(boxes), nn.Buffer(ops.corners(boxes))
        self.codes = nn.Buffer(code_boxes(boxes, width).to(w.dtype))
        self.has_box = nn.Buffer(
            (torch.arange(count + 1, device=w.device) > 0).to(w.dtype)[:, None]
        )

        self.place = perceptron(w / "ref_point_head", 2 * width, width, width)
        self.edge_biases = nn.ModuleList(
            perceptron(
                exact / f"box_rpb_embed_{axis}", 2, width, config.queries.num_attention_heads
            )
            for axis in "xy"
        )
        self.layers = nn.ModuleList(
            QueryLayer(config.queries, w / "layers" / index)
            for index in range(config.queries.num_layers)
        )
        self.output_norm = Norm(exact / "output_layer_norm", width)
        self.box_head = perceptron(exact / "box_head", width, width, width, 4)
        self.presence_norm = Norm(exact / "presence_layer_norm", width)
        self.presence_head = perceptron(exact / "presence_head", width, width, width, 1)

    def forward(
        self, image: Tensor, placed: Tensor, prompt: Tensor, padding: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each query's features and xyxy box, and each prompt's presence logit."""
        prompts, rows = prompt.shape[0], self.start.shape[0]
        stream = self.start.repeat(prompts, 1, 1)
        x = ops.Normed(stream, stream.to(self.dtype), stream)
        boxes, codes = self.boxes.repeat(prompts, 1), self.codes.repeat(prompts, 1)
        corners: Tensor = self.corners  # the same for every prompt, so one bias serves them all
        layer: Any
        for layer in self.layers:
            x, seen = ops.together(
                partial(self._read_prompt, layer, x, codes, prompt, padding),
                partial(self._prepare_image, layer, corners, image, placed),
            )
            x = layer.read_image(x, *seen)
            features = self.output_norm(x.stream).value
            change = self.box_head(features).flatten(0, 1)
            boxes, corners, codes = move_boxes(boxes, change, self.width, self.dtype)
        presence = self.presence_head(self.presence_norm(x.stream[:, :1]).value)[:, 0]
        return features[:, 1:], corners.reshape(prompts, rows, 4)[:, 1:], presence.clamp(-10, 10)

    def _read_prompt(
        self, layer: QueryLayer, x: ops.Normed, codes: Tensor, prompt: Tensor, padding: Tensor
    ) -> ops.Normed:
        position = self.place(codes.reshape(prompt.shape[0], len(self.start), -1)) * self.has_box
        return layer.read_prompt(x, position, prompt, padding)

    def _prepare_image(
        self, layer: QueryLayer, corners: Tensor, image: Tensor, placed: Tensor
    ) -> list[Tensor]:
        corners = corners.reshape(-1, len(self.start), 4)
        biases = [
            ops.edge_bias(corners[..., axis::2], self.grid, tuple(mlp.buffers()))  # type: ignore[arg-type]
            for axis, mlp in enumerate(self.edge_biases)
        ]
        return [*layer.image_attention.keys_and_values(image, placed), *biases]


class Scorer(nn.Module):
    """How well each query matches the mean of its prompt's tokens."""

    def __init__(self, config: Config, w: Weights) -> None:
        super().__init__()
        width = config.width
        self.mlp = perceptron(w / "text_mlp", width, config.queries.intermediate_size, width)
        self.norm = Norm(w.exact / "text_mlp_out_norm", width)
        self.prompt_projection = Linear.read(w.exact / "text_proj", width, width)
        self.query_projection = Linear.read(w.exact / "query_proj", width, width)

    def summarise(self, prompt: Tensor, mask: Tensor) -> Tensor:
        real = mask.float()[..., None]
        prompt = self.norm(prompt, self.mlp(prompt)).value
        return self.prompt_projection((prompt * real).sum(1) / real.sum(1).clamp(min=1))

    def forward(self, queries: Tensor, mean: Tensor) -> Tensor:
        return (self.query_projection(queries) * mean[:, None]).sum(-1) * mean.shape[-1] ** -0.5
