"""What a project's labelling configuration asks for: its images, labels and kinds of region."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any
from xml.etree import ElementTree

from sam3_triton.errors import InvalidInput
from sam3_triton.prompts import parse_phrases

SHAPES = ("brush", "polygon", "rectangle")
_VARIABLE = re.compile(r"\$([\w[\].]+)")


@dataclass(frozen=True)
class Label:
    text: str
    stored: str  # what regions hold: its alias, if it has one
    phrases: tuple[str, ...]
    conf: float | None
    skipped: bool  # by pre-labelling

    @classmethod
    def of(cls, attributes: Mapping[str, str], conf: float | None) -> "Label":
        text = attributes["value"]
        own = _threshold(attributes, f"the label {text!r}")
        phrases = tuple(parse_phrases(attributes.get("predicted_values", "")))
        skipped = attributes.get("model_skip") == "true"
        return cls(
            text, attributes.get("alias") or text, phrases, conf if own is None else own, skipped
        )


@dataclass(frozen=True)
class Output:
    """A tag that takes regions of one shape, and the labels that they can have."""

    name: str
    image: str
    shape: str
    labels_name: str  # of the tag that lists them: this one, or a <Labels> beside it
    labels: tuple[Label, ...]
    more_labels: str  # a variable, by which each task can list its own
    conf: float | None
    smart: bool  # marked as a tool for hints


@dataclass(frozen=True)
class ProjectConfig:
    images: dict[str, str]  # the value of each <Image>, by name
    lists: frozenset[str]  # those of them that show several pictures
    outputs: tuple[Output, ...]  # the preferred first

    @classmethod
    def parse(cls, text: object) -> "ProjectConfig":
        tags = [(_kind(tag), _attributes(tag), tag) for tag in _root(text).iter()]
        shown = [given for kind, given, _ in tags if kind == "image" and "name" in given]
        images = {
            given["name"]: given.get("valuelist") or given.get("value", "") for given in shown
        }
        outputs = sorted(_outputs(tags, images), key=lambda output: output.smart)
        if not outputs:
            raise InvalidInput(
                "the labelling configuration has no usable labels: it needs "
                + ("" if images else "an Image tag, and ")
                + "BrushLabels, PolygonLabels or RectangleLabels with a Label in it, "
                "whose toName is the image's name"
            )
        lists = frozenset(given["name"] for given in shown if given.get("valuelist"))
        return cls(images, lists, tuple(outputs))

    def addresses(self, image: str, data: object) -> dict[int | None, str]:
        """Where a task's pictures for this tag are, by their `item_index`."""
        value = _filled(self.images[image], data)
        found = value if isinstance(value, list) else [value]
        if not found or not all(isinstance(each, str) and each.strip() for each in found):
            raise InvalidInput(f"its data has no image's address under {self.images[image]}")
        return dict(enumerate(found)) if image in self.lists else {None: found[0]}

    def choices(self, image: str, data: object) -> Iterator[tuple[Output, Label]]:
        """Each label that a task's regions can have, with each tag that takes it."""
        for output in self.outputs:
            if output.image == image:
                yield from ((output, label) for label in _all_labels(output, data))


def _root(text: object) -> ElementTree.Element:
    if not isinstance(text, str):
        raise InvalidInput("the request has no labelling configuration")
    if "<!DOCTYPE" in text:  # its entities could stand for gigabytes
        raise InvalidInput("the labelling configuration has a DOCTYPE; remove it")
    try:
        return ElementTree.fromstring(text.lstrip("\ufeff").strip())
    except (ElementTree.ParseError, ValueError) as error:
        raise InvalidInput(f"the labelling configuration is not XML: {error}") from None


def _kind(tag: ElementTree.Element) -> str:
    return tag.tag.lower()  # the editor ignores case


def _attributes(tag: ElementTree.Element) -> dict[str, str]:
    return {name.lower(): value for name, value in tag.attrib.items()}


def _outputs(
    tags: list[tuple[str, dict[str, str], ElementTree.Element]], images: Mapping[str, str]
) -> Iterator[Output]:
    controls = [
        (kind, given, tag)
        for kind, given, tag in tags
        if "name" in given and given.get("toname") in images and given.get("model_skip") != "true"
    ]
    for kind, given, tag in controls:
        if (shape := kind.removesuffix("labels")) not in SHAPES:
            continue
        name, image = given["name"], given["toname"]
        beside = [x for other, near, x in controls if other == "labels" and near["toname"] == image]
        smart = "true" in (given.get("smart"), given.get("smartonly"))
        output = Output(
            name, image, shape, name, (), "", _threshold(given, f"the tag {name!r}"), smart
        )
        for listing in beside if kind == shape else [tag]:
            if (listed := _with_labels(output, listing)).labels or listed.more_labels:
                yield listed


def _with_labels(output: Output, listing: ElementTree.Element) -> Output:
    given = _attributes(listing)
    own = _threshold(given, f"the tag {given['name']!r}")
    conf = output.conf if own is None else own
    listed = (_attributes(tag) for tag in listing.iter() if _kind(tag) == "label")
    labels = tuple(Label.of(x, conf) for x in listed if x.get("value", "").strip())
    variable = given.get("value", "")
    return replace(
        output, labels_name=given["name"], labels=labels, more_labels=variable, conf=conf
    )


def _all_labels(output: Output, data: object) -> Iterator[Label]:
    listed = _filled(output.more_labels, data)
    for item in listed if isinstance(listed, list) else ():
        if isinstance(item, dict) and str(item.get("value") or "").strip():
            yield Label.of({key.lower(): str(value) for key, value in item.items()}, output.conf)
    yield from output.labels


def _threshold(attributes: Mapping[str, str], owner: str) -> float | None:
    if (text := attributes.get("model_score_threshold")) is None:
        return None
    if not re.fullmatch(r"0?\.\d+|0|1(\.0*)?", text.strip()):
        raise InvalidInput(
            f"{owner} has model_score_threshold={text[:40]!r}; it must be a number from 0 to 1"
        )
    return float(text)


def _filled(value: str, data: object) -> Any:
    """`$a.b[0]` is that part of a task's data. Within other text, it is written out."""
    if whole := _VARIABLE.fullmatch(value):
        return _look_up(whole[1], data)
    return _VARIABLE.sub(lambda match: str(_look_up(match[1], data) or ""), value)


def _look_up(path: str, data: Any) -> Any:
    if isinstance(data, dict) and path in data:
        return data[path]
    for key in re.findall(r"\w+", path):
        if isinstance(data, list):
            data = {str(index): item for index, item in enumerate(data)}
        data = data.get(key) if isinstance(data, dict) else None
    return data
