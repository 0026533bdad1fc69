"""The decoder stage: one image and several prompts in, boxes, scores and masks out."""

from typing import NamedTuple

from torch import Tensor, nn

from sam3_triton.network import ops
from sam3_triton.network.config import Config, HeadConfig
from sam3_triton.network.layers import Norm, PlacedSelfAttention, PromptAttention, feed_forward
from sam3_triton.network.masks import MaskHead
from sam3_triton.network.queries import QueryDecoder, Scorer
from sam3_triton.network.weights import Weights


class FusionLayer(nn.Module):
    """The stream enters the first layer as one image, so its self-attention runs only once."""

    def __init__(self, config: HeadConfig, w: Weights) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        self.norm1, self.norm2, self.norm3 = (Norm(w / f"layer_norm{n}", width) for n in (1, 2, 3))
        self.self_attention = PlacedSelfAttention(w / "self_attn", width, heads)
        self.prompt_attention = PromptAttention(w / "cross_attn", width, heads)
        self.mlp = feed_forward(w / "mlp", config)

    def forward(
        self,
        stream: Tensor,
        update: Tensor | None,
        position: Tensor,
        prompt: Tensor,
        padding: Tensor,
    ) -> tuple[Tensor, Tensor]:
        normed = self.norm1(stream, update, position)
        update, (k, v) = ops.together(
            lambda: self.self_attention(normed), lambda: self.prompt_attention.kv(prompt)
        )
        stream, x, _ = self.norm2(normed.stream, update)
        stream, x, _ = self.norm3(stream, self.prompt_attention.attend(x, k, v, padding))
        return stream, self.mlp(x)


class Found(NamedTuple):
    """Queries are sorted, best first. The last two mean nothing where masks were not wanted."""

    pred_boxes: Tensor
    pred_logits: Tensor
    presence_logits: Tensor
    filters: Tensor
    features: Tensor  # of each pixel, or the coarse ones that they are made from


class Decoder(nn.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        self.fusion = nn.ModuleList(
            FusionLayer(config.fusion, weights / "detr_encoder.layers" / index)
            for index in range(config.fusion.num_layers)
        )
        self.queries = QueryDecoder(config, weights / "detr_decoder")
        self.scorer = Scorer(config, weights / "dot_product_scoring")
        self.masks = MaskHead(config, weights / "mask_decoder")
        self.dtype = weights.dtype

    def find(
        self,
        fpn_feat_2: Tensor,
        fpn_pos_2: Tensor,
        prompt_features: Tensor,
        prompt_mask: Tensor,
        skips: tuple[Tensor, Tensor] | None = None,  # fpn_feat_0 and fpn_feat_1
        masks: bool = True,
    ) -> Found:
        """Without `skips`, nothing is done at the masks' resolution; without `masks`, at all."""
        position = ops.tokens(fpn_pos_2)
        prompt, padding = prompt_features.to(self.dtype), ops.padding_bias(prompt_mask)
        stream, update = ops.tokens(fpn_feat_2), None
        for layer in self.fusion:
            stream, update = layer(stream, update, position, prompt, padding)
        fused, image, placed = ops.add(stream, update, position, self.dtype)

        def without_queries() -> tuple[Tensor, Tensor]:
            mean = self.scorer.summarise(prompt_features, prompt_mask)
            if not masks:
                return mean, mean
            coarse = self.masks.coarse(fused, prompt, padding)
            return mean, self.masks.pixels(coarse, *skips) if skips else coarse

        (queries, boxes, presence), (mean, features) = ops.together(
            lambda: self.queries(image, placed, prompt, padding), without_queries, filler=True
        )
        logits, order = self.scorer(queries, mean).topk(queries.shape[1])
        boxes, queries = (
            x.gather(1, order[..., None].expand(-1, -1, x.shape[-1])) for x in (boxes, queries)
        )
        filters = self.masks.filters(queries) if masks else queries
        return Found(boxes, logits.clamp(-12, 12), presence, filters, features)

    def forward(
        self,
        fpn_feat_0: Tensor,
        fpn_feat_1: Tensor,
        fpn_feat_2: Tensor,
        fpn_pos_2: Tensor,
        prompt_features: Tensor,
        prompt_mask: Tensor,
        mask_ranks: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        skips = (fpn_feat_0, fpn_feat_1)
        found = self.find(fpn_feat_2, fpn_pos_2, prompt_features, prompt_mask, skips)
        pixels = found.features
        filters = found.filters if mask_ranks is None else found.filters.index_select(1, mask_ranks)
        semantic = self.masks.paint(self.masks.semantic_filter, pixels)
        return self.masks.paint(filters, pixels), *found[:3], semantic
