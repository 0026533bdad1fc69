"""The measurements that need only a server's address."""

import logging
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from sam3_triton import images
from sam3_triton.bench import meters
from sam3_triton.bench.workload import CACHED, UNCACHED, Workload, spot
from sam3_triton.client import Client
from sam3_triton.hints import Point

log = logging.getLogger(__name__)

MANY_PROMPTS = 16
MODEL_STAGES = ("text", "vision", "geometry", "decoder")


def _ask(client: Client, workload: Workload, prompts: Sequence[str], number: int) -> meters.Stages:
    timings = client.segment(workload.file(number), prompts, **UNCACHED).timings
    return timings | {"model": sum(timings.get(stage, 0) for stage in MODEL_STAGES)}


def one_client(client: Client, workload: Workload, count: int) -> dict[str, Any]:
    ask = partial(_ask, client, workload, [workload.prompt])
    result = meters.latency(ask, workload.whole_passes(count))
    masks = client.segment(workload.file(0), workload.prompt, **UNCACHED).rles or []
    return result | {"masks": len(masks), "mask_bytes": sum(map(len, masks))}


def one_mask(client: Client, workload: Workload, count: int) -> dict[str, Any]:
    """Shows what the reply costs. Random weights give masks of noise, and so large replies."""
    options: dict[str, Any] = {**UNCACHED, "max_detections": 1}
    return meters.latency(
        lambda number: client.segment(workload.file(number), workload.prompt, **options).timings,
        workload.whole_passes(count),
    )


def many_clients(url: str, workload: Workload, clients: int, seconds: float) -> dict[str, Any]:
    with ExitStack() as stack:
        connections = [stack.enter_context(Client(url)) for _ in range(clients)]
        calls = [partial(_ask, client, workload, [workload.prompt]) for client in connections]
        return meters.throughput(calls, seconds)


def many_prompts(client: Client, workload: Workload, count: int) -> dict[str, Any]:
    prompts = [workload.phrase(number) for number in range(MANY_PROMPTS)]
    return meters.latency(partial(_ask, client, workload, prompts), workload.whole_passes(count))


def seen_image(client: Client, workload: Workload, count: int) -> dict[str, Any]:
    """The image's features are cached. The phrase is new, even to a server benchmarked before."""

    def ask(number: int) -> meters.Stages:
        phrase = workload.phrase(secrets.token_hex(4))
        return client.segment(workload.file(0), phrase, **CACHED).timings

    result = meters.latency(ask, count)
    cached = not result["stages_ms"].get("vision")
    if not cached:
        log.warning("The server did not cache the image, so there is no figure for a seen image.")
    return result | {"cached": cached}


def clicks(client: Client, workload: Workload, count: int) -> dict[str, Any]:
    """A first click on each image, and further clicks on one that the server has kept."""
    sizes = [images.load(file).size for file in workload.files]

    def click(number: int, first: bool) -> meters.Stages:
        index = number % len(sizes) if first else 0
        point = Point(*spot(number, *sizes[index]))
        return client.select(workload.file(index), point, use_cache=not first).timings

    first = meters.latency(partial(click, first=True), workload.whole_passes(count))
    further = meters.latency(partial(click, first=False), count)
    cached = not further["stages_ms"].get("vision")
    return {"first_click": first, "further_click": further | {"cached": cached}}


def image_size(
    client: Client, workload: Workload, size: tuple[int, int], count: int
) -> dict[str, Any]:
    resized = Workload(workload.name, [workload.at_size(*size)], workload.prompt)
    return one_client(client, resized, count) | {"jpeg_bytes": len(resized.files[0])}


def fill_caches(client: Client, workload: Workload) -> None:
    """So that memory is measured as it stands after long use."""
    for extra in range(16):
        client.segment(workload.at_size(320 + extra, 240), workload.phrase(extra), **CACHED)
