"""`sam3 bench`."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from sam3_triton.cli import options
from sam3_triton.contract import MAX_IMAGES
from sam3_triton.deployment import DEFAULT_CHECKPOINT, ModelOptions
from sam3_triton.errors import InvalidInput

log = logging.getLogger(__name__)


def bench(
    checkpoint: Annotated[
        str | None,
        Option(help="What to serve, and the baselines' weights. 'random' needs no access."),
    ] = None,
    url: Annotated[
        str | None,
        Option(help="Time this server and start none. Add --checkpoint for baselines."),
    ] = None,
    image: Annotated[
        Path | None, Option(help="A file, or a folder (its first 64). Default: a drawn 1080p JPEG.")
    ] = None,
    prompt: Annotated[str, Option(help="The phrase.")] = "cup",
    tuning: options.Tuning = options.Tuning(),
    split: Annotated[bool, Option(help="Serve the stages as models of their own.")] = False,
    max_batch: options.MaxBatch = MAX_IMAGES,
    baselines: Annotated[
        str | None,
        Option(help="Any of bf16, fp32 and compiled (which takes minutes), or none. Default: all."),
    ] = None,
    requests: Annotated[int, Option(min=1, help="For one client; a tenth for each median.")] = 300,
    clients: Annotated[int, Option(min=1, max=256, help="For throughput.")] = 8,
    seconds: Annotated[float, Option(min=0.1, max=3600, help="For throughput.")] = 10,
    quick: Annotated[bool, Option("--quick", help="Time one client only.")] = False,
    fast_modes: Annotated[
        bool, Option("--fast-modes", help="Also time two thirds of the size, and FP8.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Measure latency, throughput, memory and start-up, beside transformers."""
    from sam3_triton.bench import report, suite
    from sam3_triton.bench.workload import Workload

    model = tuning.of(checkpoint or DEFAULT_CHECKPOINT, max_batch=max_batch)
    if url and (split or fast_modes or model != ModelOptions(model.checkpoint)):
        raise InvalidInput("a server given by --url keeps the settings that it was started with")
    named = suite.BASELINES if baselines is None else baselines.split(",")
    kinds = [kind.strip() for kind in named if kind.strip() not in ("", "none")]
    if url and not checkpoint:
        if baselines and kinds:
            log.warning("No baseline is timed: with --url, --baselines needs --checkpoint.")
        kinds = []
    plan = suite.Plan(
        workload=Workload.of(image, prompt),
        model=model,
        url=url,
        flags=("--split",) * split,
        baselines=tuple(kinds),
        requests=requests,
        clients=clients,
        seconds=seconds,
        quick=quick,
        fast_modes=fast_modes,
    )
    result = suite.run(plan)
    print(json.dumps(result, indent=2) if as_json else "\n".join(report.lines(result)))
