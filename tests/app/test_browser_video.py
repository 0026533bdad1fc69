"""The video tab in Chromium."""

import re

import numpy as np
import pytest
from PIL import Image
from support.browser import PHONE, RED, needs_chromium, running_app, wait_until
from support.scenes import SCENE

from sam3_triton import errors

expect = pytest.importorskip("playwright.sync_api").expect
pytest.importorskip("av")
pytestmark = needs_chromium

from support.clips import SIZE, moving, picture_at, write_clip  # noqa: E402


class Tab:
    def __init__(self, visitor):
        self.visitor, self.page = visitor, visitor.page
        self.open()

    def open(self, name="Video"):
        self.page.get_by_role("tab", name=name).click()

    def __getattr__(self, part):
        return self.page.locator(f"#film [data-part={part}]")

    def add(self, name, data):
        self.input.set_input_files({"name": name, "mimeType": "video/mp4", "buffer": data})

    def place_of(self, x, y):
        self.image.scroll_into_view_if_needed()
        box = self.image.bounding_box()
        return box["x"] + x / SIZE[0] * box["width"], box["y"] + y / SIZE[1] * box["height"]

    def download(self, name):
        with self.page.expect_download() as started:
            self.downloads.get_by_role("link", name=name).click()
        return started.value.suggested_filename, started.value.path()

    def token(self):
        return re.findall(r"clips/([\w-]+)/frames", " ".join(self.visitor.requests))[-1]


def test_taps_on_a_rotated_phone_clip_are_followed_and_played(visit, backend, tmp_path):
    stored = [picture.transpose(Image.Transpose.ROTATE_90) for picture in moving(5)]
    clip = write_clip(tmp_path / "a.mov", stored, turn=(-90, False)).read_bytes()
    tab = Tab(visit(**PHONE))
    page = tab.page
    tab.add("<img src=x>.mov", clip)
    expect(tab.caption).to_have_text("<img src=x>.mov · 320 × 240 · 5 frames")  # noqa: RUF001
    tab.slider.fill("2")
    expect(tab.place).to_have_text("Frame 2 · 0.08 s")
    for count, place in enumerate([(60, 45), (82, 200)], 1):
        page.touchscreen.tap(*tab.place_of(*place))
        expect(tab.shapes.locator("path")).to_have_count(count)
    tab.negative.tap()
    page.touchscreen.tap(*tab.place_of(150, 200))
    tab.forward.tap()
    expect(tab.place).to_contain_text("Frame 3")
    page.touchscreen.tap(*tab.place_of(70, 45))
    expect(tab.messages).to_contain_text("Go back to frame 2")

    backend.clips.clear()  # as when the app restarts: the page sends the clip again
    tab.run.tap()
    expect(tab.counts).to_have_text("object 2", timeout=120_000)
    expect(tab.messages).to_be_empty()
    command = tab.command.inner_text()
    assert re.search(r"--object \d+,\d+ .*--object '\d+,\d+ neg:\d+,\d+' .*--at 2 ", command, re.S)
    clicks = np.array(re.findall(r"(\d+),(\d+)", command), int)
    np.testing.assert_allclose(clicks, [(60, 45), (82, 200), (150, 200)], atol=2)
    name, path = tab.download("MOT")
    rows = np.loadtxt(path, delimiter=",")
    assert (name, len(rows)) == ("img-src-x-mot.txt", 6)
    np.testing.assert_allclose(rows[-2:, :4], [(5, 1, 51, 16), (5, 2, 65, 171)], atol=5)

    seen = tab.player.evaluate(
        """async video => {
            await video.play();
            await new Promise(done => (video.onended = done));
            const pen = new OffscreenCanvas(video.videoWidth, video.videoHeight).getContext('2d');
            pen.drawImage(video, 0, 0);
            return [video.videoWidth, ...pen.getImageData(240, 120, 1, 1).data];
        }"""
    )
    np.testing.assert_allclose(seen[:4], [320, *picture_at(4).getpixel((240, 120))], atol=20)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    expect(tab.stale).to_be_hidden()
    page.get_by_label("Blur").check()
    expect(tab.stale).to_be_visible()


