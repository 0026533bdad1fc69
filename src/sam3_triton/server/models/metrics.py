"""The models' metrics. Under `sam3 serve`, prometheus_client keeps them in files that it reads.

Triton's own custom metrics would cost a round trip between processes for each value.
"""

import threading
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from torch import Tensor

OUTCOMES = ("ok", "invalid", "unknown_image", "overloaded", "expired", "stopping", "failed")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    def __init__(self) -> None:
        own = CollectorRegistry()
        self._requests = Counter("sam3_requests", "Requests answered", ["outcome"], registry=own)
        self._stages = Histogram(
            "sam3_stage_seconds", "Time by stage", ["stage"], buckets=_SECONDS, registry=own
        )
        self._lookups = Counter(
            "sam3_cache_lookups", "Feature cache look-ups", ["cache", "result"], registry=own
        )
        self._passed = Counter(
            "sam3_bls_bytes", "Tensors passed between models", ["memory"], registry=own
        )
        self._open = Gauge(
            "sam3_tracking", "What is open", ["kind"], registry=own, multiprocess_mode="livesum"
        )
        for outcome in OUTCOMES:
            self._requests.labels(outcome)  # a rate needs the zero before the first event
        self._seen: dict[str, int] = {}
        self._lock = threading.Lock()

    def answered(self, outcome: str, milliseconds: Mapping[str, float]) -> None:
        self._requests.labels(outcome).inc()
        for stage, value in milliseconds.items():
            self._stages.labels(stage).observe(value / 1000)

    def cache_counts(self, totals: Mapping[str, int], record: bool = True) -> None:
        with self._lock:
            for name, total in totals.items():
                new = max(total - self._seen.get(name, 0), 0)
                self._seen[name] = self._seen.get(name, 0) + new
                cache, _, result = name.partition("_")
                self._lookups.labels(cache, "hit" if result == "hits" else "miss").inc(new * record)

    def streams(self, streams: int, objects: int) -> None:
        self._open.labels("streams").set(streams)
        self._open.labels("objects").set(objects)

    def received(self, tensor: Tensor) -> None:
        self._passed.labels("gpu" if tensor.is_cuda else "cpu").inc(tensor.nbytes)
