"""The stage modules on a GPU: our kernels, in CUDA graphs.

Every batch size is captured at the start, and boxes and clicks are padded to their limit, so no
request meets a new shape. The full-resolution parts run one item at a time: they fill the GPU
anyway, and their memory then does not grow with the batch.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sam3_triton import kernels
from sam3_triton.contract import (
    BACKBONE_FEATURES,
    CLICK_DECODER,
    CLICK_NECK,
    DECODER,
    GEOMETRY,
    MAX_BOXES,
    MAX_CLICKS,
    MAX_OBJECTS,
    MAX_PROMPTS,
    PADDING_LABEL,
    STAGES,
    TEXT,
    VISION,
)
from sam3_triton.deployment import Deployment
from sam3_triton.errors import InvalidInput, SetupError
from sam3_triton.network import ops
from sam3_triton.network.decoder import Found
from sam3_triton.network.weights import DTYPES
from sam3_triton.runners.base import Runner, current_device, upload
from sam3_triton.runners.cuda_graphs import GraphPool
from sam3_triton.runners.pytorch import load_modules

log = logging.getLogger(__name__)

Tensors = Mapping[str, Tensor]
_OBJECTS_AT_ONCE = 2  # each has a copy of the image at the masks' resolution


class TunedRunner(Runner):
    only_queues = True

    def __init__(self, deployment: Deployment, stages: Sequence[str]) -> None:
        self.device = current_device(deployment.device)
        modules: dict[str, Any] = load_modules(deployment, stages, self.device)
        generation = kernels.generation(self.device) if kernels.available() else 0
        if deployment.fp8:
            if not generation:
                raise SetupError("fp8 needs compiled kernels")
            from sam3_triton.kernels import fp8

            if VISION in modules:
                fp8.quantise(modules[VISION].backbone)
        try:
            self._stages = _capture(modules, deployment, self.device, generation)
        except Exception as error:  # one kernel may not compile for a GPU that we have not tried
            if not generation or deployment.fp8 or isinstance(error, torch.OutOfMemoryError):
                raise
            log.warning(kernels.PLAIN, f"a kernel failed ({kernels.describe(error)})")
            self._stages = _capture(modules, deployment, self.device, 0)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def run(
        self, stage: str, inputs: Tensors, outputs: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        graphed = self._stages[stage]
        with graphed.pool.turn():
            return graphed.run(inputs, outputs)


def _capture(
    modules: Mapping[str, Any], deployment: Deployment, device: torch.device, generation: int
) -> dict[str, "_Stage"]:
    """With the kernels for that generation of GPU, or with none for 0."""
    stand_ins: ops.Replacements = {}
    if generation:
        from sam3_triton.kernels.stand_ins import for_generation

        stand_ins = for_generation(generation)
    stages: dict[str, _Stage] = {}
    for stage, module in modules.items():
        kind = _KINDS.get(stage, _Stage)
        host = stages.get(kind.guest_of)
        pool = host.pool if host else GraphPool(device, urgent=stage != VISION)
        # cuDNN would otherwise round the inputs of FP32 convolutions to TF32.
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with torch.no_grad(), exact, ops.replaced(stand_ins if kind.has_kernels else {}):
            stages[stage] = kind(stage, module, deployment, device, generation, pool)
    return stages


class _Stage:
    """A stage with no subclass of its own runs as its plain module."""

    guest_of = ""  # the stage whose graphs' memory it works in, if that one is in this process
    has_kernels = True

    def __init__(
        self,
        stage: str,
        module: Any,
        deployment: Deployment,
        device: torch.device,
        generation: int,
        pool: GraphPool,
    ) -> None:
        self.name, self.generation, self.pool = stage, generation, pool
        self.module, self.spec, self.device = module, deployment.spec, device
        self.dtype = DTYPES[deployment.precisions[stage]]
        # The decoder's working memory grows with its batch, so --max-batch bounds that too.
        most = {VISION: deployment.max_batch, DECODER: min(2 * deployment.max_batch, MAX_PROMPTS)}
        self.most = most.get(stage, MAX_PROMPTS)
        self.capture()

    def capture(self) -> None:
        pass

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        results = self.module(**{name: upload(x, self.device) for name, x in inputs.items()})
        return dict(zip(STAGES[self.name].output_names, results, strict=True))

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

    def feature_map(self, scale: int = 1, narrowing: int = 1) -> Tensor:
        side = self.spec.grid * scale
        return self.zeros(1, side, side, self.spec.width // narrowing).permute(0, 3, 1, 2)

    def lasting(self, like: Tensor) -> Tensor:
        """From the default stream's memory: each stream would hoard what the cache lets go."""
        layout = torch.channels_last if like.ndim == 4 else torch.contiguous_format
        with torch.cuda.stream(torch.cuda.default_stream(self.device)):
            tensor = torch.empty_like(like, memory_format=layout)
        tensor.record_stream(torch.cuda.current_stream(self.device))
        return tensor

    def capture_batches(self, function: Callable[[int], Any]) -> None:
        sizes = range(self.most, 0, -1)
        self.graphs = {size: self.pool.capture(partial(function, size)) for size in sizes}

    def count(self, batch: Tensor) -> int:
        _check(len(batch), 1, self.most, "items in its batch")
        return len(batch)


