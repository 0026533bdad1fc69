"""Reading a YOLO data set: a data.yaml with its splits, or a folder with a list of names."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.classes import numbered_names
from sam3_triton.workflows.classes.tree import Node, read_text, read_tree, tidy
from sam3_triton.workflows.evaluate.dataset import Annotation, Dataset, Key, ScoredImage, some
from sam3_triton.workflows.evaluate.pairing import walk
from sam3_triton.workflows.label.layout import SPLITS
from sam3_triton.workflows.label.sources import SUFFIXES
from sam3_triton.workflows.shapes import yolo_shape

DESCRIPTIONS = ("data.yaml", "*.yaml", "*.yml", "classes.txt", "obj.names", "labels/classes.txt")
_MAX_BYTES = 100_000_000  # of a label file, or a list of images


def read_yolo(path: Path, root: Path, split: str | None) -> Dataset:
    """`path` names the classes, and lies in or under `root`."""
    if path.suffix.lower() in (".yaml", ".yml"):
        fields = read_tree(path).fields()
        listed = fields.get("names", Node(str(path)))
        if listed.is_word or not (numbered := numbered_names(listed, literal=True)):
            raise InvalidInput(f"{path} is not a YOLO data set: it has no list of `names`")
        labels: dict[Key, str] = {number: name.text for number, name in numbered.items()}
    else:
        fields = {}
        labels = _names(path)
    places = {name: fields[name] for name in SPLITS if name in fields and not fields[name].is_empty}
    if split is not None and split not in places:
        raise InvalidInput(f"{path} has no split {split!r}; it has {', '.join(places) or 'none'}")
    bases = [root / fields["path"].text, root] if "path" in fields else [root]
    splits = {
        name: [file for place in node.items or [node] for file in _listed(place.text, bases)]
        for name, node in places.items()
        if split in (None, name)
    } or {"folder": _images_in(root / "images" if (root / "images").is_dir() else root)}
    images: dict[Key, ScoredImage] = {}
    warnings, bare = [], []
    for name, files in splits.items():
        if not any(_label_file(file).exists() for file in files):
            warnings.append(f"The split {name!r} is left out: no labelled image was found")
            continue
        for file in files:
            key = Path(os.path.relpath(file, root)).as_posix()
            images[key] = ScoredImage(key, None, file)
            if not _label_file(file).exists():
                bare.append(key)
    if bare:
        warnings.append(f"Images without a label file, which count as empty: {some(bare)}")
    if not images:
        raise InvalidInput(f"found no image of {path} that has a label file")
    return Dataset(images, labels, _objects(images, labels, "kpt_shape" in fields), warnings)


def _names(path: Path) -> dict[Key, str]:
    """A name's id is its line, from 0, which some lists also write before it."""
    lines = enumerate(map(tidy, read_text(path).strip().split("\n")))
    if not (names := {number: line for number, line in lines if line}):
        raise InvalidInput(f"{path} names no classes")
    parts = {n: re.split(rf"^{n}[\s:,;]+", line) for n, line in names.items()}
    numbered = all(len(split) == 2 for split in parts.values())
    return {n: parts[n][1] if numbered else line for n, line in names.items()}


def _listed(place: str, bases: list[Path]) -> list[Path]:
    """The images in a folder, or those that a text file lists."""
    if (found := _nearby(place, bases)) is None:
        return []
    if found.is_dir():
        return _images_in(found)
    lines = filter(None, map(str.strip, read_text(found, _MAX_BYTES).split("\n")))
    return [_nearby(line, [found.parent, *bases]) or found.parent / line for line in lines]


def _nearby(place: str, bases: list[Path]) -> Path | None:
    """Leading folders are dropped until it exists: Roboflow's `../`, or another machine's."""
    parts = re.split(r"[/\\]", place)
    tails = [place, *("/".join(parts[dropped:]) for dropped in range(len(parts)))]
    if parts[0] == "..":  # beside the data set there may be another one
        tails.insert(0, "/".join(parts[1:]))
    paths = (base / tail for tail in tails if tail for base in bases)
    return next((path for path in paths if os.path.lexists(path)), None)


def _images_in(folder: Path) -> list[Path]:
    return [file for file in walk(folder) if file.name.lower().endswith(SUFFIXES)]


def _label_file(image: Path) -> Path:
    """Under `labels` in the place of the last `images`, or else beside the image."""
    beside = image.absolute().with_suffix(".txt")
    before, found, after = beside.as_posix().rpartition("/images/")
    apart = Path(f"{before}/labels/{after}")
    return apart if found and apart.exists() else beside


def _objects(
    images: dict[Key, ScoredImage], labels: dict[Key, str], pose: bool
) -> Iterator[Annotation]:
    for key, image in images.items():
        if not (image.size and image.file and (path := _label_file(image.file)).exists()):
            continue  # without a label file, an image has no objects
        lines = [line.split() for line in read_text(path, _MAX_BYTES).split("\n")]
        seen = set()
        for number, words in enumerate(lines, 1):
            if not words or words[0].startswith("#") or tuple(words) in seen:
                continue  # Ultralytics drops a repeated line too
            seen.add(tuple(words))
            try:
                index, *numbers = map(float, words[:5] if pose else words)
                if not index.is_integer() or int(index) not in labels:
                    raise ValueError(f"the class {words[0]} has no name")
                yield Annotation(key, labels[int(index)], *yolo_shape(numbers, image.size))
            except ValueError as error:
                raise InvalidInput(f"{path}, line {number}: {error}") from None
