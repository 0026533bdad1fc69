"""`sam3 serve`."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from sam3_triton.cli import options as shared
from sam3_triton.contract import MAX_IMAGES
from sam3_triton.deployment import DEFAULT_CHECKPOINT
from sam3_triton.errors import require_extra
from sam3_triton.host import keys
from sam3_triton.limits import Limits
from sam3_triton.server.shared.options import ServeOptions


def serve(
    checkpoint: shared.Checkpoint = DEFAULT_CHECKPOINT,
    tuning: shared.Tuning = shared.Tuning(),
    max_batch: shared.MaxBatch = MAX_IMAGES,
    gate: shared.Gate = True,
    plugin: shared.Plugins = None,
    options: ServeOptions = ServeOptions(),
    max_bytes: Annotated[int, Option(help="Of an encoded image.")] = Limits.max_bytes,
    max_pixels: Annotated[int, Option(help="Of an image.")] = Limits.max_pixels,
    max_prompts: Annotated[int, Option(help="In a request.")] = Limits.max_prompts,
    max_boxes: Annotated[int, Option(help="In a prompt.")] = Limits.max_boxes,
    max_track_mb: Annotated[
        int, Option(help="For all streams on a GPU. At full size, an object takes 7 MB.")
    ] = Limits.max_track_mb,
) -> None:
    """Serve the model over gRPC and HTTP. If SAM3_API_KEY is set, callers must send it."""
    model = tuning.of(checkpoint, plugin, max_batch=max_batch, gate=gate)
    limits = Limits(max_bytes, max_pixels, max_prompts, max_boxes, max_track_mb)
    options = replace(options, host=options.host.strip("[]"), limits=limits, api_key=keys.api_key())
    require_extra("server", "Serving", "torch", "fastapi", "uvicorn", "psutil", "prometheus_client")
    from sam3_triton.server.serve import serve as run

    run(model, options)
