"""From the PyTorch modules to ONNX, with torch.onnx's dynamo exporter."""

import json
import logging
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.fx.config
from torch import Tensor, nn

from sam3_triton.artifacts.manifest import WHOLE
from sam3_triton.artifacts.tensors import shape_of
from sam3_triton.contract import (
    DECODER,
    GEOMETRY,
    PADDING_LABEL,
    TEXT,
    VISION,
    Range,
    StageSpec,
    axis_ranges,
)
from sam3_triton.export.bundle import Graph
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.network.stages import load_stages
from sam3_triton.outputs import put_in_place, replacing
from sam3_triton.pipeline.tokenizer import Tokenizer

OPSETS = {"fp32": 20, "fp16": 20, "bf16": 22}  # Conv takes BF16 only from 22
LARGEST_FILE = 2_000_000_000  # protobuf's limit is 2 GiB: larger weights go in a second file


class Typed(nn.Module):
    """A module whose outputs have the contract's types."""

    def __init__(self, model: nn.Module, tensors: StageSpec) -> None:
        super().__init__()
        self.model = model
        self.types = [getattr(torch, tensor.dtype) for tensor in tensors.outputs]
        self.more = {"all_outputs": True} if any(x.on_request for x in tensors.outputs) else {}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = zip(self.model(*inputs, **self.more), self.types, strict=True)
        return tuple(output.to(dtype) for output, dtype in outputs)


class WholeModel(nn.Module):
    """One image in; the best objects for fixed phrases out. The text encoder is left behind."""

    def __init__(self, checkpoint: Checkpoint, graph: Graph, device: str) -> None:
        super().__init__()
        phrases, length = graph.recipe.prompts, checkpoint.config.text.max_position_embeddings
        tokens = Tokenizer(checkpoint.tokenizer_file, length).encode(phrases)
        text_encoder = load_stages(checkpoint, [TEXT], device)[TEXT]
        text, mask = text_encoder(*(x.to(device) for x in tokens))
        self.text, self.text_mask = nn.Buffer(text), nn.Buffer(mask)
        self.no_boxes = nn.Buffer(text.new_zeros(1, 1, 4))
        self.no_labels = nn.Buffer(torch.full((1, 1), PADDING_LABEL, device=device))
        self.ranks = nn.Buffer(torch.arange(int(graph.tensors.outputs[0].dims[1]), device=device))
        self.vision, self.geometry, self.decoder = load_stages(
            checkpoint, [VISION, GEOMETRY, DECODER], device, graph.recipe.precision
        ).values()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pyramid = self.vision(images)
        # The geometry encoder's summary token counts even where there are no boxes.
        summary = self.geometry(self.no_boxes, self.no_labels, *pyramid[2:])[0][:, -1:]
        prompt = torch.cat([self.text, summary.expand(len(self.text), -1, -1)], 1)
        real = torch.cat([self.text_mask, self.text_mask[:, :1]], 1)  # a first token is always real
        masks, boxes, logits, presence, _ = self.decoder(*pyramid, prompt, real, self.ranks)
        count = len(self.ranks)
        return logits[:, :count].sigmoid() * presence.sigmoid(), boxes[:, :count].clamp(0, 1), masks


@torch.no_grad()
def export_graph(checkpoint: Checkpoint, graph: Graph, device: str) -> list[Path]:
    """Write `graph.path`. Returns the file of weights beside it, if it needs one."""
    tensors, precision = graph.tensors, graph.recipe.precision
    if graph.name == WHOLE:
        module: nn.Module = WholeModel(checkpoint, graph, device)
    else:
        module = load_stages(checkpoint, [graph.name], device, precision)[graph.name]
    ranges = axis_ranges(checkpoint.spec)
    model = _trace(Typed(module, tensors).eval(), tensors, ranges, OPSETS[precision], device)
    for value, tensor in zip(model.graph.inputs, tensors.inputs, strict=True):
        if tensor.picks:  # with a default, callers who do not know it still work
            every = np.arange(ranges[str(tensor.dims[0])].max, dtype=tensor.dtype)
            value.const_value = ir.tensor(every, name=value.name)
            model.graph.register_initializer(value)
    if graph.recipe.prompts:
        model.metadata_props["prompts"] = json.dumps(graph.recipe.prompts)
    return _save(model, graph.path)


def _trace(
    module: nn.Module, tensors: StageSpec, ranges: Mapping[str, Range], opset: int, device: str
) -> Any:
    sizes = {name: axis.example for name, axis in ranges.items()}
    examples = tuple(
        torch.ones(shape_of(x, sizes), dtype=getattr(torch, x.dtype), device=device)
        for x in tensors.inputs
    )
    axes = tuple(
        {index: dim for index, dim in enumerate(x.dims) if isinstance(dim, str)} or None
        for x in tensors.inputs
    )
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # They are slow to make, and are dropped below.
    torch.fx.config.do_not_emit_stack_traces = True  # type: ignore[attr-defined]
    with warnings.catch_warnings(action="ignore"):  # about the exporter's own internals
        program = torch.onnx.export(
            module,
            examples,
            input_names=tensors.input_names,
            output_names=tensors.all_output_names,
            dynamic_shapes=(axes,) if any(axes) else None,
            opset_version=opset,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model.graph
    # The exporter fixes an axis without a word if the code depends on its size.
    for value, wanted in zip(graph.inputs, tensors.inputs, strict=True):
        found = tuple(dim if isinstance(dim, int) else dim.value for dim in value.shape or ())
        if found != wanted.dims:
            raise RuntimeError(f"{wanted.name} was exported as {found}, not {wanted.dims}")
    for value, wanted in zip(graph.outputs, tensors.outputs, strict=True):
        value.shape = ir.Shape(wanted.dims)
    for node in graph:  # stack traces, which hold this machine's paths
        node.metadata_props.clear()
    graph.metadata_props.clear()
    return program.model


def _save(model: Any, path: Path) -> list[Path]:
    data = path.with_name(f"{path.name}.data")
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    if size <= LARGEST_FILE:
        with replacing(path) as partial:
            ir.save(model, partial, format="protobuf")
        data.unlink(missing_ok=True)
        return []
    scratch = path.with_name(f".{path.name}.partial")  # the graph refers to its data by name
    scratch.mkdir(exist_ok=True)
    try:
        ir.save(model, scratch / path.name, external_data=data.name, size_threshold_bytes=1 << 16)
        path.unlink(missing_ok=True)  # never an old graph over new weights
        for target in (data, path):
            put_in_place(scratch / target.name, target)
    finally:
        shutil.rmtree(scratch)
    return [data]
