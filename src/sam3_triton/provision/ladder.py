"""What to try next when a runtime fails, or the parity gate refuses it."""

from dataclasses import dataclass, field, replace

from sam3_triton.contract import VISION, Precision
from sam3_triton.deployment import Deployment, ModelOptions
from sam3_triton.errors import OutOfMemory, RuntimeFailed
from sam3_triton.provision.materials import runtimes_for
from sam3_triton.verify.report import Report


@dataclass(frozen=True)
class Attempt:
    options: ModelOptions  # whose runtime is never `auto`
    safer: dict[str, Precision] = field(default_factory=dict)
    change: str = field(default="", compare=False)  # from what was asked for, in words


def after_failure(attempt: Attempt, failure: RuntimeFailed) -> list[Attempt]:
    """The best first."""
    steps = _other_runtime(attempt)
    if isinstance(failure, OutOfMemory) and attempt.options.max_batch > 1:
        single = replace(attempt.options, max_batch=1)
        steps.append(Attempt(single, attempt.safer, f"{single.runtime}, one image at a time"))
    return steps


def after_refusal(attempt: Attempt, deployment: Deployment, report: Report) -> list[Attempt]:
    """The best first."""
    other = _other_runtime(attempt)
    safer = _safer(attempt, deployment, report) if deployment.weights else []
    # TensorRT in FP32 is slower than torch in FP16, and its attention takes 7 GB for one tensor.
    return other + safer if deployment.runtime == "tensorrt" else safer + other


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
        return [Attempt(replace(options, precision="fp16"), attempt.safer, "fp16, from fp8")]
    if not failed:
        # Small errors have added up. The stage with the largest is the likeliest cause.
        ranked = sorted(report.checks, key=lambda check: -(check.value or 0))
        failed = [check.stage for check in ranked if check.stage in narrow][:1]
    if not failed or not set(failed) <= set(narrow) - set(attempt.safer):
        return []
    # Not BF16: it has FP32's range, but fewer bits than FP16.
    safer: dict[str, Precision] = attempt.safer | dict.fromkeys(failed, "fp32")
    change = f"fp32 for {' and '.join(failed)} in {options.runtime}, which is slower"
    return [Attempt(options, safer, change)]
