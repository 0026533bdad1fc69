"""What to try next when a runtime fails, or the parity gate refuses it.

Failures are kept between starts, so that no restart repeats a build that cannot succeed.
"""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

from sam3_triton import errors
from sam3_triton.contract import DETECT, SELECT, TASKS, TRACK, TRACKING, VISION, Precision
from sam3_triton.deployment import Deployment, ModelOptions
from sam3_triton.errors import OutOfDisk, OutOfMemory, RuntimeFailed
from sam3_triton.export.folders import exported_folder
from sam3_triton.host.cache import cache_dir
from sam3_triton.host.files import short_hash
from sam3_triton.host.gpus import free_memory
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.outputs import write_text
from sam3_triton.provision.materials import runtimes_for
from sam3_triton.verify.report import OUTCOME_OF, OUTCOMES, TRACKS, Report
from sam3_triton.verify.verdicts import circumstances

FORMAT = 1
RETRY = "To try it again, run `sam3 retry` (with Compose: `just in-docker retry`) and restart."
_NOTICEABLE = 1 << 29  # bytes; what is free moves by less than this from start to start
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Attempt:
    options: ModelOptions  # whose runtime is never `auto`
    safer: dict[str, Precision] = field(default_factory=dict)
    change: str = field(default="", compare=False)  # from what was asked for, in words
    without: frozenset[str] = frozenset()  # tasks that have been given up


def after_failure(attempt: Attempt, failure: RuntimeFailed) -> list[Attempt]:
    """The best first."""
    steps = _other_runtime(attempt)
    if isinstance(failure, OutOfMemory) and attempt.options.max_batch > 1:
        single = replace(attempt.options, max_batch=1)
        change = f"{single.runtime}, one image at a time"
        steps.append(replace(attempt, options=single, change=change))
    if failure.stage in (*TRACKING, TRACKS):
        steps += _fewer_tasks(attempt, {TRACK})
    return steps


def after_refusal(attempt: Attempt, deployment: Deployment, report: Report) -> list[Attempt]:
    """The best first."""
    other = _other_runtime(attempt)
    safer = _safer(attempt, deployment, report) if deployment.weights else []
    # TensorRT in FP32 is slower than torch in FP16, and its attention takes 7 GB for one tensor.
    steps = other + safer if deployment.runtime == "tensorrt" else safer + other
    failed = {check.stage for check in report.failures}
    spoilt = {task for task, x in OUTCOME_OF.items() if failed & {x, *TASKS[task].stages}}
    return steps + _fewer_tasks(attempt, spoilt & set(deployment.tasks))


def _fewer_tasks(attempt: Attempt, spoilt: set[str]) -> list[Attempt]:
    if DETECT in spoilt or spoilt <= attempt.without:
        return []
    without = attempt.without | spoilt
    names = {DETECT: "detection", SELECT: "clicks", TRACK: "tracking"}
    kept = " and ".join(name for task, name in names.items() if task not in without)
    change = f"{kept} alone: it cannot {' or '.join(sorted(without))}"
    return [replace(attempt, change=change, without=without)]


def _other_runtime(attempt: Attempt) -> list[Attempt]:
    options = attempt.options
    possible = runtimes_for(options.checkpoint)
    for runtime in ("torch", "onnx"):
        if runtime == options.runtime:
            break
        if runtime in possible:
            changed = replace(options, runtime=runtime, plugins=())
            return [Attempt(changed, {}, f"the {runtime} runtime")]
    return []


