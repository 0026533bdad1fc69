"""`sam3 verify`"""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Argument, Option

from sam3_triton.cli import options
from sam3_triton.contract import MAX_IMAGES
from sam3_triton.deployment import DEFAULT_CHECKPOINT, ModelOptions
from sam3_triton.errors import InvalidInput, SetupError, require_extra
from sam3_triton.host.gpus import usable_gpus
from sam3_triton.prompts import all_phrases

_STATUS = {"passed": 0, "failed": 1, "unverified": 3}  # 2 is a mistake in the command


def verify(
    images: Annotated[
        list[Path] | None, Argument(help="Your own images, with --prompt. Default: drawn scenes.")
    ] = None,
    prompt: options.Phrases = None,
    url: Annotated[str | None, Option(help="Check this running server, not a checkpoint.")] = None,
    checkpoint: Annotated[
        str | None, Option(help=f"A checkpoint, export or build. Default: {DEFAULT_CHECKPOINT}.")
    ] = None,
    reference: Annotated[
        str | None, Option(help="Weights to compare with, or an export or build of them.")
    ] = None,
    whole: Annotated[
        bool, Option("--whole", help="Check the folder's whole-model graph, not its stages.")
    ] = False,
    tuning: options.Tuning = options.Tuning(),
    max_batch: options.MaxBatch = MAX_IMAGES,
    plugin: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Compare a runtime, or a running server, with transformers in FP32.

    Exits with 1 if they differ by more than the precision allows, and with 3 if there was nothing
    to compare with.
    """
    from sam3_triton.verify import process, samples, verdicts

    paths = [str(path) for path in images or ()]
    phrases = all_phrases(prompt)
    if paths or prompt:
        samples.own_samples(paths, phrases)  # a bad file is named before any long build
    if url is not None:
        tuned = tuning != options.Tuning(device=tuning.device) or max_batch != MAX_IMAGES
        if whole or checkpoint or plugin or tuned:
            raise InvalidInput(
                "a server keeps the model that it was started with: with --url, give only "
                "--reference, --device, images and --prompt"
            )
        if process.reference_python() == sys.executable:
            require_extra("build", "Verifying a server", "torch", "tokenizers", "ftfy", "scipy")
        report = process.check(url, reference, paths, phrases, tuning.device)
    else:
        from sam3_triton.provision import whole_model
        from sam3_triton.provision.materials import materialise

        name = checkpoint or DEFAULT_CHECKPOINT
        model = tuning.of(name, plugin, max_batch=max_batch)
        deployment = whole_model.find(model, only_if_alone=not whole)
        if whole and deployment is None:
            raise InvalidInput(f"{name} is not a folder with a whole-model graph")
        if deployment and (paths or reference):
            raise InvalidInput(
                "a whole-model graph brings its own answers: give no images or --reference"
            )
        deployment = deployment or materialise(_as_served(model))
        report = process.check(deployment, reference, paths, phrases)
        # This is the gate's own test, so the gate need not repeat it. A failure against weights
        # that the user named may only mean that they were the wrong ones.
        if not paths and (reference is None or report.verdict == "passed"):
            verdicts.save(verdicts.place(deployment), report)

    if as_json:
        print(json.dumps(report.to_dict()))
    else:
        console = Console(highlight=False)
        console.print(report.table())
        console.print("", *report.notes, report.summary, sep="\n", markup=False, soft_wrap=True)
    raise typer.Exit(_STATUS[report.verdict])


def _as_served(model: ModelOptions) -> ModelOptions:
    """The runtime `auto` is the one that `sam3 serve` would take on this machine."""
    from sam3_triton.server.shared.installation import Installation

    if model.runtime == "auto" and model.device != "cpu" and (gpus := len(usable_gpus())):
        with suppress(SetupError, ImportError):  # no server is installed
            from sam3_triton.server.serve import choose_runtime

            return choose_runtime(model, Installation.find(), gpus)
    return model
