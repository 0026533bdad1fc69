"""Download, export and build whatever a runtime needs, unless it is there already."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from sam3_triton.contract import MAX_IMAGES, TRACK, TRACKING, VISION, Precision, stages_of, tasks_of
from sam3_triton.deployment import Deployment, ModelOptions, Runtime
from sam3_triton.errors import CheckpointError, InvalidInput, SetupError, require_extra
from sam3_triton.export import folders
from sam3_triton.export.bundle import Bundle
from sam3_triton.export.folders import exported_folder
from sam3_triton.export.onnx_files import cached_exports, ensure_exports
from sam3_triton.export.plans import ensure_plans
from sam3_triton.export.target import Target
from sam3_triton.host.cache import hold
from sam3_triton.host.gpus import claim_gpus, cuda_obstacle, first_gpu
from sam3_triton.network.checkpoint import Checkpoint

log = logging.getLogger(__name__)

Device = Literal["cpu", "cuda"]
Safer = Mapping[str, Precision] | None


def materialise(
    options: ModelOptions, safer: Safer = None, without: Collection[str] = ()
) -> Deployment:
    """Files that are ready to run. This imports no torch and creates no CUDA context.

    `safer` overrides the precision of single stages, and the tasks `without` are left out. The
    runtime `auto` is the first of `runtimes_for` the checkpoint.
    """
    require_extra("torch", "Running the model", "torch", "safetensors", "tokenizers", "ftfy")
    runtime = choose_runtime(options)
    if options.plugins and runtime != "tensorrt":
        log.warning("Plugins are for TensorRT: the %s runtime does not load them.", runtime)
    device = choose_device(options, runtime)
    precision = choose_precision(options, runtime, device)
    if runtime == "torch":
        checkpoint = Checkpoint.open(options.checkpoint, options.size)
        return Deployment(
            runtime,
            checkpoint.spec,
            device,
            _precisions(checkpoint, precision, safer, without),
            tokenizer=str(checkpoint.tokenizer_file),
            weights=str(checkpoint.folder),
            max_batch=options.max_batch,
            fp8=options.precision == "fp8",
        )
    if runtime == "onnx":
        bundle = onnx_source(options, precision, safer, without)
        if device == "cpu" and any(g.recipe.precision == "bf16" for g in bundle.graphs.values()):
            raise InvalidInput("ONNX Runtime cannot run bf16 on a CPU: use fp32 or fp16")
        ensure_exports(bundle)
        return to_deployment(bundle, runtime, device, options.max_batch)
    return _plans(options, precision, safer, without)


def runtimes_for(checkpoint: str) -> tuple[Runtime, ...]:
    """The runtimes that this checkpoint or folder can feed, its own first."""
    if (folder := exported_folder(checkpoint)) is None:
        return ("torch", "onnx", "tensorrt")
    if not folders.holds_plans(folder):
        return ("onnx", "tensorrt")
    return ("tensorrt", "onnx") if folders.holds_onnx(folder) else ("tensorrt",)


def choose_device(options: ModelOptions, runtime: Runtime) -> Device:
    if runtime == "onnx" and find_spec("onnxruntime") is None:
        require_extra("gpu" if first_gpu() else "cpu", "The onnx runtime", "onnxruntime")
    if options.device == "cpu":
        if runtime == "tensorrt":
            raise InvalidInput("the tensorrt runtime needs a GPU, and the device is cpu")
        return "cpu"
    obstacle = cuda_obstacle()
    if runtime == "onnx" and not obstacle:
        import onnxruntime

        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            obstacle = "this ONNX Runtime has no CUDA: install the 'gpu' extra in place of 'cpu'"
    if not obstacle:
        return "cuda"
    if options.device == "cuda" or runtime == "tensorrt":
        needs = "the device is cuda" if options.device == "cuda" else "TensorRT plans need a GPU"
        raise SetupError(f"{needs}, but {obstacle}; `sam3 doctor` says more")
    if claim_gpus():
        log.warning("Using the CPU, which is far slower: %s.", obstacle)
    return "cpu"


def choose_precision(options: ModelOptions, runtime: Runtime, device: Device) -> Precision:
    if options.precision == "auto":
        return "fp16" if device == "cuda" else "fp32"
    if options.precision != "fp8":
        return options.precision
    if runtime != "torch":
        raise InvalidInput(
            "fp8 exists only in the torch runtime; ONNX files and plans are fp32, fp16 or bf16"
        )
    return "fp16"


def onnx_source(
    options: ModelOptions, precision: Precision, safer: Safer = None, without: Collection[str] = ()
) -> Bundle:
    """The ONNX files: those in a folder, or those that a checkpoint is to give."""
    if (folder := exported_folder(options.checkpoint)) is None:
        checkpoint = Checkpoint.open(options.checkpoint, options.size)
        return cached_exports(checkpoint, _precisions(checkpoint, precision, safer, without))
    bundle = folders.servable(folders.open_onnx(folder), folder, without)
    check_fixed(bundle, folder, options, safer)
    return bundle


def check_fixed(bundle: Bundle, folder: Path, options: ModelOptions, safer: Safer = None) -> None:
    """Without weights, the size and the precision are what they are."""
    size, patch = bundle.spec.image_size, bundle.spec.image_size // bundle.spec.grid
    fix = "make the files again from the checkpoint"
    if options.size is not None and round(options.size / patch) * patch != size:
        raise InvalidInput(f"size is {options.size}, but {folder} was made for {size}: {fix}")
    found = {name: graph.recipe.precision for name, graph in bundle.graphs.items()}
    if options.precision not in ("auto", *found.values()):
        held = " and ".join(sorted(set(found.values())))
        raise InvalidInput(f"precision is {options.precision}, but {folder} holds {held}: {fix}")
    for stage, precision in (safer or {}).items():
        if found[stage] != precision:
            raise CheckpointError(f"{folder} has {stage} in {found[stage]}, not {precision}: {fix}")


def to_deployment(
    bundle: Bundle, runtime: Runtime, device: Device, max_batch: int, plugins: tuple[str, ...] = ()
) -> Deployment:
    for graph in bundle.graphs.values():
        hold(graph.folder)
    stages = stages_of(tasks_of(bundle.graphs))
    return Deployment(
        runtime,
        bundle.spec,
        device,
        {stage: bundle.graphs[stage].recipe.precision for stage in stages},
        tokenizer=str(bundle.tokenizer),
        weights=str(bundle.weights or ""),
        files={stage: str(bundle.graphs[stage].path) for stage in stages},
        max_batch=max_batch,
        published=bundle.published,
        plugins=plugins,
    )


def choose_runtime(options: ModelOptions) -> Runtime:
    possible = runtimes_for(options.checkpoint)
    runtime = possible[0] if options.runtime == "auto" else options.runtime
    if runtime not in possible:
        needs = "weights" if runtime == "torch" else "ONNX files"
        raise InvalidInput(
            f"the {runtime} runtime needs {needs}, and {options.checkpoint} has none: "
            f"use --runtime {' or '.join(possible)}"
        )
    choose_precision(options, runtime, "cpu")  # bad options come before what the machine lacks
    return runtime


def _precisions(
    checkpoint: Checkpoint, precision: Precision, safer: Safer, without: Collection[str]
) -> dict[str, Precision]:
    stages = stages_of(task for task in tasks_of(checkpoint.stages) if task not in without)
    return {stage: (safer or {}).get(stage, precision) for stage in stages}


def _plans(
    options: ModelOptions, precision: Precision, safer: Safer, without: Collection[str]
) -> Deployment:
    target = Target.here(options.max_batch, options.plugins)
    folder = exported_folder(options.checkpoint)
    if folder is None or not folders.holds_plans(folder):
        plans = ensure_plans(onnx_source(options, precision, safer, without), target)
        return to_deployment(plans, "tensorrt", "cuda", target.max_batch, target.plugins)

    plans = folders.servable(folders.open_plans(folder), folder, without)
    check_fixed(plans, folder, options, safer)
    limit = plans.graphs[VISION].recipe.profiles["images"][-1][0]
    if options.max_batch > limit and options.max_batch != MAX_IMAGES:
        log.warning("These plans take at most %d images at once, not %d.", limit, options.max_batch)
    target = replace(target, max_batch=min(limit, options.max_batch))
    for name, plan in plans.graphs.items():
        if lacking := plan.recipe.plugins.keys() - target.recipe(plan.recipe).plugins.keys():
            raise InvalidInput(f"{name} was built with {', '.join(lacking)}: give it as --plugin")
        if faults := replace(plan, recipe=target.recipe(plan.recipe)).faults():
            problem = f"{name} in {folder} cannot be used: {'; '.join(faults)}"
            if (onnx := folders.source_of(plans)) is None and name in TRACKING:
                log.warning("%s. The model cannot track until you run `sam3 build`.", problem)
                return _plans(options, precision, safer, {*without, TRACK})
            if onnx is None:
                raise CheckpointError(
                    f"{problem}. Its ONNX files are not here, so run `sam3 build` on this machine"
                )
            log.warning("%s. Using plans built from %s.", problem, onnx.graphs[name].folder)
            plans = replace(ensure_plans(onnx, target), tokenizer=plans.tokenizer)
            break
    return to_deployment(plans, "tensorrt", "cuda", target.max_batch, target.plugins)
