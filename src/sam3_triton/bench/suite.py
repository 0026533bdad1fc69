"""One benchmark run: servers first, then the baselines on the GPU that they have left."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from sam3_triton.bench import formats, labelling, meters, scenarios, tracking
from sam3_triton.bench.workload import Workload
from sam3_triton.client import Client
from sam3_triton.contract import SELECT, TRACK, tasks_of
from sam3_triton.deployment import ModelOptions
from sam3_triton.errors import InvalidInput, Sam3Error, require_extra
from sam3_triton.server.launch import launched, model_flags, temporary_server

if TYPE_CHECKING:
    from sam3_triton.network.checkpoint import Checkpoint

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
BASELINES = ("bf16", "fp32", "compiled")
Result = dict[str, Any]
Memory = Callable[[], float | None]
_FIRST_FRAME_SECONDS = 900.0  # the tracker loads, and may compile its kernels
_WITHOUT_HOPPER_REQUESTS = 100


@dataclass(frozen=True)
class Plan:
    workload: Workload
    model: ModelOptions  # what to start, unless there is a `url`; also the baselines' weights
    url: str | None
    flags: tuple[str, ...]  # for `sam3 serve`
    baselines: tuple[str, ...]
    requests: int
    clients: int
    seconds: float
    quick: bool  # one client's latency only
    fast_modes: bool
    # Read once: a server that has ended takes a while to give its memory back.
    idle_gb: list[float] = field(default_factory=meters.gpu_memory_used)

    def __post_init__(self) -> None:
        if unknown := [kind for kind in self.baselines if kind not in BASELINES]:
            raise InvalidInput(f"the baseline {unknown[0]!r} is none of {', '.join(BASELINES)}")
        if self.baselines:
            require_extra("build", "A baseline", "transformers")

    @property
    def fewer(self) -> int:
        """Requests for a figure that is only a median."""
        return max(self.requests // 10, 1)


def run(plan: Plan) -> Result:
    weights = _baseline_weights(plan)  # first, so that a wrong name costs no measurements
    result: Result = {"machine": meters.describe_machine(), "images": plan.workload.name}
    if plan.url:
        result |= _measure(plan, plan.url) | _measure_streams(plan, plan.url)
        result |= _measure_formats(plan, plan.url) | _measure_workflows(plan, plan.url)
    else:
        result |= _measure_own_servers(plan)
    result["baselines"] = _measure_baselines(plan, weights, result) if weights else {}
    return {"format_version": FORMAT_VERSION} | _headlines(result) | result


def _measure(plan: Plan, url: str) -> Result:
    workload = plan.workload
    with Client(url) as client:
        log.info("Timing one client.")
        result = {
            "server": asdict(client.info()),
            "one_client": scenarios.one_client(client, workload, plan.requests),
        }
        if SELECT in result["server"]["tasks"]:
            result |= scenarios.clicks(client, workload, plan.fewer)
        if plan.quick:
            return result
        log.info("Timing many prompts, a cached image, a 4K image and %d clients.", plan.clients)
        return result | {
            "many_prompts": scenarios.many_prompts(client, workload, plan.fewer),
            "one_mask": scenarios.one_mask(client, workload, plan.fewer),
            "seen_image": scenarios.seen_image(client, workload, plan.fewer),
            "jpeg_1080p": scenarios.image_size(client, workload, (1920, 1080), plan.fewer),
            "jpeg_4k": scenarios.image_size(client, workload, (3840, 2160), plan.fewer),
            "many_clients": scenarios.many_clients(url, workload, plan.clients, plan.seconds),
        }


def _measure_streams(plan: Plan, url: str) -> Result:
    with Client(url, timeout=_FIRST_FRAME_SECONDS) as client:
        if plan.quick or TRACK not in client.info().tasks:
            return {}
        log.info("Timing streams.")
        return {"tracking": tracking.measure(client, plan.workload, plan.fewer)}


def _measure_formats(plan: Plan, url: str) -> Result:
    if plan.quick:
        return {}
    log.info("Timing other kinds of image, and %d prompts.", formats.PROMPTS)
    with Client(url) as client:
        return {"formats": formats.measure(client, plan.workload, plan.fewer)}


def _measure_workflows(plan: Plan, url: str) -> Result:
    if plan.quick:
        return {}
    result: Result = {}
    with Client(url) as client:
        log.info("Timing `sam3 label`.")
        with _left_out_if_it_fails("`sam3 label`"):
            result["label"] = labelling.measure(client, plan.workload, -(-plan.requests * 2 // 3))
        if not (find_spec("av") and find_spec("scipy")):
            log.info("`sam3 video` is left out: it needs the 'video' extra.")
        elif TRACK in client.info().tasks:
            from sam3_triton.bench import video

            log.info("Timing `sam3 video`.")
            with _left_out_if_it_fails("`sam3 video`"):
                result["video"] = video.measure(client, plan.workload, plan.requests)
    return result


@contextmanager
def _left_out_if_it_fails(what: str) -> Iterator[None]:
    """A full disk, or a running server's limits, must not cost the other figures."""
    try:
        yield
    except (Sam3Error, OSError) as error:
        log.warning("There is no figure for %s: %s", what, error)