class _Vision(_Stage):
    def capture(self) -> None:
        size = self.spec.image_size
        self.images = self.zeros(self.most, 3, size, size)
        self.capture_batches(lambda count: self.module.backbone(self.images[:count]))
        self.tokens = self.graphs[1]().clone()
        self.neck = self.pool.capture(lambda: self.module.neck(self.tokens)[:3])

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        count = self.count(inputs["images"])
        _fill(self.images[:count], inputs["images"])
        out, backbone = {}, self.graphs[count]()
        if BACKBONE_FEATURES in (outputs or ()):
            out[BACKBONE_FEATURES] = self.lasting(backbone).copy_(backbone)
        for row, tokens in enumerate(backbone):
            self.tokens[0] = tokens
            for level, features in enumerate(self.neck()):
                name = f"fpn_feat_{level}"
                if not row:
                    out[name] = self.lasting(features.expand(count, -1, -1, -1))
                out[name][row] = features[0]
        return out | {"fpn_pos_2": self.module.neck.position.expand(count, -1, -1, -1)}


class _Text(_Stage):
    def capture(self) -> None:
        self.ids = self.zeros(self.most, self.spec.text_length, dtype=torch.int64)
        self.mask = torch.ones_like(self.ids)
        self.capture_batches(lambda count: self.module(self.ids[:count], self.mask[:count]))

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        count = self.count(inputs["input_ids"])
        ids, words = inputs["input_ids"], len(self.module.words)
        if not all(0 <= min(row) <= max(row) < words for row in ids.tolist()):  # or CUDA would die
            raise InvalidInput(f"input_ids must be from 0 to {words - 1}")
        _fill(self.ids[:count], ids)
        _fill(self.mask[:count], inputs["attention_mask"])
        features, mask = self.graphs[count]()
        return {"text_features": features.clone(), "text_mask": mask.clone()}


class _Geometry(_Stage):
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
        _check(boxes, 1, MAX_BOXES, "boxes")
        labels = inputs["input_boxes_labels"]
        _fill(self.image[0], inputs["fpn_feat_2"])
        _fill(self.image[1], inputs["fpn_pos_2"])
        if labels.is_cpu and labels.tolist() == [[PADDING_LABEL]]:
            features, mask = (x.clone() for x in self.without_boxes())
        else:
            # Cleared, so that one request's NaN cannot reach the next through its padding.
            _fill(self.boxes.zero_()[:count, :boxes], inputs["input_boxes"])
            _fill(self.labels.fill_(PADDING_LABEL)[:count, :boxes], labels)
            features, mask = (torch.cat([x[:, :boxes], x[:, -1:]], 1) for x in self.graphs[count]())
        return {"geometry_features": features, "geometry_mask": mask}


