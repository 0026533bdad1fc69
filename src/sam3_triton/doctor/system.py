"""The facts that a bug report needs beside the findings. None of them is a secret."""

import json
import os
import platform
import re
import sys
from contextlib import suppress
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sam3_triton.doctor.machine import cache_usage
from sam3_triton.host.cache import cache_dir
from sam3_triton.host.gpus import Driver

_PROJECT = "sam3-triton"
_GPU_PACKAGES = ("nvidia-", "cuda-", "tensorrt", "triton", "onnx")
# Values are shown by name only, so that a variable which nobody foresaw cannot leak.
_SHOWN = re.compile(
    r"SAM3_(CACHE|FONTS|KERNELS|TRITONSERVER|SERVER_PYTHON|REFERENCE_PYTHON|WORKSPACE_MB)"
    r"|HF_(HOME|HUB_CACHE|HUB_OFFLINE)|CHECKPOINT(_DIR)?|RUNTIME|RESOLUTION|PRECISION|MAX_BATCH"
    r"|(CUDA|NVIDIA)_VISIBLE_DEVICES|CUDA_(DEVICE_ORDER|HOME|MODULE_LOADING|LAUNCH_BLOCKING)"
    r"|NVIDIA_(DRIVER_CAPABILITIES|TF32_OVERRIDE)|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
    r"|(CUDA|CUDA_DRIVER|CUDNN|TRT|TRITON_SERVER|NVIDIA_TRITON_SERVER)_VERSION"
    r"|TRITON_(TAG|CACHE_DIR|PTXAS_PATH)|PYTORCH_(CUDA_)?ALLOC_CONF|OMP_NUM_THREADS"
    r"|PATH|PYTHONPATH|LD_LIBRARY_PATH|LD_PRELOAD|CC|TMPDIR|XDG_CACHE_HOME|LANG|LC_ALL"
)
_NAMED = re.compile(r"(SAM3|HF|CUDA|TRITON|(PY)?TORCH|GRADIO)_.*|SERVE_FLAGS|.*_PROXY", re.I)


def describe(driver: Driver | None) -> dict[str, Any]:
    return {
        "platform": _platform(),
        "python": {"version": platform.python_version(), "executable": sys.executable},
        "packages": _packages(),
        "driver": driver,
        "cache": _cache(),
        "environment": {
            name: value if _SHOWN.fullmatch(name) or not value else "(set)"
            for name, value in sorted(os.environ.items())
            if _SHOWN.fullmatch(name) or _NAMED.fullmatch(name)
        },
    }


def _platform() -> dict[str, Any]:
    about: dict[str, Any] = {"system": platform.platform(), "cpus": os.cpu_count()}
    if sys.platform == "linux":
        about["memory"] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with suppress(OSError):
            about["distribution"] = platform.freedesktop_os_release()["PRETTY_NAME"]
    return about


def _cache() -> dict[str, Any]:
    sizes = cache_usage()
    failures = []
    for path in sorted(cache_dir("failures").glob("*.json")) if sizes.get("failures") else ():
        with suppress(OSError, ValueError):
            failures.append(json.loads(path.read_bytes()))
    return {"folder": str(cache_dir()), "bytes": sizes, "failures": failures}


def _packages() -> dict[str, str]:
    """This project, what any of its extras names, and the GPU's libraries."""
    wanted = {_PROJECT}
    with suppress(metadata.PackageNotFoundError):  # run from a source folder
        lines = metadata.requires(_PROJECT) or ()
        wanted |= {canonicalize_name(Requirement(line).name) for line in lines}
    found: dict[str, str] = {}
    for package in metadata.distributions():
        name = canonicalize_name(package.name or "")
        if name in wanted or name.startswith(_GPU_PACKAGES):
            found.setdefault(name, package.version)  # the first on the path is the one in use
    return dict(sorted(found.items()))
