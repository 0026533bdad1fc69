"""Which images are held out. Identical pictures share a split, and an image keeps its own."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple, get_args

from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.label.database import Database
from sam3_triton.workflows.label.layout import SPLITS, YOLO_IMAGES, YOLO_LABELS, is_video
from sam3_triton.workflows.label.store import Entry
from sam3_triton.workflows.label.written import Written

log = logging.getLogger(__name__)

SHARE = 0.1
Group = list[Entry]  # that shares a split
Together = Literal["video", "folder", "none"]
_FACTS = ("share", "test", "together")


class SplitPlan(NamedTuple):
    """None is "as before"."""

    val: float | None = None
    test: float | None = None
    together: Together | None = None

    def check(self) -> None:
        for name, share in (("val", self.val), ("test", self.test)):
            if share is not None and not 0 <= share < 1:
                raise InvalidInput(
                    f"{name} is {share!r}; it is a share of the images, from 0 to below 1"
                )
        if (self.val or 0) + (self.test or 0) >= 1:
            raise InvalidInput(
                f"val is {self.val:g} and test is {self.test:g}: none is left to train on"
            )
        if self.together not in (None, *get_args(Together)):
            choices = ", ".join(get_args(Together))
            raise InvalidInput(f"keep_together is {self.together!r}; it must be one of {choices}")

    def over(self, before: "SplitPlan") -> "SplitPlan":
        sides = zip(self, before, (SHARE, 0.0, "video"), strict=True)
        return SplitPlan._make(next(value for value in side if value is not None) for side in sides)


def stored(database: Database) -> SplitPlan:
    return SplitPlan._make(map(database.fact, _FACTS))


def keep(database: Database, plan: SplitPlan) -> None:
    for key, value in zip(_FACTS, plan, strict=True):
        database.set_fact(key, value)


def follow_moves(entries: Sequence[Entry], together: Together | None, written: Written) -> bool:
    """Where the user has moved an image or its labels to another split, that is now its split."""
    moved = dict(_moves(written))
    for group in _groups(entries, together) if moved else ():
        if split := next((moved[entry.id] for entry in group if entry.id in moved), None):
            for entry in group:
                entry.split, entry.pinned = split, True
    return bool(moved)


def assign(entries: Collection[Entry], asked: SplitPlan, before: SplitPlan) -> SplitPlan:
    """Give every image a split, and return the plan that holds from now on.

    Only another plan moves images that have a split, and as few as it can.
    """
    placed, slack = [entry.split for entry in entries if entry.split], 0.0
    if before.val is None and placed:  # format version 1 did not keep the share
        before = before._replace(val=placed.count("val") / len(placed))
        slack = 0.02 + 1 / len(placed) if before.val and asked.val else 0
    plan, was = asked.over(before), SplitPlan().over(before)
    groups = _groups(entries, plan.together)
    _follow_namesakes(groups)
    for group in groups:
        _unite(group)
    new = [group for group in groups if not group[0].split]
    for group in new:
        _put(group, "train")
    # From opposite ends, so that neither share decides which images the other gets.
    for split, order, share, old, leeway in (
        ("val", groups, plan.val or 0, was.val or 0, slack),
        ("test", groups[::-1], plan.test or 0, was.test or 0, 0),
    ):
        is_another = abs(share - old) > leeway or plan.together != was.together
        _hold_out(order, split, share, None if is_another else new)
    return plan


def _hold_out(groups: Sequence[Group], split: str, share: float, new: list[Group] | None) -> None:
    """Only `new` groups may move. None lets all of them."""
    total = sum(map(len, groups))
    held = sum(len(group) for group in groups if group[0].split == split)
    room = held + sum(len(group) for group in groups if group[0].split == "train") - 1
    wanted = min(max(round(total * share), 1), room) if share else 0
    enough, firsts = wanted, {group[0] for group in (groups if new is None else new)}
    if new is None:
        for group in reversed(groups):
            is_spare = held - len(group) >= wanted
            if group[0].split == split and not group[0].pinned and is_spare:
                held -= _put(group, "train")
    else:  # new images do not make up for the old all at once
        enough = held + math.ceil(share * sum(map(len, new)))
    free = [x for x in groups if x[0] in firsts and x[0].split == "train" and not x[0].pinned]
    for group in free:
        if held < enough and held + len(group) / 2 < wanted and held + len(group) <= room:
            held += _put(group, split)
    if wanted > 0 and not held and free and len(smallest := min(free, key=len)) <= room:
        _put(smallest, split)  # every group was too large


def _groups(entries: Collection[Entry], together: Together | None) -> list[Group]:
    """In the order of their hashes, which says nothing of when or where they were taken."""
    parents: dict[str, str] = {}

    def root(key: str) -> str:
        while parents.setdefault(key, key) != key:
            parents[key] = key = parents[parents[key]]
        return key

    for entry in entries:
        folder = entry.name.rpartition("/")[0] if together == "folder" else ""
        if place := folder or (entry.name if together != "none" and is_video(entry.name) else ""):
            parents[root(_picture(entry))] = root(f"/{place}")
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: _picture(entry)[-32:]):
        groups[root(_picture(entry))].append(entry)
    return list(groups.values())


def _picture(entry: Entry) -> str:
    return entry.pixels or f"{entry.content} {entry.page}"


def _follow_namesakes(groups: Sequence[Group]) -> None:
    """A new picture under a used name may be the old one retouched, so it joins that one."""
    entries = sorted((entry for group in groups for entry in group), key=lambda entry: entry.id)
    held = {(entry.name, entry.page): entry.split for entry in entries if entry.split}
    for group in groups:
        if not any(entry.split for entry in group):
            for entry in group:
                entry.split = held.get((entry.name, entry.page))


def _unite(group: Group) -> None:
    """The user's choice holds. Else a picture that has been trained on cannot validate."""
    known = [entry for entry in group if entry.split]
    if not known:
        return
    first = min(known, key=lambda entry: (not entry.pinned, entry.split != "train"))
    if moving := [entry for entry in known if entry.split != first.split]:
        more = f" and {len(moving) - 1:,} more" if moving[1:] else ""
        log.info("Moving %s%s to %s, to join %s.", moving[0].title, more, first.split, first.title)
    for entry in group:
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
