"""Taking the whole-model graph, or its plan, through the parity gate."""

import logging
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from sam3_triton.artifacts.manifest import TOKENIZER, WHOLE
from sam3_triton.contract import DETECTOR
from sam3_triton.deployment import Deployment, ModelOptions
from sam3_triton.export import folders, onnx_files
from sam3_triton.export.bundle import Bundle
from sam3_triton.export.plans import ensure_plans
from sam3_triton.export.target import Target
from sam3_triton.host.gpus import cuda_obstacle
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.provision import answers, materials
from sam3_triton.provision.materials import Device
from sam3_triton.verify.gate import Refused, through_gate

log = logging.getLogger(__name__)


def accepted(onnx: Bundle, options: ModelOptions, target: Target | None = None) -> Bundle:
    """The graph, in FP32 if it must be, that passes as it is or as a plan for `target`."""
    graph = onnx.graphs[WHOLE]
    device: Device
    device, obstacle = ("cuda", cuda_obstacle()) if target else _onnx_device(onnx, options)
    if reason := obstacle if options.gate else "the parity gate is off":
        log.warning("The whole model has not been run, since %s. `sam3 verify` checks it.", reason)
        return onnx
    onnx_files.ensure_exports(onnx, [WHOLE])
    made = ensure_plans(onnx, target) if target else onnx
    beside = answers.answers_for(onnx, True, options.device).parent
    try:
        through_gate(_deployment(made, device, beside, options))
    except Refused as refusal:
        if onnx.weights is None or graph.recipe.precision == "fp32":
            raise
        log.warning("%s\nSTEPPING DOWN to fp32, which is slower.", refusal.report.summary)
        checkpoint = Checkpoint.at(onnx.weights, onnx.spec.image_size)
        objects = int(graph.tensors.outputs[0].dims[1])
        safer = onnx_files.cached_whole(checkpoint, "fp32", graph.recipe.prompts, objects)
        return accepted(safer, options, target)
    return onnx


def find(options: ModelOptions, only_if_alone: bool) -> Deployment | None:
    """The one in the folder that `options` names, if it has one."""
    if (folder := folders.exported_folder(options.checkpoint)) is None:
        return None
    as_plan = materials.choose_runtime(options) == "tensorrt" and folders.holds_plans(folder)
    bundle = folders.open_plans(folder) if as_plan else folders.open_onnx(folder)
    if WHOLE not in bundle.graphs or (only_if_alone and len(bundle.graphs) > 1):
        return None
    device = materials.choose_device(options, "tensorrt" if as_plan else "onnx")
    return _deployment(bundle, device, folder, options)


def _onnx_device(onnx: Bundle, options: ModelOptions) -> tuple[Device, str]:
    """Where ONNX Runtime would run the graph, and why it cannot, if so."""
    if not find_spec("onnxruntime"):
        return "cpu", "ONNX Runtime is not installed"
    anywhere = replace(options, device="auto") if options.device == "cuda" else options
    device = materials.choose_device(anywhere, "onnx")
    unfit = (device, onnx.graphs[WHOLE].recipe.precision) == ("cpu", "bf16")
    return device, "ONNX Runtime has no bf16 on a CPU" if unfit else ""


def _deployment(bundle: Bundle, device: Device, beside: Path, options: ModelOptions) -> Deployment:
    """Enough to check it by the answers in the folder `beside`."""
    graph = bundle.graphs[WHOLE]
    return Deployment(
        "tensorrt" if graph.recipe.tensorrt else "onnx",
        replace(bundle.spec, fingerprint=graph.recipe.checkpoint, image_size=graph.recipe.size),
        device,
        dict.fromkeys(DETECTOR, graph.recipe.precision),
        tokenizer=str(beside / TOKENIZER),
        files={WHOLE: str(graph.path)},
        plugins=options.plugins,
    )
