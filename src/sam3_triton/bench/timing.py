"""Timing calls by the wall clock."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from sam3_triton.bench import machine

Stages = Mapping[str, float]
Call = Callable[[int], Stages]  # takes the call's number, and returns its own stage timings

WARM_UPS = 5
SLOWEST = 5


def latency(call: Call, count: int) -> dict[str, Any]:
    """One call after another. Stage timings are medians."""
    times: list[float] = []
    stages: list[Stages] = []
    stolen = machine.stolen_ms()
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
        "stolen_cpu_ms": machine.stolen_ms() - stolen,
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
