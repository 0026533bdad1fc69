"""The Dockerfile, read as Docker reads it, on top of its base image's variables."""

import json
import re
import shlex
from collections import defaultdict
from dataclasses import dataclass, field, replace
from string import Template

from support.scenes import ROOT

DALI = "/opt/tritonserver/backends/dali/wheel/dali"  # filled by pip, with an unpinned NumPy
# Of NVIDIA's 26.07 images: Triton's build.py, over the CUDA image that it starts from. Left out
# are the versions of libraries that nothing here reads.
BASE_VARIABLES = {
    "PATH": "/opt/tritonserver/bin:/usr/local/nvidia/bin:/usr/local/cuda/bin:/usr/local/mpi/bin:"
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/ucx/bin",
    "PYTHONPATH": f"{DALI}:",
    "LD_LIBRARY_PATH": "/opt/hpcx/ucc/lib/:/opt/hpcx/ucx/lib/:/usr/local/cuda/compat/lib:"
    "/usr/local/nvidia/lib:/usr/local/nvidia/lib64",
    "LIBRARY_PATH": "/usr/local/cuda/lib64/stubs:",
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "DEBIAN_FRONTEND": "noninteractive",
    "SHELL": "/bin/bash",
    "ENV": "/etc/shinit_v2",
    "BASH_ENV": "/etc/bash.bashrc",
    "_CUDA_COMPAT_PATH": "/usr/local/cuda/compat",
    "CUDA_VERSION": "13.3.1.008",
    "CUDA_DRIVER_VERSION": "610.43.02",
    "TRT_VERSION": "11.1.0.106",
    "NVIDIA_REQUIRE_CUDA": "cuda>=9.0",
    "NVIDIA_VISIBLE_DEVICES": "all",
    "NVIDIA_DRIVER_CAPABILITIES": "compute,utility,video",
    "NVIDIA_PRODUCT_NAME": "Triton Server",
    "NVIDIA_TRITON_SERVER_VERSION": "26.07",
    "TRITON_SERVER_VERSION": "2.71.0",
    "TRITON_SERVER_GPU_ENABLED": "1",
    "TRITON_SERVER_USER": "triton-server",
    "TCMALLOC_RELEASE_RATE": "200",
    "TF_ADJUST_HUE_FUSED": "1",
    "TF_ADJUST_SATURATION_FUSED": "1",
    "TF_ENABLE_WINOGRAD_NONFUSED": "1",
    "TF_AUTOTUNE_THRESHOLD": "2",
    "UCX_MEM_EVENTS": "no",
    "NCCL_NET_PLUGIN": "spcx",
    "OPAL_PREFIX": "/usr/local/mpi",
    "OMPI_MCA_coll_hcoll_enable": "0",
}


@dataclass(frozen=True)
class State:
    """What a command inherits."""

    variables: dict = field(default_factory=BASE_VARIABLES.copy)
    user: str = "root"
    folder: str = "/opt/tritonserver"


@dataclass
class Dockerfile:
    steps: list  # each RUN and COPY: the instruction, its text, and the state at that line
    state: State  # at the end
    commands: dict  # ENTRYPOINT, CMD and HEALTHCHECK


def read_dockerfile():
    text = re.sub(r"(?m)^\s*#.*\n", "", (ROOT / "Dockerfile").read_text()).replace("\\\n", "")
    steps, state, commands = [], State(), {}
    for instruction, rest in (line.split(maxsplit=1) for line in text.splitlines() if line):
        if instruction in ("RUN", "COPY"):
            steps.append((instruction, rest, state))
        elif instruction == "ENV":
            expanded = Template(rest).substitute(defaultdict(str, state.variables))
            given = dict(pair.split("=", 1) for pair in shlex.split(expanded))
            state = replace(state, variables=state.variables | given)
        elif instruction == "USER":
            state = replace(state, user=rest)
        elif instruction == "WORKDIR":
            state = replace(state, folder=rest)
        elif instruction in ("ENTRYPOINT", "CMD", "HEALTHCHECK"):
            commands[instruction] = json.loads(rest[rest.index("[") :])
        else:
            assert instruction in ("ARG", "FROM", "VOLUME", "EXPOSE"), f"cannot read {instruction}"
    return Dockerfile(steps, state, commands)
