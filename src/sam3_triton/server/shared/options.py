"""How to serve, as opposed to which model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from typer import Option

from sam3_triton.deployment import CLICKED_IMAGES, IMAGE_CACHE_MB, STREAM_TIMEOUT, Deployment
from sam3_triton.errors import InvalidInput
from sam3_triton.limits import Limits

HANG_TIMEOUTS = {"cuda": 120.0, "cpu": 900.0}


@dataclass(frozen=True)
class ServeOptions:
    """The annotated fields are flags of `sam3 serve`."""

    split: Annotated[
        bool, Option("--split", help="Serve the stages as Triton models of their own.")
    ] = False
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1"
    grpc_port: Annotated[int, Option()] = 8001
    http_port: Annotated[int, Option()] = 8000
    metrics_port: Annotated[int, Option()] = 8002
    tls_cert: Annotated[Path | None, Option(help="A PEM certificate, for gRPC and HTTP.")] = None
    tls_key: Annotated[Path | None, Option(help="The certificate's PEM key.")] = None
    image_cache_mb: Annotated[
        int, Option(help="Room for the features of recent images; 0 turns the caches off.")
    ] = IMAGE_CACHE_MB
    clicked_images: Annotated[
        int, Option(help="Images that stay ready for a further click, at 11 MB each.")
    ] = CLICKED_IMAGES
    stream_timeout: Annotated[
        float, Option(help="Seconds without a frame, after which a stream's memory is freed.")
    ] = STREAM_TIMEOUT
    in_flight: Annotated[
        int | None, Option(help="Batches that each GPU works on at once. Default: from 2 to 8.")
    ] = None
    cuda_shared_memory: Annotated[
        bool, Option("--cuda-shared-memory", help="Take images that local clients hold on the GPU.")
    ] = False
    max_queue: Annotated[
        int, Option(help="Requests that may wait; more are refused. 0 for no limit.")
    ] = 256
    hang_timeout: Annotated[
        float | None,
        Option(
            help="Restart after so many seconds of work and no answer. Default: 120; on a CPU, 900."
        ),
    ] = None
    drain_timeout: Annotated[
        float, Option(help="Seconds given to requests in flight on SIGTERM or Ctrl-C.")
    ] = 25.0
    log_requests: Annotated[
        bool, Option(help="Log the model's successes too, not only refusals and failures.")
    ] = True
    limits: Limits = field(default_factory=Limits)
    api_key: str | None = field(default=None, repr=False)  # no flag: others could read it

    def __post_init__(self) -> None:
        for name, port in self.ports.items():
            if not 1 <= port <= 65535:
                raise InvalidInput(f"{name} is {port}; it must be from 1 to 65535")
        if len(set(self.ports.values())) < len(self.ports):
            raise InvalidInput("--grpc-port, --http-port and --metrics-port must differ")
        lowest = {
            "image_cache_mb": 0,
            "clicked_images": 0,
            "stream_timeout": 1,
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
