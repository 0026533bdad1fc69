"""Checking a stack of sources, and writing the model that they make in transformers' layout."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from sam3_triton.errors import CheckpointError
from sam3_triton.network.config import Config
from sam3_triton.network.conversion.contents import Contents, some
from sam3_triton.network.conversion.places import Part, Placement, places
from sam3_triton.network.conversion.settings import raw_config
from sam3_triton.network.conversion.vocabulary import tokenizer_json
from sam3_triton.network.sources import WeightFiles

SHARD_BYTES = 1 << 27  # what is held in memory at a time
# A model has an optional part if it has any such tensor. The rest may come with another part.
_SIGNS: dict[Part, tuple[str, ...]] = {
    "mask head": ("mask_decoder.",),
    "click decoder": ("tracker_model.",),
    "video tracker": ("tracker_model.memory_attention.", "tracker_model.memory_encoder."),
}
_TRACKER = ("click decoder", "video tracker")
# With zeros for all else, these make every mask's logits far below zero.
_BLANKS = {
    "mask_decoder.mask_embedder.layers.2.bias": 1.0,
    "mask_decoder.instance_projection.bias": -10.0,
    "mask_decoder.semantic_projection.bias": -10.0,
}


class Stack:
    """Each source replaces or changes the tensors of those before it."""

    def __init__(self, sources: Sequence[WeightFiles]) -> None:
        self._contents = list(map(Contents.read, sources))
        self.raw = raw_config(self._contents)
        self.config = Config.parse(self.raw)
        for contents in self._contents:
            contents.check(self.config)
        self._layers = [(x, x.places(self.config)) for x in self._contents]

    def parts(self) -> set[Part]:
        """Those that it has. Raises if one of them is incomplete."""
        every = places(self.config)
        given = [x.name for x in every if any(self._has_any(x.name))]
        parts: set[Part] = {"backbone", "detector"}
        parts |= {x for x, signs in _SIGNS.items() if any(n.startswith(signs) for n in given)}
        # The tracker starts from the detector's masks, and cannot use SAM 3.1's click decoder.
        if "mask head" not in parts or not self.config.clicks.iou_prediction_use_sigmoid:
            parts.discard("video tracker")
        if missing := [x for x in every if x.part in parts and not self._giver(x.name)]:
            raise self._incomplete(missing)
        self._check_torn()
        return parts

    def _has_any(self, name: str) -> Iterator[bool]:
        for contents, own in self._layers:
            yield name in own and len(contents.lacks(own[name])) < len(own[name].sources)

    def _giver(self, name: str) -> Contents | None:
        whole = (x for x, own in reversed(self._layers) if name in own and not x.lacks(own[name]))
        return next(whole, None)

    def _check_torn(self) -> None:
        """A place that several tensors fill takes them all from one source."""
        for contents, own in self._layers:
            for place in own.values():
                if 0 < len(lacking := contents.lacks(place)) < len(place.sources):
                    raise CheckpointError(f"{contents.source.path} has no tensor {some(lacking)}")

    def _incomplete(self, missing: list[Placement]) -> CheckpointError:
        contents, own = self._layers[0]
        names = [name for x in missing for name in contents.lacks(own.get(x.name, x))]
        path = contents.source.path
        return CheckpointError(
            f"{path} has no tensor {some(names)}. If it is meant to hold only a part of the "
            f"model, name the whole one first, as in facebook/sam3+{path}"
        )

    def borrowed(self, parts: set[Part]) -> list[Part]:
        """The parts that lie under a source which has changed the backbone, but not them."""
        latest: dict[Part, int] = {}
        for number, (contents, own) in enumerate(self._layers):
            latest |= {x.part: number for x in own.values() if contents.touches(x)}
        # An adapter is trained with the whole of the model that it wraps.
        top = self._contents[latest["backbone"]]
        wrapped = _TRACKER if top.source.tracker_alone else ("detector", "mask head")
        unknown = parts - set(wrapped if top.source.adapter else ())
        under = [x for x in latest if x in unknown and latest[x] < latest["backbone"]]
        return under if under and self._changes_backbone() else []

    def _changes_backbone(self) -> bool:
        """A trainer saves a frozen one too."""
        for name in (x.name for x in places(self.config) if x.part == "backbone"):
            before: Tensor | None = None
            for contents, own in (layer for layer in self._layers if name in layer[1]):
                after = contents.apply(own[name], before)
                if before is not None and after is not None and not torch.equal(before, after):
                    return True
                before = after
        return False

    def tensor(self, name: str) -> Tensor:
        tensor = None
        for contents, own in self._layers:
            tensor = contents.apply(own[name], tensor) if name in own else tensor
        assert tensor is not None
        if not tensor.isfinite().all():
            contents, own = next(x for x in reversed(self._layers) if name in x[1])
            raise CheckpointError(
                f"{own[name].sources[0]} is not finite with {contents.source.path}: the training "
                "has diverged, or the file is damaged"
            )
        return tensor.float() if tensor.dtype == torch.float64 else tensor


def check(sources: Sequence[WeightFiles]) -> None:
    Stack(sources)


def write(sources: Sequence[WeightFiles], folder: Path) -> list[Part]:
    """Gives the parts that are `borrowed`."""
    stack = Stack(sources)
    parts = stack.parts()
    (folder / "tokenizer.json").write_bytes(tokenizer_json(sources, stack.config.text.vocab_size))
    raw = stack.raw | ({} if "mask head" in parts else {"has_masks": False})
    (folder / "config.json").write_text(json.dumps(raw, indent=1, sort_keys=True))
    index: dict[str, str] = {}
    for number, shard in enumerate(_shards(stack, parts), 1):
        save_file(shard, folder / (name := f"model-{number:05}.safetensors"), {"format": "pt"})
        (folder / name).chmod((folder / "config.json").stat().st_mode)  # it is made private
        index |= dict.fromkeys(shard, name)
        shard.clear()
    text = json.dumps({"metadata": {}, "weight_map": index})
    (folder / "model.safetensors.index.json").write_text(text)
    return stack.borrowed(parts)


def _shards(stack: Stack, parts: set[Part]) -> Iterator[dict[str, Tensor]]:
    shard, size = dict[str, Tensor](), 0
    for place in places(stack.config):
        if place.part in parts:
            tensor = stack.tensor(place.name)
        elif place.part == "mask head":  # so that the decoder is the same in every runtime
            tensor = torch.full(place.shape, _BLANKS.get(place.name, 0.0))
        else:
            continue
        if size >= SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        prefix = "" if place.name.startswith("tracker_") else "detector_model."
        shard[prefix + place.name] = tensor.contiguous()
        size += tensor.nbytes
    yield shard
