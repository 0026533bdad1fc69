"""Building a plan with trtexec, in an image that has TensorRT but no Python bindings."""

import logging
import subprocess
import tempfile
import time
from pathlib import Path

from sam3_triton.errors import SetupError
from sam3_triton.export.builder import REPORT_EVERY
from sam3_triton.export.bundle import Graph
from sam3_triton.export.target import Target
from sam3_triton.host.child import die_with_parent

log = logging.getLogger(__name__)


def build_plan(source: Path, output: Path, plan: Graph, target: Target) -> None:
    target.timing_cache.parent.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as transcript:
        process = subprocess.Popen(
            command(source, output, plan, target),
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


def command(source: Path, output: Path, plan: Graph, target: Target) -> list[str]:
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
