"""The click decoder as the tracker uses it: on each object's own view of the frame."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sam3_triton.contract import CLICK_MASKS, CLICKED, NO_POINT, SEEDED
from sam3_triton.network import ops
from sam3_triton.network.clicks import ClickDecoder, head
from sam3_triton.network.config import Config
from sam3_triton.network.layers import Conv, Linear, Norm
from sam3_triton.network.weights import Weights


class SeedEncoder(nn.Module):
    """A mask as a prompt, by way of the image's size, as in training."""

    def __init__(self, config: Config, model: Weights) -> None:
        super().__init__()
        w, inner = model / "prompt_encoder.mask_embed", config.memory.mask_input_channels
        self.shrink = Conv(model / "mask_downsample", 1, 1, 4, 4)
        self.first = Conv(w / "conv1", 1, inner // 4, 2, 2)
        self.second = Conv(w / "conv2", inner // 4, inner, 2, 2)
        self.first_norm = Norm(w / "layer_norm1", inner // 4, eps=1e-6)
        self.second_norm = Norm(w / "layer_norm2", inner, eps=1e-6)
        self.project = Linear.read_1x1(w / "conv3", inner, config.width)
        self.size, self.side = config.backbone.image_size, config.backbone.grid * 4

    def forward(self, masks: Tensor) -> Tensor:
        x = F.interpolate(masks[:, None].float(), (self.size, self.size), mode="bilinear")
        x = self.shrink(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        x = F.interpolate(x, (self.side, self.side), mode="bilinear").permute(0, 2, 3, 1)
        x = F.gelu(self.first_norm(self.first(x)).value)
        return self.project(F.gelu(self.second_norm(self.second(x)).value)).flatten(1, 2)


class TrackDecoder(nn.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__()
        width, model = config.width, weights / "tracker_model"
        self.decoder, self.seeds = ClickDecoder(config, weights), SeedEncoder(config, model.exact)
        self.presence = head(model / "mask_decoder.pred_obj_score_head", width, width, 1)
        self.pointer = head(model / "object_pointer_proj", width, width, width)
        self.no_pointer = nn.Buffer(model.exact.read("no_object_pointer", 1, width))
        self.no_memory = nn.Buffer(model.exact.read("no_memory_embedding", 1, 1, width))
        self.no_seed = nn.Buffer(model.exact.read("prompt_encoder.no_mask_embed.weight", 1, width))

    def forward(
        self,
        click_feat_0: Tensor,
        click_feat_1: Tensor,
        track_features: Tensor,
        track_kinds: Tensor,
        points: Tensor,
        point_labels: Tensor,
        seed_masks: Tensor,
    ) -> tuple[Tensor, ...]:
        kinds = track_kinds[:, None, None]
        added = torch.where(kinds == SEEDED, self.seeds(seed_masks), self.no_seed)
        seen = (
            ops.tokens(track_features).float() + added + (kinds == CLICKED).float() * self.no_memory
        )
        return self._decode(click_feat_0, click_feat_1, seen, points, point_labels)

    def follow(
        self, click_feat_0: Tensor, click_feat_1: Tensor, track_features: Tensor
    ) -> tuple[Tensor, ...]:
        """`forward` where nothing prompts any object."""
        count, seen = len(track_features), ops.tokens(track_features) + self.no_seed
        labels = torch.full((count, 1), NO_POINT, device=seen.device)
        return self._decode(click_feat_0, click_feat_1, seen, seen.new_zeros(count, 1, 2), labels)

    def _decode(
        self, fine: Tensor, middle: Tensor, seen: Tensor, points: Tensor, labels: Tensor
    ) -> tuple[Tensor, ...]:
        decoder = self.decoder
        no_point = decoder.fixed[:, -1:]
        hints = torch.where(labels[..., None] == NO_POINT, no_point, decoder.points(points, labels))
        *masks, said = decoder.decode(fine, middle, seen, hints, labels)
        logits = self.presence(said[:, 0]).float()
        pointers = self.pointer(said[:, 2 : 2 + CLICK_MASKS]).float()
        return *masks, logits, torch.where(logits[..., None] > 0, pointers, self.no_pointer)
