"""Folders of ONNX files or plans, which stand in for a checkpoint."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from sam3_triton.artifacts.manifest import BUILD, EXPORT, TOKENIZER, WHOLE, Manifest, Recipe
from sam3_triton.artifacts.onnx_header import read_header
from sam3_triton.artifacts.tensors import file_tensors, shape_of
from sam3_triton.contract import (
    BACKBONE_FEATURES,
    DECODER,
    DETECTOR,
    STAGES,
    TEXT,
    TRACKING,
    VISION,
    ModelSpec,
    StageSpec,
    axis_ranges,
    is_published,
    stages_of,
    tasks_of,
)
from sam3_triton.errors import CheckpointError
from sam3_triton.export.bundle import Bundle, Graph
from sam3_triton.host import files
from sam3_triton.host.cache import cache_dir
from sam3_triton.host.child import run_in_child
from sam3_triton.outputs import write_text

log = logging.getLogger(__name__)

PATCH = 14


def holds_weights(folder: Path) -> bool:
    return (folder / "config.json").exists() and any(folder.glob("model*.safetensors"))


def holds_onnx(folder: Path) -> bool:
    return any((folder / name).exists() for name in (EXPORT, *(f"{s}.onnx" for s in DETECTOR)))


def holds_plans(folder: Path) -> bool:
    return (folder / BUILD).exists()


def exported_folder(checkpoint: str) -> Path | None:
    """The folder that `checkpoint` names, if it holds ONNX files or plans and no weights."""
    folder = Path(checkpoint).expanduser().absolute()
    if checkpoint in ("demo", "random") or not folder.is_dir() or holds_weights(folder):
        return None
    return folder if holds_onnx(folder) or holds_plans(folder) else None


def open_onnx(folder: Path) -> Bundle:
    """An export of ours, or files with no manifest, whose types and sizes are read from them."""
    if not (folder / EXPORT).exists():
        return _open_bare(folder)
    manifest = _usable(folder, Manifest.read(folder / EXPORT))
    graphs = {}
    for name, entry in manifest.graphs.items():
        if not entry.damage(folder):
            graphs[name] = Graph(folder, entry.recipe, entry.tensors)
        elif name == WHOLE:
            raise CheckpointError(f"in {folder}, {entry.damage(folder)}: export it again")
        else:  # people simplify or quantise a file in place
            advice = "Unless you changed it yourself, copy or export it again."
            log.warning("Warning: in %s, %s. %s", folder, entry.damage(folder), advice)
            try:
                graphs[name] = _read_graph(folder, name, manifest.model, published=False)
            except CheckpointError as error:
                if name not in TRACKING:
                    raise
                log.warning("The model cannot track: %s.", error)
    return Bundle(manifest.model, folder / TOKENIZER, graphs)


def open_plans(folder: Path) -> Bundle:
    """As the manifest has them. Whether they suit this machine is for the caller to see."""
    manifest = _usable(folder, Manifest.read(folder / BUILD))
    graphs = {name: Graph(folder, x.recipe, x.tensors) for name, x in manifest.graphs.items()}
    return Bundle(manifest.model, folder / TOKENIZER, graphs, published=manifest.published)


def source_of(plans: Bundle) -> Bundle | None:
    """ONNX files of the same weights, size and precision: beside the plans, or where they were."""
    graphs = {}
    for name, plan in plans.graphs.items():
        recipe = replace(plan.recipe, tensorrt="", gpu="", profiles={}, plugins={})
        for folder in (plan.folder, *([Path(plan.entry.source)] if plan.entry else [])):
            with suppress(CheckpointError):
                graph = open_onnx(folder).graphs.get(name)
                if graph is not None and replace(graph.recipe, graph=recipe.graph) == recipe:
                    graphs[name] = graph
                    break
    return replace(plans, graphs=graphs) if len(graphs) == len(plans.graphs) else None


def servable(bundle: Bundle, folder: Path, without: Collection[str] = ()) -> Bundle:
    """The stages of each task that it has in full, or an error."""
    if missing := [stage for stage in DETECTOR if stage not in bundle.graphs]:
        hint = "; its whole-model graph is for programs of your own" * (WHOLE in bundle.graphs)
        raise CheckpointError(f"{folder} lacks {', '.join(missing)}{hint}")
    if not bundle.tokenizer.is_file():
        raise CheckpointError(f"{folder} lacks {TOKENIZER}: copy the folder again, or export again")
    stages = stages_of(task for task in tasks_of(bundle.graphs) if task not in without)
    return replace(bundle, graphs={stage: bundle.graphs[stage] for stage in stages})


def _usable(folder: Path, manifest: Manifest) -> Manifest:
    """Graphs of different origins would run together, and give nonsense."""
    model = manifest.model
    origin = (model.fingerprint, model.image_size)
    entries = {n: manifest.graphs[n] for n in (*STAGES, WHOLE) if n in manifest.graphs}
    recipes = {name: entry.recipe for name, entry in entries.items() if name != WHOLE}
    stale = [name for name, made in recipes.items() if (made.checkpoint, made.size) != origin]
    if set(stale) & set(DETECTOR):
        raise CheckpointError(
            f"in {folder}, {', '.join(stale)} came from another checkpoint or size than the rest: "
            "write all the stages again"
        )
    if VISION in entries and BACKBONE_FEATURES not in entries[VISION].tensors.all_output_names:
        model = replace(model, backbone_width=0)
    entries = {
        name: entry
        for name, entry in entries.items()
        if name not in stale and (name == WHOLE or _is_fed(name, model))
    }
    return replace(manifest, model=model, graphs=entries)


def _is_fed(stage: str, spec: ModelSpec) -> bool:
    return bool(spec.backbone_width) or BACKBONE_FEATURES not in STAGES[stage].input_names


def _open_bare(folder: Path) -> Bundle:
    paths = {stage: folder / f"{stage}.onnx" for stage in DETECTOR}
    if missing := [path.name for path in paths.values() if not path.is_file()]:
        raise CheckpointError(f"{folder} lacks {', '.join(missing)}")
    headers = {stage: read_header(path) for stage, path in paths.items()}

    def size(*places: tuple[str, str, int]) -> int | None:
        """The first of these axes that a file fixes."""
        for stage, name, axis in places:
            port = (headers[stage].inputs | headers[stage].outputs).get(name)
            dims = port.dims or [] if port else []
            if axis < len(dims) and isinstance(found := dims[axis], int):
                return found
        return None

    # Where no file gives a size, it is SAM 3's own.
    usual = ModelSpec()
    grid = size((DECODER, "fpn_feat_2", 2), (VISION, "fpn_feat_2", 2))
    image_size = size((VISION, "images", 2)) or (grid or usual.grid) * PATCH
    outputs = ("pred_logits", "pred_boxes", "pred_masks")
    spec = ModelSpec(
        image_size=image_size,
        grid=grid or image_size // PATCH,
        width=size((DECODER, "fpn_feat_2", 1), (VISION, "fpn_feat_2", 1)) or usual.width,
        queries=size(*((DECODER, name, 1) for name in outputs)) or 0,
        text_length=size((TEXT, "input_ids", 1)) or usual.text_length,
        name=folder.name,
        fingerprint=files.short_hash(*map(_content_hash, paths.values())),
        backbone_width=size((VISION, BACKBONE_FEATURES, 2)) or 0,
    )
    published = is_published(headers[DECODER].inputs)
    if not spec.queries:
        spec = replace(spec, queries=_count_queries(paths[DECODER], spec, published))
    there = [x for x in STAGES if (folder / f"{x}.onnx").is_file() and _is_fed(x, spec)]
    if set(there) & set(TRACKING):
        log.warning("The model cannot track: its settings are in %s, which is missing.", EXPORT)
    graphs = {x: _read_graph(folder, x, spec, published) for x in there if x not in TRACKING}
    return Bundle(spec, folder / TOKENIZER, graphs, published=published)


def _count_queries(path: Path, spec: ModelSpec, published: bool) -> int:
    """Traced files often leave every output size open. One run on zeros tells."""
    memo = cache_dir("headers", f"{_content_hash(path)}-queries")
    if not memo.exists():
        if find_spec("onnxruntime") is None:
            return ModelSpec().queries
        tensors = file_tensors(path, DECODER, spec, published)
        write_text(memo, str(run_in_child("the trial run", _run_for_queries, path, tensors, spec)))
    return int(memo.read_text())


def _run_for_queries(path: Path, tensors: StageSpec, spec: ModelSpec) -> int:
    import numpy as np
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    sizes = {axis: sizes.opt for axis, sizes in axis_ranges(spec).items()}
    zeros = {
        x.name: np.zeros(shape_of(x, sizes), x.dtype) for x in tensors.inputs if not x.optional
    }
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        count = session.run(["pred_logits"], zeros)[0].shape[1]
    except Exception as error:  # a graph may well suit TensorRT and not the CPU
        count = ModelSpec().queries
        log.warning("Taking %s to have %d queries: a trial run failed (%s).", path, count, error)
    return int(count)


def _read_graph(folder: Path, stage: str, spec: ModelSpec, published: bool) -> Graph:
    path = folder / f"{stage}.onnx"
    precision = read_header(path).precision
    recipe = Recipe(spec.fingerprint, spec.image_size, precision, _content_hash(path))
    return Graph(folder, recipe, file_tensors(path, stage, spec, published))


def _content_hash(path: Path) -> str:
    parts = [path, *(path.parent / name for name in read_header(path).weight_files)]
    if missing := [part for part in parts if not part.is_file()]:
        raise CheckpointError(f"{path.name} keeps its weights in {missing[0]}, which is missing")
    return files.short_hash(*map(files.digest, parts))
