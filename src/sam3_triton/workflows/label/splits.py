"""Which images are held out. Identical pictures share a split, and an image keeps its own."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from sam3_triton.workflows.label.layout import SPLITS, YOLO_IMAGES, YOLO_LABELS
from sam3_triton.workflows.label.store import Entry
from sam3_triton.workflows.label.written import Written

log = logging.getLogger(__name__)

SHARE = 0.1
Group = list[Entry]  # identical pictures


def twins(entries: Iterable[Entry]) -> list[Group]:
    """In the order of their hashes, which says nothing of when or where they were taken."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.pixels or f"{entry.content} {entry.page}"].append(entry)
    return [groups[key] for key in sorted(groups, key=lambda key: key[-32:])]


def follow_moves(groups: Sequence[Group], written: Written) -> None:
    """Where the user has moved an image or its labels to another split, that is now its split."""
    moved = dict(_moves(written))
    for group in groups:
        if split := next((moved[entry.id] for entry in group if entry.id in moved), None):
            for entry in group:
                entry.split, entry.pinned = split, True


def follow_namesakes(groups: Sequence[Group]) -> None:
    """A new picture under a used name may be the old one retouched, so it joins that one."""
    entries = sorted((entry for group in groups for entry in group), key=lambda entry: entry.id)
    held = {(entry.name, entry.page): entry.split for entry in entries if entry.split}
    for group in groups:
        if not any(entry.split for entry in group):
            for entry in group:
                entry.split = held.get((entry.name, entry.page))


def assign(groups: Sequence[Group], asked: float | None, stored: float | None) -> float:
    """Give every image a split, and return the share that is held out from now on.

    Only another share moves images that have a split, and as few as it can.
    """
    before = [entry.split for group in groups for entry in group if entry.split]
    slack = 0.0
    if stored is None and before:  # format version 1 did not keep the share
        stored = before.count("val") / len(before)
        slack = 0.02 + 1 / len(before) if stored and asked else 0
    share = next(value for value in (asked, stored, SHARE) if value is not None)
    is_another = stored is not None and abs(share - stored) > slack

    for group in groups:
        _unite(group)
    total = sum(map(len, groups))
    wanted = min(max(round(total * share), 1), total - 1) if share else 0
    held = sum(len(group) for group in groups if group[0].split == "val")
    free = [group for group in groups if not group[0].split]
    if is_another:
        for group in reversed(groups):
            if group[0].split == "val" and not group[0].pinned and held - len(group) >= wanted:
                held -= _put(group, "train")
        free += [group for group in groups if group[0].split == "train" and not group[0].pinned]
    else:  # new images do not make up for the old all at once
        wanted = min(wanted, held + math.ceil(share * sum(map(len, free))))
    for group in free:
        if held + len(group) <= wanted:
            held += _put(group, "val")
        else:
            _put(group, "train")
    if wanted and not held and free and len(groups) > 1:  # every group was too large
        _put(min(free, key=len), "val")
    return share


def _unite(group: Group) -> None:
    """The user's choice holds. Else a picture that has been trained on cannot validate."""
    known = [entry for entry in group if entry.split]
    if not known:
        return
    first = min(known, key=lambda entry: (not entry.pinned, entry.split != "train"))
    for entry in group:
        if entry.split not in (None, first.split):
            log.info("%s moves to %s, like its twin %s.", entry.name, first.split, first.name)
        entry.split, entry.pinned = first.split, first.pinned


def _put(group: Group, split: str) -> int:
    for entry in group:
        entry.split = split
    return len(group)


def _moves(written: Written) -> Iterator[tuple[int | None, str]]:
    """Take over the files that are in another split than a run put them in."""
    files = written.files()
    found = (
        f"{top}/{split}/{path.name}"
        for top in ("images", "labels")
        for split in SPLITS
        for path in (written.output / top / split).glob("*")
    )
    strays = set(found) - {file.path for file in files}
    settled = set()  # by the image, which counts for more than its labels
    for kind in (YOLO_IMAGES, YOLO_LABELS):
        for file in (file for file in files if file.kind == kind):
            top, _, name = file.path.split("/")
            for split in SPLITS:
                twin = file._replace(path=f"{top}/{split}/{name}")
                if twin.path in strays and (
                    file.image in settled or not written.exists(file) or written.is_copy(twin, file)
                ):
                    written.adopt(file, twin.path)
                    if file.image not in settled:
                        yield file.image, split
                    settled.add(file.image)
                    break
