"""Opening what is to be checked. Without TensorRT's bindings, plans get a tritonserver."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sam3_triton.artifacts import configs
from sam3_triton.artifacts.toolkit import find_toolkit
from sam3_triton.contract import TRACKING
from sam3_triton.deployment import Deployment
from sam3_triton.errors import SetupError
from sam3_triton.host.child import die_with_parent
from sam3_triton.host.failures import failing, failing_on, failure
from sam3_triton.host.ports import free_ports
from sam3_triton.runners import Runner, open_runner
from sam3_triton.runners.grpc import GrpcModels
from sam3_triton.runners.on_demand import OnDemand

_LOAD_TIMEOUT = 600.0


@contextmanager
def opened(deployment: Deployment) -> Iterator[Runner]:
    names = list(deployment.files) or deployment.stages
    if deployment.runtime == "tensorrt" and not find_toolkit().module:
        with _hosting(deployment) as url, GrpcModels(url, names) as remote:
            remote.spec = deployment.spec
            yield remote
    else:
        yield _load(deployment, names)


def _load(deployment: Deployment, names: Sequence[str]) -> Runner:
    """The tracker loads apart, as it does when serving, and so fails apart."""
    with failing("loading the model"):
        usual = open_runner(deployment, [name for name in names if name not in TRACKING])
    if set(names).isdisjoint(TRACKING):
        return usual
    with failing_on(TRACKING[0], "loading the tracker"):
        tracker = open_runner(deployment, TRACKING)
    return OnDemand(usual, TRACKING, lambda: tracker)


@contextmanager
def _hosting(deployment: Deployment) -> Iterator[str]:
    """Gives its gRPC address."""
    program = shutil.which(os.environ.get("SAM3_TRITONSERVER") or "tritonserver")
    if program is None:
        raise SetupError(
            "checking a plan needs TensorRT's Python bindings, or a tritonserver on the PATH"
        )
    (port,) = free_ports(1)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sam3-plans-")))
        log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        _write_repository(folder, deployment)
        command = [program, f"--model-repository={folder}", "--log-info=false"]
        command += ["--allow-http=false", "--allow-metrics=false"]
        command += ["--grpc-address=127.0.0.1", f"--grpc-port={port}"]
        if deployment.plugins:
            command.append(f"--backend-config=tensorrt,plugins={';'.join(deployment.plugins)}")
        triton = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=die_with_parent
        )
        stack.callback(triton.wait)
        stack.callback(triton.kill)

        # Triton listens only once its models are loaded, and exits if one of them cannot be.
        deadline = time.monotonic() + _LOAD_TIMEOUT
        while not _listens(port):
            if triton.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                raise failure(f"Triton could not load the plans:\n{log.read()[-3000:]}")
            time.sleep(0.2)
        yield f"127.0.0.1:{port}"


def _write_repository(folder: Path, deployment: Deployment) -> None:
    for stage in deployment.files:
        (folder / stage / "1").mkdir(parents=True)
        (folder / stage / "1" / "model.plan").symlink_to(deployment.files[stage])
        text = configs.to_text(configs.stage_config(deployment, stage))
        (folder / stage / "config.pbtxt").write_text(text)


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
