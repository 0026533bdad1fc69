"""What a run found, in numbers."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sam3_triton.detections import Detections


@dataclass
class Summary:
    output: Path
    settings: dict[str, Any]
    objects: dict[str, int]  # for each class
    images_with: dict[str, int]  # for each class, the images that have one
    images: int = 0  # in the output, those from earlier runs included
    empty: int = 0  # images with no objects
    resumed: int = 0  # images whose answer an earlier run had kept
    kept_without_source: int = 0  # images in the output whose file is gone: their copy serves
    left_out: int = 0  # labelled images that have no file to refer to, until it returns
    pruned: int = 0
    splits: dict[str, int] = field(default_factory=dict)  # YOLO's, and their images
    ignored: dict[str, str] = field(default_factory=dict)  # why the walk passed each over
    skipped: dict[str, str] = field(default_factory=dict)  # each file's reason
    warnings: Counter[str] = field(default_factory=Counter)  # how many images had each
    seconds: float = 0.0

    def add(self, found: Detections) -> None:
        self.images += 1
        self.empty += not len(found)
        self.warnings.update(list(dict.fromkeys(found.warnings)))
        for name, count in Counter(found.labels).items():
            self.objects[name] += count
            self.images_with[name] += 1

    def to_dict(self) -> dict[str, Any]:
        """What summary.json holds. It is the same whether or not the run was interrupted."""
        return {
            "version": 1,
            "images": self.images,
            "empty": self.empty,
            "kept_without_source": self.kept_without_source,
            "left_out": self.left_out,
            "splits": self.splits,
            "classes": {
                name: {"objects": count, "images": self.images_with[name]}
                for name, count in self.objects.items()
            },
            "skipped": self.skipped,
            "ignored": self.ignored,
            "warnings": dict(self.warnings),
            "settings": self.settings,
        }
