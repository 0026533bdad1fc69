"""The function under cvat-cli itself. Only CVAT's server is a stand-in."""

import io
import json
import zipfile

import numpy as np
import pytest
from PIL import Image
from support.annotation import (
    BRUSH,
    LABELS,
    POLYGON,
    RECTANGLE,
    assert_same_objects,
    boxes_of,
    filled,
    lying_down,
    masks_of,
    web_server,
)
from support.scenes import SCENE

from sam3_triton import Client, InvalidInput, ServerUnavailable
from sam3_triton.host.ports import free_ports

cvat_sdk = pytest.importorskip("cvat_sdk")
cvat_cli = pytest.importorskip("cvat_cli.__main__")
NAMES = {7: "ring", 8: "unrelated", 9: "round"}


@pytest.fixture(scope="module")
def frames():
    Image.new("L", (70_000, 1)).save(too_wide := io.BytesIO(), "PNG")
    return {"a.png": SCENE.read_bytes(), "wide.png": too_wide.getvalue(), "b.jpg": lying_down(2)}


@pytest.fixture
def annotate(server, frames, tmp_path, monkeypatch):
    """Runs the command on a task of these frames, and gives the shapes that it uploads."""
    with zipfile.ZipFile(chunk := io.BytesIO(), "w") as archive:
        for name, data in frames.items():
            archive.writestr(name, data)
    labels = [
        {"id": number, "name": name, "type": "any", "attributes": [], "sublabels": []}
        for number, name in NAMES.items()
    ]
    sizes = {"size": len(frames), "data_chunk_size": 9, "data_original_chunk_type": "imageset"}
    listed = [{"name": name, "width": 1, "height": 1, "related_files": 0} for name in frames]
    routes = {
        "/api/server/about": {
            "name": "",
            "description": "",
            "version": cvat_sdk.version.VERSION,
            "logo_url": "",
            "subtitle": "",
        },
        "/api/tasks/1": {
            "id": 1,
            "jobs": {"completed": 0, "validation": 0},
            "labels": {},
            "organization": None,
            "organization_id": None,
            "updated_date": "2026-01-01T00:00:00Z",
            **sizes,
        },
        "/api/labels": {"count": len(labels), "next": None, "results": labels},
        "/api/tasks/1/data/meta": {
            "frames": listed,
            "deleted_frames": [],
            "image_quality": 70,
            "chunks_updated_date": "2026-01-01T00:00:00Z",
        },
        "/api/tasks/1/data": chunk.getvalue(),
    }
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("CVAT_ACCESS_TOKEN", "token")
    (tmp_path / "classes.yaml").write_text("round: [circle, yellow circle]\n")

    def annotate(*flags):
        with web_server(
            lambda x: (200, routes.get(x.path.partition("?")[0].rstrip("/"), {}))
        ) as cvat:
            command = ["--server-host", cvat.url, "task", "auto-annotate", "1", *flags]
            command += ["--function-module", "sam3_triton.annotation.cvat"]
            command += ["-p", f"url=str:{server.grpc}", "-p", "prompt=str:ring"]
            assert cvat_cli.main([*command, "-p", f"classes=str:{tmp_path / 'classes.yaml'}"]) == 0
        (upload,) = (request for request in cvat.requests if request.command == "PATCH")
        return json.loads(upload.body)["shapes"]

    return annotate


def drawn(shape, height, width):
    from cvat_sdk.masks import decode_mask

    points = np.array(shape["points"])
    if shape["type"] == "mask":
        return decode_mask(shape["points"], image_width=width, image_height=height)
    corners = points[[0, 1, 2, 1, 2, 3, 0, 3]] if shape["type"] == "rectangle" else points
    return filled(corners, height, width)


@pytest.mark.parametrize(
    ("flags", "kind", "shapes", "least"),
    [
        ([], "mask", masks_of, BRUSH),
        (["--conv-mask-to-poly"], "polygon", masks_of, POLYGON),
        (["-p", "shape=str:rectangle", "--conv-mask-to-poly"], "rectangle", boxes_of, RECTANGLE),
    ],
)
def test_a_task_is_annotated_but_for_a_bad_frame(
    annotate, server, frames, caplog, flags, kind, shapes, least
):
    uploaded = annotate(*flags)
    assert {(shape["type"], shape["frame"]) for shape in uploaded} == {(kind, 0), (kind, 2)}
    assert "Skipped the frame 'wide.png'" in caplog.text
    for frame, name in [(0, "a.png"), (2, "b.jpg")]:
        with Client(server.grpc) as client:
            found = client.segment(frames[name], [*LABELS, "yellow circle"], one_label=True)
        wanted = [(x if x == "ring" else "round", mask) for x, mask in shapes(found)]
        own = [shape for shape in uploaded if shape["frame"] == frame]
        given = [(NAMES[x["label_id"]], drawn(x, found.height, found.width)) for x in own]
        assert_same_objects(given, wanted, least)


def test_the_threshold_is_cvats(annotate):
    assert annotate("--conf-threshold=1") == []


def test_mistakes_are_named_before_the_task_is_fetched():
    from sam3_triton.annotation.cvat import create

    with pytest.raises(InvalidInput, match="-p prompt=str:"):
        create()
    with pytest.raises(InvalidInput, match="shape is 'ellipse'"):
        create("ring", shape="ellipse")
    with pytest.raises(ServerUnavailable):
        create("ring", url=f"127.0.0.1:{free_ports(1)[0]}")
