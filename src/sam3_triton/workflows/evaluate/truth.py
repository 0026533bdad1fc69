"""Opening the truth in either format, and deciding which of its objects are crowds."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from PIL import Image

from sam3_triton.errors import InvalidImage, InvalidInput
from sam3_triton.images import decode
from sam3_triton.images.samples import orientation
from sam3_triton.workflows.evaluate.coco_file import read_coco
from sam3_triton.workflows.evaluate.dataset import Annotation, Dataset, ScoredImage, Size
from sam3_triton.workflows.evaluate.yolo_folder import DESCRIPTIONS, read_yolo
from sam3_triton.workflows.label.labeller import LOCAL_LIMITS
from sam3_triton.workflows.label.sources import read_file

Crowds = Literal["auto", "ignore", "objects"]


def open_truth(path: Path, split: str | None) -> Dataset:
    file = _description(path) if path.is_dir() else path
    if file.suffix.lower() in (".yaml", ".yml", ".txt", ".names"):
        folder = file.parent  # labelImg keeps classes.txt among the labels
        return read_yolo(file, folder.parent if _is_apart(folder) else folder, split)
    if split is not None:
        raise InvalidInput(f"--split is for a YOLO data set, and {file} is read as COCO")
    return read_coco(file)


def _description(folder: Path) -> Path:
    for pattern in (DESCRIPTIONS[0], "annotations.json", *DESCRIPTIONS[1:]):
        if len(files := sorted(folder.glob(pattern))) == 1:
            return files[0]
    raise InvalidInput(
        f"{folder} has no data.yaml, classes.txt or annotations.json; name the truth's own file"
    )


def _is_apart(folder: Path) -> bool:
    return folder.name == "labels" and (folder.parent / "images").is_dir()


def measure(images: Iterable[ScoredImage]) -> dict[str, str]:
    """Take the sizes that are not known from the files. Returns why any could not be read."""
    faults = {}
    for image in images:
        if image.size is None and image.file is not None:
            try:
                image.size = _upright_size(image.file)
            except InvalidImage as error:
                faults[image.name] = str(error)
    return faults


def _upright_size(file: Path) -> Size:
    if file.is_file():  # a JPEG need not be decoded
        with (
            suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError),
            Image.open(file, formats=["JPEG"]) as image,
        ):
            turned = orientation(image) in (5, 6, 7, 8)
            return (image.height, image.width) if turned else image.size
    return decode(read_file(file), LOCAL_LIMITS).size


def true_objects(truth: Dataset, path: str | os.PathLike[str], crowds: Crowds) -> list[Annotation]:
    if crowds not in get_args(Crowds):
        raise InvalidInput(f"crowds is {crowds!r}; it must be one of {', '.join(get_args(Crowds))}")
    if not (objects := list(truth.objects)):
        raise InvalidInput(f"{os.fspath(path)} has no annotations to compare with")
    masks = [o for o in objects if o.counts is not None] or objects
    if crowds == "auto" and all(o.crowd for o in masks):  # as CVAT exports masks
        truth.warnings.append(
            f"All {len(masks):,} masks are marked iscrowd, so they are scored as objects"
        )
        drawn = masks is not objects
        return [o if drawn and o.counts is None else replace(o, crowd=False) for o in objects]
    return [replace(o, crowd=False) for o in objects] if crowds == "objects" else objects