class _Decoder(_Stage):
    def capture(self) -> None:
        tokens = self.spec.text_length + MAX_BOXES + 1
        self.prompt = self.zeros(self.most, tokens, self.spec.width, dtype=torch.float32)
        self.mask = self.zeros(self.most, tokens, dtype=torch.bool)
        self.image = (self.feature_map(), self.feature_map())
        self.coarse, self.skips = self.feature_map(), (self.feature_map(4), self.feature_map(2))
        find = partial(self.module.find, *self.image)
        self.capture_batches(lambda n: find(self.prompt[:n], self.mask[:n]))
        # One prompt's queries leave most of the GPU idle, so its pixels are made meanwhile.
        self.with_pixels = self.pool.capture(
            lambda: find(self.prompt[:1], self.mask[:1], self.skips)
        )
        self.pixels = self.pool.capture(lambda: self.module.masks.pixels(self.coarse, *self.skips))

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        count, tokens = inputs["prompt_mask"].shape
        _check(count, 1, MAX_PROMPTS, "prompts")
        _check(tokens, 1, self.mask.shape[1], "prompt tokens")
        _fill(self.image[0], inputs["fpn_feat_2"])
        _fill(self.image[1], inputs["fpn_pos_2"])
        ranks = inputs.get("mask_ranks")
        if ranks is not None:
            for extreme in (min, max):
                _check(extreme(ranks.tolist()), 0, self.spec.queries - 1, "in mask_ranks")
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
            _fill(self.skips[0], inputs["fpn_feat_0"])
            _fill(self.skips[1], inputs["fpn_feat_1"])

        parts = []
        for start in range(0, count, self.most):
            size, rows = min(self.most, count - start), slice(start, start + self.most)
            _fill(self.prompt.zero_()[:size, :tokens], inputs["prompt_features"][rows])
            _fill(self.mask.zero_()[:size, :tokens], inputs["prompt_mask"][rows])
            found = self.with_pixels() if painted and size == 1 else self.graphs[size]()
            parts.append([tensor.clone() for tensor in found[:3]])
            if painted:
                self._paint_each(found, ranks, {name: x[rows] for name, x in painted.items()})
        scoring = map(torch.cat, zip(*parts, strict=True)) if parts[1:] else parts[0]
        return dict(zip(Found._fields[:3], scoring, strict=True)) | painted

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


class _ClickNeck(_Stage):
    guest_of, has_kernels = DECODER, False

    def capture(self) -> None:
        self.tokens = self.zeros(1, self.spec.grid**2, self.spec.backbone_width)
        self.graph = self.pool.capture(lambda: self.module(self.tokens))

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        _fill(self.tokens, inputs[BACKBONE_FEATURES])
        levels = (self.lasting(level).copy_(level) for level in self.graph())
        return dict(zip(STAGES[self.name].output_names, levels, strict=True))


class _ClickDecoder(_Stage):
    guest_of, has_kernels = DECODER, False

    def capture(self) -> None:
        self.most = _OBJECTS_AT_ONCE
        self.image = (self.feature_map(4, 8), self.feature_map(2, 4), self.feature_map())
        self.points = self.zeros(self.most, MAX_CLICKS + 2, 2, dtype=torch.float32)
        self.labels = self.zeros(self.most, MAX_CLICKS + 2, dtype=torch.int64)
        self.capture_batches(lambda n: self.module(*self.image, self.points[:n], self.labels[:n]))

    def run(self, inputs: Tensors, outputs: Sequence[str] | None) -> dict[str, Tensor]:
        count, points = inputs["point_labels"].shape
        _check(count, 1, MAX_OBJECTS, "objects")
        _check(points, 1, self.labels.shape[1], "points")
        for level, buffer in enumerate(self.image):
            _fill(buffer, inputs[f"click_feat_{level}"])
        parts = []
        for start in range(0, count, self.most):
            size, rows = min(self.most, count - start), slice(start, start + self.most)
            _fill(self.points.zero_()[:size, :points], inputs["points"][rows])
            _fill(self.labels.fill_(PADDING_LABEL)[:size, :points], inputs["point_labels"][rows])
            parts.append([tensor.clone() for tensor in self.graphs[size]()])
        joined = map(torch.cat, zip(*parts, strict=True)) if parts[1:] else parts[0]
        return dict(zip(STAGES[self.name].output_names, joined, strict=True))


_KINDS: dict[str, type[_Stage]] = {
    VISION: _Vision,
    TEXT: _Text,
    GEOMETRY: _Geometry,
    DECODER: _Decoder,
    CLICK_NECK: _ClickNeck,
    CLICK_DECODER: _ClickDecoder,
}


def _fill(buffer: Tensor, values: Tensor) -> None:
    # From pageable memory, the driver has taken its copy by the time that this returns.
    buffer.copy_(values, non_blocking=True)


def _check(count: int, fewest: int, most: int, what: str) -> None:
    if not fewest <= count <= most:
        raise InvalidInput(f"the call has {count} {what}; the stage takes {fewest} to {most}")
