"""What the benchmark runs on."""

import os
import platform
import subprocess
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any


def describe() -> dict[str, Any]:
    names, drivers = _query("name"), _query("driver_version")
    return {
        "gpu": names[0] if names else None,
        "gpus": len(names),
        "driver": drivers[0] if drivers else None,
        "cpu_cores": os.cpu_count(),
        "python": platform.python_version(),
        **{package: _version(package) for package in ("torch", "transformers", "triton")},
    }


def gpu_memory_used() -> list[float]:
    """GB on each GPU, by all processes. Empty where nvidia-smi does not say."""
    return [float(value) * 2**20 / 1e9 for value in _query("memory.used") if value.isdigit()]


def stolen_ms() -> int:
    """How long this virtual machine's cores have waited for real ones. 0 where it is not told."""
    try:
        ticks = int(Path("/proc/stat").read_text().split(maxsplit=9)[8])
    except OSError:
        return 0
    return ticks * 1000 // os.sysconf("SC_CLK_TCK")


def _query(field: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.strip() for line in done.stdout.splitlines()]


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
