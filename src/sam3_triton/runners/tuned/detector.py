"""The detector's stages in CUDA graphs."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from sam3_triton import kernels
from sam3_triton.contract import BACKBONE_FEATURES, MAX_BOXES, MAX_PROMPTS, PADDING_LABEL
from sam3_triton.errors import InvalidInput
from sam3_triton.network import ops
from sam3_triton.network.decoder import Found
from sam3_triton.runners.base import SKETCH, upload
from sam3_triton.runners.cuda_graphs import CudaGraph
from sam3_triton.runners.tuned.stage import Stage, Tensors, check, fill

# A few phrases take as long as the weights take to arrive, so many go at once. Most are short,
# and no token sees those after it, so their padding is left out.
SHORT_BATCHES, _LONG_BATCH, _SHORT = (96, 48, 16), 32, 8


class VisionGraphs(Stage):
    def capture(self) -> None:
        size = self.spec.image_size
        self.images = self.zeros(self.most, 3, size, size)
        self.capture_batches(lambda count: self.module.backbone(self.images[:count]))
        self.tokens = self.graphs[1]().clone()
        self.neck = self.pool.capture(lambda: self.module.neck(self.tokens)[:3])

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        count = self.count(inputs["images"])
        fill(self.images[:count], inputs["images"])
        out, backbone = {}, self.graphs[count]()
        if BACKBONE_FEATURES in (outputs or ()):
            out[BACKBONE_FEATURES] = self.lasting(backbone).copy_(backbone)
        if list(outputs or ()) == [BACKBONE_FEATURES]:
            return out
        for row, tokens in enumerate(backbone):
            self.tokens[0] = tokens
            for level, features in enumerate(self.neck()):
                name = f"fpn_feat_{level}"
                if not row:
                    out[name] = self.lasting(features.expand(count, -1, -1, -1))
                out[name][row] = features[0]
        return out | {"fpn_pos_2": self.module.neck.position.expand(count, -1, -1, -1)}


class TextGraphs(Stage):
    def capture(self) -> None:
        self.most, length = SHORT_BATCHES[0], self.spec.text_length
        self.ids = self.zeros(self.most, length, dtype=torch.int64)
        self.mask = torch.ones_like(self.ids)

        def graphs(sizes: Sequence[int], tokens: int) -> dict[int, CudaGraph[Sequence[Tensor]]]:
            ids, mask = self.ids[:, :tokens], self.mask[:, :tokens]
            return {n: self.pool.capture(partial(self.module, ids[:n], mask[:n])) for n in sizes}

        self.graphs = graphs([_LONG_BATCH, *range(MAX_PROMPTS, 0, -1)], length)
        self.short = graphs(SHORT_BATCHES, _SHORT)

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        ids, mask, words = inputs["input_ids"], inputs["attention_mask"], len(self.module.words)
        count = self.count(ids)
        if not 0 <= (own := ids.cpu().numpy()).min() <= own.max() < words:  # or CUDA would die
            raise InvalidInput(f"input_ids must be from 0 to {words - 1}")
        short = count > MAX_PROMPTS and not mask[:, _SHORT:].any()
        graphs, parts = self.short if short else self.graphs, []
        for start in range(0, count, most := max(graphs)):
            size, rows = min(most, count - start), slice(start, start + most)
            fill(self.ids[:size], ids[rows])
            fill(self.mask[:size], mask[rows])
            features, real = graphs[min(n for n in graphs if n >= size)]()
            parts.append([features[:size].clone(), real[:size].clone()])
        features, real = _joined(parts)
        if gap := ids.shape[1] - real.shape[1]:
            features, real = F.pad(features, (0, 0, 0, gap)), F.pad(real, (0, gap))
        return {"text_features": features, "text_mask": real}


class GeometryGraphs(Stage):
    def capture(self) -> None:
        self.boxes = self.zeros(self.most, MAX_BOXES, 4, dtype=torch.float32)
        self.labels = self.zeros(self.most, MAX_BOXES, dtype=torch.int64)
        self.image = (self.feature_map(), self.feature_map())
        self.capture_batches(lambda n: self.module(self.boxes[:n], self.labels[:n], *self.image))
        self.no_boxes = (
            self.zeros(1, 1, self.spec.width, dtype=torch.float32),
            torch.full((1, 1), PADDING_LABEL, device=self.device),
            ops.tokens(self.image[0]),
        )
        self.without_boxes = self.pool.capture(
            lambda: self.module.encode(*self.no_boxes, self.image[1])
        )

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        count, boxes = self.count(inputs["input_boxes"]), inputs["input_boxes"].shape[1]
        check(boxes, 1, MAX_BOXES, "boxes")
        labels = inputs["input_boxes_labels"]
        fill(self.image[0], inputs["fpn_feat_2"])
        fill(self.image[1], inputs["fpn_pos_2"])
        if labels.is_cpu and labels.tolist() == [[PADDING_LABEL]]:
            features, mask = (x.clone() for x in self.without_boxes())
        else:
            # Cleared, so that one request's NaN cannot reach the next through its padding.
            fill(self.boxes.zero_()[:count, :boxes], inputs["input_boxes"])
            fill(self.labels.fill_(PADDING_LABEL)[:count, :boxes], labels)
            features, mask = (torch.cat([x[:, :boxes], x[:, -1:]], 1) for x in self.graphs[count]())
        return {"geometry_features": features, "geometry_mask": mask}


class DecoderGraphs(Stage):
    def capture(self) -> None:
        tokens = self.spec.text_length + MAX_BOXES + 1
        self.prompt = self.zeros(self.most, tokens, self.spec.width, dtype=torch.float32)
        self.mask = self.zeros(self.most, tokens, dtype=torch.bool)
        self.image = (self.feature_map(), self.feature_map())
        self.coarse, self.skips = self.feature_map(), (self.feature_map(4), self.feature_map(2))
        find = partial(self.module.find, *self.image)
        self.capture_batches(lambda n: find(self.prompt[:n], self.mask[:n]))
        self.only_boxes = self.pool.capture(lambda: find(self.prompt, self.mask, masks=False))
        # One prompt's queries leave most of the GPU idle, so its pixels are made meanwhile.
        self.with_pixels = self.pool.capture(
            lambda: find(self.prompt[:1], self.mask[:1], self.skips)
        )
        self.pixels = self.pool.capture(lambda: self.module.masks.pixels(self.coarse, *self.skips))

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        count, tokens = inputs["prompt_mask"].shape
        check(count, 1, MAX_PROMPTS, "prompts")
        check(tokens, 1, self.mask.shape[1], "prompt tokens")
        fill(self.image[0], inputs["fpn_feat_2"])
        fill(self.image[1], inputs["fpn_pos_2"])
        ranks = inputs.get("mask_ranks")
        if ranks is not None:
            for extreme in (min, max):
                check(extreme(ranks.tolist()), 0, self.spec.queries - 1, "in mask_ranks")
            ranks = upload(ranks, self.device)
        counts = {
            "pred_masks": self.spec.queries if ranks is None else len(ranks),
            "semantic_seg": 1,
        }
        painted = {
            name: self.coarse.new_empty(count, masks, *self.skips[0].shape[2:])
            for name, masks in counts.items()
            if outputs is None or name in outputs
        }
        if painted:
            self._fill_skips(inputs)

        parts, names = [], [*Found._fields[:3], *(x for x in SKETCH if x in (outputs or ()))]
        for start in range(0, count, self.most):
            size, rows = min(self.most, count - start), slice(start, start + self.most)
            fill(self.prompt.zero_()[:size, :tokens], inputs["prompt_features"][rows])
            fill(self.mask.zero_()[:size, :tokens], inputs["prompt_mask"][rows])
            if painted or names[3:]:
                found = self.with_pixels() if painted and size == 1 else self.graphs[size]()
            else:
                found = self.only_boxes() if size == self.most else self.graphs[size]()
            parts.append([getattr(found, name).clone() for name in names])
            if painted:
                self._paint_each(found, ranks, {name: x[rows] for name, x in painted.items()})
        return dict(zip(names, _joined(parts), strict=True)) | painted

    def paint(self, pyramid: Tensors, sketches: Sequence[Sequence[Tensor]]) -> Tensor:
        self._fill_skips(pyramid)
        counts = [len(filters) for _, filters in sketches]
        logits = self.coarse.new_empty(sum(counts), *self.skips[0].shape[2:])
        for (coarse, filters), out in zip(sketches, logits.split(counts), strict=True):
            self.coarse.copy_(coarse)
            self._paint(filters, self.pixels(), out)
        return logits

    def _fill_skips(self, pyramid: Tensors) -> None:
        for level, buffer in enumerate(self.skips):
            fill(buffer, pyramid[f"fpn_feat_{level}"])

    def _paint_each(self, found: Found, ranks: Tensor | None, painted: Tensors) -> None:
        filters = {
            "pred_masks": found.filters if ranks is None else found.filters[:, ranks],
            "semantic_seg": self.module.masks.semantic_filter.expand(len(found.filters), -1, -1),
        }
        for row, pixels in enumerate(found.features.split(1)):
            if pixels.shape == self.coarse.shape:
                self.coarse.copy_(pixels)
                pixels = self.pixels()
            for name, masks in painted.items():
                self._paint(filters[name][row], pixels, masks[row])

    def _paint(self, filters: Tensor, pixels: Tensor, out: Tensor) -> None:
        if self.generation >= kernels.AMPERE:
            from sam3_triton.kernels.pixels import paint

            paint(filters, pixels, out)
        else:
            out.copy_(self.module.masks.paint(filters[None], pixels)[0])


def _joined(parts: list[list[Tensor]]) -> list[Tensor]:
    return [*map(torch.cat, zip(*parts, strict=True))] if parts[1:] else parts[0]
