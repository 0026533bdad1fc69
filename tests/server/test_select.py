"""Every way in to `select`, and to an image that the server has kept."""

import asyncio
import io
import json
import runpy
import sys
import zipfile

import numpy as np
import pytest
import tritonclient.grpc as triton
from PIL import Image
from support.scenes import ROOT, SCENE, SCENES
from support.servers import metric

from sam3_triton import AsyncClient, Box, Client, InvalidPrompt, Point, images
from sam3_triton.protocol import compact

CIRCLE = Point(338, 66)
OBJECTS = [[CIRCLE], [Box(29, 34, 119, 119), Point(338, 66, positive=False)]]
TEXTS = ["338,66", "29,34,119,119 neg:338,66"]


@pytest.fixture(scope="module")
def wanted(pipeline):
    return pipeline.select(SCENE, OBJECTS)


@pytest.fixture
def sent(monkeypatch):
    """The bytes of each image that a client sends."""
    sizes, encode = [], compact.encode_request

    def counting(request):
        sizes.append((tensors := encode(request))["image"].size)
        return tensors

    monkeypatch.setattr(compact, "encode_request", counting)
    return sizes


@pytest.mark.parametrize("way", ["grpc", "http", "shared memory"])
def test_a_client_sends_an_image_once_and_notices_a_change(server, wanted, sent, tmp_path, way):
    url, path = server.http if way == "http" else server.grpc, tmp_path / "a.png"
    pixels = np.array(images.load(SCENE))
    path.write_bytes(SCENE.read_bytes())
    with Client(url, shared_memory=way == "shared memory") as client:
        for image in (path, pixels):
            assert len(client.segment(image, "circle")) == 3
            assert client.select(image, OBJECTS).rles == wanted.rles
        path.write_bytes((SCENES / "scene2.png").read_bytes())
        pixels[:] = pixels[::-1].copy()
        assert all(client.select(image, OBJECTS).rles != wanted.rles for image in (path, pixels))
        with pytest.raises(InvalidPrompt, match="object 2 has the click 9,480, outside") as caught:
            client.select(pixels, [[CIRCLE], [Point(9, 480)]])
    assert [bool(size) for size in sent] == [True, False, True, False, True, True, False]
    assert caught.value.number == 2


def test_a_client_sends_it_again_to_another_replica(server, split_server, wanted, sent):
    async def click(other):
        async with AsyncClient(server.grpc) as client:
            client._ids = other._ids
            return [await client.select(SCENE, OBJECTS) for _ in range(2)]

    before = metric(server, "sam3_requests", outcome="unknown_image")
    with Client(split_server.grpc) as client:
        answers = [client.select(SCENE, OBJECTS), *asyncio.run(click(client))]
        answers.append(client.select(SCENE, OBJECTS))
    assert all(answer.rles == wanted.rles for answer in answers)
    assert [bool(size) for size in sent] == [True, False, True, False, False, True]
    assert metric(server, "sam3_requests", outcome="unknown_image") == before + 1


def test_plain_tensors(server, wanted):
    def ask(**arrays):
        inputs = []
        for name, array in arrays.items():
            kind = triton.np_to_triton_dtype(array.dtype)
            inputs.append(triton.InferInput(name, (1, *array.shape), kind))
            inputs[-1].set_data_from_numpy(array[None])
        with triton.InferenceServerClient(server.grpc) as client:
            return client.infer("pipeline", inputs, client_timeout=60)

    task, image = np.array([b"select"], object), np.fromfile(SCENE, np.uint8)
    hints = {
        "object_points": np.float32([[338, 66], [338, 66]]),
        "object_point_labels": np.int32([0, 1]),
        "object_point_indexes": np.int32([1, 0]),
        "object_boxes": np.float32([[29, 34, 119, 119]]),
        "object_box_indexes": np.int32([1]),
    }
    name = ask(image=image, task=task, **hints).as_numpy("image_id")[0]
    again = ask(image_id=name, task=task, **hints)
    assert [counts.decode() for counts in again.as_numpy("masks")[0]] == wanted.rles
    rings = ask(image=image[:0], image_id=name, prompts=np.array([b"ring"], object))
    assert rings.as_numpy("scores").shape == (1, 3)
    for wrong, cause in [
        ({"task": np.array([b"detect"], object)}, "detect takes no object_"),
        ({"image_id": np.array([b"0" * 32], object)}, r"\[unknown_image]"),
        ({"object_box_indexes": np.int32([2])}, "object 2 has only negative clicks"),
        ({"object_box_indexes": np.int32([2**31 - 1])}, "the limit is 256"),
        ({"object_point_indexes": np.int32([-1])}, "count from 0"),
        ({"object_point_labels": np.int32([2])}, "use 1 .positive."),
    ]:
        with pytest.raises(triton.InferenceServerException, match=cause):
            ask(**{"image_id": name, "task": task} | hints | wrong)


