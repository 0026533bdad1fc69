"""Finding a checkpoint by name, and what can be known without loading its weights."""

import json
import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from sam3_triton import demo
from sam3_triton.contract import DETECTOR, STAGES, TASKS, ModelSpec, stages_of
from sam3_triton.deployment import DEFAULT_CHECKPOINT
from sam3_triton.errors import CheckpointError, InvalidInput
from sam3_triton.host.cache import build_once, cache_dir
from sam3_triton.host.files import digest
from sam3_triton.network.config import Config, tensor_name

log = logging.getLogger(__name__)

MAX_SIZE = 2016
# In a checkpoint of ours that gained a task: the fingerprint that exemplars and runs know it by.
LINEAGE = "sam3-lineage.json"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: Config  # at the input size that was asked for

    @classmethod
    def open(cls, name: str | Path = DEFAULT_CHECKPOINT, size: int | None = None) -> "Checkpoint":
        """`name` is `demo`, `random`, a folder or a Hub repository.

        >>> Checkpoint.open("demo").spec.image_size
        252
        """
        folder = _locate(str(name))
        config = Config.parse(_read_json(folder / "config.json"))
        if size is not None:
            backbone = replace(config.backbone, image_size=_snap(size, config))
            config = replace(config, backbone=backbone)
        return cls(folder.name if Path(name).absolute() == folder else str(name), folder, config)

    @classmethod
    def at(cls, folder: Path, size: int) -> "Checkpoint":
        """A folder and a size that `open` has already settled and spoken of."""
        config = Config.parse(_read_json(folder / "config.json"))
        backbone = replace(config.backbone, image_size=size)
        return cls(folder.name, folder, replace(config, backbone=backbone))

    @property
    def tokenizer_file(self) -> Path:
        return self.folder / "tokenizer.json"

    @property
    def weight_files(self) -> list[Path]:
        single, index = (self.folder / f"model.safetensors{end}" for end in ("", ".index.json"))
        if single.exists() or not index.exists():
            files = [single]
        else:
            shards = set(_read_json(index).get("weight_map", {}).values())
            files = [self.folder / shard for shard in sorted(shards)]
        for file in files:
            if not file.is_file():
                raise CheckpointError(f"the checkpoint lacks {file}")
        return files

    @cached_property
    def stages(self) -> tuple[str, ...]:
        """Those of the tasks that it has weights for."""
        from safetensors import SafetensorError, safe_open

        names: list[str] = []
        for path in self.weight_files:
            with suppress(SafetensorError), safe_open(path, "np") as file:  # loading names a fault
                names += map(tensor_name, file.keys())
        return stages_of(
            task
            for task, needs in TASKS.items()
            if all(any(name.startswith(prefix) for name in names) for prefix in needs.weights)
        )

    @cached_property
    def spec(self) -> ModelSpec:
        return ModelSpec(
            image_size=self.config.backbone.image_size,
            grid=self.config.backbone.grid,
            width=self.config.width,
            queries=self.config.queries.num_queries,
            text_length=self.config.text.max_position_embeddings,
            name=self.name,
            fingerprint=self._fingerprint(),
            backbone_width=self.config.backbone.hidden_size,
            tracker=self.config.tracker,
        )

    def _fingerprint(self) -> str:
        own, lineage = self._digest(), self.folder / LINEAGE
        return str(_read_json(lineage).get(own, own)) if lineage.exists() else own

    def _digest(self) -> str:
        files = [self.folder / "config.json", *self.weight_files]
        # Every byte counts, since fine-tuning may change one small layer.
        return digest(*files, *[self.tokenizer_file] * self.tokenizer_file.exists())


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None


