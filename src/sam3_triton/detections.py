"""The answer to one request."""

import json
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sam3_triton.errors import InvalidInput, SetupError
from sam3_triton.exemplars import Exemplar
from sam3_triton.masks import doubles, rle

if TYPE_CHECKING:
    import supervision


@dataclass(frozen=True, eq=False)
class Detections:
    """Objects, best first. Index like an array: `found[found.scores > 0.8]`, `found["bus"]`."""

    width: int
    height: int
    boxes: NDArray[np.float32]  # [objects, 4], xyxy, pixels of the upright image
    scores: NDArray[np.float32]  # [objects]
    prompt_indexes: NDArray[np.int32]  # [objects]
    prompt_labels: list[str]  # [prompts]
    best_scores: NDArray[np.float32]  # [prompts], also where it is below the threshold
    rles: list[str] | None = field(default=None, repr=False)  # [objects], COCO `counts`
    semantic_rles: list[str] | None = field(default=None, repr=False)  # [prompts]
    warnings: list[str] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)  # milliseconds
    exemplars: list[Exemplar] = field(default_factory=list, repr=False)  # [prompts], on request

    @property
    def labels(self) -> list[str]:
        return [self.prompt_labels[index] for index in self.prompt_indexes]

    @property
    def areas(self) -> NDArray[np.int64]:
        """The pixels in each mask."""
        return np.array([rle.area(counts) for counts in self._require_rles()], np.int64)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: slice | str | ArrayLike) -> "Detections":
        if isinstance(index, bool):  # what `found.labels == "bus"` gives, since labels is a list
            raise TypeError('one True or False selects nothing; for one label, write found["bus"]')
        if isinstance(index, str):
            if index not in self.prompt_labels:
                raise KeyError(f"no prompt is labelled {index!r}; there are {self.prompt_labels}")
            index = np.array([label == index for label in self.labels], bool)
        rows = np.atleast_1d(np.arange(len(self))[index])  # type: ignore[index]
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            prompt_indexes=self.prompt_indexes[rows],
            rles=None if self.rles is None else [self.rles[row] for row in rows],
        )

    def mask(self, index: int) -> NDArray[np.bool_]:
        """One object's mask, H x W."""
        return rle.decode(self._require_rles()[index], self.height, self.width)

    def semantic_mask(self, prompt_index: int) -> NDArray[np.bool_]:
        """Every pixel that matches one prompt, H x W."""
        if self.semantic_rles is None:
            raise InvalidInput("there are no semantic masks: ask with semantic=True")
        return rle.decode(self.semantic_rles[prompt_index], self.height, self.width)

    def one_label_each(self) -> "Detections":
        """Where several prompts found the same object, keep only the best-scoring one."""
        return self[self.distinct_rows()]

    def distinct_rows(self) -> NDArray[np.int_]:
        """The rows that `one_label_each` keeps."""
        rles, order = self._require_rles(), np.argsort(-self.scores, kind="stable")
        prompts, boxes = self.prompt_indexes[order], self.boxes[order]
        if len(set(prompts.tolist())) < 2:
            return order

        def may_match(row: int, others: doubles.Rows) -> NDArray[np.bool_]:
            near, box = boxes.take(others, 0), boxes[row]
            sides = np.minimum(near[:, 2:], box[2:]) - np.maximum(near[:, :2], box[:2])
            return (sides > 0).all(1) & (prompts[others] != prompts[row])

        return order[doubles.distinct([rles[row] for row in order], may_match)]

    def to_dict(self) -> dict[str, Any]:
        """What `to_json` writes."""
        size = [self.height, self.width]
        objects: list[dict[str, Any]] = [
            {"label": label, "score": round(score, 5), "box": [round(value, 2) for value in box]}
            for label, score, box in zip(
                self.labels, self.scores.tolist(), self.boxes.tolist(), strict=True
            )
        ]
        for entry, counts in zip(objects, self.rles or (), strict=False):
            entry["mask"] = {"size": size, "counts": counts}
        result = {"width": self.width, "height": self.height, "detections": objects}
        if self.semantic_rles is not None:
            result["semantic"] = [
                {"label": label, "mask": {"size": size, "counts": counts}}
                for label, counts in zip(self.prompt_labels, self.semantic_rles, strict=True)
            ]
        if self.warnings:
            result["warnings"] = self.warnings
        return result

    def to_json(self) -> str:
        """The text that `sam3 segment --json` prints."""
        return json.dumps(self.to_dict())

    def to_supervision(self) -> "supervision.Detections":
        """For supervision's annotators and datasets. It holds every mask as H x W pixels."""
        if find_spec("supervision") is None:
            raise SetupError("to_supervision needs supervision. Run: pip install supervision")
        import supervision

        masks = None
        if self.rles is not None:
            masks = np.empty((len(self), self.height, self.width), bool)
            for row in range(len(self)):
                masks[row] = self.mask(row)
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=masks,
            confidence=self.scores.copy(),
            class_id=self.prompt_indexes.astype(int),
            data={"class_name": np.array(self.labels, str)},
        )

    def _require_rles(self) -> list[str]:
        if self.rles is None:
            raise InvalidInput("there are no masks: they were turned off with masks=False")
        return self.rles


class Answer(NamedTuple):
    """`Detections` whose masks are still bytes: making strings of them only copies them."""

    found: Detections
    masks: list[memoryview] | None = None  # in place of `found.rles`

    def detections(self) -> Detections:
        if self.masks is None:
            return self.found
        return replace(self.found, rles=list(map(rle.as_text, self.masks)))


def box_iou(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.float64]:
    """[N, 4] and [M, 4] xyxy boxes give [N, M]."""
    a, b = first[:, None].astype(float), second[None].astype(float)
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    overlap = sides.clip(min=0).prod(-1)
    areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    return overlap / np.maximum(areas - overlap, 1e-12)