def post(http, route="select", image=SCENE, **fields):
    files = {"image": image.read_bytes()} if image else {"timeout": (None, "60")}
    return http.post(f"/v1/{route}", files=files, data=fields)


def test_http_takes_an_id_in_place_of_the_image(http, wanted):
    first = post(http, object=TEXTS)
    name = first.headers["X-Image-Id"]
    assert first.json() == wanted.to_dict() | {"image_id": name}
    again = post(http, image=None, image_id=name, object=TEXTS)
    assert again.json() == first.json() and "vision" not in again.headers["Server-Timing"]
    assert (
        post(http, "segment", None, image_id=name, prompt="ring").headers["X-Object-Count"] == "3"
    )
    assert len(post(http, object=TEXTS, alternatives="true").json()["detections"]) == 6

    for route, fields, code, cause in [
        ("select", {"image_id": "0" * 32}, "unknown_image", "send the image again"),
        ("select", {"format": "cutouts"}, "invalid_input", "needs the image itself"),
        ("select", {"use_cache": "false"}, "invalid_input", "needs use_cache"),
        ("select", {"image": SCENE}, "invalid_input", "not both"),
        ("select", {"object": ["", "9,9"]}, "invalid_prompt", "object 1 has no hint"),
        ("select", {"object": "nan,9"}, "invalid_prompt", "not finite"),
        ("select", {"conf": "0.5"}, "unsupported", "no field 'conf'"),
        ("segment", {"tile": "400"}, "invalid_input", "needs the image itself"),
    ]:
        usual = {"object": TEXTS} if route == "select" else {"prompt": "ring"}
        reply = post(http, route, **{"image": None, "image_id": name} | usual | fields)
        assert (reply.status_code, reply.json()["code"]) == (400, code)
        assert cause in reply.json()["error"]


@pytest.mark.parametrize("route", ["select", "segment"])
def test_http_gives_cutouts_and_masks(http, pipeline, wanted, route):
    fields = {"object": TEXTS} if route == "select" else {"prompt": "ring"}
    found = wanted if route == "select" else pipeline.segment(SCENE, "ring")
    for kind in ("cutouts", "masks"):
        with zipfile.ZipFile(io.BytesIO(post(http, route, format=kind, **fields).content)) as files:
            pictures = [Image.open(io.BytesIO(files.read(name))) for name in files.namelist()]
        assert len(pictures) == len(found)
        for row, picture in enumerate(pictures):
            right = found.cutout(SCENE, row) if kind == "cutouts" else found.mask(row) * 255
            assert np.array_equal(picture, right)


def test_the_stages_one_by_one(split_server, wanted, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT)
    objects = [f"--object={text}" for text in TEXTS]
    monkeypatch.setattr(
        sys, "argv", ["", str(SCENE), *objects, "--url", split_server.grpc, "--json"]
    )
    runpy.run_path(str(ROOT / "call_triton_models.py"))["main"]()
    found = json.loads(capsys.readouterr().out)["detections"]
    assert [entry["mask"]["counts"] for entry in found] == wanted.rles