def _snap(size: int, config: Config) -> int:
    patch, trained = config.backbone.patch_size, config.backbone.image_size
    if not 2 * patch <= size <= max(MAX_SIZE, trained):
        raise InvalidInput(f"size is {size}; it must be from {2 * patch} to {MAX_SIZE}")
    snapped = round(size / patch) * patch
    if snapped != size:
        log.warning("Size %d is not a multiple of %d: using %d.", size, patch, snapped)
    if snapped != trained:
        log.warning("The model was trained at %d px: it is less accurate at %d.", trained, snapped)
    return snapped


def _locate(name: str) -> Path:
    if name == "demo":
        log.info(demo.NOTICE)
        return demo.CHECKPOINT
    if name == "random":
        log.info("These weights are random: good for timing, useless for answers.")
        return build_once(cache_dir("checkpoints", "random-3"), _write_random)
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").exists():
        raise CheckpointError(
            f"{name} has no config.json. A checkpoint folder holds config.json, tokenizer.json and "
            "safetensors files, as transformers saves them. Meta's sam3.pt is not read"
        )
    if path.is_dir():
        return path.absolute()
    if path.exists() or name.count("/") != 1 or name.startswith(("/", ".", "~")):
        raise CheckpointError(
            f"{name} is not a folder. A checkpoint is a folder with config.json, "
            "a Hub repository such as facebook/sam3, 'demo' or 'random'"
        )
    return _download(name)


def _download(repository: str) -> Path:
    import httpx
    from huggingface_hub import snapshot_download

    wanted = ["config.json", "tokenizer.json", "model*.safetensors", "model.safetensors.index.json"]
    try:
        folder = Path(snapshot_download(repository, allow_patterns=wanted))
        if not (folder / "config.json").exists():  # a refused download leaves an empty snapshot
            raise FileNotFoundError("its config.json was not fetched")
    except (OSError, ValueError, httpx.HTTPError) as error:
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise CheckpointError(
            f"there is no folder {repository}, and it cannot be downloaded ({cause})\n"
            "If the name is right and the network is up, the weights are gated:\n"
            f"  1. Ask for access at https://huggingface.co/{repository}\n"
            "  2. Create a token at https://huggingface.co/settings/tokens and set HF_TOKEN\n"
            "To try the server without them, use --checkpoint demo."
        ) from None
    return folder


def _write_random(folder: Path) -> None:
    """The full-size architecture with seeded weights, which load as slowly as the real ones."""
    import torch
    from safetensors.torch import save_file
    from torch import Tensor

    from sam3_triton.network.weights import Weights

    log.info("Writing 3.3 GB of random weights to %s, once.", folder.parent)
    generator = torch.Generator().manual_seed(0)
    tensors: dict[str, Tensor] = {}

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        # As transformers starts a model: normal weights, unit norms, zero biases.
        if name in tensors:  # two stages read it
            return tensors[name]
        if name.endswith("pred_obj_score_head.proj_out.bias"):
            tensors[name] = torch.full(shape, 5.0)  # a tracked object stays in view, and has a mask
        elif len(shape) > 1:
            tensors[name] = torch.empty(shape).normal_(std=0.02, generator=generator)
        else:
            tensors[name] = torch.full(shape, float(name.endswith("weight")))
        return tensors[name]

    raw, shards = {"model_type": "sam3"}, dict[str, str]()
    config, weights = Config.parse(raw), Weights(draw, torch.device("cpu"), torch.float32)
    (folder / "config.json").write_text(json.dumps(raw))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(demo.CHECKPOINT / name, folder / name)
    digests = []
    for number, stages in enumerate((DETECTOR, [x for x in STAGES if x not in DETECTOR]), 1):
        for stage in stages:
            resolve_name(STAGES[stage].module)(config, weights)
        save_file(tensors, folder / (shard := f"model-{number}.safetensors"), {"format": "pt"})
        shards |= dict.fromkeys(tensors, shard)
        tensors.clear()
        index = {"metadata": {}, "weight_map": shards}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        digests.append(Checkpoint("random", folder, config)._digest())
    (folder / LINEAGE).write_text(json.dumps({"format": 1, digests[1]: digests[0]}))
