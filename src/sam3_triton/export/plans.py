"""Which TensorRT plans this machine needs, and building those that are not current."""

import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from sam3_triton.artifacts.configs import plan_config, to_text
from sam3_triton.artifacts.manifest import BUILD
from sam3_triton.artifacts.tensors import profiles
from sam3_triton.contract import plan_ranges
from sam3_triton.errors import require_extra
from sam3_triton.export import builder
from sam3_triton.export.bundle import Bundle, Graph, writing
from sam3_triton.export.onnx_files import ensure_exports
from sam3_triton.export.target import Target
from sam3_triton.host import files
from sam3_triton.host.cache import cache_dir, hold
from sam3_triton.host.child import run_in_child
from sam3_triton.host.failures import failing, failing_on
from sam3_triton.outputs import replacing, write_text

log = logging.getLogger(__name__)


def cached_plans(onnx: Bundle, target: Target) -> Bundle:
    """Where the plans for these graphs belong in the cache. Nothing is written yet."""
    ranges, graphs = plan_ranges(onnx.spec, target.max_batch), {}
    for name, graph in onnx.graphs.items():
        recipe = replace(target.recipe(graph.recipe), profiles=profiles(graph.tensors, ranges))
        # Machines that share a cache must not replace each other's plans.
        machine = files.short_hash(recipe.tensorrt, recipe.gpu, recipe.plugins, target.max_batch)
        model = f"{recipe.checkpoint}-{recipe.size}-{recipe.precision}"
        graphs[name] = Graph(cache_dir("plans", f"{model}-{machine[:8]}"), recipe, graph.tensors)
    return replace(onnx, graphs=graphs)


def ensure_plans(onnx: Bundle, target: Target, force: bool = False) -> Bundle:
    """Build the plans into the cache, unless they are current there."""
    plans = cached_plans(onnx, target)
    graphs = plans.graphs.values()
    for graph in graphs:
        hold(graph.folder)
    if force or any(_faults(graph, target) != [] for graph in graphs):
        with writing(*(graph.folder for graph in graphs)):
            pending = [graph for graph in graphs if force or _faults(graph, target) != []]
            require_extra("build", "Building plans", "onnx")
            ensure_exports(onnx, [graph.name for graph in pending])
            if pending:
                job = replace(plans, graphs={graph.name: graph for graph in pending})
                run_in_child("the build", write_plans, onnx, job, target)
    return plans


def adopt(folder: Path, onnx: Bundle, target: Target) -> None:
    """Put a build folder's current plans in a cache that lacks them, to save building again."""
    cached = cached_plans(onnx, target)
    for name, plan in cached.moved_to(folder).graphs.items():
        if plan.is_current and not cached.graphs[name].is_current:
            with writing(cached.graphs[name].folder):
                cached.copy(plan, cached.graphs[name])


def build_to(folder: Path, onnx: Bundle, target: Target) -> Bundle:
    """Give a folder of the user's the cache's plans, which are those that the gate sees."""
    with writing(folder):
        adopt(folder, onnx, target)
        cached = ensure_plans(onnx, target)
        plans = cached.moved_to(folder)
        for name, graph in plans.graphs.items():
            faults = _faults(graph, target)
            if faults == [] and graph.entry == cached.graphs[name].entry:
                log.info("%s is current.", name)
                continue
            if faults is not None:
                log.info("Replacing %s: %s.", name, "; ".join(faults) or "there is a newer build")
            plans.copy(cached.graphs[name], graph)
        for name, graph in plans.graphs.items():
            config = plan_config(graph.tensors, plan_ranges(plans.spec, target.max_batch))
            write_text(folder / name / "config.pbtxt", to_text(config))
        plans.add_tokenizer(folder)
    return plans


@failing("the build")
def write_plans(onnx: Bundle, plans: Bundle, target: Target) -> None:
    """The child process's part."""
    build = builder.with_bindings if target.toolkit.module else builder.with_trtexec
    for name, plan in plans.graphs.items():
        faults = _faults(plan, target) or _faults_of_last_build(plan)
        because = f": {'; '.join(faults)}" if faults else ""
        log.info(
            "Building %s in %s with %s%s.", name, plan.recipe.precision, target.toolkit, because
        )
        start = time.monotonic()
        with (
            failing_on(name, "the build"),
            _without_defaults(onnx.graphs[name]) as source,
            replacing(plan.path) as partial,
        ):
            build(source, partial, plan, target)
        notes = replace(
            plans.describe(plan),
            source=str(onnx.graphs[name].folder),
            workspace_mb=target.workspace_mb,
        )
        plans.add_tokenizer(plan.folder)
        plans.record(plan, notes)
        megabytes = plan.path.stat().st_size / 1e6
        log.info("Built %s in %.0f s (%.1f MB).", name, time.monotonic() - start, megabytes)


def _faults(plan: Graph, target: Target) -> list[str] | None:
    faults, entry = plan.faults(), plan.entry
    if faults == [] and entry and target.workspace_mb not in (None, entry.workspace_mb):
        return [f"the workspace limit is now {target.workspace_mb} MB"]
    return faults


def _faults_of_last_build(plan: Graph) -> list[str] | None:
    """Why the cache's latest plan of this stage will not do."""
    manifests = sorted(
        plan.folder.parent.glob(f"*/{BUILD}"), key=lambda path: -path.stat().st_mtime
    )
    earlier = (replace(plan, folder=path.parent) for path in manifests)
    return next((graph.faults() for graph in earlier if graph.entry), None)


@contextmanager
def _without_defaults(graph: Graph) -> Iterator[Path]:
    """TensorRT makes a constant of an input that has a default, so it gets a copy with none."""
    optional = {tensor.name for tensor in graph.tensors.inputs if tensor.optional}
    if not optional:
        yield graph.path
        return
    import onnx

    model = onnx.load(graph.path)
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in optional]:
        model.graph.initializer.remove(tensor)
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, path := Path(scratch, graph.path.name))
        yield path
