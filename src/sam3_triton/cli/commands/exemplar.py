import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from sam3_triton import images, outputs
from sam3_triton.cli import options
from sam3_triton.errors import InvalidInput
from sam3_triton.prompts import BOX_LABEL, Prompt, parse_boxes
from sam3_triton.request import DetectRequest

log = logging.getLogger(__name__)


def exemplar(
    image: options.Picture,
    boxes: options.Boxes,
    output: Annotated[Path, Option(help="The file to write, for `--exemplar`.")],
    label: Annotated[str, Option(help="What to call the objects that it finds.")] = BOX_LABEL,
    model: options.Model = options.Model(),
) -> None:
    """Save a boxed object, to find its like in other images. Experimental."""
    examples = parse_boxes(boxes or ())
    if not any(box.positive for box in examples):
        raise InvalidInput("an exemplar needs at least 1 positive box")
    label = Prompt(label).label
    outputs.check_output(output, [image])
    data = DetectRequest.for_exemplar(image, examples).image
    with (
        model.open() as segmenter,
        images.naming(image),
    ):
        saved = segmenter.exemplar(data, examples, label)
    saved.save(output)
    log.info("Wrote %s. It works only with the checkpoint %s.", output, saved.checkpoint)
