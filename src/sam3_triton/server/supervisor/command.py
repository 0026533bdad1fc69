"""The command line and environment of a tritonserver."""

import os
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sam3_triton.deployment import Deployment
from sam3_triton.errors import SetupError
from sam3_triton.host import keys, ports
from sam3_triton.host.gpus import showing
from sam3_triton.server import repository
from sam3_triton.server.shared import tickets
from sam3_triton.server.shared.installation import Installation
from sam3_triton.server.shared.options import ServeOptions
from sam3_triton.server.supervisor import access, memory

_CLIENT_SHM = "--allow-client-shm"
_TUNING = {
    # Reuse large buffers: faulting in fresh pages costs milliseconds for each megabyte.
    "MALLOC_MMAP_THRESHOLD_": str(32 * memory.MB),
    "MALLOC_TRIM_THRESHOLD_": str(128 * memory.MB),
    "MALLOC_TOP_PAD_": str(16 * memory.MB),
    "MALLOC_ARENA_MAX": "1",  # each further heap would keep its own worst moment, for good
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # large copies miss the TLB less
    "CUBLAS_WORKSPACE_CONFIG": ":4096:2",  # 8 MB for each thread and stream, not 32
}


@dataclass(frozen=True)
class Command:
    arguments: list[str] = field(repr=False)
    environment: dict[str, str] = field(repr=False)
    http_port: int  # private, on loopback
    metrics_port: int
    masks: bool = True  # whether its model gives any


def triton_command(
    triton: Installation,
    deployment: Deployment,
    options: ServeOptions,
    gpus: Sequence[int],  # their indexes
    private_ports: tuple[int, int],
    admin_key: str,
    scratch: Path,
) -> Command:
    on_gpu = deployment.device == "cuda"
    if options.cuda_shared_memory and not on_gpu:
        raise SetupError("--cuda-shared-memory needs a model that runs on a GPU")
    # A CUDA context costs about 0.5 GB, so tritonserver sees no GPU unless tensors pass through it.
    pool = memory.cuda_pool_bytes(deployment, options) if on_gpu else 0
    folder = repository.generate(deployment, options, 0 if pool else len(gpus))
    arguments = [
        str(triton.executable),
        f"--model-repository={_plain(folder, scratch / 'models')}",
        f"--backend-directory={_plain(triton.backend_folder(), scratch / 'backends')}",
        "--disable-auto-complete-config",  # it would start each Python model twice
        f"--grpc-address={ports.join(options.host, 0).removesuffix(':0')}",
        f"--grpc-port={options.grpc_port}",
        f"--http-address={ports.LOOPBACK}",
        f"--http-port={private_ports[0]}",
        f"--metrics-address={ports.LOOPBACK}",
        f"--metrics-port={private_ports[1]}",
        f"--http-header-forward-pattern=^{tickets.HEADER}$",
        "--log-info=false",
        "--exit-timeout-secs=5",
        "--model-load-thread-count=5",
        f"--backend-config=python,shm-default-byte-size={4 * memory.MB}",
        *access.triton_flags(options, admin_key),
    ]
    environment = {**_TUNING, **os.environ, **triton.environment()}
    for name in (keys.API_KEY_VARIABLE, "HF_TOKEN"):
        environment.pop(name, None)
    environment["SAM3_GPUS"] = environment["CUDA_VISIBLE_DEVICES"] = showing(gpus, environment)
    if pool:
        arguments += [f"--cuda-memory-pool-byte-size={gpu}:{pool}" for gpu in range(len(gpus))]
    else:
        arguments += ["--pinned-memory-pool-byte-size=0", "--allow-gpu-metrics=false"]
        environment["CUDA_VISIBLE_DEVICES"] = ""
        # Wastes less, but such memory cannot be shared with another process.
        environment.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if not options.uses_bls(deployment):
        # Without BLS these threads only send answers. Of 32, each in turn would start cold.
        arguments.append("--backend-config=python,thread-pool-size=1")
    if deployment.runtime == "tensorrt" and deployment.plugins:
        arguments.append(f"--backend-config=tensorrt,plugins={';'.join(deployment.plugins)}")
    if triton.knows_flag(_CLIENT_SHM):  # off by default from 26.04; the admin key guards it
        arguments.append(f"{_CLIENT_SHM}=true")
    return Command(arguments, environment, *private_ports, deployment.spec.masks)


def make_scratch() -> Path:
    """A private folder for one server, with a plain path whatever TMPDIR is."""
    parent = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="sam3-serve-", dir=parent if _is_plain(parent) else "/tmp"))


def _plain(folder: Path, link: Path) -> Path:
    """Triton puts these paths into a shell command unquoted, so odd ones go through a link."""
    if _is_plain(str(folder)):
        return folder
    link.unlink(missing_ok=True)  # of a runtime that did not start
    link.symlink_to(folder)
    return link


def _is_plain(path: str) -> bool:
    return shlex.quote(path) == path
