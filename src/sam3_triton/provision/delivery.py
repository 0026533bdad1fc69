"""What `sam3 export` and `sam3 build` do: files that the user takes away."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sam3_triton.artifacts.manifest import WHOLE
from sam3_triton.contract import DETECTOR, STAGES, Precision
from sam3_triton.deployment import Deployment, ModelOptions
from sam3_triton.errors import InvalidInput, require_extra
from sam3_triton.export import folders, onnx_files
from sam3_triton.export.bundle import Bundle
from sam3_triton.export.plans import adopt, build_to, ensure_plans
from sam3_triton.export.target import Target
from sam3_triton.host.gpus import cuda_obstacle
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.outputs import check_folder
from sam3_triton.provision import answers, materials, whole_model
from sam3_triton.provision.prepare import prepare
from sam3_triton.verify.gate import through_gate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Whole:
    """The whole model as one graph."""

    phrases: Sequence[str]
    objects: int | None = None  # kept for each phrase; by default, every query


def parse_stages(names: Sequence[str]) -> list[str]:
    """`vision,text` and `vision-encoder` alike. No names give none, which means all."""
    known = {stage.removesuffix("-encoder"): stage for stage in STAGES}
    words = [word.strip().lower() for name in names for word in name.split(",") if word.strip()]
    if unknown := [word for word in words if word not in (*known, *STAGES)]:
        raise InvalidInput(f"there is no stage {unknown[0]!r}; choose from {', '.join(known)}")
    return [stage for short, stage in known.items() if {short, stage} & set(words)]


def export(
    options: ModelOptions, folder: Path, what: Sequence[str] | Whole = (), force: bool = False
) -> Bundle:
    if folders.exported_folder(options.checkpoint):
        raise InvalidInput(f"{options.checkpoint} is exported already, and has no weights")
    check_folder(folder)
    device = materials.choose_device(options, "torch")
    source = _from_weights(options, materials.choose_precision(options, "onnx", device), what)
    if isinstance(what, Whole):
        source = whole_model.accepted(source, options)
    # Tracing computes nothing, so the GPU is left alone unless it is asked for by name.
    made = onnx_files.export_to(
        folder, source, "cuda" if options.device == "cuda" else "cpu", force
    )
    answers.attach(folder, source, options.device)
    return made


def build(
    options: ModelOptions,
    folder: Path | None,
    source: Path | None = None,
    whole: Whole | None = None,
    force: bool = False,
) -> tuple[Bundle, Deployment | None]:
    """The plans, in `folder` or else in the cache, and their deployment if they make one.

    `source` is a folder of ONNX files to use in place of the checkpoint.
    """
    if folder is not None:
        check_folder(folder)
    precision = materials.choose_precision(options, "tensorrt", "cuda")
    target = Target.here(options.max_batch, options.plugins)
    if source := source or folders.exported_folder(options.checkpoint):
        onnx = _from_folder(source, options, whole)
    else:
        onnx = _from_weights(options, precision, whole or ())
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        adopt(folder, onnx, target)
    plans, verdict = ensure_plans(onnx, target, force), ""

    servable = _deployment(plans, target) is not None
    if not servable and set(plans.graphs) - {WHOLE}:
        if set(DETECTOR) <= set(plans.graphs):
            log.warning("There is no tokenizer.json beside the ONNX files: serving needs one.")
        log.warning("The parity gate covers only a full set of stages: these plans are unchecked.")
    if WHOLE in plans.graphs:
        onnx = whole_model.accepted(onnx, options, target)
    if servable and (reason := cuda_obstacle() if options.gate else "the parity gate is off"):
        log.warning("These plans have not been run, since %s. `sam3 verify` checks them.", reason)
    elif servable:
        onnx, verdict = _stages_through_gate(onnx, options, target)
    if target.toolkit.rtx:
        log.warning("TensorRT-RTX plans run in process on RTX GPUs. Triton cannot load them.")
    if folder is None:
        plans = ensure_plans(onnx, target)
    else:
        plans = build_to(folder, onnx, target)
        answers.attach(folder, onnx, options.device)
    return plans, _deployment(plans, target, verdict)


def listing(bundle: Bundle) -> str:
    rows = [
        f"{graph.recipe.precision}  {graph.path.stat().st_size / 1e6:7.1f} MB  {graph.path}"
        for graph in bundle.graphs.values()
    ]
    return "\n".join(rows)


def _from_weights(
    options: ModelOptions, precision: Precision, what: Sequence[str] | Whole
) -> Bundle:
    require_extra("build", "Exporting", "torch", "safetensors", "onnx", "onnxscript")
    checkpoint = Checkpoint.open(options.checkpoint, options.size)
    if isinstance(what, Whole):
        return onnx_files.cached_whole(checkpoint, precision, what.phrases, what.objects)
    return onnx_files.cached_exports(
        checkpoint, dict.fromkeys(what or checkpoint.stages, precision)
    )


def _from_folder(folder: Path, options: ModelOptions, whole: Whole | None) -> Bundle:
    require_extra("build", "Building plans", "onnx")
    if whole is not None:
        raise InvalidInput(f"--whole needs the checkpoint's weights, and {folder} has none")
    if not folders.holds_onnx(folder):
        names = ", ".join(f"{stage}.onnx" for stage in DETECTOR)
        raise InvalidInput(f"{folder} is not a folder with {names}")
    onnx = folders.open_onnx(folder)
    materials.check_fixed(onnx, folder, options)
    if onnx.published and onnx.graphs[DETECTOR[0]].recipe.precision == "fp32":
        log.warning("These files are FP32, and so will the plans be: `sam3 export` gives FP16.")
    return onnx


def _deployment(plans: Bundle, target: Target, verdict: str = "") -> Deployment | None:
    if not (set(DETECTOR) <= set(plans.graphs) and plans.tokenizer.is_file()):
        return None
    made = materials.to_deployment(plans, "tensorrt", "cuda", target.max_batch, target.plugins)
    return replace(made, verdict=verdict)


def _stages_through_gate(onnx: Bundle, options: ModelOptions, target: Target) -> tuple[Bundle, str]:
    """The graphs whose plans the gate accepts, and its verdict. It may make a stage safer."""
    if onnx.weights is None:
        deployment = _deployment(ensure_plans(onnx, target), target)
        assert deployment is not None
        return onnx, through_gate(deployment).verdict
    checked = prepare(replace(options, runtime="tensorrt"), as_asked=True)
    checkpoint = Checkpoint.at(onnx.weights, onnx.spec.image_size)
    graphs = onnx_files.cached_exports(checkpoint, checked.precisions).graphs
    return replace(onnx, graphs=graphs), checked.verdict
