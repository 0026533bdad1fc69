"""Finding a checkpoint by name, and what can be known without loading its weights."""

import json
import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from pkgutil import resolve_name

from sam3_triton import demo
from sam3_triton.contract import DETECTOR, STAGES, TASKS, TRACK, ModelSpec, stages_of, tasks_of
from sam3_triton.deployment import DEFAULT_CHECKPOINT
from sam3_triton.errors import CheckpointError, InvalidInput
from sam3_triton.host.cache import build_once, cache_dir
from sam3_triton.host.files import digest
from sam3_triton.network import conversion, hub
from sam3_triton.network.config import Config, tensor_name
from sam3_triton.network.sources import USUAL, WeightFiles, read_json, stacked_names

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
        """`name` is `demo`, `random`, a file, a folder, a Hub repository, or `BASE+FINE_TUNE`.

        >>> Checkpoint.open("demo").spec.image_size
        252
        """
        called, folder = _find(str(name))
        config = Config.parse(read_json(folder / "config.json"))
        if size is not None:
            backbone = replace(config.backbone, image_size=_snap(size, config))
            config = replace(config, backbone=backbone)
        checkpoint = cls(called, folder, config)
        if conversion.is_converted(folder):
            _tell_limits(checkpoint)
        return checkpoint

    @classmethod
    def at(cls, folder: Path, size: int) -> "Checkpoint":
        """A folder and a size that `open` has already settled and spoken of."""
        config = Config.parse(read_json(folder / "config.json"))
        backbone = replace(config.backbone, image_size=size)
        return cls(folder.name, folder, replace(config, backbone=backbone))

    @property
    def tokenizer_file(self) -> Path:
        return self.folder / "tokenizer.json"

    @property
    def weight_files(self) -> list[Path]:
        single, index = (self.folder / name for name in USUAL)
        return list(WeightFiles.at(single if single.exists() else index).files)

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
            and (task != TRACK or self.config.has_masks)  # tracks start from detections' masks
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
            masks=self.config.has_masks,
        )

    def _fingerprint(self) -> str:
        own, lineage = self._digest(), self.folder / LINEAGE
        return str(read_json(lineage).get(own, own)) if lineage.exists() else own

    def _digest(self) -> str:
        files = [self.folder / "config.json", *self.weight_files]
        # Every byte counts, since fine-tuning may change one small layer.
        return digest(*files, *[self.tokenizer_file] * self.tokenizer_file.exists())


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


def _find(name: str) -> tuple[str, Path]:
    """What to call the checkpoint, and its folder in transformers' layout."""
    names = stacked_names(name)
    # What is here comes first, so that its faults are told before anything is downloaded.
    here = {x: _source(x) for x in names if not hub.is_repository(x)}
    if names[0] in here and here[names[0]].adapter is not None:
        names.insert(0, _base(here[names[0]]))
    if here and names[0] in hub.METAS and not hub.is_cached(names[0]):
        conversion.check_alone(list(here.values()))
    sources = [here.get(x) or _source(x) for x in names]
    if sources[0].adapter is not None:  # one from the Hub
        sources.insert(0, _source(_base(sources[0])))
    if sources[0].adapter is not None:
        raise CheckpointError(f"{name} is an adapter for an adapter: name the model first")
    called = "+".join(x if hub.is_repository(x) else _last_part(x) for x in stacked_names(name))
    if len(sources) == 1 and conversion.is_ready(sources[0]):
        return called, sources[0].path.parent
    return called, conversion.converted(sources)


def _last_part(name: str) -> str:
    return Path(name).expanduser().absolute().name or name


def _source(name: str) -> WeightFiles:
    if name == "demo":
        log.info(demo.NOTICE)
        return WeightFiles.at(demo.CHECKPOINT)
    if name == "random":
        log.info("These weights are random: good for timing, useless for answers.")
        return WeightFiles.at(build_once(cache_dir("checkpoints", "random-3"), _write_random))
    if hub.is_repository(name):
        return WeightFiles.at(hub.download(name))
    if name and (path := Path(name).expanduser()).exists():
        return WeightFiles.at(path.absolute())
    raise CheckpointError(
        f"there is no file or folder {name}. A checkpoint is one of those, "
        "a Hub repository such as facebook/sam3, 'demo' or 'random'"
    )


def _base(adapter: WeightFiles) -> str:
    name = str((adapter.adapter or {}).get("base_model_name_or_path") or "")
    if name and (hub.is_repository(name) or Path(name).expanduser().exists()):
        return name
    folder = adapter.path.parent
    fault = f"was trained over {name}, which is not here" if name else "does not name its model"
    raise CheckpointError(
        f"the adapter {folder} {fault}. Name that model first, as in facebook/sam3+{folder}"
    )


@cache
def _tell_limits(checkpoint: "Checkpoint") -> None:
    name = checkpoint.name
    if borrowed := read_json(checkpoint.folder / conversion.RECORD).get("borrowed"):
        log.warning(
            "%s replaces the backbone that these were trained on: the %s. They may suit it less "
            "well, so try them on your own images.",
            name,
            ", the ".join(borrowed),
        )
    if not checkpoint.config.has_masks:
        log.warning("%s has no mask head: it finds boxes only.", name)
    if not checkpoint.config.clicks.iou_prediction_use_sigmoid:
        log.info("SAM 3.1's multiplex video tracker is not run: videos use the box tracker.")
    elif TRACK not in tasks_of(checkpoint.stages):
        log.info("%s has no video tracker: videos use the box tracker.", name)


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
