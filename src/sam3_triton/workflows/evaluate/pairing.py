"""Telling which image is which: by the run that wrote it, or by paths from different machines."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sam3_triton.errors import InvalidInput, Sam3Error
from sam3_triton.workflows.evaluate.dataset import Dataset, Key, Size, some
from sam3_triton.workflows.label.database import STATE_FOLDER, Database
from sam3_triton.workflows.label.written import file_checksum

Origins = dict[Key, tuple[str, int]]  # the hash of each image's source file, and its page

_DRAWN = ("masks", "instances", "overlays")  # a labelling run names these after the images


class Pairing(NamedTuple):
    pairs: dict[str, str]
    rivals: dict[str, list[str]]  # for each path left over, what it might be

    def warnings(self) -> list[str]:
        ends = ((ours, _parts(ours), _parts(theirs)) for ours, theirs in self.pairs.items())
        loose = [name for name, a, b in ends if a[-len(b) :] != b[-len(a) :]]
        return [f"Images found by name, in other folders: {some(loose)}"] if loose else []


def origins(path: Path, dataset: Dataset) -> Origins:
    """Empty unless the data set at `path` lies beside the run that wrote it."""
    file = path / "annotations.json" if path.is_dir() else path
    if not (file.parent / STATE_FOLDER / "run.sqlite").is_file():
        return {}
    try:
        with closing(Database(file.parent)) as database:
            rows = database.ask("SELECT id, version, page FROM images WHERE version IS NOT NULL")
            written = database.ask("SELECT path, image, checksums FROM files")
    except Sam3Error:  # of an earlier format, or in use
        return {}
    by_id = {number: (version, page) for number, version, page in rows}
    known: Origins = {}
    is_coco = not any(image.file for image in dataset.images.values())
    for name, image, checksums in written:
        if not is_coco and image in by_id:
            known[os.fsdecode(name)] = by_id[image]
        elif is_coco and os.fsdecode(name) == file.name:
            # An annotation tool may have numbered the images anew.
            known = by_id if file_checksum(file) in checksums.split() else {}
    return {key: known[key] for key in dataset.images if key in known}


def pair_images(truth: Dataset, guessed: Dataset, ours: Origins, theirs: Origins) -> dict[Key, Key]:
    """The truth's id for each predicted image's. Each learns its size from the other."""
    if guessed.images is truth.images:
        return {key: key for key in truth.images}
    pairs = _same_pictures(ours, theirs)
    taken = set(pairs.values())
    by_name = _pair_names(
        replace(truth, images={k: v for k, v in truth.images.items() if k not in taken}),
        replace(guessed, images={k: v for k, v in guessed.images.items() if k not in pairs}),
    )
    # Where the runs share pictures, two others under one name are different: names get reused.
    pairs |= {a: b for a, b in by_name.items() if not (taken and a in theirs and b in ours)}
    if not pairs:
        names = [some(image.name for image in file.images.values()) for file in (truth, guessed)]
        raise InvalidInput(
            f"the files share no image: the truth has {names[0]}, "
            f"and the predictions have {names[1]}"
        )
    for other, key in pairs.items():
        image, partner = truth.images[key], guessed.images[other]
        if fault := misfit(image.size, partner.size):
            raise InvalidInput(f"{image.name}: {fault}")
        image.size = partner.size = image.size or partner.size
    return pairs


def misfit(true: Size | None, seen: Size | None) -> str | None:
    if true is None or seen is None or true == seen:
        return None
    turned = " (does the truth ignore its EXIF rotation?)" * (seen[::-1] == true)
    return f"it is {seen[0]} x {seen[1]}, but {true[0]} x {true[1]} in the truth{turned}"


def find(folder: Path, names: Collection[str]) -> Pairing:
    """Each name's file, as a path from `folder`."""
    present = [name for name in names if os.path.lexists(folder / name)]
    if len(present) == len(names):
        return Pairing({name: name for name in names}, {})
    taken = {os.path.abspath(folder / name) for name in present}  # noqa: PTH100 (keeps links)
    others = (path for path in walk(folder) if os.path.abspath(path) not in taken)  # noqa: PTH100
    return _pair_paths(names, [*present, *(path.relative_to(folder).as_posix() for path in others)])


def walk(folder: Path) -> Iterator[Path]:
    """Every file that is neither hidden nor drawn by a labelling run, through links too."""
    visited = set()
    for root, subfolders, files in os.walk(folder, followlinks=True):
        if (real := Path(root).resolve()) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        drawn = _DRAWN if STATE_FOLDER in subfolders else ()
        subfolders[:] = sorted(name for name in subfolders if name[0] != "." and name not in drawn)
        yield from (Path(root, name) for name in sorted(files) if not name.startswith("."))


def _same_pictures(truth: Origins, guessed: Origins) -> dict[Key, Key]:
    """The truth's id for each predicted image that was made from the same file."""
    waiting = defaultdict(list)
    for key, origin in reversed(truth.items()):
        waiting[origin].append(key)
    return {key: waiting[origin].pop() for key, origin in guessed.items() if waiting[origin]}


def _pair_paths(ours: Collection[str], theirs: Collection[str]) -> Pairing:
    """Pair equal paths, and then those with the longest ending that only the two share."""
    pairs = {name: name for name in set(ours) & set(theirs)}
    sides = [{name: _parts(name) for name in names} for names in (ours, theirs)]
    rivals: dict[str, list[str]] = {}
    for depth in sorted(
        {n for parts in sides[0].values() for n in range(len(parts))}, reverse=True
    ):
        taken = (pairs, set(pairs.values()))
        sharing: Counter[tuple[str, ...]] = Counter()
        free: dict[tuple[str, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for index, side in enumerate(sides):
            for name, parts in side.items():
                if len(parts) > depth:
                    sharing[ending := parts[-depth - 1 :]] += 1
                    if name not in taken[index]:
                        free[ending][index].append(name)
        for ending, (left, right) in free.items():
            # A path that is all ending has a better claim than one with other folders before it.
            whole = [
                [name for name in names if side[name] == ending]
                for side, names in zip(sides, (left, right), strict=True)
            ]
            mine, other = whole[0] or left, whole[1] or right
            if len(mine) == len(other) == 1 and (any(whole) or sharing[ending] == 2):
                pairs[mine[0]] = other[0]
            elif right and not depth:
                rivals |= dict.fromkeys(left, right)
    return Pairing({name: pairs[name] for name in ours if name in pairs}, rivals)


def _parts(path: str) -> tuple[str, ...]:
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", path).strip().casefold())
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _pair_names(truth: Dataset, guessed: Dataset) -> dict[Key, Key]:
    names = [Counter(image.name for image in file.images.values()) for file in (truth, guessed)]
    pairing = _pair_paths(*names)
    doubled = (a for a, b in pairing.pairs.items() if names[0][a] + names[1][b] > 2)
    for name in (*doubled, *pairing.rivals):
        raise InvalidInput(f"several images could be {name}; give both files the same paths")
    truth.warnings.extend(pairing.warnings())
    keys = {image.name: key for key, image in guessed.images.items()}
    return {
        keys[pairing.pairs[image.name]]: key
        for key, image in truth.images.items()
        if image.name in pairing.pairs
    }
