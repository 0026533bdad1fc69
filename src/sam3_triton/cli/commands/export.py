from pathlib import Path
from typing import Annotated

from typer import Option

from sam3_triton.cli import options
from sam3_triton.deployment import DEFAULT_CHECKPOINT, ModelOptions
from sam3_triton.errors import InvalidInput
from sam3_triton.prompts import all_phrases

Weights = Annotated[str, Option(help=options.WEIGHTS)]
WholeFlag = Annotated[
    bool, Option("--whole", help="One graph for the whole model, with --prompt baked in.")
]
MaxObjects = Annotated[
    int | None, Option(help="With --whole: keep this many objects for each phrase. Default: all.")
]
Force = Annotated[bool, Option("--force", help="Make again even what is current.")]


def export(
    output_dir: Annotated[Path, Option(help="Where the files go.")],
    checkpoint: Weights = DEFAULT_CHECKPOINT,
    size: options.Size = None,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    stage: Annotated[
        list[str] | None,
        Option(help="A stage, such as vision, text, geometry or decoder. Default: all."),
    ] = None,
    whole: WholeFlag = False,
    prompt: options.Phrases = None,
    max_objects: MaxObjects = None,
    gate: Annotated[bool, Option(help="With --whole: check the graph's answers.")] = True,
    force: Force = False,
) -> None:
    """Write the stages as ONNX files, with the tokenizer and the reference's answers."""
    from sam3_triton.provision import delivery

    phrases = baked_phrases(whole, prompt, max_objects)
    if whole and stage:
        raise InvalidInput("give --whole or --stage, not both")
    what = delivery.Whole(phrases, max_objects) if whole else delivery.parse_stages(stage or [])
    model = ModelOptions(checkpoint, "onnx", size, precision, device, gate=gate)
    print(delivery.listing(delivery.export(model, output_dir.expanduser().absolute(), what, force)))


def baked_phrases(whole: bool, prompt: list[str] | None, max_objects: int | None) -> list[str]:
    phrases = all_phrases(prompt)
    if whole and not phrases:
        raise InvalidInput('--whole needs the phrases to bake in, as in --prompt "person,bus"')
    if not whole and (prompt or max_objects is not None):
        raise InvalidInput("--prompt and --max-objects need --whole: the stages take any prompt")
    return phrases
