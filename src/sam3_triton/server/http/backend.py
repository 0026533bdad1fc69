"""What the HTTP apps need to know about the Triton server behind them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from sam3_triton.limits import Limits

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class HttpMetrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "sam3_http_requests", "HTTP requests answered", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "sam3_http_request_seconds",
            "Time from a request's headers to its answer",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.in_flight = Gauge(
            "sam3_http_in_flight", "HTTP inference requests waiting or running", registry=registry
        )

    def record(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def text(self) -> str:
        return generate_latest(self._registry).decode()


@dataclass
class Backend:
    """The callables run on the event loop, so they must not block."""

    triton_http: str  # private base URLs, on loopback
    triton_metrics: str
    limits: Limits
    api_key: str | None = field(repr=False)
    max_queue: int  # inference requests in the HTTP port at once, waiting or running
    is_ready: Callable[[], bool]
    is_live: Callable[[], bool]
    extra_metrics: Callable[[], str]  # in Prometheus' text format
    tickets: Path | None = None  # the folder that shows the model which callers still wait
    http_metrics: HttpMetrics = field(default_factory=HttpMetrics, init=False, repr=False)
