"""`sam3 serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sam3_triton.cli import options as shared
from sam3_triton.contract import MAX_IMAGES
from sam3_triton.deployment import DEFAULT_CHECKPOINT
from sam3_triton.errors import require_extra
from sam3_triton.host import keys
from sam3_triton.limits import Limits
from sam3_triton.server.shared.options import ServeOptions

_USUAL = ServeOptions()


def serve(
    checkpoint: shared.Checkpoint = DEFAULT_CHECKPOINT,
    tuning: shared.Tuning = shared.Tuning(),
    split: Annotated[
        bool, Option("--split", help="Serve the stages as Triton models of their own.")
    ] = False,
    max_batch: shared.MaxBatch = MAX_IMAGES,
    gate: shared.Gate = True,
    plugin: shared.Plugins = None,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = _USUAL.host,
    grpc_port: int = _USUAL.grpc_port,
    http_port: int = _USUAL.http_port,
    metrics_port: int = _USUAL.metrics_port,
    tls_cert: Annotated[Path | None, Option(help="A PEM certificate, for gRPC and HTTP.")] = None,
    tls_key: Annotated[Path | None, Option(help="The certificate's PEM key.")] = None,
    image_cache_mb: Annotated[
        int, Option(help="Room for the features of recent images; 0 turns the cache off.")
    ] = _USUAL.image_cache_mb,
    in_flight: Annotated[
        int | None,
        Option(help="Batches that each GPU works on at once. Default: from 2 to 8."),
    ] = _USUAL.in_flight,
    cuda_shared_memory: Annotated[
        bool,
        Option("--cuda-shared-memory", help="Take images that local clients hold on the GPU."),
    ] = False,
    max_bytes: Annotated[int, Option(help="Of an encoded image.")] = Limits.max_bytes,
    max_pixels: Annotated[int, Option(help="Of an image.")] = Limits.max_pixels,
    max_prompts: Annotated[int, Option(help="In a request.")] = Limits.max_prompts,
    max_boxes: Annotated[int, Option(help="In a prompt.")] = Limits.max_boxes,
    max_queue: Annotated[
        int, Option(help="Requests that may wait; more are refused. 0 for no limit.")
    ] = _USUAL.max_queue,
    hang_timeout: Annotated[
        float | None,
        Option(
            help="Restart after so many seconds of work and no answer. Default: 120; on a CPU, 900."
        ),
    ] = _USUAL.hang_timeout,
    drain_timeout: Annotated[
        float, Option(help="Seconds given to requests in flight on SIGTERM or Ctrl-C.")
    ] = _USUAL.drain_timeout,
    log_requests: Annotated[
        bool, Option(help="Log the model's successes too, not only refusals and failures.")
    ] = _USUAL.log_requests,
) -> None:
    """Serve the model over gRPC and HTTP. If SAM3_API_KEY is set, callers must send it."""
    model = tuning.of(checkpoint, plugin, max_batch=max_batch, gate=gate)
    options = ServeOptions(
        host=host.strip("[]"),
        grpc_port=grpc_port,
        http_port=http_port,
        metrics_port=metrics_port,
        split=split,
        image_cache_mb=image_cache_mb,
        in_flight=in_flight,
        cuda_shared_memory=cuda_shared_memory,
        limits=Limits(max_bytes, max_pixels, max_prompts, max_boxes),
        max_queue=max_queue,
        hang_timeout=hang_timeout,
        drain_timeout=drain_timeout,
        log_requests=log_requests,
        tls_cert=tls_cert,
        tls_key=tls_key,
        api_key=keys.api_key(),
    )
    require_extra("server", "Serving", "torch", "fastapi", "uvicorn", "psutil", "prometheus_client")
    from sam3_triton.server.serve import serve as run

    run(model, options)
