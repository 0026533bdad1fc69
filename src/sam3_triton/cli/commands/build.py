import os
from pathlib import Path
from typing import Annotated

from typer import Option

from sam3_triton.cli import options
from sam3_triton.cli.commands.export import Force, MaxObjects, WholeFlag, baked_phrases
from sam3_triton.contract import MAX_IMAGES
from sam3_triton.deployment import DEFAULT_CHECKPOINT, ModelOptions, PrecisionChoice
from sam3_triton.errors import InvalidInput


def build(
    checkpoint: Annotated[
        str | None,
        Option(help=f"By default {options.WEIGHTS} Or an export folder."),
    ] = None,
    onnx: Annotated[
        Path | None, Option(help="Build from this folder of ONNX files, ours or published ones.")
    ] = None,
    output_dir: Annotated[
        Path | None, Option(help="Make this a model repository. Default: only fill the cache.")
    ] = None,
    size: options.Size = None,
    precision: Annotated[
        PrecisionChoice, Option(help="auto is fp16, or what the ONNX files have.")
    ] = "auto",
    max_batch: options.MaxBatch = MAX_IMAGES,
    workspace: Annotated[
        int | None, Option(min=1, help="The builder's scratch memory, in MB. Default: the GPU's.")
    ] = None,
    plugin: Annotated[list[str] | None, Option(help="A TensorRT plugin library to load.")] = None,
    whole: WholeFlag = False,
    prompt: options.Phrases = None,
    max_objects: MaxObjects = None,
    gate: options.Gate = True,
    force: Force = False,
) -> None:
    """Build TensorRT plans for this machine, skipping those that are current."""
    from sam3_triton.export.target import WORKSPACE_VARIABLE
    from sam3_triton.provision import delivery
    from sam3_triton.server import repository

    phrases = baked_phrases(whole, prompt, max_objects)
    if onnx is not None and checkpoint is not None:
        raise InvalidInput("give --checkpoint or --onnx, not both")
    if workspace is not None:  # so that it also reaches a stage that the gate builds again
        os.environ[WORKSPACE_VARIABLE] = str(workspace)
    model = ModelOptions(
        checkpoint or DEFAULT_CHECKPOINT,
        "tensorrt",
        size,
        precision,
        max_batch=max_batch,
        plugins=tuple(plugin or ()),
        gate=gate,
    )
    folder, source = (path and path.expanduser().absolute() for path in (output_dir, onnx))
    baked = delivery.Whole(phrases, max_objects) if whole else None
    built, deployment = delivery.build(model, folder, source, baked, force)
    if folder is not None and deployment is not None:
        repository.fill(folder, deployment)
    print(delivery.listing(built))
