import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from sam3_triton import draw, images, outputs
from sam3_triton.cli.terminal import escape
from sam3_triton.client import Client
from sam3_triton.demo import SAMPLE
from sam3_triton.deployment import ModelOptions
from sam3_triton.errors import require_extra

log = logging.getLogger(__name__)

PHRASES = ("circle", "ring")


def demo(
    output: Annotated[Path, Option(help="The picture to write.")] = Path("demo.png"),
) -> None:
    """Start Triton with a tiny model, segment a sample and stop. Needs no GPU, token or Docker."""
    require_extra("server", "The demo", "torch", "fastapi", "uvicorn")
    from sam3_triton.cli.results import print_detections
    from sam3_triton.server.launch import temporary_server

    outputs.check_output(output, [SAMPLE], outputs.PICTURE_SUFFIXES)
    log.info("Starting Triton with the demo model...")
    # On a GPU, tuning would take far longer than this model takes on any CPU.
    model = ModelOptions("demo", runtime="torch", device="cpu")
    with temporary_server(model) as server, Client(server.grpc) as client:
        log.info("Asking it over gRPC for: %s\n", ", ".join(PHRASES))
        found = client.segment(SAMPLE, PHRASES)
    print_detections(found)
    outputs.save_picture(draw.draw(images.load(SAMPLE), found), output)
    print(f"\nWrote {escape(output)}, and stopped the server.")
    print("For photographs, `sam3 serve` runs the real SAM 3.")
