"""What people bring besides the headline's request: other kinds of image, and other questions."""

import io
import logging
import secrets
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from sam3_triton import images
from sam3_triton.bench import meters
from sam3_triton.bench.workload import CACHED, UNCACHED, Workload
from sam3_triton.client import Client
from sam3_triton.errors import InvalidInput

log = logging.getLogger(__name__)

FRAME, PHOTOGRAPH = (1920, 1080), (4000, 3000)
PROMPTS = 80
# These are compared with transformers, on the headline's request.
KINDS: dict[str, dict[str, Any]] = {
    "png": {"format": "PNG"},
    "progressive_jpeg": {"format": "JPEG", "quality": 90, "progressive": True},
    "webp": {"format": "WEBP", "quality": 90},
}
_FILM_BYTES = 3_000_000  # of a motion photo
_MOST_REQUESTS, _MOST_OF_THEIRS = 15, 7


def measure(client: Client, workload: Workload, count: int) -> dict[str, Any]:
    frame, one = workload.at_size(*FRAME), {"max_detections": 1}
    phrases = [workload.phrase(number) for number in range(PROMPTS)]

    def asking(image: Any, prompts: Any = workload.prompt, **options: Any) -> meters.Call:
        return lambda _: client.segment(image, prompts, **UNCACHED | options).timings

    def new_prompt(_: int) -> meters.Stages:
        return client.segment(frame, workload.phrase(secrets.token_hex(4)), **CACHED | one).timings

    calls = {name: asking(file) for name, file in _in_each_kind(frame).items()}
    alike = {"jpeg": frame, "raw": np.asarray(images.load(frame)), **_photographs(frame)}
    calls |= {name: asking(image, **one) for name, image in alike.items()}
    calls |= {"boxes_only": asking(frame, phrases, masks=False), "seen_image": new_prompt}
    result = {}
    for name, call in calls.items():
        try:
            result[name] = meters.latency(call, min(count, _MOST_REQUESTS))
        except InvalidInput as error:  # a running server may have lower limits
            log.warning("There is no figure for %s: %s", name, error)
    return result


def measure_baseline(
    segment: Callable[[bytes], meters.Stages], workload: Workload, count: int
) -> dict[str, Any]:
    def timed(file: bytes) -> dict[str, Any]:
        return meters.latency(lambda _: segment(file), min(count, _MOST_OF_THEIRS))

    return {name: timed(file) for name, file in _in_each_kind(workload.at_size(*FRAME)).items()}


def headlines(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, float | None]:
    """From the two functions above. None stands for what was not measured."""
    ms = {name: timed["median_ms"] for name, timed in ours.items()}

    def over(timed: Mapping[str, Any] | None, name: str) -> float | None:
        return round(timed["median_ms"] / ms[name], 2) if timed and name in ms else None

    cached = "seen_image" in ours and not ours["seen_image"]["stages_ms"].get("vision")
    return {
        **{f"{kind}_speedup_vs_bf16": over(theirs.get(kind), kind) for kind in KINDS},
        **{
            f"{kind}_12mp_over_plain": over(ours.get(f"{kind}_12mp"), "plain_12mp")
            for kind in ("appended", "motion", "grey")
        },
        "extra_for_raw_ms": round(ms["raw"] - ms["jpeg"], 2) if {"raw", "jpeg"} <= {*ms} else None,
        "boxes_for_80_prompts_ms": ms.get("boxes_only"),
        "seen_image_one_mask_ms": ms["seen_image"] if cached else None,
    }


@lru_cache(1)
def _in_each_kind(frame: bytes) -> dict[str, bytes]:
    picture = images.load(frame)
    return {name: _saved(picture, **options) for name, options in KINDS.items()}


def _photographs(frame: bytes) -> dict[str, bytes]:
    picture = images.load(frame).resize(PHOTOGRAPH)
    plain, grey = _saved(picture, "JPEG", quality=90), picture.convert("L")
    gain_map = {"save_all": True, "append_images": [grey.reduce(2)]}
    return {
        "plain_12mp": plain,
        "appended_12mp": _saved(picture, "MPO", quality=90, **gain_map),
        "motion_12mp": plain + np.random.default_rng(0).bytes(_FILM_BYTES),
        "grey_12mp": _saved(grey, "JPEG", quality=90),
    }


def _saved(picture: Image.Image, format: str, **options: Any) -> bytes:
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()
