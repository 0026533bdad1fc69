from typing import Any

from sam3_triton import images
from sam3_triton.cli import options
from sam3_triton.cli.destinations import Destinations
from sam3_triton.limits import Limits
from sam3_triton.request import DetectRequest
from sam3_triton.workflows import tiles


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
    destinations: Destinations = Destinations(),
    max_bytes: options.MaxBytes = Limits.max_bytes,
    max_pixels: options.MaxPixels = Limits.max_pixels,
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
    destinations.check([image, *(exemplars or ())], has_masks=not no_masks)
    if tile is not None:
        tiles.check_tile(tile)
    data = DetectRequest.of(image, prompts, **asked).image  # read once: it may be a pipe
    limits = Limits(max_bytes, max_pixels)

    with images.naming(image):
        if model.checkpoint is not None:
            images.inspect(data, limits)
        if tile is not None:
            tiles.count_tiles(data, tile, limits)
        picture = destinations.picture(data, limits)
        with model.open(limits) as segmenter:
            if not (no_masks or destinations.cutouts or destinations.masks):
                asked["masks"] = segmenter.info().masks
            if tile is None:
                found = segmenter.segment(data, prompts, **asked)
            else:
                found = tiles.segment_tiled(segmenter, data, prompts, tile, limits=limits, **asked)
    destinations.send(found, image, picture)
