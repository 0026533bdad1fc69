"""The files that a checkpoint's name stands for, without reading their weights."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sam3_triton.errors import CheckpointError

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
TRACKERS = ("sam3_tracker", "sam3_tracker_video")
MODEL_TYPES = ("sam3", "sam3_video", *TRACKERS)
ADAPTER_CONFIG = "adapter_config.json"
USUAL = ("model.safetensors", "model.safetensors.index.json")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
# What transformers' Trainer leaves beside the weights.
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "rng_state", "training_args")
MAPPED_BYTES = 100_000_000  # larger files are mapped, so overwriting one kills its reader


@dataclass(frozen=True)
class WeightFiles:
    """A model, a part of one or an adapter."""

    path: Path  # of the weights, or of their index
    files: tuple[Path, ...]
    config: dict[str, Any] | None  # the config.json beside them, if it is SAM 3's
    adapter: dict[str, Any] | None = None  # PEFT's

    @classmethod
    def at(cls, path: Path) -> "WeightFiles":
        path = _choose(path) if path.is_dir() else path
        files = _shards(path) if path.suffix == ".json" else (path,)
        if path.name in _ADAPTERS:
            return cls(path, files, None, read_json(path.with_name(ADAPTER_CONFIG)))
        return cls(path, files, _config_beside(path))

    @property
    def is_usual(self) -> bool:
        return self.path.name in USUAL

    @property
    def tracker_alone(self) -> bool:
        """Whether it says that it is of transformers' Sam3TrackerModel or its video twin."""
        wrapped = str((self.adapter or {}).get("auto_mapping"))
        return (self.config or {}).get("model_type") in TRACKERS or "Sam3Tracker" in wrapped


def stacked_names(name: str) -> list[str]:
    """`BASE+FINE_TUNE` as its parts. A plus sign in the name of a file is not one that joins."""
    pieces, names = name.split("+"), []
    while pieces:
        paths = (Path("+".join(pieces[:n])).expanduser() for n in range(1, len(pieces) + 1))
        count = max((n for n, path in enumerate(paths, 1) if path.exists()), default=1)
        if pieces[1:] and not (part := Path("+".join(pieces[:count])).expanduser()).exists():
            whole = Path("+".join(pieces)).expanduser()
            if whole.parent != part.parent and whole.parent.exists():  # a mistyped file in it
                count = len(pieces)
        names.append("+".join(pieces[:count]))
        pieces = pieces[count:]
    return names


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None


def weights_among(names: list[str]) -> list[str]:
    """Of the files in a folder, those that could be meant. An index stands for its shards."""
    whole = [name for name in USUAL if name in names][:1]
    if adapter := [name for name in _ADAPTERS if name in names][:1]:
        return whole + adapter
    names = sorted(name for name in names if not name.startswith((".", *_TRAINING_STATE)))
    indexes = [name for name in names if ".index." in name and name.endswith(".json")]
    return whole or indexes or [name for name in names if name.lower().endswith(SUFFIXES)]


def _choose(folder: Path) -> Path:
    found = weights_among([path.name for path in folder.iterdir() if not path.is_dir()])
    if not found:
        raise CheckpointError(
            f"{folder} has no weights: no model.safetensors, no .pt file and no adapter"
        )
    if found[-1] in _ADAPTERS and len(found) > 1:
        model, adapter = (folder / name for name in found)
        raise CheckpointError(
            f"{folder} has a model and an adapter, which may be merged into it already. "
            f"Name {model}, or {model}+{adapter}"
        )
    if len(found) > 1:
        raise CheckpointError(f"{folder} has {', '.join(found)}: name one of these files")
    return folder / found[0]


def _shards(index: Path) -> tuple[Path, ...]:
    shards = read_json(index).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise CheckpointError(f"{index} is neither weights nor their index: name its folder")
    files = tuple(index.parent / name for name in sorted(set(map(str, shards.values()))))
    for file in files:
        if not file.is_file():
            raise CheckpointError(f"the checkpoint lacks {file}")
    return files


def _config_beside(weights: Path) -> dict[str, Any] | None:
    path = weights.with_name("config.json")
    if weights.name in USUAL and path.exists():
        check_model_type(config := read_json(path), path)
        return config if "model_type" in config else None
    with suppress(CheckpointError):  # beside a loose file, it may be anything's
        if (config := read_json(path)).get("model_type") in MODEL_TYPES:
            return config
    return None


def check_model_type(config: dict[str, Any], place: object) -> None:
    if (kind := config.get("model_type", "sam3")) not in MODEL_TYPES:
        raise CheckpointError(f"{place} has model_type {kind!r}, which is not SAM 3")
