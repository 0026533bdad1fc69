"""Timing streams. Their objects are started by clicks, since random weights detect nothing."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from sam3_triton import images
from sam3_triton.bench import meters
from sam3_triton.bench.workload import Workload, row_of_spots
from sam3_triton.client import Client
from sam3_triton.hints import Point
from sam3_triton.streams import Step

OBJECTS = (1, 4, 16)
FILLING = 17  # frames until a track has all the memories and pointers that it will read
_WITH_A_PHRASE = 4
_FOR_EVER = 10**9


def measure(client: Client, workload: Workload, count: int) -> dict[str, Any]:
    """Every frame is the workload's first image."""
    result = {str(objects): _follow(client, workload, objects, count) for objects in OBJECTS}
    return result | {"phrase": _follow(client, workload, _WITH_A_PHRASE, count, workload.prompt)}


def _follow(
    client: Client, workload: Workload, objects: int, count: int, phrase: str = ""
) -> dict[str, Any]:
    frame = workload.file(0)
    clicks = [[Point(*spot)] for spot in row_of_spots(objects, *images.load(frame).size)]

    def frames() -> Iterator[Step]:
        yield Step(frame, add=clicks)
        yield from (Step(frame) for _ in range(FILLING + count))

    # Nothing scores above 1, so the detector does all its work and the objects stay the same.
    options = {"conf": 1.0, "max_objects": objects, "gone_frames": _FOR_EVER}
    with client.track(phrase or (), **options) as stream:
        times = []
        for found in stream.steps(frames()):
            times.append(time.perf_counter() * 1000)
            last = found
        lone = meters.latency(lambda _: stream.step(frame).timings, count)
    assert last.live_ids is not None
    return {
        "objects": len(last.live_ids),
        "in_view": len(last),
        "mask_bytes": sum(map(len, last.rles or ())),
        "sustained_ms": round(float(np.diff(times[FILLING:]).mean()), 3),
        "lone_step": lone,
    }
