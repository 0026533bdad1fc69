"""From what the user asked for to a model that runs here, and gives the right answers."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from sam3_triton.deployment import Deployment, ModelOptions
from sam3_triton.errors import RuntimeFailed, Sam3Error, SetupError
from sam3_triton.provision import ladder
from sam3_triton.provision.ladder import RETRY, Attempt, Setback
from sam3_triton.provision.materials import choose_runtime, materialise
from sam3_triton.verify.gate import Refused, needs_gate, through_gate

log = logging.getLogger(__name__)

T = TypeVar("T")
_RULE = "!" * 79


def prepare(options: ModelOptions, as_asked: bool = False) -> Deployment:
    """Fetch, export and build what is missing, stepping down until the parity gate passes it."""
    return provision(options, lambda deployment: deployment, as_asked)


def provision(options: ModelOptions, use: Callable[[Deployment], T], as_asked: bool = False) -> T:
    """`prepare`, and then `use`, which may raise RuntimeFailed to step further down.

    With `as_asked`, only precision may step down, and what has failed before is tried again.
    """
    pending, tried = [Attempt(replace(options, runtime=choose_runtime(options)))], list[Attempt]()
    suspects: list[Setback] = []  # they were built, and failed only afterwards
    try:
        while True:
            tried.append(attempt := pending.pop(0))
            setback, built = Setback(attempt), None
            kept = None if as_asked else setback.recall()
            try:
                if kept:
                    raise kept
                built = materialise(attempt.options, attempt.safer, attempt.without)
                checked = through_gate(built, options.gate) if _gated(built, attempt) else built
                setback.forget()
                return use(checked)
            except Refused as refusal:
                kind, problem, advice = SetupError, str(refusal), ""
                steps = ladder.after_refusal(attempt, refusal.deployment, refusal.report)
            except RuntimeFailed as failure:
                if not kept:
                    setback.remember(failure)
                suspects += [setback] if built else []
                when = " on an earlier start" if kept else ""
                problem = f"the {attempt.options.runtime} runtime failed{when}: {failure}"
                kind, advice = type(failure), f"\n{RETRY}"
                steps = ladder.after_failure(attempt, failure)
            steps = [step for step in steps if step.options == tried[0].options or not as_asked]
            if not (pending := [step for step in steps + pending if step not in tried]):
                raise kind(f"nothing safer is left, and {problem}{'' if built else advice}")
            banner = f"{_RULE}\nT%s\nSTEPPING DOWN to %s.\n{_RULE}"
            log.warning(banner, problem[1:] + advice, pending[0].change)
    except Sam3Error:
        for setback in suspects:  # nothing else has worked either, so the cause may lie elsewhere
            setback.forget()
        raise


def _gated(deployment: Deployment, attempt: Attempt) -> bool:
    return needs_gate(deployment) or bool(attempt.change)
