"""Building a plan with the Python bindings of TensorRT 10, 11 or RTX."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress, TaskID

from sam3_triton.artifacts.toolkit import load_bindings
from sam3_triton.errors import CheckpointError, SetupError
from sam3_triton.export.bundle import Graph
from sam3_triton.export.target import Target
from sam3_triton.outputs import replacing

log = logging.getLogger(__name__)

REPORT_EVERY = 30  # seconds, where there is no terminal for progress bars


def build_plan(source: Path, output: Path, plan: Graph, target: Target) -> None:
    trt, logger = load_bindings(target.toolkit, target.plugins)
    logger.take_errors()  # of tactics that an earlier build tried and dropped
    try:
        builder = trt.Builder(logger)
    except TypeError:  # how the bindings report a builder that could not be made
        cause = logger.take_errors()
        raise SetupError(
            f"{target.toolkit} cannot start:{cause}\n`sam3 doctor` says more"
        ) from None
    # Precision is in the graph. From version 11 on, there is no other way.
    flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(source)):
        errors = "".join(f"\n  {parser.get_error(index)}" for index in range(parser.num_errors))
        if target.toolkit.rtx and "plugin registry" in errors:
            errors += "\nTensorRT-RTX has no standard plugins. `sam3 export` needs none."
        raise CheckpointError(
            f"{target.toolkit} cannot parse {source.name}:{errors or logger.take_errors()}"
        )
    _keep_only_contract(network, plan)

    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, shapes in plan.recipe.profiles.items():
        profile.set_shape(name, *shapes)
    config.add_optimization_profile(profile)
    if plan.recipe.precision == "fp32":  # the gate's last resort must not be rounded to TF32
        config.clear_flag(trt.BuilderFlag.TF32)
    if target.workspace_mb is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, target.workspace_mb << 20)
    with _timing_cache(config, target), _progress(trt, plan.name) as monitor:
        config.progress_monitor = monitor
        built = builder.build_serialized_network(network, config)
        if built is None:
            raise SetupError(
                f"{target.toolkit} could not build {plan.name}:{logger.take_errors()}\n"
                "If memory ran out, try a smaller --max-batch or --size, or stop other GPU jobs."
            )
    with output.open("wb") as file:
        file.write(built)


def _keep_only_contract(network: Any, plan: Graph) -> None:
    """A plan writes each of its outputs, so one that no runner expects would stop it."""
    for output in [network.get_output(index) for index in range(network.num_outputs)]:
        if output.name not in plan.tensors.output_names:
            network.unmark_output(output)
    inputs = [network.get_input(index).name for index in range(network.num_inputs)]
    if sorted(inputs) != sorted(plan.tensors.input_names):
        raise CheckpointError(
            f"{plan.name} has the inputs {inputs}, not {plan.tensors.input_names}"
        )


@contextmanager
def _timing_cache(config: Any, target: Target) -> Iterator[None]:
    if target.toolkit.rtx:  # it times nothing while it builds
        yield
        return
    path = target.timing_cache
    timings = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    if timings is None or not config.set_timing_cache(timings, False):  # damaged, or foreign
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    yield
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(config.get_timing_cache().serialize())


@contextmanager
def _progress(trt: Any, name: str) -> Iterator[Any]:
    console = Console(stderr=True)
    bars = Progress(console=console, transient=True, disable=not console.is_terminal)

    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.phases: dict[str, TaskID] = {}
            self.start = self.reported = time.monotonic()

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self.phases[phase] = bars.add_task(phase, total=steps)

        def step_complete(self, phase: str, step: int) -> bool:
            if (task := self.phases.get(phase)) is not None:
                bars.update(task, completed=step + 1)
            if bars.disable and (now := time.monotonic()) - self.reported > REPORT_EVERY:
                self.reported = now
                log.info("Still building %s after %.0f s: %s.", name, now - self.start, phase)
            return True

        def phase_finish(self, phase: str) -> None:
            if (task := self.phases.pop(phase, None)) is not None:
                bars.remove_task(task)

    with bars:
        yield Monitor()
