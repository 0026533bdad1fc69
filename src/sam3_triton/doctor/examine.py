"""Running the checks, and saying what follows from them."""

import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from sam3_triton.doctor import hub, libraries, machine
from sam3_triton.doctor.findings import Finding
from sam3_triton.host.gpus import Driver, unfit

Check = Callable[[], Finding | Iterable[Finding]]
_FOR_DOCKER = ("GPU", "Docker", "Driver", "Docker Compose", "Docker's NVIDIA runtime")


@dataclass(frozen=True)
class Outlook:
    """What one runtime can do here."""

    runtime: str
    device: str  # "cuda", "cpu", or empty if it cannot run
    uses: list[str]
    needs: list[str]  # the findings that stand in its way


def examine(checkpoint: str, driver: Driver | None) -> list[Finding]:
    has_gpu = bool(driver and len(driver.gpus) > len(unfit(driver.gpus)))
    return _run(
        partial(machine.gpu, driver),
        machine.nvcc,
        machine.compiler,
        partial(libraries.pytorch, has_gpu),
        libraries.transformers,
        libraries.exporter,
        partial(libraries.onnx_runtime, has_gpu),
        libraries.tensorrt,
        libraries.trtexec,
        libraries.triton,
        machine.docker,
        machine.shared_memory,
        machine.cache_disk,
        machine.cache_size,
        partial(hub.weights, checkpoint),
    )


def examine_for_docker(driver: Driver | None) -> list[Finding]:
    """Only what `just serve` needs of the host."""
    found = _run(partial(machine.gpu, driver), machine.docker, hub.weights_in_docker)
    if sys.platform != "linux":
        found.insert(0, Finding("System", "failed", sys.platform, "Use Linux, or WSL 2."))
    return found


def outlooks(findings: Iterable[Finding]) -> list[Outlook]:
    status = {finding.name: finding.status for finding in findings}

    def lacking(*names: str) -> list[str]:
        return [name for name in names if status.get(name, "failed") == "failed"]

    def outlook(runtime: str, gpu: bool, needs: list[str], served: bool = True) -> Outlook:
        uses = ["in process", *["sam3 serve"] * (served and not lacking("Triton", "Shared memory"))]
        device = "cuda" if gpu else "cpu"
        return Outlook(runtime, "", [], needs) if needs else Outlook(runtime, device, uses, [])

    basics = lacking("PyTorch", "Disk")
    on_gpu = lacking("GPU") or lacking("PyTorch on the GPU")
    exports = basics + lacking("ONNX export")
    builds = not lacking("TensorRT builder")
    has_backend = not lacking("Triton's TensorRT backend")
    with_trtexec = not builds and status.get("trtexec") == "ok" and has_backend
    builder = [] if builds or with_trtexec else lacking("TensorRT bindings") or ["TensorRT builder"]
    plans = outlook("tensorrt", True, exports + on_gpu + builder, has_backend)
    onnx_on_gpu = not (on_gpu or lacking("ONNX Runtime on the GPU"))
    # Each of Docker's findings is only looked for once the one before is sound.
    in_docker = lacking(*_FOR_DOCKER[:2]) or lacking(*_FOR_DOCKER[2:])
    return [
        outlook("torch", not on_gpu, basics),
        outlook("onnx", onnx_on_gpu, exports + lacking("ONNX Runtime")),
        replace(plans, uses=plans.uses[1:]) if with_trtexec else plans,
        Outlook("docker", "" if in_docker else "cuda", ["just serve"] * (not in_docker), in_docker),
    ]


def _run(*checks: Check) -> list[Finding]:
    """At once, since several wait for a library to load or for the network."""

    def listed(check: Check) -> list[Finding]:
        found = check()
        return [found] if isinstance(found, Finding) else list(found)

    with ThreadPoolExecutor(len(checks)) as pool:
        return [finding for group in pool.map(listed, checks) for finding in group]
