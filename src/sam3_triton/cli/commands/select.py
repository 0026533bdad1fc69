from typing import Annotated

from typer import Option

from sam3_triton import images
from sam3_triton.cli import options
from sam3_triton.cli.destinations import Destinations
from sam3_triton.hints import parse_objects
from sam3_triton.limits import Limits
from sam3_triton.request import SelectRequest, options_of

_OBJECT = (
    'One object, in pixels: "x,y" is a click on it, "neg:x,y" one outside it and "x,y,w,h" its '
    "box, with spaces between them. Repeat for more objects."
)


def select(
    image: options.Picture,
    objects: Annotated[list[str], Option("--object", help=_OBJECT, show_default=False)],
    alternatives: Annotated[
        bool, Option("--alternatives", help=options_of(SelectRequest)["alternatives"].help)
    ] = False,
    destinations: Destinations = Destinations(),
    max_bytes: options.MaxBytes = Limits.max_bytes,
    max_pixels: options.MaxPixels = Limits.max_pixels,
    model: options.Model = options.Model(),
) -> None:
    """Outline the objects that clicks or boxes point at."""
    # Everything that can be checked is, before a model takes its time to load.
    hints, limits = parse_objects(objects), Limits(max_bytes, max_pixels)
    destinations.check([image])
    data = images.read(image)  # once: it may be a pipe

    with images.naming(image):
        if model.checkpoint is not None and isinstance(data, bytes):
            limits.check_object_count(len(hints))
            images.inspect(data, limits)
        picture = destinations.picture(data, limits)
        with model.open(limits) as segmenter:
            found = segmenter.select(data, hints, alternatives=alternatives)
    destinations.send(found, image, picture)
