"""What `segment` and `select` do with their answer: print it, and write its pictures."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from PIL import Image
from typer import Option

from sam3_triton import draw, images, outputs
from sam3_triton.cli import options
from sam3_triton.cli.results import print_detections
from sam3_triton.cutouts import write_folder
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput
from sam3_triton.images.samples import upright_rgb
from sam3_triton.limits import Limits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destinations:
    output: Annotated[Path | None, Option(help="Draw the result into this picture.")] = None
    blur: options.Blur = False
    cutouts: Annotated[
        Path | None, Option(metavar="DIR", help="Write each object here, as a transparent PNG.")
    ] = None
    masks: Annotated[
        Path | None, Option(metavar="DIR", help="Write each mask here, as a full-size PNG.")
    ] = None
    as_json: options.Json = False

    def check(self, inputs: Sequence[Path], has_masks: bool = True) -> None:
        if self.blur and self.output is None:
            raise InvalidInput("--blur needs --output, the picture to write")
        if self.output is not None:
            outputs.check_output(self.output, inputs, outputs.PICTURE_SUFFIXES)
        for folder in filter(None, (self.cutouts, self.masks)):
            outputs.check_folder(folder)
            if not has_masks:
                raise InvalidInput("--cutouts and --masks need masks: leave out --no-masks")

    def picture(self, image: images.ImageLike, limits: Limits) -> Image.Image | None:
        wanted = self.output or self.cutouts or self.masks
        return images.load_with_alpha(image, limits) if wanted else None

    def send(self, found: Detections, name: Path, picture: Image.Image | None) -> None:
        for warning in found.warnings:
            log.warning("Warning: %s", warning)
        if self.as_json:
            print(found.to_json())
        else:
            print_detections(found)
        if picture is None:
            return
        if self.output:
            flat = upright_rgb(picture)
            marked = draw.blur(flat, found) if self.blur else draw.draw(flat, found, semantic=True)
            outputs.save_picture(marked, self.output)
            note = ", with nothing blurred" if self.blur and not len(found) else ""
            log.info("Wrote %s%s", self.output, note)
        for folder, noun in ((self.cutouts, "cut-out"), (self.masks, "mask")):
            if folder:
                objects = zip(found.labels, found.rles or (), strict=True)
                paths = write_folder(folder, name, picture, objects, masks=noun == "mask")
                log.info("%d %s%s in %s", len(paths), noun, "s" * (len(paths) != 1), folder)
                for path in paths:
                    log.info("  %s", path.name)