def _safer(attempt: Attempt, deployment: Deployment, report: Report) -> list[Attempt]:
    """The same runtime, with more bits for the stages at fault."""
    options = attempt.options
    narrow = [stage for stage, name in deployment.precisions.items() if name != "fp32"]
    failed = [x for x in deployment.stages if any(check.stage == x for check in report.failures)]
    if deployment.fp8 and (VISION in failed or not failed):
        wider = replace(options, precision="fp16")
        return [replace(attempt, options=wider, change="fp16, from fp8")]
    if not failed:
        # Small errors have added up. The stage with the largest is the likeliest cause.
        ranked = sorted(report.checks, key=lambda check: -(check.value or 0))
        causes = {x for check in report.failures for x in OUTCOMES.get(check.stage, ())}
        failed = [check.stage for check in ranked if check.stage in causes & set(narrow)][:1]
    if not failed or not set(failed) <= set(narrow) - set(attempt.safer):
        return []
    # Not BF16: it has FP32's range, but fewer bits than FP16.
    safer: dict[str, Precision] = attempt.safer | dict.fromkeys(failed, "fp32")
    change = f"fp32 for {' and '.join(failed)} in {options.runtime}, which is slower"
    return [replace(attempt, safer=safer, change=change)]


class Setback:
    """The kept failure, if there is one, of this attempt on this machine."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._had: dict[str, int] = {}  # the most room that it has been tried with

    def recall(self) -> RuntimeFailed | None:
        if not any(_folder().glob("*.json")) or (kept := _read(self._path)) is None:
            return None
        failure, had = kept
        now = _room(failure)
        if any(now[name] > had.get(name, 0) + _NOTICEABLE for name in now):
            self._had = {name: max(now[name], had.get(name, 0)) for name in now}
            return None
        return failure

    def remember(self, failure: RuntimeFailed) -> None:
        room = {name: max(free, self._had.get(name, 0)) for name, free in _room(failure).items()}
        kept = {"format": FORMAT, "error": type(failure).__name__, "message": str(failure)}
        with suppress(OSError):  # the disk may be what is full
            write_text(
                self._path, json.dumps(kept | {"stage": failure.stage, "free": room}, indent=1)
            )

    def forget(self) -> None:
        if any(_folder().glob("*.json")):
            self._path.unlink(missing_ok=True)

    @cached_property
    def _path(self) -> Path:
        options = self._attempt.options
        asked = asdict(options) | {"checkpoint": _model(options.checkpoint), "gate": None}
        plugins = [_stamp(Path(plugin).expanduser()) for plugin in options.plugins]
        machine = circumstances(on_gpu=options.device != "cpu")
        changes = sorted(self._attempt.safer.items()), sorted(self._attempt.without)
        key = short_hash(asked, plugins, changes, machine)
        return _folder() / f"{key}.json"


def forget_all() -> list[RuntimeFailed]:
    """Gives those that were kept."""
    failures = []
    for path in sorted(_folder().glob("*.json")):
        if kept := _read(path):
            failures.append(kept[0])
            path.unlink()
    return failures


def _folder() -> Path:
    return cache_dir("failures")


def _read(path: Path) -> tuple[RuntimeFailed, dict[str, int]] | None:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        kept = json.loads(path.read_bytes())
        if kept["format"] == FORMAT:
            failure = getattr(errors, kept["error"])(kept["message"])
            failure.stage = kept.get("stage", "")
            return failure, dict(kept["free"])
    return None


def _model(checkpoint: str) -> object:
    if (folder := exported_folder(checkpoint)) is None:
        return Checkpoint.open(checkpoint).spec.fingerprint
    return [_stamp(path) for path in sorted([*folder.glob("*.onnx*"), *folder.glob("*/1/*.plan")])]


def _stamp(path: Path) -> object:
    return path.exists() and (path.name, path.stat().st_size, path.stat().st_mtime_ns)


def _room(failure: RuntimeFailed) -> dict[str, int]:
    """The bytes that are free of whatever ran out."""
    if isinstance(failure, OutOfDisk):
        nearest = next(place for place in (_folder(), *_folder().parents) if place.exists())
        return {"disk": shutil.disk_usage(nearest).free}
    if not isinstance(failure, OutOfMemory):
        return {}
    import psutil  # not at the top: a missing extra is named first

    host = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # unless a container has a limit of its own
        host = min(host, int(_CGROUP_LIMIT.read_text()))
    return {"gpu": free_memory(), "host": host}
