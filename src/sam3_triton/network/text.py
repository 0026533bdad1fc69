"""The text encoder: CLIP's causal transformer, projected to the pyramid's width."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sam3_triton.network import ops
from sam3_triton.network.config import Config, TextConfig
from sam3_triton.network.layers import Linear, Norm, SelfAttention, feed_forward
from sam3_triton.network.weights import Weights


class TextLayer(nn.Module):
    def __init__(self, config: TextConfig, w: Weights) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.layer_norm_eps
        self.norm1 = Norm(w / "layer_norm1", width, eps)
        self.attention = SelfAttention(
            w / "self_attn", width, config.num_attention_heads, "out_proj"
        )
        self.norm2 = Norm(w / "layer_norm2", width, eps)
        self.mlp = feed_forward(w / "mlp", config)

    def forward(self, stream: Tensor, update: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        stream, x, _ = self.norm1(stream, update)
        stream, x, _ = self.norm2(stream, self.attention(x, bias))
        return stream, self.mlp(x)


class TextEncoder(nn.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        text, w = config.text, weights / "text_encoder.text_model"
        width, length = text.hidden_size, text.max_position_embeddings
        self.words = nn.Buffer(w.read("embeddings.token_embedding.weight", text.vocab_size, width))
        position = w.exact.read("embeddings.position_embedding.weight", length, width)
        self.position = nn.Buffer(position[None])
        self.causal = nn.Buffer(torch.full((length, length), ops.MASKED, device=w.device).triu(1))
        self.layers = nn.ModuleList(
            TextLayer(text, w / "encoder.layers" / index) for index in range(text.num_hidden_layers)
        )
        self.norm = Norm(w / "final_layer_norm", width, text.layer_norm_eps)
        self.projection = Linear.read(weights / "text_projection", width, config.width)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        mask, length = attention_mask != 0, input_ids.shape[1]
        bias = self.causal[:length, :length] + ops.padding_bias(mask)
        stream, update = self.position[:, :length], F.embedding(input_ids, self.words)
        for layer in self.layers:
            stream, update = layer(stream, update, bias)
        return self.projection(self.norm(stream, update).value).float(), mask
