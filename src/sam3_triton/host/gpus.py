"""What the NVIDIA driver says of this machine, and which of its GPUs can work. Needs no package.

A child process asks, since the driver reads CUDA_VISIBLE_DEVICES only once: having asked in this
one, we could hide no GPU from it.
"""

import ctypes
import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

OLDEST = (7, 5)  # Turing: CUDA 13 has no code for anything older
_ROOMY = 6 * 10**9  # bytes that hold the full-size model
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of the driver's CUdevice_attribute
_KERNEL_MODULE = Path("/proc/driver/nvidia/version")
_LIBRARY = "libcuda.so.1"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    memory: int  # bytes

    def __str__(self) -> str:
        return "{} (compute {}.{})".format(self.name, *self.capability)


@dataclass(frozen=True)
class Driver:
    version: str  # empty where the kernel does not say, as under WSL
    cuda: tuple[int, int]  # the newest CUDA that it can run
    gpus: tuple[Gpu, ...]  # those that CUDA_VISIBLE_DEVICES leaves
    fault: str = ""  # why there are none


def find_driver(library: str = _LIBRARY) -> Driver | None:
    try:
        ctypes.CDLL(library)
    except OSError:
        return None
    newest, cards, fault = _ask("_describe", library) or (0, [], "the driver crashed")
    gpus = tuple(Gpu(name, (major, minor), memory) for name, major, minor, memory in cards)
    return Driver(_kernel_version(), (newest // 1000, newest % 1000 // 10), gpus, fault)


def unfit(gpus: Sequence[Gpu]) -> dict[int, str]:
    """Why each of these GPUs is not to be used, by its index."""
    roomy = any(gpu.memory >= _ROOMY and gpu.capability >= OLDEST for gpu in gpus)
    reasons = {}
    for index, gpu in enumerate(gpus):
        if gpu.capability < OLDEST:
            reasons[index] = f"the {gpu} is older than Turing (compute 7.5)"
        elif roomy and gpu.memory < _ROOMY:  # alone, it may still hold a small model
            reasons[index] = f"the {gpu} has only {gpu.memory / 1e9:.0f} GB"
    return reasons


@cache
def claim_gpus() -> Driver | None:
    """The driver with the GPUs that can work. This process and its children see no others."""
    if (driver := find_driver()) is None or not (reasons := unfit(driver.gpus)):
        return driver
    kept = [index for index in range(len(driver.gpus)) if index not in reasons]
    if not kept:
        return replace(driver, gpus=(), fault="; ".join(reasons.values()))
    os.environ["CUDA_VISIBLE_DEVICES"] = showing(kept, os.environ)
    for reason in reasons.values():
        log.warning("Leaving one GPU out: %s.", reason)
    return replace(driver, gpus=tuple(driver.gpus[index] for index in kept))


def usable_gpus() -> tuple[Gpu, ...]:
    return driver.gpus if (driver := claim_gpus()) else ()


def first_gpu() -> str | None:
    """The type of device 0, which is the one that plans are built on."""
    return next(map(str, usable_gpus()), None)


def cuda_obstacle() -> str:
    """Why PyTorch cannot run on a GPU here, or nothing if it can."""
    driver, package = claim_gpus(), find_spec("torch")
    if driver is None or not driver.gpus:
        fault = driver and driver.fault
        return f"no GPU can be used ({fault})" if fault else "no GPU is visible"
    if package is None or package.origin is None:
        return "PyTorch is not installed"
    source = Path(package.origin).with_name("version.py").read_text()
    built_for = re.search(r"""^cuda\b.*= *['"](\d+)""", source, re.MULTILINE)
    if built_for is None:
        return "this PyTorch was built without CUDA"
    if int(built_for[1]) > driver.cuda[0]:
        return f"this PyTorch needs CUDA {built_for[1]}, and the driver has {driver.cuda[0]}"
    return ""


def showing(indexes: Sequence[int], environment: Mapping[str, str]) -> str:
    """The CUDA_VISIBLE_DEVICES that leaves these of the GPUs that `environment` shows."""
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    return ",".join(visible.split(",")[index] if visible else str(index) for index in indexes)


def free_memory() -> int:
    """The bytes that are free on the fullest GPU."""
    return int((usable_gpus() and _ask("_least_free", _LIBRARY)) or 0)


def _ask(question: str, library: str) -> Any:
    command = [sys.executable, "-I", "-S", __file__, question, library]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def _describe(cuda: ctypes.CDLL) -> tuple[int, list[tuple[str, int, int, int]], str]:
    newest = _number(cuda.cuDriverGetVersion)
    if status := cuda.cuInit(0):
        error = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(error))
        return newest, [], (error.value or b"CUDA error %d" % status).decode()
    cards = []
    for device in _devices(cuda):
        name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
        cuda.cuDeviceGetName(name, len(name), device)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        major = _number(cuda.cuDeviceGetAttribute, _CAPABILITY_MAJOR, device)
        minor = _number(cuda.cuDeviceGetAttribute, _CAPABILITY_MINOR, device)
        cards.append((name.value.decode(), major, minor, memory.value))
    return newest, cards, ""


def _least_free(cuda: ctypes.CDLL) -> int:
    def free(device: int) -> int:
        context, room, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
        if not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):  # or it is full
            cuda.cuCtxSetCurrent(context)
            cuda.cuMemGetInfo_v2(ctypes.byref(room), ctypes.byref(total))
        return room.value

    cuda.cuInit(0)
    return min(map(free, _devices(cuda)), default=0)


def _devices(cuda: ctypes.CDLL) -> list[int]:
    return [_number(cuda.cuDeviceGet, index) for index in range(_number(cuda.cuDeviceGetCount))]


def _number(function: "ctypes._NamedFuncPointer", *arguments: int) -> int:
    result = ctypes.c_int()
    function(ctypes.byref(result), *arguments)
    return result.value


def _kernel_version() -> str:
    try:
        found = re.search(r"\b\d{3}\.\d+(\.\d+)?\b", _KERNEL_MODULE.read_text())
    except OSError:
        return ""
    return found[0] if found else ""


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](ctypes.CDLL(sys.argv[2]))))