def test_keys_stay_in_their_tab_and_runs_end_on_cancel_and_on_leaving(
    visit, backend, gate, tmp_path
):
    visitor = visit()
    visitor.upload("scene1.png", SCENE.read_bytes())
    visitor.click(*RED)
    expect(visitor.counts).to_have_text(["object 1"])
    tab, page = Tab(visitor), visitor.page
    dropped = page.evaluate_handle("new DataTransfer()")
    dropped.evaluate("transfer => transfer.items.add(new File(['words'], 'notes.mp4'))")
    page.dispatch_event("#film", "drop", {"dataTransfer": dropped})
    expect(tab.messages).to_contain_text("notes.mp4: it is damaged, or not a video")
    tab.add("a.avi", write_clip(tmp_path / "a.avi", moving(8)).read_bytes())
    expect(tab.place).to_contain_text("Frame 0")
    page.mouse.click(*tab.place_of(40, 45))
    for key, dots in [("Delete", 0), ("Control+z", 1), ("Escape", 1)]:
        page.keyboard.press(key)
        expect(tab.dots.locator("i")).to_have_count(dots)
    tab.open("Image")
    expect(page.locator("#frame path.chosen")).to_be_visible()
    assert "notes.mp4" not in visitor.messages.inner_text()
    page.keyboard.press("Control+z")
    expect(visitor.clicks).to_have_count(0)
    tab.open()
    expect(tab.dots.locator("i")).to_have_count(1)

    tab.run.click()
    wait_until(lambda: gate.waiting, 300)
    tab.cancel.click()
    expect(tab.progress).to_contain_text("Stopping")
    gate.set()
    expect(tab.notes).to_contain_text("was stopped")
    name, path = tab.download("JSON Lines")
    assert name == "a-tracks.partial.jsonl" and 0 < len(path.read_text().splitlines()) < 8

    gate.clear()
    tab.run.click()
    wait_until(lambda: len(gate.waiting) == 2)
    expect(tab.report).to_be_hidden()
    clip = backend.clips.get(tab.token())
    with page.expect_event("dialog") as asked:
        page.once("dialog", lambda dialog: dialog.dismiss())
        tab.add("b.mp4", b"words")
    assert "Replace this clip?" in asked.value.message
    page.once("dialog", lambda dialog: dialog.accept())
    page.goto("about:blank")
    wait_until(clip.stop.is_set)
    gate.set()
    wait_until(lambda: clip.work.run.phase == "ended")
    assert not clip.folder.exists()


@pytest.mark.slow
def test_the_moments_to_review_lead_into_the_result(visit, tmp_path):
    empty = Image.new("RGB", SIZE, (200, 200, 200))
    tab = Tab(visit())
    tab.add("a.mp4", write_clip(tmp_path / "a.mp4", [*moving(3), empty, empty]).read_bytes())
    expect(tab.place).to_contain_text("Frame 0")
    tab.page.mouse.click(*tab.place_of(40, 45))
    tab.page.get_by_label("Blur").check()
    tab.phrases.press("Enter")
    moment = tab.doubts.get_by_role("button")
    expect(moment).to_contain_text("0.12 to", timeout=120_000)
    moment.click()
    expect(tab.player).to_have_js_property("currentTime", 0.121)
    assert tab.download("Blurred MP4")[0] == "a-blurred.mp4"


@pytest.mark.slow
def test_without_the_extra_the_image_tab_still_works(visit, backend, monkeypatch):
    from sam3_triton.app.backend import Service

    monkeypatch.setattr(errors, "find_spec", lambda module: None if module == "av" else module)
    with running_app(Service(backend.client)) as address:
        visitor = visit(address)
        tab = Tab(visitor)
        expect(tab.messages).to_contain_text("needs the 'video' extra (av not installed)")
        expect(tab.run).to_be_hidden()
        tab.open("Image")
        visitor.press("Name several things")
        expect(visitor.rows).to_have_count(6)
