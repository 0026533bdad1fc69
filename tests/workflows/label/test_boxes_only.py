"""A fine-tune without a mask head."""

import base64
from contextlib import closing

import pytest
from pycocotools.coco import COCO
from support.annotation import RECTANGLE, assert_same_objects, config, painted
from support.checkpoints import as_trainer, beside_demo, demo_as_metas, image_model, opened
from support.labels import editing, labels, objects, read, yolo_file
from support.scenes import SCENE

from sam3_triton.annotation.label_studio.backend import MlBackend
from sam3_triton.annotation.label_studio.files import Files
from sam3_triton.errors import Unsupported
from sam3_triton.workflows.label import label_folder


@pytest.fixture(scope="module")
def boxes_only(tmp_path_factory):
    state = image_model(demo_as_metas(), ("sam2_convs", "segmentation_head"))
    return opened(beside_demo(tmp_path_factory.mktemp("boxes"), as_trainer(state)))


@pytest.fixture
def box(boxes_only, faded, out):
    def run(classes=("ring", "circle"), **options):
        return label_folder(boxes_only, faded, classes, out, **{"review": 0} | options)

    return run


def test_its_boxes_go_round_the_loop(box, label, out, tmp_path):
    label(output=tmp_path / "masked")
    assert not box(overlays=True, review=2).boxes_without_masks
    first = objects(out)
    for name, wanted in objects(tmp_path / "masked").items():
        for ours, theirs in zip(first[name], wanted, strict=True):
            assert ours["bbox"] == pytest.approx(theirs["bbox"], abs=0.02)
            assert ours["segmentation"] == []
            assert ours["area"] == pytest.approx(ours["bbox"][2] * ours["bbox"][3], abs=3)
    assert len(COCO(str(out / "annotations.json")).anns) == 15
    assert box(conf=0.2).resumed == 4 and objects(out)["a.png"][:2] == first["a.png"]
    box(format="label-studio-boxes")
    assert len(read(out / "tasks.json")[2]["predictions"][0]["result"]) == 6
    box(format="yolo")
    with editing(yolo_file(out, "c")) as lines:
        del lines[0]
    assert box().corrected == 1 and objects(out)["c.png"] == first["c.png"][1:]
    assert not label().boxes_without_masks, "a model with masks outlines the corrected image"
    assert all(a["segmentation"]["counts"] for a in objects(out)["c.png"])


def test_it_pre_labels_rectangles_in_label_studio(boxes_only, pipeline):
    image = f"data:image/png;base64,{base64.b64encode(SCENE.read_bytes()).decode()}"

    def predicted(model, tag):
        interface = config(tag, labels=["circle", "yellow circle", "ring"])
        request = {"tasks": [{"id": 1, "data": {"image": image}}], "label_config": interface}
        with closing(Files("", "")) as files:
            return MlBackend(model, files, one_label=True).predict(request)["results"][0]

    ours, wanted = (predicted(x, "RectangleLabels")["result"] for x in (boxes_only, pipeline))
    assert_same_objects(painted(ours), painted(wanted), RECTANGLE)
    assert "no mask head" in predicted(boxes_only, "BrushLabels")["error"]


def test_its_filters_go_by_boxes(box, faded, out):
    for name in "abd":
        (faded / f"{name}.png").unlink()
    assert box(["circle", "yellow circle"]).objects["yellow circle"]
    box({"round": ["circle", "yellow circle"]})
    assert labels(out, "c.png") == ["round"] * 3
    least = max(a["area"] for a in objects(out)["c.png"])
    assert sum(box(["circle"], min_area=least).objects.values()) == 1


@pytest.mark.parametrize(
    "options",
    [*({"format": x} for x in ("coco-polygons", "yolo-seg", "label-studio", "png")), {"tile": 200}],
    ids=str,
)
def test_what_needs_masks_is_refused_before_anything_is_written(box, out, options):
    with pytest.raises(Unsupported, match=rf"no mask head.* --{next(iter(options))}"):
        box(**options)
    assert not out.exists()
