"""The web app on a free port, and a visitor who uses it in Chromium."""

import json
import shutil
import socket
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from sam3_triton import Box, Client, Detections
from support.masks import mask_iou

PATIENCE_MS = 60_000
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
YELLOW_CIRCLE = Box(281, 9, 116, 116)  # in the first scene
RED, YELLOW, RING, HOLE = (88, 93), (339, 67), (494, 240), (546, 240)  # likewise
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(
    CHROMIUM is None, reason="Chromium is not installed (on Debian: apt-get install chromium)"
)


class CountingClient(Client):
    runs = 0

    def segment(self, *arguments, **options):
        self.runs += 1
        return super().segment(*arguments, **options)

    def select(self, *arguments, **options):
        self.runs += 1
        return super().select(*arguments, **options)


@contextmanager
def chromium():
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=PATIENCE_MS)
    camera = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=camera)
        yield browser
        browser.close()


@contextmanager
def running_app(backend):
    """Yields the app's address."""
    import uvicorn

    from sam3_triton.app.web import create_app

    config = uvicorn.Config(create_app(backend), log_level="warning", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition, seconds=PATIENCE_MS / 1000):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def detections(coco, label=None):
    names = [category["name"] for category in coco["categories"]]
    rows = [row for row in coco["annotations"] if label in (None, names[row["category_id"] - 1])]
    boxes = np.reshape([row["bbox"] for row in rows], (-1, 4))
    return Detections(
        coco["images"][0]["width"],
        coco["images"][0]["height"],
        np.c_[boxes[:, :2], boxes[:, :2] + boxes[:, 2:]],
        np.array([row["score"] for row in rows]),
        np.array([row["category_id"] - 1 for row in rows]),
        names,
        np.zeros(len(names)),
        [row["segmentation"]["counts"] for row in rows],
    )


def assert_same(shown, wanted):
    assert shown.labels == wanted.labels
    np.testing.assert_allclose(shown.boxes, wanted.boxes, atol=0.02)
    np.testing.assert_allclose(shown.scores, wanted.scores, atol=1e-4)
    assert all(mask_iou(*pair) > 0.999 for pair in zip(shown.rles, wanted.rles, strict=True))


def corners(box):
    return (box.x, box.y), (box.x + box.w, box.y + box.h)


class Visitor:
    def __init__(self, browser, url, **options):
        options.setdefault("viewport", {"width": 1280, "height": 900})
        permissions = ["clipboard-read", "clipboard-write"]
        self.context = browser.new_context(permissions=permissions, **options)
        self.context.set_default_timeout(PATIENCE_MS)
        self.page = page = self.context.new_page()
        self.requests, self.errors = [], []
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(error.message))
        page.goto(url)
        page.locator("#results").wait_for()
        page.locator("#server[data-ready]").wait_for()
        self.rows = page.locator("#objects tbody tr")
        self.counts = page.locator("#counts > span")
        self.messages = page.locator("#messages")
        self.boxes = page.locator("#frame .box")
        self.clicks = page.locator("#frame .click")
        self.caption = page.locator("#stage .file")

    def press(self, name):
        self.page.get_by_role("button", name=name).click()

    def choose_file(self, name, data):
        with self.page.expect_file_chooser() as dialog:
            self.press("Upload")
        dialog.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})

    def upload(self, name, data):
        self.choose_file(name, data)
        self.caption.filter(has_text=name).wait_for()

    def ask(self, phrases):
        field = self.page.get_by_label("What to find")
        field.fill(phrases)
        field.press("Enter")

    def on_screen(self, x, y, size):
        """Where a pixel of a picture of this size is in the window."""
        image = self.page.get_by_alt_text("Your picture")
        image.scroll_into_view_if_needed()
        place = image.bounding_box()
        return place["x"] + x / size[0] * place["width"], place["y"] + y / size[1] * place["height"]

    def click(self, x, y, size=(640, 480), **options):
        self.page.mouse.click(*self.on_screen(x, y, size), **options)

    def tap(self, x, y, size=(640, 480)):
        self.page.touchscreen.tap(*self.on_screen(x, y, size))

    def drag(self, start, end, size=(640, 480), button="left"):
        mouse = self.page.mouse
        mouse.move(*self.on_screen(*start, size))
        mouse.down(button=button)
        mouse.move(*self.on_screen(*end, size), steps=3)
        mouse.up(button=button)

    def swipe(self, start, end, size=(640, 480), hold=0):
        """The finger rests for `hold` seconds first, by the events' own clock."""
        middle = [(a + b) / 2 for a, b in zip(start, end, strict=True)]
        points = [self.on_screen(*point, size) for point in (start, middle, end)]
        devtools = self.context.new_cdp_session(self.page)
        now = time.time()
        steps = [("touchStart", now - hold), ("touchMove", now), ("touchMove", now)]
        for (kind, when), (x, y) in zip(steps, points, strict=True):
            touch = {"type": kind, "touchPoints": [{"x": x, "y": y}], "timestamp": when}
            devtools.send("Input.dispatchTouchEvent", touch)
        devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    def download(self, name):
        with self.page.expect_download() as started:
            self.page.locator("#downloads").get_by_role("button", name=name).click()
        return started.value.suggested_filename, started.value.path().read_bytes()

    def coco(self):
        return json.loads(self.download("COCO JSON")[1])

    def copy(self, language):
        self.page.evaluate("navigator.clipboard.writeText('')")
        self.page.locator(f"#{language}").get_by_role("button", name="Copy").click()
        wait_until(lambda: self.page.evaluate("navigator.clipboard.readText()"))  # it comes later
        return self.page.evaluate("navigator.clipboard.readText()")
