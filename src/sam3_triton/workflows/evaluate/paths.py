"""Telling which image is which, when their paths were written on different machines."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from sam3_triton.workflows.evaluate.dataset import some
from sam3_triton.workflows.label.database import STATE_FOLDER

_DRAWN = ("masks", "instances", "overlays")  # a labelling run names these after the images


class Pairing(NamedTuple):
    pairs: dict[str, str]
    rivals: dict[str, list[str]]  # for each path left over, what it might be

    def warnings(self) -> list[str]:
        ends = ((ours, _parts(ours), _parts(theirs)) for ours, theirs in self.pairs.items())
        loose = [name for name, a, b in ends if a[-len(b) :] != b[-len(a) :]]
        return [f"Images found by name, in other folders: {some(loose)}"] if loose else []


def pair(ours: Collection[str], theirs: Collection[str]) -> Pairing:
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


def find(folder: Path, names: Collection[str]) -> Pairing:
    """Each name's file, as a path from `folder`."""
    present = [name for name in names if os.path.lexists(folder / name)]
    if len(present) == len(names):
        return Pairing({name: name for name in names}, {})
    taken = {os.path.abspath(folder / name) for name in present}  # noqa: PTH100 (keeps links)
    others = (path for path in walk(folder) if os.path.abspath(path) not in taken)  # noqa: PTH100
    return pair(names, [*present, *(path.relative_to(folder).as_posix() for path in others)])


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


def _parts(path: str) -> tuple[str, ...]:
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", path).strip().casefold())
    return tuple(part for part in parts if part not in ("", ".", ".."))
