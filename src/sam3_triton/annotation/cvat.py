"""A function for `cvat-cli task auto-annotate --function-module sam3_triton.annotation.cvat`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cvat_sdk.auto_annotation as cvat
import numpy as np
from PIL import Image

from sam3_triton.annotation import objects
from sam3_triton.client import DEFAULT_URL, Client
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidImage, InvalidInput
from sam3_triton.prompts import parse_phrases
from sam3_triton.request import Segmenter
from sam3_triton.workflows.classes import Classes

log = logging.getLogger(__name__)

SHAPES = ("mask", "polygon", "rectangle")


def create(
    prompt: str = "",
    classes: str = "",
    shape: str = "mask",
    one_label: bool = False,
    url: str = DEFAULT_URL,
) -> "Detector":
    """cvat-cli calls this, with the values of `-p NAME=TYPE:VALUE`."""
    entries = Classes.load(Path(classes)).entries if classes else ()
    if phrases := parse_phrases(prompt):
        entries += Classes.of(phrases).entries
    if not entries:
        raise InvalidInput("name the task's labels, with -p prompt=str:A,B or -p classes=str:FILE")
    if shape not in SHAPES:
        raise InvalidInput(f"shape is {shape!r}; it must be one of {', '.join(SHAPES)}")
    client = Client(url)
    client.info()  # before the whole task is downloaded
    return Detector(client, Classes(entries), shape, one_label)


@dataclass(frozen=True)
class Detector:
    segmenter: Segmenter
    classes: Classes
    shape: str = "mask"
    one_label: bool = False

    @property
    def spec(self) -> cvat.DetectionFunctionSpec:
        names = enumerate(self.classes.names)
        labels = [cvat.label_spec(name, number, type=self.shape) for number, name in names]
        return cvat.DetectionFunctionSpec(labels=labels)

    def detect(self, context: cvat.DetectionFunctionContext, image: Image.Image) -> list[Any]:
        options: dict[str, Any] = {
            "one_label": self.one_label,
            "as_boxes": self.shape == "rectangle",
        }
        if context.conf_threshold is not None:
            options["conf"] = context.conf_threshold
        try:
            found = objects.find(self.segmenter, image, self.classes.entries, **options)
        except InvalidImage as error:  # raising would discard the other frames' shapes too
            log.error(f"Skipped the frame {context.frame_name!r}: {error}")
            return []
        for warning in found.warnings:
            log.warning(f"The frame {context.frame_name!r}: {warning}")
        shape = "polygon" if context.conv_mask_to_poly and self.shape == "mask" else self.shape
        names = self.classes.names
        return [
            cvat.shape(names.index(label), type=shape, points=_points(found, row, shape))
            for row, label in enumerate(found.labels)
        ]


def _points(found: Detections, row: int, shape: str) -> list[float]:
    if shape == "rectangle":
        corners = found.boxes[row].astype(float).clip(0, [found.width, found.height] * 2)
        return corners.round(2).tolist()
    if shape == "polygon":
        return objects.outline(found, row).round(2).ravel().tolist()
    # Runs along the rows of its bounds, background first; then those bounds' first and last pixel.
    pixels, (left, top, right, bottom) = objects.cropped(found, row)
    flat = pixels.ravel()
    runs = np.diff(np.flatnonzero(np.diff(flat, prepend=False)), prepend=0, append=flat.size)
    return [float(number) for number in (*runs, left, top, right - 1, bottom - 1)]