@contextmanager
def _server(plan: Plan, model: ModelOptions) -> Iterator[tuple[str, Result, Memory]]:
    """An address, facts about the server, and a way to read the GB that it holds on a GPU."""
    idle, started = plan.idle_gb, time.perf_counter()
    with temporary_server(model, *plan.flags) as server, Client(server.grpc) as client:

        def memory() -> float | None:
            scenarios.fill_caches(client, plan.workload)
            growth = [used - was for used, was in zip(meters.gpu_memory_used(), idle, strict=True)]
            return round(max(growth), 2) if growth and client.info().device == "cuda" else None

        yield server.grpc, {"start_seconds": round(time.perf_counter() - started, 2)}, memory


def _measure_own_servers(plan: Plan) -> Result:
    with _server(plan, plan.model) as (url, facts, memory):
        result = _measure(plan, url)
        result["first_start"] = facts | {"gpu_memory_gb": memory()}
        result |= _measure_streams(plan, url)
        if "tracking" in result:
            result["tracking"]["gpu_memory_gb"] = memory()
        result |= _measure_formats(plan, url) | _measure_workflows(plan, url)
    # These only load what the gate has passed, or are not judged by their answers.
    ungated = replace(plan.model, gate=False)
    if not plan.quick:
        with _server(plan, plan.model) as (_, facts, memory):
            result["warm_start"] = facts | {"gpu_memory_gb": memory()}
        with _server(plan, replace(ungated, max_batch=1)) as (url, facts, memory):
            _measure(replace(plan, requests=min(plan.requests, 20), seconds=1), url)
            result["max_batch_1"] = facts | {"gpu_memory_gb": memory()}
        if _uses_hopper_kernels(result["server"]):
            with _left_out_if_it_fails("a server without Hopper's kernels"):
                result["without_hopper"] = _measure_without_hopper(plan, ungated)
    if plan.fast_modes:
        smaller = _measure_mode(plan, replace(ungated, size=result["server"]["size"] * 2 // 3))
        modes = result["fast_modes"] = {f"--size {smaller['size']}": smaller}
        if result["server"]["device"] == "cuda":
            modes["--precision fp8"] = _measure_mode(plan, replace(ungated, precision="fp8"))
    return result


def _uses_hopper_kernels(server: Result) -> bool:
    allowed = (os.environ.get("SAM3_KERNELS") or "all") == "all"
    tuned = (server["runtime"], server["device"]) == ("torch", "cuda")
    return allowed and tuned and meters.has_hopper()


def _measure_without_hopper(plan: Plan, model: ModelOptions) -> Result:
    log.info("Timing one client without Hopper's kernels.")
    flags = [*model_flags(model), "--no-log-requests", *plan.flags]
    with launched(flags, {"SAM3_KERNELS": "ampere"}) as server:
        server.wait_until_ready(echo=True)
        with Client(server.grpc) as client:
            count = min(plan.requests, _WITHOUT_HOPPER_REQUESTS)
            return scenarios.one_client(client, plan.workload, count)


def _measure_mode(plan: Plan, model: ModelOptions) -> Result:
    workload = plan.workload
    with _server(plan, model) as (url, *_), Client(url) as client:
        return {
            "size": client.info().size,
            "one_client": scenarios.one_client(client, workload, plan.fewer),
            "many_clients": scenarios.many_clients(url, workload, plan.clients, plan.seconds / 3),
        }


def _baseline_weights(plan: Plan) -> "Checkpoint | None":
    if not plan.baselines:
        return None
    from sam3_triton.network.checkpoint import Checkpoint

    return Checkpoint.open(plan.model.checkpoint)


def _measure_baselines(plan: Plan, weights: "Checkpoint", ours: Result) -> Result:
    import torch

    from sam3_triton.bench import baselines

    server = ours["server"]
    timed_tasks = {SELECT, *[TRACK] * ("tracking" in ours)} & set(server["tasks"])
    same = weights.spec.fingerprint == server["fingerprint"]
    if not same:
        log.warning(
            "The baselines' weights (%s) are not the server's (%s). The ratios hold only if the "
            "architecture is the same.",
            weights.name,
            server["checkpoint"],
        )
    device = "cuda" if server["device"] == "cuda" and torch.cuda.is_available() else "cpu"
    result = {}
    for kind in plan.baselines:
        log.info("Timing transformers: %s.", kind)
        try:
            tasks = timed_tasks & set(tasks_of(weights.stages)) if kind == "bf16" else ()
            job = (weights.folder, server["size"], device, plan.workload, plan.fewer, tasks)
            timed = baselines.measure(kind, *job, kind == "bf16" and "formats" in ours)
        except RuntimeError as error:  # no compiler, or no memory left beside a server
            log.warning("The %s baseline failed, and is left out: %s", kind, error)
            continue
        result[kind] = timed | {"device": device, "checkpoint": weights.name, "same_weights": same}
    return result


def _headlines(result: Result) -> Result:
    """None stands for what this run did not measure."""

    def get(*path: str) -> Any:
        value: Any = result
        for key in path:
            value = value and value.get(key)
        return value or None

    def ratio(first: float | None, second: float | None) -> float | None:
        return round(first / second, 2) if first and second else None

    def gap(first: str, second: str, steps: int = 1) -> float | None:
        if first not in result:
            return None
        return round((get(first, "median_ms") - get(second, "median_ms")) / steps, 2)

    speedups = [
        ratio(
            get("baselines", "bf16", "tracking", x, "median_ms"), get("tracking", x, "sustained_ms")
        )
        for x in map(str, tracking.OBJECTS)
    ]
    median, model = get("one_client", "median_ms"), get("one_client", "stages_ms", "model")
    plainer = get("without_hopper", "median_ms")
    jpegs, pngs = (get("label", kind, "images_per_second") for kind in ("jpeg", "png"))
    stages = get("one_mask", "stages_ms") or {}
    inside = sum(stages.get(stage, 0) for stage in scenarios.MODEL_STAGES)
    return {
        "speedup_vs_bf16": ratio(get("baselines", "bf16", "median_ms"), median),
        "model_speedup_vs_bf16": ratio(get("baselines", "bf16", "stages_ms", "model"), model),
        "median_ms": median,
        "median_without_hopper_ms": plainer,
        "speedup_without_hopper_vs_bf16": ratio(get("baselines", "bf16", "median_ms"), plainer),
        "p99_over_median": ratio(get("one_client", "p99_ms"), median),
        "images_per_second": get("many_clients", "images_per_second"),
        "further_prompt_ms": gap("many_prompts", "one_client", scenarios.MANY_PROMPTS - 1),
        "seen_image_ms": get("seen_image", "cached") and get("seen_image", "median_ms"),
        "click_speedup_vs_bf16": ratio(
            get("baselines", "bf16", "first_click", "median_ms"), get("first_click", "median_ms")
        ),
        "further_click_ms": get("further_click", "cached") and get("further_click", "median_ms"),
        "tracking_speedup_vs_bf16": min(filter(None, speedups), default=None),
        "tracking_fps_with_a_phrase": ratio(1000, get("tracking", "phrase", "sustained_ms")),
        "extra_for_4k_ms": gap("jpeg_4k", "jpeg_1080p"),
        "outside_model_ms": round(get("one_mask", "median_ms") - inside, 2) if inside else None,
        **formats.headlines(get("formats") or {}, get("baselines", "bf16", "formats") or {}),
        "label_jpegs_per_second": jpegs,
        "label_pngs_per_second": pngs,
        "label_png_over_jpeg": ratio(pngs, jpegs),
        "video_to_jsonl_fps": get("video", "jsonl", "frames_per_second"),
        "video_to_mp4_fps": get("video", "mp4", "frames_per_second"),
        "gpu_memory_gb": get("max_batch_1", "gpu_memory_gb"),
        "gpu_memory_default_gb": get("first_start", "gpu_memory_gb"),
        "warm_start_seconds": get("warm_start", "start_seconds"),
    }
