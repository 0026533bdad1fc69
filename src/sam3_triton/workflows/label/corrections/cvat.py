"""The images in an export of the format "CVAT for images"."""

from collections import defaultdict
from functools import partial
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from sam3_triton.errors import InvalidInput
from sam3_triton.masks import rle
from sam3_triton.masks.spans import Spans
from sam3_triton.workflows.label.corrections import sheets
from sam3_triton.workflows.label.corrections.sheets import Drawn, Sheet
from sam3_triton.workflows.shapes import Size, coco_size, naming

_SHAPES = ("box", "polygon", "mask", "ellipse")  # lines, points and tags have no area
_OTHER_TYPES = ("tag", "points", "polyline", "skeleton", "cuboid")  # of labels, for no such shape


class _WithoutEntities(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> None:
        raise ElementTree.ParseError("it has a DOCTYPE, which CVAT never writes")


def read(data: bytes, source: str, line: str) -> list[Sheet]:
    try:
        root = ElementTree.fromstring(data, ElementTree.XMLParser(target=_WithoutEntities()))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InvalidInput(f"{source} is not XML: {error}") from None
    if root.tag != "annotations" or root.find("track") is not None:
        raise InvalidInput(f'{source} is not in the format "CVAT for images"; export it as that')
    listed = root.findall("meta/*/labels/label")
    labels = [x.findtext("name", "") for x in listed if x.findtext("type") not in _OTHER_TYPES]
    if not listed:
        shapes = (shape for tag in _SHAPES for shape in root.iterfind(f"image/{tag}[@label]"))
        labels = sorted({shape.attrib["label"] for shape in shapes})
    if (number := root.find("meta/*/id")) is not None:
        line = f"cvat {number.text} {root.findtext('meta/*/created')}"
    saved = sheets.seconds(root.findtext("meta/dumped") or root.findtext("meta/*/updated"))
    with naming(f"{source}: an image"):
        return [
            Sheet(
                image.attrib["name"],
                partial(_objects, image),
                line,
                labels,
                only_used=not listed,
                upload=f"{source} {image.get('task_id')}",  # a project's export has many tasks
                fills_holes=True,
                saved=saved,
            )
            for image in root.iterfind("image")
        ]


def _objects(image: Element, size: Size) -> list[Drawn]:
    sheets.check_size(coco_size(image.get("width"), image.get("height")), size)
    groups = defaultdict(list)
    for number, shape in enumerate(image, 1):
        if shape.tag in _SHAPES:
            with naming(f"shape {number}"):
                drawn = _shape(shape, size)
                groups[drawn.label, int(shape.get("group_id") or 0) or -number].append(drawn)
    return [one for group in groups.values() for one in _joined(group, size)]


def _joined(group: list[Drawn], size: Size) -> list[Drawn]:
    """CVAT takes an object apart into its box and its pieces, and keeps them as a group."""
    masks = [Spans.from_rle(part.mask, size[1]) for part in group if part.mask]
    boxes = [part.box for part in group if part.box]
    if len(group) == 1 or not masks or len(boxes) > 1:
        return group
    mask, traced = Spans.union(masks).to_rle(*size[::-1]), any(part.traced for part in group)
    return [Drawn(group[0].label, boxes[0] if boxes else None, mask, traced)]


def _shape(shape: Element, size: Size) -> Drawn:
    def numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    label, degrees = shape.attrib["label"], float(shape.get("rotation") or 0)
    if shape.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        box = sheets.corners(left, top, right - left, bottom - top)
        return sheets.rectangle(label, box, degrees, ((left + right) / 2, (top + bottom) / 2), size)
    if shape.tag == "ellipse":
        return sheets.ellipse(label, numbers("cx", "cy"), numbers("rx", "ry"), degrees, size)
    if shape.tag == "polygon":
        points = shape.attrib["points"].replace(";", ",").split(",")
        return sheets.polygons(label, [list(map(float, points))], size)
    left, top, width, height = map(int, numbers("left", "top", "width", "height"))
    runs = np.array(shape.attrib["rle"].split(","), np.int64)  # row by row, within its box
    fits = min(width, height) >= 0 and width <= 2 * size[0] and height <= 2 * size[1]
    if not fits or runs.min() < 0 or runs.max() > width * height or runs.sum() != width * height:
        raise ValueError(f"its mask does not fit its {width} x {height} box, or the image")
    crop = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    mask = Spans.from_rle(rle.encode(crop), height).moved(left, top).clipped((0, 0, *size))
    return Drawn(label, None, mask.to_rle(*size[::-1]))
