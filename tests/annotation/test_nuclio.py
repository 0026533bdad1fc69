"""The handlers, between Nuclio's own SDK and the real server.

Requests and replies are those of CVAT's `lambda_manager/views.py` and `lambda-manager.ts`.
"""

import base64
import json
import logging
import runpy
import shutil

import numpy as np
import pytest
import yaml
from support.annotation import LABELS, assert_same_objects, filled, lying_down, masks_of, web_server
from support.scenes import ROOT, SCENE

from sam3_triton import Box, Client, Point
from sam3_triton.host.ports import free_ports

nuclio = pytest.importorskip("nuclio_sdk")
cvat_masks = pytest.importorskip("cvat_sdk.masks")
FOLDER, PICTURE = ROOT / "deploy" / "nuclio", SCENE.read_bytes()


@pytest.fixture
def call(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SAM3_URL", server.http)

    def call(kind, image=PICTURE, labels=None, status=200, **request):
        folder = shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
        function = yaml.safe_load((folder / f"{kind}.yaml").read_text())
        assert function["metadata"]["annotations"]["type"] == kind
        if labels is not None:
            function["metadata"]["annotations"]["spec"] = json.dumps(labels)
            (folder / f"{kind}.yaml").write_text(yaml.safe_dump(function))
        module, handler = function["spec"]["handler"].split(":")
        names = runpy.run_path(str(folder / f"{module}.py"))
        context = nuclio.Context(nuclio.Logger(logging.INFO))
        names["init_context"](context)
        event = nuclio.Event(body={"image": base64.b64encode(image).decode(), **request})
        reply = names[handler](context, event)
        assert (reply.status_code, reply.content_type) == (status, "application/json"), reply.body
        return json.loads(reply.body)

    return call


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc) as connected:
        yield connected


def from_pixels(numbers, height, width):
    *pixels, left, top, right, bottom = numbers
    mask = np.zeros((height, width), bool)
    mask[top : bottom + 1, left : right + 1] = np.reshape(pixels, (bottom - top + 1, -1))
    return mask


def test_the_detector_gives_masks_with_outlines_on_a_rotated_photograph(call, client):
    shapes = call("detector", image := lying_down(2))
    found = masks_of(client.segment(image, LABELS))
    wanted = [(label.replace("ring", "washer"), mask) for label, mask in found]
    assert {shape["type"] for shape in shapes} == {"mask"}
    assert_same_objects([(x["label"], from_pixels(x["mask"], 640, 480)) for x in shapes], wanted)
    assert_same_objects([(x["label"], filled(x["points"], 640, 480)) for x in shapes], wanted, 0.97)
    assert call("detector", threshold=1) == []


def test_the_detector_gives_each_label_its_type(call, client):
    labels = [{"name": "circle", "type": "rectangle"}, {"name": "ring,", "type": "polygon"}]
    shapes, found = call("detector", labels=labels), client.segment(SCENE, ["circle", "ring,"])
    assert [shape["label"] for shape in shapes] == found.labels
    kinds = {(shape["label"], shape["type"], "mask" in shape) for shape in shapes}
    assert kinds == {("circle", "rectangle", False), ("ring,", "polygon", False)}
    boxes = [shape["points"] for shape in shapes if shape["label"] == "circle"]
    np.testing.assert_allclose(boxes, found["circle"].boxes, atol=0.01)


def test_pieces_are_joined_without_adding_area():
    squares = [[x, y, x + 9, y, x + 9, y + 9, x, y + 9] for x, y in [(1, 1), (20, 30), (40, 5)]]
    joined = runpy.run_path(str(FOLDER / "main.py"))["one_polygon"](squares)
    assert (filled(joined, 50, 60) == np.any([filled(x, 50, 60) for x in squares], 0)).all()


@pytest.mark.parametrize(
    ("hints", "objects"),
    [
        (
            {"pos_points": [[88, 93]], "neg_points": [[40, 50]]},
            [Point(88, 93), Point(40, 50, False)],
        ),
        ({"obj_bbox": [[147, 152], [29, 34]]}, [Box(29, 34, 118, 118)]),
        (
            {"obj_bbox": [[29, 34], [147, 152], [281, 9], [397, 125]], "pos_points": [[339.5, 67]]},
            [[Box(29, 34, 118, 118)], [Box(281, 9, 116, 116), Point(339.5, 67)]],
        ),
    ],
)
def test_the_interactor_gives_what_select_does(call, client, monkeypatch, hints, objects):
    request = {"pos_points": [], "neg_points": [], "obj_bbox": None} | hints
    wanted = [mask for _, mask in masks_of(client.select(SCENE, objects))]
    shapes = call("interactor", **request)["shapes"]
    assert [shape["type"] for shape in shapes] == ["mask"] * len(wanted)
    masks = [cvat_masks.decode_mask(x["points"], image_width=640, image_height=480) for x in shapes]
    assert np.array_equal(masks, wanted)
    monkeypatch.setenv("SAM3_WHOLE_MASK", "true")
    assert np.array_equal(call("interactor", **request)["mask"], np.any(wanted, 0))


def test_nothing_to_select_yet_is_no_error(call):
    assert call("interactor", pos_points=[], neg_points=[[5, 5]], obj_bbox=[]) == {"shapes": []}


def test_failures_are_named(call, monkeypatch):
    assert "not a picture" in call("detector", b"text", status=400)["error"]
    assert "not CVAT's" in call("interactor", obj_bbox=[1], status=400)["error"]
    assert "1 or more labels" in call("detector", labels=[], status=500)["error"]
    assert "'a' needs the type" in call("detector", labels=[{"name": "a"}], status=500)["error"]
    monkeypatch.setenv("SAM3_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
    assert "SAM3_URL" in call("detector", status=503)["error"]
    with web_server(lambda request: (401, {"error": "the API key is wrong"})) as guarded:
        monkeypatch.setenv("SAM3_URL", guarded.url)
        monkeypatch.setenv("SAM3_API_KEY", "key\n")
        assert "the API key is wrong" in call("detector", status=401)["error"]
    assert guarded.requests[0].headers["Authorization"] == "Bearer key"


@pytest.mark.parametrize("kind", ["detector", "interactor"])
def test_no_port_is_published_and_annotations_are_text(kind):
    function = yaml.safe_load((FOLDER / f"{kind}.yaml").read_text())
    assert all(isinstance(value, str) for value in function["metadata"]["annotations"].values())
    assert function["spec"]["triggers"]["http"]["attributes"]["disablePortPublishing"] is True
