"""Selecting, refining and removing objects by clicks, in Chromium."""

import io
import json
import os
import re
import shutil
import subprocess
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.browser import (
    HOLE,
    PHONE,
    RED,
    RING,
    YELLOW,
    YELLOW_CIRCLE,
    assert_same,
    corners,
    detections,
    needs_chromium,
)
from support.masks import mask_iou
from support.scenes import SCENE

from sam3_triton import Point

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = needs_chromium


def settled(visitor, counts):
    expect(visitor.page.locator("#stage")).to_have_attribute("aria-busy", "false")
    expect(visitor.counts).to_have_text(counts)
    return detections(visitor.coco())


def run_python(visitor):
    exec(visitor.copy("python"), names := {})
    return names


def test_clicks_add_refine_and_remove(visit, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SCENE, "scene1.png")
    visitor = visit()
    page = visitor.page
    visitor.upload("scene1.png", SCENE.read_bytes())
    visitor.ask("yellow circle")
    before = settled(visitor, ["yellow circle 2"])
    visitor.click(*RED)
    settled(visitor, ["yellow circle 3"])
    visitor.click(339, 110, button="right")
    settled(visitor, ["yellow circle 3"])
    visitor.press("Add to it")
    visitor.click(339, 30)
    refined = settled(visitor, ["yellow circle 3"])
    other = int(before.boxes[:, 1].argmax())
    visitor.press("Add to it")
    visitor.click(*(before.boxes[other].reshape(2, 2).mean(0).tolist()))
    page.keyboard.press("Delete")
    shown = settled(visitor, ["yellow circle 2"])
    expect(visitor.messages).to_contain_text("1 removed by hand")

    names = run_python(visitor)
    assert_same(shown, names["found"])
    (added,), (box, taken, given) = names["objects"]
    places = [(click.x, click.y) for click in (added, taken, given)]
    np.testing.assert_allclose(places, [RED, (339, 110), (339, 30)], atol=2)
    np.testing.assert_allclose(corners(box), corners(YELLOW_CIRCLE), atol=4)
    assert (added.positive, taken.positive, given.positive) == (True, False, True)
    wanted = backend.client.select(SCENE, names["objects"])
    assert sorted(shown.rles) == sorted(wanted.rles)
    command, environment = visitor.copy("curl"), os.environ | {"no_proxy": "127.0.0.1"}
    printed = subprocess.check_output(command, shell=True, env=environment, text=True)
    segmented, end = json.JSONDecoder().raw_decode(printed)
    assert json.loads(printed[end:])["detections"] == wanted.to_dict()["detections"]
    left_out = [json.loads(f"[{box}]") for box in re.findall("# Leave out .* box (.*)", command)]
    np.testing.assert_allclose(left_out, [x["box"] for x in segmented["detections"]], atol=0.02)

    runs = backend.client.runs
    page.get_by_label("Semantic").check()
    page.get_by_label("range slider for Confidence").press("End")
    expect(page.locator("#python")).to_contain_text("conf=1")
    assert_same(settled(visitor, ["yellow circle 2"]), shown)
    assert (visitor.rows.count(), backend.client.runs) == (2, runs)
    saved = np.asarray(Image.open(io.BytesIO(visitor.download("Picture")[1])))
    painted = (saved != np.asarray(Image.open(SCENE).convert("RGB"))).any(2)
    np.testing.assert_array_equal(painted, shown.mask(0) | shown.mask(1))
    with zipfile.ZipFile(io.BytesIO(visitor.download("Cut-outs")[1])) as archive:
        cutouts = [np.asarray(Image.open(archive.open(name))) for name in archive.namelist()]
    assert [(cutout[..., 3] == 255).sum() for cutout in cutouts] == shown.areas.tolist()

    page.get_by_label("number input for Confidence").fill("0.5")
    visitor.ask("ring, circle")  # other labels, so the edits leave these alone
    assert_same(
        settled(visitor, ["ring 3", "circle 3", "yellow circle 2"]), run_python(visitor)["found"]
    )
    visitor.ask("yellow circle")
    settled(visitor, ["yellow circle 2"])
    page.keyboard.press("Control+z")
    assert_same(settled(visitor, ["yellow circle 3"]), refined)
    visitor.upload("again.png", SCENE.read_bytes())
    assert_same(settled(visitor, ["yellow circle 2"]), before)
    expect(visitor.clicks).to_have_count(0)
    expect(page.get_by_role("button", name="Undo")).to_be_disabled()


def test_a_finger_selects_without_a_phrase(visit, backend, monkeypatch):
    monkeypatch.chdir(SCENE.parent)
    visitor = visit(**PHONE)
    page = visitor.page
    visitor.upload("scene1.png", SCENE.read_bytes())
    visitor.press("Not this")
    visitor.tap(*YELLOW)
    expect(visitor.messages).to_contain_text("nothing to take away from")
    visitor.press("Like this")
    visitor.tap(*RED)
    shown = settled(visitor, ["object 1"])
    assert mask_iou(shown.rles[0], backend.client.select(SCENE, Point(*RED)).rles[0]) > 0.97
    visitor.tap(*RING)
    settled(visitor, ["object 2"])
    visitor.press("Not this")
    visitor.tap(*HOLE)
    backend.pictures.remove_idle(0)  # the page has the clicks, and sends the picture again
    visitor.press("New object")
    visitor.tap(88, 60)
    shown = settled(visitor, ["object 3"])
    names = run_python(visitor)
    signs = [[click.positive for click in own] for own in names["objects"]]
    assert signs == [[True], [True, False], [True]]
    assert_same(shown, names["found"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    visitor.press("Remove")
    settled(visitor, ["object 2"])

    visitor.ask("circle")
    settled(visitor, ["circle 3", "object 2"])
    visitor.rows.filter(has_text=re.compile(r"object[\d.]+, 3\d,")).tap()
    page.get_by_label("Its label").select_option("circle")
    settled(visitor, ["circle 3", "object 1"])  # it is one of the three, and counts once
    visitor.press("Clear")
    settled(visitor, ["circle 3"])


def test_a_server_that_cannot_select_says_so(visit, backend, monkeypatch):
    info = replace(backend.client.info(), tasks=("detect",))
    monkeypatch.setattr(backend.client, "info", lambda *_: info)
    visitor = visit()
    visitor.upload("scene1.png", SCENE.read_bytes())
    visitor.ask("circle")
    settled(visitor, ["circle 3"])
    visitor.click(*RING)
    expect(visitor.messages).to_contain_text("without the click weights")
    expect(visitor.clicks).to_have_count(0)
    visitor.click(*RED)
    visitor.press("Remove")
    settled(visitor, ["circle 2"])
