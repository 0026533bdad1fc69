"""Reading what `sam3 label` writes."""

import contextlib
import io
import json
import zipfile

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sam3_triton.masks import rle
from support.scenes import SCENES

SHAPES = ["circle", "square", "triangle", "ring"]
TRUTH = SCENES / "truth.json"


def read(path):
    return json.loads(path.read_text())


def perfect():
    """The truth as predictions."""
    truth = read(TRUTH)
    return truth | {"annotations": [a | {"score": 0.9} for a in truth["annotations"]]}


def contents(folder):
    """Every file's bytes, apart from the run's own state."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in files
        if ".sam3-label" not in path.parts
    }


def same_pixels(first, second):
    with Image.open(first) as one, Image.open(second) as other:
        return one.convert("RGB").tobytes() == other.convert("RGB").tobytes()


def yolo_splits(out):
    """Each image's split by its stem, once it is sure that each is in one, beside its labels."""
    images, labels = (
        sorted((path.stem, path.parent.name) for path in out.glob(f"{kind}/*/*"))
        for kind in ("images", "labels")
    )
    assert images == labels and len(dict(images)) == len(images)
    return dict(images)


def coco_ids(out):
    return {image["file_name"]: image["id"] for image in read(out / "annotations.json")["images"]}


def mask_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def coco_ap(annotations, kind, category=None):
    """AP and AP50 against the scenes' truth, by pycocotools' usual recipe."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(TRUTH))
        truth.dataset.setdefault("info", {})
        judge = COCOeval(truth, truth.loadRes(json.loads(json.dumps(annotations))), kind)
        judge.params.catIds = [category] if category else judge.params.catIds
        judge.evaluate()
        judge.accumulate()
        judge.summarize()
    return judge.stats[:2].tolist()


def objects(out, file="annotations.json"):
    """Each image's annotations by its name, with the class's name for `label`."""
    coco = read(out / file)
    names = {category["id"]: category["name"] for category in coco["categories"]}
    return {
        image["file_name"]: [
            a | {"label": names[a["category_id"]]}
            for a in coco["annotations"]
            if a["image_id"] == image["id"]
        ]
        for image in coco["images"]
    }


def labels(out, name):
    return sorted(annotation["label"] for annotation in objects(out)[name])


def mask_of(annotation):
    return rle.decode(annotation["segmentation"]["counts"], *annotation["segmentation"]["size"])


def yolo_file(out, stem):
    (path,) = out.glob(f"labels/*/{stem}.txt")
    return path


@contextlib.contextmanager
def editing(path, target=None):
    """A JSON file's value, or a text file's lines. Saved over it, or else as `target`."""
    is_json = path.suffix == ".json"
    yield (value := read(path) if is_json else path.read_text().splitlines())
    text = json.dumps(value) if is_json else "".join(f"{line}\n" for line in value)
    (target or path).write_text(text)


class Task:
    """The output's boxes in a tool that exports COCO, and keeps nothing else of ours."""

    def __init__(self, out):
        self.folder, self.categories = out.parent, read(out / "annotations.json")["categories"]
        self.images = {
            name: [{"category_id": a["category_id"], "bbox": a["bbox"]} for a in own]
            for name, own in objects(out).items()
        }

    def __getitem__(self, stem):
        return self.images[f"{stem}.png"]

    def draw(self, stem, box):
        self[stem].append({"category_id": 1, "bbox": list(box)})

    def export(self, name, day=None):
        """With a `day` of May, in a zip of that date."""
        coco = {
            "categories": self.categories,
            "images": [{"id": x, "file_name": x} for x in self.images],
            "annotations": [a | {"image_id": x} for x, own in self.images.items() for a in own],
        }
        if day:
            with zipfile.ZipFile(self.folder / name, "w") as archive:
                member = zipfile.ZipInfo("instances_default.json", (2025, 5, day, 9, 0, 0))
                archive.writestr(member, json.dumps(coco))
        else:
            (self.folder / name).write_text(json.dumps(coco))
        return self.folder / name

    def differs_from(self, out):
        def boxes(own):
            return sorted((a["category_id"], np.round(a["bbox"]).tolist()) for a in own)

        return [x for x, own in objects(out).items() if boxes(own) != boxes(self.images[x])]
