"""The GPU, its driver, compilers, shared memory, disk, the cache and Docker."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sam3_triton.doctor.findings import Finding, ask
from sam3_triton.host.cache import cache_dir, usage
from sam3_triton.host.compiler import compiler_fault
from sam3_triton.host.gpus import OLDEST, Driver, Gpu, unfit

GB = 10**9
SHARED_MEMORY = Path("/dev/shm")
CACHE_GB = 15  # weights, ONNX files and plans, at full size
_NEW_DRIVER = "Install NVIDIA's driver, version 580 or later"
# The image brings CUDA 13 to older drivers ("forward compatibility"), but not to these cards.
_CONSUMER_CARDS = re.compile("GeForce|TITAN")
_OLDEST_BRIDGED_CUDA = (12, 2)  # driver 535
VOLUME = "sam3-triton_cache"  # compose.yaml's project and volume
_IMAGE_GB = 30


def gpu(driver: Driver | None) -> Iterator[Finding]:
    if driver is None:
        fix = f"{_NEW_DRIVER}. In a container, start it with --gpus all."
        yield Finding("Driver", "failed", "libcuda.so.1 was not found", fix)
        yield Finding("GPU", "failed", "none can be seen without a driver", "Mend the driver.")
        return
    left_out = unfit(driver.gpus)
    used = [card for index, card in enumerate(driver.gpus) if index not in left_out]
    yield _driver(driver, used)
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
    if not used:
        fix = "CUDA 13 needs compute {}.{} (Turing) or later.".format(*OLDEST)
        yield Finding("GPU", "failed", cards, fix)
    elif left_out:
        fix = f"The others are used, and these are left out: {'; '.join(left_out.values())}."
        yield Finding("GPU", "warning", cards, fix)
    elif len({card.name for card in used}) > 1:
        fix = "A plan fits one type of GPU: keep to one type with CUDA_VISIBLE_DEVICES."
        yield Finding("GPU", "warning", cards, fix)
    else:
        yield Finding("GPU", "ok", cards)


def _driver(driver: Driver, used: list[Gpu]) -> Finding:
    about = f"{driver.version or 'installed'}, runs CUDA up to {driver.cuda[0]}.{driver.cuda[1]}"
    if driver.cuda[0] >= 13:
        return Finding("Driver", "ok", about)
    about += ", and the packages are for CUDA 13"
    consumer = any(_CONSUMER_CARDS.search(card.name) for card in used)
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
    if fault := compiler_fault():
        fix = "On a GPU the torch runtime is slower without it: apt install gcc python3-dev"
        return Finding("C compiler", "warning", fault, fix)
    program = os.environ.get("CC") or shutil.which("gcc") or "clang"
    return Finding("C compiler", "ok", ask(program, "--version")[1].partition("\n")[0])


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


def cache_size() -> Finding:
    sizes = cache_usage()
    detail = f"{sum(sizes.values()) / GB:.2f} GB in {cache_dir()}"
    return Finding("Cache", "ok", detail + "; `sam3 prune` removes unused builds" * bool(sizes))


def cache_usage() -> dict[str, int]:
    return usage() if os.access(cache_dir(), os.R_OK | os.X_OK) else {}


def room(name: str, folder: Path, wanted_gb: int, fix: str) -> Finding:
    """Only a warning, since what would fill the space may be there already."""
    free = shutil.disk_usage(nearest_existing(folder)).free / GB
    detail = f"{free:.0f} GB free for {folder}"
    if free >= wanted_gb:
        return Finding(name, "ok", detail)
    return Finding(name, "warning", detail, f"A first start takes about {wanted_gb} GB. {fix}")


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.access(place, os.F_OK))


def docker() -> Iterator[Finding]:
    if shutil.which("docker") is None:
        fix = "Install Docker Engine: https://docs.docker.com/engine/install/"
        yield Finding("Docker", "failed", "not installed", fix)
        return
    worked, text = ask("docker", "info", "--format", "{{json .}}")
    info: dict[str, Any]
    try:
        info = dict(json.loads(text)) if worked else {"ServerErrors": [text]}
    except (ValueError, TypeError):
        info = {"ServerErrors": ["`docker info` gave no JSON"]}
    # Some versions report a daemon that is away in the JSON, and exit with 0.
    if fault := "; ".join(info.get("ServerErrors") or ()):
        fix = "Start it: sudo systemctl start docker"
        if "permission denied" in fault.lower():
            fix = "Join its group, then log in again: sudo usermod -aG docker $USER"
        yield Finding("Docker", "failed", fault, fix)
        return
    yield Finding("Docker", "ok", info.get("ServerVersion") or "running")

    worked, text = ask("docker", "compose", "version", "--short")
    if worked:
        yield Finding("Docker Compose", "ok", text)
    else:
        fix = "Install the plugin: https://docs.docker.com/compose/install/linux/"
        yield Finding("Docker Compose", "failed", "`docker compose` does not run", fix)

    # Docker reaches a GPU through any one of these.
    ways = {
        "registered as a runtime": "nvidia" in (info.get("Runtimes") or ()),
        "through CDI": "nvidia.com/gpu" in json.dumps(info.get("DiscoveredDevices")),
        "through its hook": bool(shutil.which("nvidia-container-runtime-hook")),
    }
    if way := next(filter(ways.get, ways), None):
        yield Finding("Docker's NVIDIA runtime", "ok", way)
    else:
        fix = (
            "Install the NVIDIA Container Toolkit, then run: "
            "sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker"
        )
        yield Finding("Docker's NVIDIA runtime", "failed", "not set up", fix)

    if root := info.get("DockerRootDir"):
        fix = "Free some space, or move Docker's data-root."
        yield room("Docker's disk", Path(root), _IMAGE_GB + CACHE_GB, fix)


def has_docker_volume() -> bool:
    return ask("docker", "volume", "inspect", VOLUME)[0]
