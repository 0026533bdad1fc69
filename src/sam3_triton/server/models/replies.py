"""Answering one request, and leaving word of it in the log, the metrics and the pulse."""

import logging
import os
import re
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from sam3_triton.detections import Detections
from sam3_triton.errors import (
    DeadlineExceeded,
    InvalidInput,
    OutOfMemory,
    Overloaded,
    Sam3Error,
    ServerError,
    ServerUnavailable,
    UnknownImage,
    to_wire,
)
from sam3_triton.host.failures import failure
from sam3_triton.protocol import plain
from sam3_triton.server.models.metrics import Metrics
from sam3_triton.server.shared import tickets
from sam3_triton.server.shared.pulse import PulseWriter
from sam3_triton.server.shared.settings import PROBE_ID, Supervision

log = logging.getLogger(__name__)
_REFUSALS = (
    (UnknownImage, "unknown_image", "INVALID_ARG"),
    (InvalidInput, "invalid", "INVALID_ARG"),
    (Overloaded, "overloaded", "UNAVAILABLE"),
    (ServerUnavailable, "stopping", "UNAVAILABLE"),
    (DeadlineExceeded, "expired", "CANCELLED"),
)


@dataclass(eq=False)
class Arrival:
    sender: Any
    id: str
    ticket: str | None
    request: Any = None  # once it has been read
    size: int = 0  # the bytes that Triton copied
    form: Any = plain  # or `compact`: the answer takes the request's
    started: float = field(default_factory=time.perf_counter)

    @classmethod
    def of(cls, triton_request: Any) -> "Arrival":
        given, ticket = "", None
        with suppress(UnicodeDecodeError):
            ticket = tickets.find(triton_request.parameters())
            given = re.sub(r"[^\w.:-]", "_", triton_request.request_id()[:64], flags=re.ASCII)
        return cls(triton_request.get_response_sender(), given or os.urandom(8).hex(), ticket)


class Replies:
    def __init__(self, metrics: Metrics, supervision: Supervision | None) -> None:
        self._metrics = metrics
        self._pulse = PulseWriter(Path(supervision.pulses)) if supervision else None
        self._tickets = Path(supervision.tickets) if supervision else None
        self._log_successes = bool(supervision and supervision.log_requests)

    @property
    def closed(self) -> bool:
        return bool(self._pulse and self._pulse.closed)

    def calling(self) -> AbstractContextManager[None]:
        return self._pulse.calling() if self._pulse else nullcontext()

    def is_wanted(self, arrival: Arrival, queued: bool) -> bool:
        if arrival.ticket and self._tickets:
            return (self._tickets / arrival.ticket).exists()
        return not (queued and arrival.sender.is_cancelled())  # asking Triton takes 0.2 ms

    def expect(self, count: int) -> None:
        if self._pulse:
            self._pulse.received(count)

    def send(self, arrival: Arrival, result: Detections | Exception | None) -> None:
        """Never raises: the rest of the batch is waiting. None answers the end of a stream."""
        outcome, timings = "failed", {}
        try:
            if result is None:
                kind, response, detail = "ok", pb_utils.InferenceResponse([]), "the stream's end"
            elif isinstance(result, Detections):
                tensors = arrival.form.encode_answer(result).items()
                response = pb_utils.InferenceResponse([pb_utils.Tensor(*pair) for pair in tensors])
                kind, detail, timings = "ok", f"{len(result)} objects", result.timings
            else:
                kind, response, detail = _explain(result, arrival.id)
            arrival.sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            outcome = kind
        except Exception as error:
            result, detail = error, "the answer could not be sent"
            _send_failure(arrival, error)
        if self._pulse:
            self._pulse.answered({"ok": True, "failed": False}.get(outcome))
        if arrival.id != PROBE_ID:
            self._metrics.answered(outcome, timings)
        if outcome != "ok" or (self._log_successes and arrival.id != PROBE_ID):
            trace = result if isinstance(result, Exception) and outcome == "failed" else None
            elapsed = (time.perf_counter() - arrival.started) * 1000
            level = logging.ERROR if trace else logging.INFO
            line = "request %s %s in %.1f ms: %s"
            log.log(level, line, arrival.id, outcome, elapsed, detail, exc_info=trace)


def _explain(error: Exception, request_id: str) -> tuple[str, Any, str]:
    """The outcome, the response, and what that tells the caller."""
    outcome, status = next(
        (x[1:] for x in _REFUSALS if isinstance(error, x[0])), ("failed", "INTERNAL")
    )
    if outcome == "failed" or not isinstance(error, Sam3Error):
        cause = (
            str(error)
            if isinstance(error, Sam3Error)
            else f"an internal error ({type(error).__name__})"
        )
        if isinstance(failure(repr(error)), OutOfMemory):
            cause = "the server ran out of memory; try a smaller image or fewer prompts"
        error = ServerError(f"{cause}. The server's log has more on request {request_id}")
    told = pb_utils.TritonError(text := to_wire(error), getattr(pb_utils.TritonError, status))
    return outcome, pb_utils.InferenceResponse(error=told), text


def _send_failure(arrival: Arrival, error: Exception) -> None:
    """For an answer that did not fit in /dev/shm, say: a short message may."""
    try:
        response = _explain(error, arrival.id)[1]
        arrival.sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    except Exception:
        log.error("request %s got no answer", arrival.id)
