"""The comparison that a new build must pass before it is used."""

import logging
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from sam3_triton.deployment import Deployment
from sam3_triton.errors import SetupError
from sam3_triton.network.conversion import is_converted
from sam3_triton.verify import process, verdicts
from sam3_triton.verify.report import Report

log = logging.getLogger(__name__)


class Refused(SetupError):
    def __init__(self, deployment: Deployment, report: Report) -> None:
        super().__init__(
            f"the parity gate has refused this model. {report.summary}\n"
            "`sam3 verify` with the same options shows every check; --no-gate uses it anyway."
        )
        self.deployment, self.report = deployment, report


def needs_gate(deployment: Deployment) -> bool:
    """Half precision can go wrong silently. So can a plan, a conversion or a travelled file."""
    if not deployment.weights or is_converted(Path(deployment.weights)):
        return True
    halved = deployment.fp8 or any(name != "fp32" for name in deployment.precisions.values())
    return halved or deployment.runtime == "tensorrt"


def gate(deployment: Deployment) -> Report:
    """The kept report for this very build on this very machine, or else a new one."""
    path = verdicts.place(deployment)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        report = verdicts.load(path)
        if report is None:
            log.info(
                "Parity gate: checking the %s build in %s, once.",
                deployment.runtime,
                deployment.precision,
            )
            report = process.check(deployment)
            verdicts.save(path, report)
    return report


def through_gate(deployment: Deployment, enabled: bool = True) -> Deployment:
    """The deployment with its verdict. Raises Refused."""
    if not enabled:
        log.warning("The parity gate is off: nothing has checked this build's answers.")
        return deployment
    report = gate(deployment)
    if report.verdict == "failed":
        raise Refused(deployment, report)
    level = logging.INFO if report.verdict == "passed" else logging.WARNING
    log.log(level, "Parity gate: %s", " ".join([report.summary, *report.notes]))
    return replace(deployment, verdict=report.verdict)
