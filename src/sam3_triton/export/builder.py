"""Building a plan with the Python bindings of TensorRT 10, 11 or RTX, or else with trtexec."""

import logging
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sam3_triton.artifacts.toolkit import load_bindings
from sam3_triton.errors import CheckpointError, SetupError
from sam3_triton.export.bundle import Graph
from sam3_triton.export.target import Target
from sam3_triton.host.child import die_with_parent
from sam3_triton.outputs import replacing

log = logging.getLogger(__name__)

REPORT_EVERY = 30  # seconds


def with_bindings(source: Path, output: Path, plan: Graph, target: Target) -> None:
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
    config.progress_monitor = monitor = _monitor(trt, plan.name)  # noqa: F841 (kept alive)
    with _timing_cache(config, target):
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
        if output.name not in plan.tensors.all_output_names:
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


def _monitor(trt: Any, name: str) -> Any:
    class Monitor(trt.IProgressMonitor):
        start = reported = time.monotonic()

        def phase_start(self, *_: object) -> None:
            pass

        phase_finish = phase_start

        def step_complete(self, phase: str, step: int) -> bool:
            if (now := time.monotonic()) - self.reported > REPORT_EVERY:
                self.reported = now
                log.info("Still building %s after %.0f s: %s.", name, now - self.start, phase)
            return True

    return Monitor()


def with_trtexec(source: Path, output: Path, plan: Graph, target: Target) -> None:
    target.timing_cache.parent.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as transcript:
        process = subprocess.Popen(
            _command(source, output, plan, target),
            stdout=transcript,
            stderr=subprocess.STDOUT,
            preexec_fn=die_with_parent,
        )
        while process.returncode is None:
            try:
                process.wait(REPORT_EVERY)
            except subprocess.TimeoutExpired:
                log.info("Still building %s after %.0f s.", plan.name, time.monotonic() - start)
        transcript.seek(0)
        lines = transcript.read().splitlines()
    if process.returncode or not output.exists():
        errors = "".join(f"\n  {line}" for line in [x for x in lines if "[E]" in x] or lines[-20:])
        raise SetupError(f"trtexec could not build {plan.name}:{errors}")


def _command(source: Path, output: Path, plan: Graph, target: Target) -> list[str]:
    flags = [f"--onnx={source}", f"--saveEngine={output}", "--skipInference"]
    flags.append(f"--timingCacheFile={target.timing_cache}")
    flags += ["--stronglyTyped"] * (target.toolkit.major < 11)  # from 11 on, every network is
    flags += ["--noTF32"] * (plan.recipe.precision == "fp32")
    # trtexec refuses shapes for a graph whose inputs are all fixed.
    varying = [x.name for x in plan.tensors.inputs if any(isinstance(d, str) for d in x.dims)]
    for index, bound in enumerate(("min", "opt", "max") if varying else ()):
        shapes = {name: "x".join(map(str, s[index])) for name, s in plan.recipe.profiles.items()}
        flags.append(f"--{bound}Shapes=" + ",".join(f"{n}:{shape}" for n, shape in shapes.items()))
    if target.workspace_mb is not None:
        flags.append(f"--memPoolSize=workspace:{target.workspace_mb}")
    flags += [f"--staticPlugins={plugin}" for plugin in target.plugins]
    return [target.toolkit.trtexec, *flags]
