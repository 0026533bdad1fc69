"""One source's tensors under their plain names, checked against the places that they can fill."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from sam3_triton.errors import CheckpointError
from sam3_triton.network.config import TIED, Config
from sam3_triton.network.conversion.files import read_tensors
from sam3_triton.network.conversion.lora import Change, split_adapter
from sam3_triton.network.conversion.naming import (
    NameLayout,
    is_leftover,
    is_tracker_alone,
    layout_of,
    plain_name,
)
from sam3_triton.network.conversion.places import Placement, places
from sam3_triton.network.sources import WeightFiles

T = TypeVar("T")
_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


@dataclass(frozen=True)
class Contents:
    source: WeightFiles
    layout: NameLayout
    tensors: dict[str, Tensor]
    changes: dict[str, Change]  # an adapter's, by module

    @classmethod
    def read(cls, source: WeightFiles) -> "Contents":
        stored = {key: x for file in source.files for key, x in read_tensors(file).items()}
        changes: dict[str, Change] = {}
        if source.adapter is not None:
            stored, changes = split_adapter(stored, source.adapter, source.path)
        alone = source.tracker_alone or is_tracker_alone([*stored, *changes])
        tensors, changes = _renamed(stored, source, alone), _renamed(changes, source, alone)
        for name, twin in (TIED, TIED[::-1]):
            if twin in tensors:
                tensors.setdefault(name, tensors[twin])
        if not (source.config or {}).get("has_masks", True):  # an earlier conversion's blanks
            tensors = {key: x for key, x in tensors.items() if not key.startswith("mask_decoder.")}
        return cls(source, layout_of([*tensors, *(f"{x}." for x in changes)]), tensors, changes)

    def places(self, config: Config) -> dict[str, Placement]:
        """As this source names them."""
        every = places(config, self.layout is NameLayout.MULTIPLEX)
        return {
            x.name: x.unconverted() if self.layout is NameLayout.TRANSFORMERS else x for x in every
        }

    def check(self, config: Config) -> None:
        """Whatever it has must be known, and of the right shape and type."""
        shapes = {name: x.source_shape for x in self.places(config).values() for name in x.sources}
        modules = {_module(name): name for name in shapes if name.endswith("weight")}
        changes = {modules.get(name, f"{name}.weight"): x for name, x in self.changes.items()}
        self._check_names([*self.tensors, *changes], shapes)
        for name in sorted(shapes.keys() & self.tensors.keys()):
            tensor = self.tensors[name]
            if tensor.shape != shapes[name]:
                fault = f"has shape {list(tensor.shape)}, where the model has {list(shapes[name])}"
            elif tensor.dtype not in _TYPES or tensor.is_meta or tensor.layout != torch.strided:
                fault = f"is not a plain FP32, FP16 or BF16 tensor (its type is {tensor.dtype})"
            else:
                continue
            raise CheckpointError(f"in {self.source.path}, {name} {fault}")
        for name in sorted(shapes.keys() & changes.keys()):
            if not changes[name].fits(shapes[name]):
                raise CheckpointError(
                    f"in {self.source.path}, the change to {name} does not fit its shape, "
                    f"{list(shapes[name])}: the adapter is for another model"
                )

    def _check_names(self, names: list[str], known: Mapping[str, object]) -> None:
        unknown = [x for x in names if x not in known and not is_leftover(x, self.layout)]
        if not unknown:
            return
        path = self.source.path
        if lora := next((name for name in unknown if "lora_" in name), None):
            raise CheckpointError(
                f"{path} has LoRA's tensor {lora}, but not the settings to merge it with. Name the "
                "folder that PEFT's save_pretrained writes, or merge the model before saving it"
            )
        if 2 * len(unknown) > len(names):
            raise CheckpointError(
                f"{path} is not a checkpoint of SAM 3, which has no tensor {some(unknown)}"
            )
        raise CheckpointError(
            f"{path} has a tensor that SAM 3 does not, so its answers could be wrong here: "
            f"{some(unknown)}"
        )

    def lacks(self, place: Placement) -> list[str]:
        return [name for name in place.sources if name not in self.tensors]

    def touches(self, place: Placement) -> bool:
        return any(name in self.tensors or _module(name) in self.changes for name in place.sources)

    def apply(self, place: Placement, under: Tensor | None) -> Tensor | None:
        """The tensor for this place, given what the sources before this one have for it."""
        if not self.lacks(place):
            under = torch.cat([self.tensors[name][place.cut] for name in place.sources])
        if under is None or not self.changes:
            return under
        pieces = list(under.chunk(len(place.sources)))
        for n, name in enumerate(place.sources):
            if change := self.changes.get(_module(name)):
                merge = change.on_weight if name.endswith("weight") else change.on_bias
                pieces[n] = merge(pieces[n], place.cut)
        return torch.cat(pieces)


def some(names: Iterable[str]) -> str:
    first, *others = dict.fromkeys(names)
    return f"{first} (and {len(others):,} more)" if others else first


def _module(name: str) -> str:
    return re.sub(r"\.(in_proj_)?(weight|bias)$", "", name)


def _renamed(stored: Mapping[str, T], source: WeightFiles, tracker_alone: bool) -> dict[str, T]:
    keys: dict[str, str] = {}
    for key in stored:
        name = plain_name(key.replace(".base_layer", ""), tracker_alone)
        if keys.setdefault(name, key) != key:
            raise CheckpointError(f"{source.path} has one tensor twice: {keys[name]} and {key}")
    return {name: stored[key] for name, key in keys.items()}
