"""How to serve, as opposed to which model."""

from dataclasses import dataclass, field
from pathlib import Path

from sam3_triton.deployment import Deployment
from sam3_triton.errors import InvalidInput
from sam3_triton.limits import Limits

HANG_TIMEOUTS = {"cuda": 120.0, "cpu": 900.0}


@dataclass(frozen=True)
class ServeOptions:
    host: str = "127.0.0.1"
    grpc_port: int = 8001
    http_port: int = 8000
    metrics_port: int = 8002
    split: bool = False  # also serve the stages as Triton models; TensorRT's always are
    image_cache_mb: int = 256
    in_flight: int | None = None  # batches that one instance works on at once
    cuda_shared_memory: bool = False
    limits: Limits = field(default_factory=Limits)
    max_queue: int = 256  # requests that may wait; 0 for no limit
    hang_timeout: float | None = None  # by the device
    drain_timeout: float = 25.0
    log_requests: bool = True
    tls_cert: Path | None = None
    tls_key: Path | None = None
    api_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, port in self.ports.items():
            if not 1 <= port <= 65535:
                raise InvalidInput(f"{name} is {port}; it must be from 1 to 65535")
        if len(set(self.ports.values())) < len(self.ports):
            raise InvalidInput("--grpc-port, --http-port and --metrics-port must differ")
        lowest = {
            "image_cache_mb": 0,
            "in_flight": 1,
            "max_queue": 0,
            "hang_timeout": 1,
            "drain_timeout": 0,
        }
        for name, least in lowest.items():
            if (value := getattr(self, name)) is not None and not value >= least:
                flag = "--" + name.replace("_", "-")
                raise InvalidInput(f"{flag} is {value}; it must be at least {least}")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidInput("TLS needs both --tls-cert and --tls-key")

    def uses_bls(self, deployment: Deployment) -> bool:
        return self.split or deployment.runtime == "tensorrt"

    def workers(self, deployment: Deployment) -> int:
        most = 4 if self.uses_bls(deployment) else 8  # BLS calls share Triton's CUDA pool
        usual = min(most, 2 * deployment.max_batch) if deployment.device == "cuda" else 2
        return self.in_flight or usual

    @property
    def ports(self) -> dict[str, int]:
        return {
            "--grpc-port": self.grpc_port,
            "--http-port": self.http_port,
            "--metrics-port": self.metrics_port,
        }
