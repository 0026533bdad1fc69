"""Giving an export or a build the reference's answers, so that it can be checked anywhere."""

import logging
from functools import partial
from pathlib import Path

from sam3_triton.artifacts.manifest import ANSWERS, WHOLE, WHOLE_ANSWERS
from sam3_triton.contract import Precision
from sam3_triton.deployment import Deployment, DeviceChoice
from sam3_triton.export.bundle import Bundle
from sam3_triton.host import files
from sam3_triton.host.cache import build_once, cache_dir
from sam3_triton.host.gpus import cuda_obstacle
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.provision.materials import Device
from sam3_triton.verify import process, verdicts

log = logging.getLogger(__name__)


def attach(folder: Path, onnx: Bundle, device: DeviceChoice) -> None:
    """Put the answers for these graphs in the folder that has them, or their plans."""
    for whole in {name == WHOLE for name in onnx.graphs}:
        source = answers_for(onnx, whole, device)
        if source.exists():
            files.copy(source, folder / source.name)
        else:  # any that are there belong to what the folder held before
            (folder / source.name).unlink(missing_ok=True)


def answers_for(onnx: Bundle, whole: bool, device: DeviceChoice) -> Path:
    """Made from the weights, once. Without them, the file beside the graphs, if it exists."""
    name = WHOLE_ANSWERS if whole else ANSWERS
    if onnx.weights is None:
        return onnx.tokenizer.with_name(name)
    phrases = onnx.graphs[WHOLE].recipe.prompts if whole else []
    model = (onnx.spec.fingerprint, onnx.spec.image_size, files.digest(onnx.tokenizer))
    # All that the weights can do: a folder's stages may be written one by one.
    stages = () if whole else Checkpoint.at(onnx.weights, onnx.spec.image_size).stages
    key = files.short_hash(model, phrases, stages, verdicts.circumstances(on_gpu=False))
    return (
        build_once(cache_dir("answers", key), partial(_write, onnx, phrases, stages, device, name))
        / name
    )


def _write(
    onnx: Bundle,
    phrases: list[str],
    stages: tuple[str, ...],
    device: DeviceChoice,
    name: str,
    folder: Path,
) -> None:
    log.info("Asking the reference for its answers, once: they go with the files.")
    place: Device = "cpu" if device == "cpu" or cuda_obstacle() else "cuda"
    exact: dict[str, Precision] = dict.fromkeys(stages, "fp32")
    model = Deployment("torch", onnx.spec, place, exact, str(onnx.tokenizer), str(onnx.weights))
    process.write_answers(folder / name, model, phrases)
