import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sam3_triton import draw, images, outputs
from sam3_triton.cli import options
from sam3_triton.errors import InvalidInput
from sam3_triton.limits import Limits
from sam3_triton.request import DetectRequest
from sam3_triton.workflows import tiles

log = logging.getLogger(__name__)

_OWN_LIMITS = "A server has its own limit, which --tile avoids."


def segment(
    image: options.Picture,
    phrases: options.Phrases = None,
    boxes: options.Boxes = None,
    exemplars: options.Exemplars = None,
    group_similar: options.GroupSimilar = False,
    conf: options.Conf = 0.5,
    max_detections: options.MaxDetections = None,
    one_label: options.OneLabel = False,
    no_masks: options.NoMasks = False,
    semantic: options.Semantic = False,
    tile: options.Tile = None,
    output: Annotated[Path | None, Option(help="Draw the result into this picture.")] = None,
    blur: options.Blur = False,
    as_json: options.Json = False,
    max_bytes: Annotated[int, Option(help=f"Of the file. {_OWN_LIMITS}")] = Limits.max_bytes,
    max_pixels: Annotated[int, Option(help=f"Of the image. {_OWN_LIMITS}")] = Limits.max_pixels,
    model: options.Model = options.Model(),
) -> None:
    """Find and outline objects in one image."""
    prompts = options.read_prompts(phrases, boxes, exemplars)
    asked: dict[str, Any] = {
        "conf": conf,
        "group_similar": group_similar,
        "masks": not no_masks,
        "semantic": semantic,
        "max_detections": max_detections,
        "one_label": one_label,
    }
    # Everything that can be checked is, before a model takes its time to load.
    if blur and output is None:
        raise InvalidInput("--blur needs --output, the picture to write")
    if output is not None:
        outputs.check_output(output, [image, *(exemplars or ())], outputs.PICTURE_SUFFIXES)
    if tile is not None:
        tiles.check_tile(tile)
    data = DetectRequest.of(image, prompts, **asked).image  # read once: it may be a pipe
    limits = Limits(max_bytes, max_pixels)

    with images.naming(image):
        if model.checkpoint is not None:
            images.inspect(data, limits)
        if tile is not None:
            tiles.count_tiles(data, tile, limits)
        picture = None if output is None else images.load(data, limits)
        with model.open(limits) as segmenter:
            if tile is None:
                found = segmenter.segment(data, prompts, **asked)
            else:
                found = tiles.segment_tiled(segmenter, data, prompts, tile, limits=limits, **asked)

    for warning in found.warnings:
        log.warning("Warning: %s", warning)
    if as_json:
        print(found.to_json())
    else:
        from sam3_triton.cli.results import print_detections

        print_detections(found)
    if output is not None and picture is not None:
        marked = draw.blur(picture, found) if blur else draw.draw(picture, found, semantic=semantic)
        outputs.save_picture(marked, output)
        log.info("Wrote %s%s", output, ", with nothing blurred" if blur and not len(found) else "")
