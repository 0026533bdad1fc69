"""Which ONNX files a checkpoint needs, and exporting those that are not current."""

import gc
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from sam3_triton.artifacts.manifest import WHOLE, Recipe
from sam3_triton.contract import STAGES, Precision, StageSpec, TensorSpec, stage_specs
from sam3_triton.errors import InvalidInput, require_extra
from sam3_triton.export.bundle import Bundle, Graph, writing
from sam3_triton.host import files
from sam3_triton.host.cache import cache_dir, hold
from sam3_triton.host.child import run_in_child
from sam3_triton.host.failures import failing, failing_on
from sam3_triton.network.checkpoint import Checkpoint

log = logging.getLogger(__name__)

MAX_BAKED_PROMPTS = 32  # they go through the decoder as one batch


@cache
def revision() -> str:
    """Changes with the code that shapes the graphs, so that an upgrade leaves none stale."""
    package = Path(__file__).parents[1]
    sources = [*sorted(package.glob("network/*.py")), package / "export" / "tracing.py"]
    return files.short_hash(*(path.read_bytes() for path in sources))


def cached_exports(checkpoint: Checkpoint, precisions: Mapping[str, Precision]) -> Bundle:
    """Where these stages belong in the cache. Nothing is written yet."""
    spec, graphs = checkpoint.spec, {}
    for stage in filter(precisions.__contains__, STAGES):
        precision = precisions[stage]
        graphs[stage] = Graph(
            cache_dir("exports", f"{spec.fingerprint}-{spec.image_size}-{precision}"),
            Recipe(spec.fingerprint, spec.image_size, precision, revision()),
            stage_specs(spec, precision)[stage],
        )
    return Bundle(spec, checkpoint.tokenizer_file, graphs, checkpoint.folder)


def cached_whole(
    checkpoint: Checkpoint, precision: Precision, phrases: Sequence[str], objects: int | None = None
) -> Bundle:
    """The same for the whole model as one graph, which keeps the best `objects` of each phrase."""
    spec = checkpoint.spec
    if not 1 <= len(phrases) <= MAX_BAKED_PROMPTS:
        raise InvalidInput(
            f"--whole takes 1 to {MAX_BAKED_PROMPTS} phrases in --prompt, and got {len(phrases)}"
        )
    if objects is not None and not 1 <= objects <= spec.queries:
        raise InvalidInput(f"--max-objects is {objects}; it must be from 1 to {spec.queries}")
    kept, side = (len(phrases), objects or spec.queries), spec.grid * 4
    outputs = (
        TensorSpec("scores", "float32", kept),
        TensorSpec("boxes", "float32", (*kept, 4)),
        TensorSpec("masks", "float16" if precision == "fp16" else "float32", (*kept, side, side)),
    )
    image = TensorSpec("images", "float32", (1, 3, spec.image_size, spec.image_size))
    graph = Graph(
        cache_dir(
            "exports", f"whole-{files.short_hash(spec.fingerprint, precision, phrases, outputs)}"
        ),
        Recipe(spec.fingerprint, spec.image_size, precision, revision(), list(phrases)),
        StageSpec(WHOLE, (image,), outputs, batched=False),
    )
    return Bundle(spec, checkpoint.tokenizer_file, {WHOLE: graph}, checkpoint.folder)


def ensure_exports(bundle: Bundle, names: Iterable[str] | None = None) -> None:
    """Export these graphs, by default all, unless they are current or came without weights."""
    graphs = [bundle.graphs[name] for name in (bundle.graphs if names is None else names)]
    for graph in graphs:
        hold(graph.folder)
    if bundle.weights is None or all(graph.is_current for graph in graphs):
        return
    with writing(*(graph.folder for graph in graphs)):
        _export(bundle, [graph for graph in graphs if not graph.is_current], "cpu")


def export_to(folder: Path, cached: Bundle, device: str = "cpu", force: bool = False) -> Bundle:
    """Fill a folder of the user's. What the cache already has is copied."""
    bundle, pending = cached.moved_to(folder), []
    with writing(folder):
        for name, graph in bundle.graphs.items():
            if force:
                pending.append(graph)
            elif graph.is_current:
                log.info("%s is current.", graph.path.name)
            elif cached.graphs[name].is_current:
                log.info("Copying %s from the cache%s.", graph.path.name, _because(graph))
                bundle.copy(cached.graphs[name], graph)
            else:
                pending.append(graph)
        _export(bundle, pending, device)
        bundle.add_tokenizer(folder)
    return bundle


@failing("the export")
def write_graphs(bundle: Bundle, device: str) -> None:
    """The child process's part."""
    from sam3_triton.export.tracing import export_graph

    gc.freeze()  # or each collection would walk through all that PyTorch has imported
    assert bundle.weights is not None
    checkpoint = Checkpoint.at(bundle.weights, bundle.spec.image_size)
    for graph in bundle.graphs.values():
        log.info("Exporting %s in %s%s.", graph.name, graph.recipe.precision, _because(graph))
        with failing_on(graph.name, "the export"):
            beside = export_graph(checkpoint, graph, device)
        bundle.add_tokenizer(graph.folder)
        bundle.record(graph, bundle.describe(graph, beside))


def _export(bundle: Bundle, graphs: list[Graph], device: str) -> None:
    if graphs:
        require_extra("build", "Exporting", "torch", "onnx", "onnxscript")
        job = replace(bundle, graphs={graph.name: graph for graph in graphs})
        run_in_child("the export", write_graphs, job, device)


def _because(graph: Graph) -> str:
    return f": {'; '.join(faults)}" if (faults := graph.faults()) else ""
