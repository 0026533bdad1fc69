"""The answer to one request."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from importlib.util import find_spec
from itertools import accumulate, chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from sam3_triton import cutouts, images
from sam3_triton.errors import InvalidInput, SetupError
from sam3_triton.exemplars import Exemplar
from sam3_triton.limits import Limits
from sam3_triton.masks import doubles, rle

if TYPE_CHECKING:
    import supervision


Ids = NDArray[np.int32] | None


class Column(NamedTuple):
    """Marks a field of the answer. Indexing, merging and both codecs follow from it."""

    kind: str  # NumPy's name for an array's type; or text, name, masks, exemplars or json
    dims: tuple[int | str, ...]
    tensor: str = ""  # its name among the plain tensors, if not the field's own
    tracked: bool = False  # whether only a stream's answers have it

    @property
    def is_array(self) -> bool:
        return self.kind in np.sctypeDict


@dataclass(frozen=True, eq=False)
class Detections:
    """Objects, best first or as selected. Index it like an array.

    Boxes are xyxy, in pixels of the upright image.

    >>> found = client.segment(demo.SAMPLE, ["circle", "ring"])
    >>> sure = found[found.scores > 0.8]
    >>> set(sure["ring"].labels)
    {'ring'}
    """

    width: int
    height: int
    boxes: Annotated[NDArray[np.float32], Column("float32", ("objects", 4))]
    scores: Annotated[NDArray[np.float32], Column("float32", ("objects",))]
    prompt_indexes: Annotated[NDArray[np.int32], Column("int32", ("objects",))]
    prompt_labels: Annotated[list[str], Column("text", ("prompts",))]
    # Also where it is below the threshold.
    best_scores: Annotated[NDArray[np.float32], Column("float32", ("prompts",))]
    # COCO's `counts`.
    rles: Annotated[list[str] | None, Column("masks", ("objects",), "masks")] = field(
        default=None, repr=False
    )
    semantic_rles: Annotated[list[str] | None, Column("masks", ("prompts",), "semantic_masks")] = (
        field(default=None, repr=False)
    )
    warnings: Annotated[list[str], Column("text", ("warnings",))] = field(default_factory=list)
    # In milliseconds.
    timings: Annotated[dict[str, float], Column("json", (1,))] = field(default_factory=dict)
    exemplars: Annotated[list[Exemplar], Column("exemplars", ("prompts",))] = field(
        default_factory=list, repr=False
    )
    # It can stand for the image while the model keeps that. Empty where it does not.
    image_id: Annotated[str, Column("name", (1,))] = field(default="", repr=False)
    # From 1, and never used again. 0 is for what the detector found, with `untracked`.
    ids: Annotated[Ids, Column("int32", ("objects",), tracked=True)] = None
    # The tracks that go on, in view or not; and those of them that may yet prove false.
    live_ids: Annotated[Ids, Column("int32", ("live",), tracked=True)] = field(
        default=None, repr=False
    )
    trial_ids: Annotated[Ids, Column("int32", ("on_trial",), tracked=True)] = field(
        default=None, repr=False
    )
    # What each of those has shown so far. Only a seed that takes its trial up reads it.
    trial_records: Annotated[Ids, Column("int32", ("on_trial", 6), tracked=True)] = field(
        default=None, repr=False
    )

    @classmethod
    def merge(cls, answers: Iterable["Detections"]) -> "Detections":
        """Several answers about one image as one, with all their prompts in turn.

        All must have masks, or none. So too for semantic masks.

        >>> answers = [client.segment(demo.SAMPLE, phrase) for phrase in ("circle", "ring")]
        >>> Detections.merge(answers).prompt_labels
        ['circle', 'ring']
        """
        parts = list(answers)
        if len(sizes := {(part.width, part.height) for part in parts}) != 1:
            raise InvalidInput(
                f"give 1 or more answers about one image; got the sizes {sorted(sizes)}"
            )
        firsts = accumulate((len(part.prompt_labels) for part in parts[:-1]), initial=0)
        parts = [
            replace(part, prompt_indexes=part.prompt_indexes + np.int32(first))
            for part, first in zip(parts, firsts, strict=True)
        ]
        joined = {name: _joined(name, [getattr(x, name) for x in parts]) for name in COLUMNS}
        found = cls(*sizes.pop(), **joined)
        return found[np.argsort(-found.scores, kind="stable")]

    @property
    def labels(self) -> list[str]:
        return [self.prompt_labels[index] for index in self.prompt_indexes]

    @property
    def areas(self) -> NDArray[np.int64]:
        """The pixels in each mask.

        >>> bool((found.areas == [found.mask(n).sum() for n in range(len(found))]).all())
        True
        """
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
        taken: dict[str, Any] = {
            name: values[rows] if column.is_array else [values[row] for row in rows]
            for name, column in COLUMNS.items()
            if column.dims[0] == "objects" and (values := getattr(self, name)) is not None
        }
        return replace(self, **taken)

    def mask(self, index: int) -> NDArray[np.bool_]:
        """One object's mask.

        >>> found.mask(0).shape == (found.height, found.width)
        True
        """
        return rle.decode(self._require_rles()[index], self.height, self.width)

    def cutout(self, image: images.ImageLike, index: int) -> Image.Image:
        """One object of `image`, cropped to its mask, and transparent around it.

        >>> found.cutout(demo.SAMPLE, 0).mode
        'RGBA'
        """
        return cutouts.cut_out(self._require_rles()[index], self._picture(image))

    def save_cutouts(self, image: images.ImageLike, folder: str | os.PathLike[str]) -> list[Path]:
        """Each object's `cutout` as a PNG file. No file that is there is replaced.

        >>> found["ring"].save_cutouts(demo.SAMPLE, "cut")[0].match("sample-001-ring-*.png")
        True
        """
        return self._save(image, Path(folder), masks=False)

    def save_masks(self, image: images.ImageLike, folder: str | os.PathLike[str]) -> list[Path]:
        """The same for each object's mask: white on black, at the size of `image`.

        >>> found["ring"].save_masks(demo.SAMPLE, "cut")[0].match("sample-001-ring-*-mask.png")
        True
        """
        return self._save(image, Path(folder), masks=True)

    def semantic_mask(self, prompt_index: int) -> NDArray[np.bool_]:
        """Every pixel that matches one prompt, H x W.

        >>> client.segment(demo.SAMPLE, "ring", semantic=True).semantic_mask(0).dtype
        dtype('bool')
        """
        if self.semantic_rles is None:
            raise InvalidInput("there are no semantic masks: ask with semantic=True")
        return rle.decode(self.semantic_rles[prompt_index], self.height, self.width)

    def one_label_each(self) -> "Detections":
        """Where several prompts found the same object, keep only the best-scoring one.

        >>> len(Detections.merge([found, found]).one_label_each()) == len(found)
        True
        """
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
        """What `to_json` writes.

        >>> list(found.to_dict()["detections"][0])
        ['label', 'score', 'box', 'mask']
        """
        size = [self.height, self.width]
        objects: list[dict[str, Any]] = [
            {"label": label, "score": round(score, 5), "box": [round(value, 2) for value in box]}
            for label, score, box in zip(
                self.labels, self.scores.tolist(), self.boxes.tolist(), strict=True
            )
        ]
        for entry, counts in zip(objects, self.rles or (), strict=False):
            entry["mask"] = {"size": size, "counts": counts}
        if self.ids is not None:
            objects = [{"id": n} | x for n, x in zip(self.ids.tolist(), objects, strict=True)]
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
        """The text that `sam3 segment --json` prints.

        >>> json.loads(found.to_json()) == found.to_dict()
        True
        """
        return json.dumps(self.to_dict())

    def to_supervision(self) -> "supervision.Detections":
        """For supervision's annotators and datasets. It holds every mask as H x W pixels.

        >>> len(found.to_supervision()) == len(found)
        True
        """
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
            tracker_id=None if self.ids is None else self.ids.astype(int),
            data={"class_name": np.array(self.labels, str)},
        )

    def _save(self, image: images.ImageLike, folder: Path, masks: bool) -> list[Path]:
        name = image if isinstance(image, str | os.PathLike) else "image"
        objects = zip(self.labels, self._require_rles(), strict=True)
        return cutouts.write_folder(folder, name, self._picture(image), objects, masks)

    def _picture(self, image: images.ImageLike) -> Image.Image:
        pixels = max(self.width * self.height, Limits.max_pixels)  # the model has taken it
        picture = images.load_with_alpha(image, Limits(max_bytes=2**31, max_pixels=pixels))
        if picture.size != (self.width, self.height):
            raise InvalidInput(
                f"the picture is {picture.width} x {picture.height}, but the objects were found "
                f"in one of {self.width} x {self.height}"
            )
        return picture

    def _require_rles(self) -> list[str]:
        if self.rles is None:
            raise InvalidInput("there are no masks: they were turned off with masks=False")
        return self.rles


COLUMNS: dict[str, Column] = {
    item.name: column._replace(tensor=column.tensor or item.name)
    for item in fields(Detections)
    for column in getattr(item.type, "__metadata__", ())
}


def _joined(name: str, parts: list[Any]) -> Any:
    kind = COLUMNS[name].kind
    had = {bool(part) if kind == "exemplars" else part is not None for part in parts}
    if len(had) > 1:
        raise InvalidInput(
            f"only some of the answers have {COLUMNS[name].tensor.replace('_', ' ')}: ask all alike"
        )
    if kind == "name":
        return parts[0] if len(set(parts)) == 1 else ""
    if kind == "json":
        return {key: sum(part.get(key, 0) for part in parts) for key in chain(*parts)}
    if parts[0] is None:
        return None
    return np.concatenate(parts) if COLUMNS[name].is_array else list(chain(*parts))


def unpacked(found: Detections) -> Detections:
    """With plain strings for masks that a server would only have passed on."""
    return replace(found, rles=list(found.rles)) if isinstance(found.rles, rle.Packed) else found


def box_iou(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.float64]:
    """[N, 4] and [M, 4] xyxy boxes give [N, M]."""
    a, b = first[:, None].astype(float), second[None].astype(float)
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    overlap = sides.clip(min=0).prod(-1)
    areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    return overlap / np.maximum(areas - overlap, 1e-12)
