"""A run's numbers."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sam3_triton.workflows.label.labelled import Labelled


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
    objects_without_class: Counter[str] = field(default_factory=Counter)  # corrected, by old name
    conflicts: list[dict[str, Any]] = field(default_factory=list)  # of two edits
    unread_edits: dict[str, str] = field(default_factory=dict)  # each one's reason
    claimed_twice: list[dict[str, Any]] = field(default_factory=list)  # by pair of classes
    suggested_conf: dict[str, dict[str, Any]] = field(default_factory=dict)  # by class
    splits: dict[str, int] = field(default_factory=dict)  # and their images
    ignored: dict[str, str] = field(default_factory=dict)  # why the walk passed each over
    skipped: dict[str, str] = field(default_factory=dict)  # each file's reason
    warnings: Counter[str] = field(default_factory=Counter)  # how many images had each
    seconds: float = 0.0

    def add(self, labelled: Labelled) -> None:
        self.images += 1
        self.empty += not labelled.things
        self.corrected += labelled.corrected
        if labelled.recipe.has_masks:
            self.boxes_without_masks += sum(thing.mask is None for thing in labelled.things)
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
            "objects_without_class": dict(self.objects_without_class),
            "conflicts": self.conflicts,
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


def describe_conflict(conflict: dict[str, Any]) -> str:
    def side(edit: dict[str, Any]) -> str:
        if edit.get("deleted"):
            return f"{edit['file']} deletes it"
        return f"{edit['file']} has {edit['class']} at {','.join(f'{n:.0f}' for n in edit['box'])}"

    return f"{conflict['image']}: {side(conflict['kept'])}, which holds; {side(conflict['other'])}"
