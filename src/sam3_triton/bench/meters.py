"""Timing calls by the wall clock, and reading the machine that they run on."""

import itertools
import os
import platform
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from sam3_triton.host.files import installed_version

Stages = Mapping[str, float]
Call = Callable[[int], Stages]  # takes the call's number, and returns its own stage timings

WARM_UPS = 5
SLOWEST = 5


def latency(call: Call, count: int) -> dict[str, Any]:
    """One call after another. Stage timings are medians."""
    times: list[float] = []
    stages: list[Stages] = []
    stolen = stolen_ms()
    for number in range(WARM_UPS + count):
        started = time.perf_counter()
        stages.append(call(number))
        times.append((time.perf_counter() - started) * 1000)
    times, stages = times[WARM_UPS:], stages[WARM_UPS:]
    return {
        "requests": count,
        "median_ms": round(float(np.median(times)), 3),
        "p99_ms": round(float(np.percentile(times, 99)), 3),
        "stages_ms": {
            name: round(float(np.median([each.get(name, 0) for each in stages])), 3)
            for name in stages[0]
        },
        # These two tell a slow stage from a slow machine.
        "slowest": [
            {"number": int(at), "ms": round(times[at], 3)}
            | {"stages_ms": {name: round(ms, 3) for name, ms in stages[at].items()}}
            for at in np.argsort(times)[::-1][:SLOWEST]
        ],
        "stolen_cpu_ms": stolen_ms() - stolen,
    }


def throughput(calls: Sequence[Call], seconds: float) -> dict[str, Any]:
    """Each caller sends its next request when the last is answered, after a warm-up of its own."""
    numbers = itertools.count()

    def keep_calling(call: Call, until: float) -> list[float]:
        times: list[float] = []
        while (started := time.perf_counter()) < until or not times:
            call(next(numbers))
            times.append((time.perf_counter() - started) * 1000)
        return times

    with ThreadPoolExecutor(len(calls)) as pool:
        for duration in (seconds / 10, seconds):
            started = time.perf_counter()
            each = pool.map(keep_calling, calls, itertools.repeat(started + duration))
            times = list(itertools.chain.from_iterable(each))
            elapsed = time.perf_counter() - started
    return {
        "clients": len(calls),
        "requests": len(times),
        "images_per_second": round(len(times) / elapsed, 2),
        "median_ms": round(float(np.median(times)), 3),
    }


def describe_machine() -> dict[str, Any]:
    names, drivers = _query("name"), _query("driver_version")
    return {
        "gpu": names[0] if names else None,
        "gpus": len(names),
        "driver": drivers[0] if drivers else None,
        "cpu_cores": os.cpu_count(),
        "python": platform.python_version(),
        **{package: installed_version(package) for package in ("torch", "transformers", "triton")},
    }


def has_hopper() -> bool:
    """Whether every GPU is of that generation."""
    return {capability.split(".")[0] for capability in _query("compute_cap")} == {"9"}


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
