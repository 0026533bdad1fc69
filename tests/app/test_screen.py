"""What the page is sent, and the calls that it offers, against a real server."""

import io
import json
import os
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.path import Path as Polygon
from PIL import Image
from support.scenes import SCENE

from sam3_triton import Box, Point, Prompt
from sam3_triton.limits import Limits
from sam3_triton.masks import rle
from sam3_triton.prompts import format_phrases

pytest.importorskip("gradio")

from sam3_triton.app import examples, snippets
from sam3_triton.app.answers import Candidates
from sam3_triton.app.backend import Service
from sam3_triton.app.downloads import DOWNLOADS
from sam3_triton.app.edits import Edit, Outline
from sam3_triton.app.pictures import Picture
from sam3_triton.app.screen import Controls, render, svg_path


def add(backend, name="scene1.png", data=None):
    picture = Picture.decode(name, data or SCENE.read_bytes(), Limits())
    backend.pictures.add(picture)
    return picture


@pytest.mark.parametrize("group_similar", [False, True])
@pytest.mark.parametrize(
    "prompt",
    [
        Prompt("blue ring"),
        Prompt(boxes=[Box(30, 30, 370, 250)]),
        Prompt(boxes=[Box(281, 9, 116, 116), Box(64, 214, 93, 93), Box(29, 34, 118, 119, False)]),
        Prompt(boxes=[Box(500, 380, 90, 80)]),
    ],
)
def test_filtering_equals_asking_at_that_confidence(backend, prompt, group_similar):
    answer = Candidates.ask(backend.client, SCENE.read_bytes(), (prompt,), group_similar)
    for conf in (0.05, 0.5, *answer.candidates.scores[:2].tolist()):
        wanted = backend.client.segment(SCENE, prompt, conf=conf, group_similar=group_similar)
        np.testing.assert_array_equal(answer.at(conf, group_similar).boxes, wanted.boxes)


def test_each_box_shows_its_object_whichever_way_the_switch_was_before(backend):
    picture, boxes = add(backend), (Box(286, 168, 107, 107), Box(29, 34, 119, 119))
    render(backend, Controls(picture.token, boxes=boxes, group_similar=True))
    screen = render(backend, Controls(picture.token, boxes=boxes))
    corners = sorted(entry["box"][:2] for entry in screen.content["objects"])
    np.testing.assert_allclose(corners, [[29, 34], [286, 168]], atol=8)
    assert "'boxes=pos:286,168,107,107 pos:29,34,119,119'" in screen.curl


def test_the_cap_warning_follows_the_slider(backend):
    every_query = backend.client.segment(SCENE, "circle", conf=0)
    answer = Candidates((Prompt("circle"),), [[Prompt("circle")]], every_query)
    assert "cap" in answer.at(0, False).warnings[0]
    assert answer.at(0.5, False).warnings == []


@pytest.mark.parametrize(
    ("name", "phrases", "boxes"),
    [
        ("scene1.png", ["circle", "ring"], ()),
        ("-", [], (Box(281, 9, 116, 116), Box(29, 34, 118, 119, positive=False))),
        (
            'it\'s "a";type=b,c\\ $(touch hit) é.png',
            ["@x", "<x", "$(touch hit)", "`touch hit`", "a, 'b\" \\", "=1+1", "円 🙂", "circle"],
            (Box(281, 9, 116, 116),),
        ),
    ],
)
def test_the_calls_give_what_is_on_screen(backend, tmp_path, monkeypatch, name, phrases, boxes):
    if shutil.which("curl") is None:
        pytest.skip("curl is not installed")
    monkeypatch.chdir(tmp_path)
    shutil.copy(SCENE, name)
    picture = add(backend, name)
    controls = Controls(picture.token, format_phrases(phrases), boxes, 0.3, True, "semantic")
    screen = render(backend, controls)
    shown = picture.shown.found.to_dict()
    assert shown["detections"]
    assert len(screen.content["regions"]) == len(phrases or ["object"])

    exec(screen.python, names := {})
    assert names["found"].to_dict() == shown
    environment = os.environ | {"no_proxy": "127.0.0.1"}
    curl = subprocess.run(screen.curl, shell=True, capture_output=True, env=environment, check=True)
    assert json.loads(curl.stdout) == shown | {"image_id": names["found"].image_id}
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_calls_hold_no_secret(backend, monkeypatch):
    monkeypatch.setenv("SAM3_API_KEY", "hunter2")
    proxied = replace(backend, http_url="https://me:hunter2@models.example/")
    screen = render(proxied, Controls(add(backend).token, "ring"))
    assert "curl https://models.example/v1/segment" in screen.curl
    assert "Bearer $SAM3_API_KEY" in screen.curl
    assert "hunter2" not in screen.curl + screen.python


@pytest.mark.parametrize(
    ("url", "wanted"),
    [
        ("localhost:8001", "http://localhost:8000"),
        ("grpc://[::1]:8001", "http://[::1]:8000"),
        ("grpcs://localhost:9001", "https://localhost:HTTP_PORT"),
        ("http://localhost:9000/", "http://localhost:9000"),
    ],
)
def test_curls_address(url, wanted):
    assert Service(SimpleNamespace(url=url)).curl_url == wanted


