"""The formats that a run can write."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from sam3_triton.workflows.label.formats.base import Destination, Writer
from sam3_triton.workflows.label.formats.coco import Coco
from sam3_triton.workflows.label.formats.label_studio import LabelStudio
from sam3_triton.workflows.label.formats.pictures import PngMasks
from sam3_triton.workflows.label.formats.yolo import Yolo

Format = Literal[
    "coco", "coco-polygons", "yolo", "yolo-seg", "label-studio", "label-studio-boxes", "png"
]
WRITERS: dict[str, Callable[[Destination], Writer]] = {
    "coco": partial(Coco, as_polygons=False),
    "coco-polygons": partial(Coco, as_polygons=True),
    "yolo": partial(Yolo, as_polygons=False),
    "yolo-seg": partial(Yolo, as_polygons=True),
    "label-studio": partial(LabelStudio, as_masks=True),
    "label-studio-boxes": partial(LabelStudio, as_masks=False),
    "png": PngMasks,
}
