"""The full-size architecture with seeded random weights, for benchmarks."""

import json
import logging
import shutil
from pathlib import Path
from pkgutil import resolve_name

from sam3_triton import demo
from sam3_triton.contract import STAGES
from sam3_triton.host.cache import build_once, cache_dir
from sam3_triton.network.config import Config

log = logging.getLogger(__name__)


def random_checkpoint() -> Path:
    """A folder like any other checkpoint, so that loading it costs what the real one does."""
    return build_once(cache_dir("checkpoints", "random-1"), _write)


def _write(folder: Path) -> None:
    import torch
    from safetensors.torch import save_file
    from torch import Tensor

    from sam3_triton.network.weights import Weights

    log.info("Writing 3.3 GB of random weights to %s, once.", folder.parent)
    generator = torch.Generator().manual_seed(0)
    tensors: dict[str, Tensor] = {}

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        # As transformers starts a model: normal weights, unit norms, zero biases.
        if len(shape) > 1:
            tensors[name] = torch.empty(shape).normal_(std=0.02, generator=generator)
        else:
            tensors[name] = torch.full(shape, float(name.endswith("weight")))
        return tensors[name]

    raw = {"model_type": "sam3"}
    for stage in STAGES.values():
        resolve_name(stage.module)(
            Config.parse(raw), Weights(draw, torch.device("cpu"), torch.float32)
        )
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(raw))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(demo.CHECKPOINT / name, folder / name)