def test_unprintable_text_is_escaped_in_python():
    call = snippets.Snippet("a.png", (Prompt("a\u202eb\x1b"),), 0.5, False)
    assert r"['a\u202eb\x1b']" in snippets.python(call, "localhost:8001")


@pytest.mark.parametrize("size", [(1, 1), (10_000, 10)])
def test_extreme_sizes(backend, tmp_path, size):
    Image.new("RGB", size, "red").save(tmp_path / "odd.png")
    picture = add(backend, "odd.png", (tmp_path / "odd.png").read_bytes())
    content = render(backend, Controls(picture.token, "square", view="semantic")).content
    assert content["prompts"][0]["label"] == "square"
    assert (picture.shown.found.width, picture.shown.found.height) == size


def test_too_many_boxes_get_the_limit(backend):
    boxes = tuple(Box(10 + index, 10, 50, 50) for index in range(33))
    (message,) = render(backend, Controls(add(backend).token, boxes=boxes)).content["messages"]
    assert "33 boxes" in message["text"] and "32" in message["text"]


def filled(path, height, width):
    centres = np.mgrid[:width, :height].T.reshape(-1, 2) + 0.5
    inside = np.zeros(len(centres), bool)
    for ring in path.split("Z")[:-1]:
        inside ^= Polygon(np.array(ring[1:].split(), float).reshape(-1, 2)).contains_points(centres)
    return inside.reshape(height, width)


@pytest.mark.parametrize("density", [0, 0.1, 0.5, 0.9, 1])
def test_an_outline_covers_exactly_its_mask(density):
    mask = np.random.default_rng(0).random((23, 31)) < density
    np.testing.assert_array_equal(filled(svg_path(rle.encode(mask), 23, 31), 23, 31), mask)


def test_a_large_pictures_outline_is_coarser_but_in_place():
    mask = np.zeros((60, 4000), bool)
    mask[10:50, 3000:3500] = mask[5, 7] = True
    drawn = filled(svg_path(rle.encode(mask), 60, 4000), 60, 4000)
    assert drawn[5, 7] and drawn[11:49, 3001:3499].all()
    assert drawn.sum() < 1.1 * mask.sum()


def test_real_weights_get_photographs():
    offered = examples.for_checkpoint("facebook/sam3")
    assert any(example.name.endswith(".jpg") for example in offered)
    for example in offered:
        picture = Picture.decode(example.name, examples.picture(example.name), Limits())
        assert all(box.clipped(picture.width, picture.height) == box for box in example.boxes)
    assert examples.picture("../../package.json") is None


def test_an_edit_stays_with_its_object(backend):
    picture = add(backend)

    def shown(phrases, edits=(), **controls):
        render(backend, Controls(picture.token, phrases, edits=edits, **controls))
        found = picture.shown.found
        red = [found.labels[row] for row in range(len(found)) if found.mask(row)[93, 88]]
        return len(found), red

    assert shown("circle") == (3, ["circle"])
    red = min(Outline.all_of(picture.shown.found), key=lambda outline: outline.box)
    removed = (Edit("a", "circle", (), red),)
    assert shown("circle", removed) == (2, [])
    assert shown("ring, circle", removed) == (5, [])
    assert shown("red circle", removed) == (1, ["red circle"])
    assert shown("circle", removed, boxes=(Box(281, 9, 116, 116),))[1] == []
    assert shown("circle", removed, boxes=(Box(29, 34, 118, 119, False),)) == (2, [])

    corner = np.zeros((480, 640), bool)
    corner[34:60, 29:60] = True  # another object with the same box
    assert (
        shown("circle", (Edit("a", "circle", (), replace(red, mask=rle.encode(corner))),))[0] == 3
    )


def test_clicks_wait_for_a_server_that_can_select(backend, monkeypatch):
    picture, info = add(backend), replace(backend.client.info(), tasks=("detect",))
    render(backend, Controls(picture.token, "circle"))
    refined = Edit("a", "circle", (Point(88, 93),), Outline.all_of(picture.shown.found)[0])
    monkeypatch.setattr(backend.client, "info", lambda: info)
    screen = render(backend, Controls(picture.token, "circle", edits=(refined,)))
    assert len(screen.content["objects"]) == 3 and "select" not in screen.python
    assert "without the click weights" in screen.content["messages"][0]["text"]


def test_an_empty_mask_is_named_by_its_row(backend, monkeypatch):
    picture, click = add(backend), Point(5, 5)
    nothing = {"rles": [rle.encode(np.zeros((480, 640), bool))], "boxes": np.zeros((1, 4))}
    empty = replace(backend.client.select(SCENE, click), scores=np.zeros(1), **nothing)
    monkeypatch.setattr(backend.client, "select", lambda *_: empty)
    controls = Controls(picture.token, "circle", edits=(Edit("a", "circle", (click,)),))
    (message,) = render(backend, controls).content["messages"]
    assert "nothing of object 4" in message["text"]
    for download in DOWNLOADS.values():
        download.write(file := io.BytesIO(), picture, picture.shown, Limits())
        assert file.tell()
