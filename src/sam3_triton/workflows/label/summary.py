"""A run's numbers."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sam3_triton.workflows.label.labelled import Labelled

_NAMED = 10  # images, in a message


@dataclass
class Summary:
    output: Path
    settings: dict[str, Any]
    objects: dict[str, int]  # for each class
    images_with: dict[str, int]  # for each class, the images that have one
    images: int = 0  # in the output, those from earlier runs included
    empty: int = 0  # images with no objects
    resumed: int = 0  # images for whose candidates the model was not asked
    kept_without_source: int = 0  # images in the output whose file is gone: their copy serves
    left_out: int = 0  # labelled images that have no file to refer to, until it returns
    pruned: int = 0
    corrected: int = 0  # images in the output that a person has corrected
    edited: int = 0  # images whose edits this run has read
    excluded: int = 0  # images that a person has taken out
    corrections_waiting: int = 0  # images whose corrections are of a picture that is gone
    boxes_without_masks: int = 0  # drawn by a person, and not outlined by the model
    images_without_masks: list[str] = field(default_factory=list)  # that have such boxes
    objects_without_class: Counter[str] = field(default_factory=Counter)  # corrected, by old name
    conflicts: list[dict[str, Any]] = field(default_factory=list)  # of two edits
    exports: list[dict[str, Any]] = field(default_factory=list)  # how each was read
    unread_edits: dict[str, str] = field(default_factory=dict)  # each one's reason
    claimed_twice: list[dict[str, Any]] = field(default_factory=list)  # by pair of classes
    suggested_conf: dict[str, dict[str, Any]] = field(default_factory=dict)  # by class
    splits: dict[str, int] = field(default_factory=dict)  # and their images
    ignored: dict[str, str] = field(default_factory=dict)  # why the walk passed each over
    skipped: dict[str, str] = field(default_factory=dict)  # each file's reason
    warnings: Counter[str] = field(default_factory=Counter)  # how many images had each
    seconds: float = 0.0

    def add(self, title: str, labelled: Labelled) -> None:
        self.images += 1
        self.empty += not labelled.things
        self.corrected += labelled.corrected
        if labelled.recipe.has_masks and (bare := sum(x.mask is None for x in labelled.things)):
            self.boxes_without_masks += bare
            self.images_without_masks.append(title)
        self.warnings.update(labelled.warnings)
        for index, count in Counter(labelled.indexes).items():
            self.objects[labelled.recipe.names[index]] += count
            self.images_with[labelled.recipe.names[index]] += 1

    def to_dict(self) -> dict[str, Any]:
        """What summary.json holds. It is the same whether or not the run was interrupted."""
        return {
            "version": 1,
            "images": self.images,
            "empty": self.empty,
            "kept_without_source": self.kept_without_source,
            "left_out": self.left_out,
            "corrected": self.corrected,
            "excluded": self.excluded,
            "corrections_waiting": self.corrections_waiting,
            "boxes_without_masks": self.boxes_without_masks,
            "images_without_masks": self.images_without_masks,
            "objects_without_class": dict(self.objects_without_class),
            "conflicts": self.conflicts,
            "exports": [{key: x[key] for key in x if key != "is_new"} for x in self.exports],
            "unread_edits": self.unread_edits,
            "splits": self.splits,
            "classes": {
                name: {"objects": count, "images": self.images_with[name]}
                for name, count in self.objects.items()
            },
            "claimed_twice": self.claimed_twice,
            "suggested_conf": self.suggested_conf,
            "skipped": self.skipped,
            "ignored": self.ignored,
            "warnings": dict(self.warnings),
            "settings": self.settings,
        }


def some_of(images: Sequence[str]) -> str:
    more = len(images) - _NAMED
    return ", ".join(images[:_NAMED]) + f" and {more:,} more (see summary.json)" * (more > 0)


def describe_export(export: dict[str, Any]) -> str:
    if not export["is_new"]:
        return f"{export['file']} has been read before, so it changes nothing"
    changed, bases = export["changed"], " and ".join(export["compared_with"])
    effect = f"corrects {some_of(changed)}" if changed else "changes nothing"
    return f"{export['file']}{f', compared with {bases},' * bool(bases)} {effect}"


def describe_doubts(export: dict[str, Any]) -> list[str]:
    file = export["file"]

    def advice(base: str) -> str:
        return f"run again with {shlex.join(['--corrections', file, '--made-from', base])}"

    outdated = [
        f"{file} is older than {newer}, which has been read, so it leaves {some_of(images)} alone. "
        f"To have it replace that one's work, {advice(newer)}"
        for newer, images in export["outdated"].items()
    ]
    return outdated + [
        f"{file} was compared with {' and '.join(export['compared_with'])}, but may be made from "
        f"{doubt['which_is']}. That decides what it deletes or undoes in "
        f"{some_of(doubt['images'])}. If it is, {advice(doubt['made_from'])}"
        for doubt in export["doubts"]
    ]


def describe_conflict(conflict: dict[str, Any]) -> str:
    def side(edit: dict[str, Any]) -> str:
        if edit.get("deleted"):
            return f"{edit['file']} has nothing there"
        return f"{edit['file']} has {edit['class']} at {','.join(f'{n:.0f}' for n in edit['box'])}"

    return f"{conflict['image']}: {side(conflict['kept'])}, which holds; {side(conflict['other'])}"
