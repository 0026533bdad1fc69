"""The GPU, its driver, compilers, shared memory and disk."""

import os
import re
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from sam3_triton.cache import cache_dir
from sam3_triton.doctor.findings import Finding, ask
from sam3_triton.gpus import Driver

GB = 10**9
SHARED_MEMORY = Path("/dev/shm")
CACHE_GB = 15  # weights, ONNX files and plans, at full size
_OLDEST_GPU = (7, 5)  # that CUDA 13 supports
_NEW_DRIVER = "Install NVIDIA's driver, version 580 or later"
# The image brings CUDA 13 to older drivers ("forward compatibility"), but not to these cards.
_CONSUMER_CARDS = re.compile("GeForce|TITAN")
_OLDEST_BRIDGED_CUDA = (12, 2)  # driver 535


def gpu(driver: Driver | None) -> Iterator[Finding]:
    if driver is None:
        fix = f"{_NEW_DRIVER}. In a container, start it with --gpus all."
        yield Finding("Driver", "failed", "libcuda.so.1 was not found", fix)
        yield Finding("GPU", "failed", "none can be seen without a driver", "Mend the driver.")
        return
    yield _driver(driver)
    if not driver.gpus:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        fix = "See whether nvidia-smi lists it. After a driver update, restart the machine."
        if hidden is not None:
            fix = f"CUDA_VISIBLE_DEVICES is {hidden!r}: unset it, or name a GPU that exists."
        yield Finding("GPU", "failed", f"the driver finds none ({driver.fault or 'no error'})", fix)
        return
    cards = "; ".join(
        f"{card.name}, {card.memory / GB:.0f} GB, compute {card.capability[0]}.{card.capability[1]}"
        for card in driver.gpus
    )
    if any(card.capability < _OLDEST_GPU for card in driver.gpus):
        fix = "CUDA 13 needs compute 7.5 (Turing) or later. CUDA_VISIBLE_DEVICES hides older GPUs."
        usable = any(card.capability >= _OLDEST_GPU for card in driver.gpus)
        yield Finding("GPU", "warning" if usable else "failed", cards, fix)
    elif len({card.name for card in driver.gpus}) > 1:
        fix = "A plan fits one type of GPU: keep to one type with CUDA_VISIBLE_DEVICES."
        yield Finding("GPU", "warning", cards, fix)
    else:
        yield Finding("GPU", "ok", cards)


def _driver(driver: Driver) -> Finding:
    about = f"{driver.version or 'installed'}, runs CUDA up to {driver.cuda[0]}.{driver.cuda[1]}"
    if driver.cuda[0] >= 13:
        return Finding("Driver", "ok", about)
    about += ", and the packages are for CUDA 13"
    consumer = any(_CONSUMER_CARDS.search(card.name) for card in driver.gpus)
    under_wsl = not driver.version  # where the driver is Windows' own
    if consumer or under_wsl or driver.cuda < _OLDEST_BRIDGED_CUDA:
        return Finding("Driver", "failed", about, f"{_NEW_DRIVER}.")
    fix = f"{_NEW_DRIVER}. Until then only the image can work, by CUDA's forward compatibility."
    return Finding("Driver", "warning", about, fix)


def nvcc() -> Finding:
    program = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    release = program and re.search(r"release ([\d.]+)", ask(program, "--version")[1])
    if release:
        return Finding("nvcc", "ok", f"CUDA {release[1]}")
    fix = "Only your own TensorRT plugins need it: install the CUDA Toolkit for those."
    return Finding("nvcc", "warning", "not found", fix)


def compiler() -> Finding:
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        fix = "On a GPU the torch runtime is slower without one: apt install gcc python3-dev"
        return Finding("C compiler", "warning", f"no {' or '.join(names)}", fix)
    version = ask(found, "--version")[1].partition("\n")[0]
    found = f"{found}: {version}"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        fix = "The torch runtime's GPU kernels need it: apt install python3-dev"
        return Finding("C compiler", "warning", f"{found}, but no Python.h", fix)
    return Finding("C compiler", "ok", found)


def shared_memory() -> Finding:
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    detail = f"{free / GB:.2f} GB free in {SHARED_MEMORY}"
    if free >= GB:
        return Finding("Shared memory", "ok", detail)
    fix = "Triton wants 1 GB. Give Docker --shm-size=2g; in Kubernetes, mount a Memory emptyDir."
    return Finding("Shared memory", "warning" if free >= 2**25 else "failed", detail, fix)


def cache_disk() -> Finding:
    folder = cache_dir()
    fix = "Set SAM3_CACHE to a folder that you can write to."
    existing = nearest_existing(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Finding("Disk", "failed", f"cannot write to {folder}", fix)
    return room("Disk", folder, CACHE_GB, "Free some space, or set SAM3_CACHE and HF_HOME.")


def room(name: str, folder: Path, wanted_gb: int, fix: str) -> Finding:
    """Only a warning, since what would fill the space may be there already."""
    free = shutil.disk_usage(nearest_existing(folder)).free / GB
    detail = f"{free:.0f} GB free for {folder}"
    if free >= wanted_gb:
        return Finding(name, "ok", detail)
    return Finding(name, "warning", detail, f"A first start takes about {wanted_gb} GB. {fix}")


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.access(place, os.F_OK))
