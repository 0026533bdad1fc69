"""The app in Chromium, in front of a real Triton server with the demo model."""

import base64
import io
import re
import socket
import threading
import zipfile
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest
from PIL import Image
from support.browser import (
    HOLE,
    PHONE,
    RING,
    YELLOW_CIRCLE,
    assert_same,
    corners,
    detections,
    needs_chromium,
    running_app,
    wait_until,
)
from support.scenes import CASES, SCENE, assert_matches

from sam3_triton import Box, Client, Prompt, draw
from sam3_triton.limits import Limits
from sam3_triton.prompts import parse_boxes

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = needs_chromium

RED_CIRCLE = Box(29, 34, 118, 119, positive=False)


def sent_boxes(visitor, dragged, slack=1):
    """The boxes in the curl call, which must lie where they were dragged."""
    count = re.compile("boxes=(" + " ".join([r"(?:pos|neg):[\d,]+"] * len(dragged)) + r")'? \\")
    expect(visitor.page.locator("#curl")).to_contain_text(count)
    sent = parse_boxes(count.search(visitor.copy("curl"))[1])
    assert [box.positive for box in sent] == [box.positive for box in dragged]
    np.testing.assert_allclose(list(map(corners, sent)), list(map(corners, dragged)), atol=slack)
    return sent


def test_phrases_slider_views_table_and_downloads(visit, backend):
    visitor = visit()
    page = visitor.page
    expect(page.locator("#server")).to_have_text("demo · torch · fp32 on cpu · 252 px")
    visitor.press(re.compile("^Find$"))
    expect(visitor.messages).to_contain_text("Add a picture")
    visitor.upload("scene1.png", SCENE.read_bytes())
    expect(visitor.messages).to_contain_text("Type what to find")

    visitor.ask(" circle , ring,yellow circle, person,")
    expect(visitor.counts).to_have_text(["circle 3", "ring 3", "yellow circle 2", "person 0"])
    expect(visitor.messages).to_contain_text("Nothing found for “person”. The best score is 0.0")
    expect(page.locator("#timings")).to_contain_text(re.compile(r"decoder.*\d ms.*round trip"))
    expect(page.locator("#stage")).to_have_attribute("aria-busy", "false")
    for index in range(4):
        tint = "rgb({}, {}, {})".format(*draw.colour(index))
        expect(visitor.counts.nth(index)).to_have_css("background-color", tint)
    coco = visitor.coco()
    labels = [category["name"] for category in coco["categories"]]
    cases = [c for c in CASES if c["image"] == SCENE.name and c["text"] in labels]
    cases = [case for case in cases if not case["boxes"]]
    assert len(cases) == 4
    for case in cases:
        assert_matches(detections(coco, case["text"]), case)

    found = detections(coco)
    runs = backend.client.runs
    row = found.labels.index("ring")
    visitor.rows.nth(row).click()
    chosen = page.locator("#frame path.chosen")
    x1, y1, x2, _ = found.boxes[row]
    place = chosen.evaluate("path => (({x, y, width}) => [x, y, width])(path.getBBox())")
    np.testing.assert_allclose(place, [x1, y1, x2 - x1], atol=5)
    page.mouse.click(*visitor.on_screen(88, 93, (640, 480)))
    expect(page.locator("#objects [aria-selected=true]")).to_contain_text(re.compile("circle.*29,"))

    name, data = visitor.download("Cut-outs")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        assert (name, len(archive.namelist())) == ("scene1-cutouts.zip", 8)
        cutout = np.asarray(Image.open(archive.open(f"{row + 1:03}-ring.png")))
    assert (cutout[..., 3] == 255).sum() == found.mask(row).sum()
    assert not cutout[cutout.shape[0] // 2, cutout.shape[1] // 2].any()  # the ring's hole

    pictures = set()
    for view, shape, count in (
        ("Boxes", "rect", 8),
        ("Semantic", ".region", 4),
        ("Masks", "path", 8),
    ):
        page.get_by_label(view).check()
        expect(page.locator(f"#frame {shape}")).to_have_count(count)
        name, data = visitor.download("Picture")
        assert (name, Image.open(io.BytesIO(data)).size) == ("scene1-segmented.png", (640, 480))
        pictures.add(data)
    assert len(pictures) == 3

    slider = page.get_by_label("range slider for Confidence")
    slider.press("End")
    expect(visitor.rows).to_have_count(0)
    expect(visitor.messages).to_contain_text("0.999: lower the confidence")
    assert visitor.coco()["annotations"] == []
    page.get_by_label("number input for Confidence").fill("50")
    expect(visitor.messages).to_contain_text("from 0.05 to 1")
    slider.focus()
    for key in ["Home"] + ["ArrowRight"] * 25:  # faster than the app answers: the last one counts
        page.keyboard.press(key)
    expect(page.locator("#python")).to_contain_text("conf=0.3)")
    assert backend.client.runs == runs
    assert_same(detections(visitor.coco()), backend.client.segment(SCENE, labels, conf=0.3))


def test_dragged_boxes_give_the_clients_answer(visit, backend):
    visitor = visit()
    page, segment = visitor.page, backend.client.segment
    visitor.upload("scene1.png", SCENE.read_bytes())

    visitor.drag(*reversed(corners(YELLOW_CIRCLE)))
    boxes = sent_boxes(visitor, [YELLOW_CIRCLE])
    expect(visitor.counts).to_have_text(["object 1"])
    assert_same(detections(visitor.coco()), segment(SCENE, Prompt(boxes=boxes)))
    page.get_by_label("Group similar").check()
    expect(visitor.counts).to_have_text(["object 2"])

    page.set_viewport_size({"width": 760, "height": 700})
    visitor.press("Not this")
    visitor.drag(*corners(RED_CIRCLE))
    boxes = sent_boxes(visitor, [YELLOW_CIRCLE, RED_CIRCLE], slack=2)
    wanted = segment(SCENE, Prompt(boxes=boxes), group_similar=True)
    assert_same(detections(visitor.coco()), wanted)

    visitor.press("Remove positive box 1")
    expect(visitor.messages).to_contain_text("Type a phrase, or add a positive box")
    visitor.ask("circle")
    expect(visitor.counts).to_have_text(["circle 2"])
    assert_same(detections(visitor.coco()), segment(SCENE, Prompt("circle", boxes[1:])))
    visitor.press("Clear")
    expect(visitor.counts).to_have_text(["circle 3"])
    visitor.press("Undo")
    page.keyboard.press("Control+z")
    assert sent_boxes(visitor, boxes) == boxes

    visitor.press("Like this")
    visitor.drag((480, 170), (700, 310), button="right")  # negative, and past the edge
    sent_boxes(visitor, [*boxes, Box(480, 170, 160, 140, positive=False)], slack=2)


def test_touch_on_a_rotated_phone_photo(visit, backend):
    upright = Image.open(SCENE).convert("RGB").resize((3200, 2400))
    exif, photo = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(photo, "JPEG", exif=exif)
    visitor = visit(color_scheme="dark", **PHONE)
    visitor.upload("IMG_1.JPG", photo.getvalue())
    expect(visitor.caption).to_contain_text("3200 × 2400")  # noqa: RUF001

    visitor.swipe(*corners(RED_CIRCLE))
    (box,) = sent_boxes(
        visitor, [Box(145, 170, 590, 595)], slack=10
    )  # a screen pixel is 9 of these
    shown = detections(visitor.coco())
    assert_same(shown, backend.client.segment(photo.getvalue(), box))
    np.testing.assert_allclose(shown.boxes / 5, [[29, 34, 147, 153]], atol=4)
    assert visitor.page.evaluate("document.documentElement.scrollWidth") <= 390

    visitor.press("Clear")
    expect(visitor.rows).to_have_count(0)
    seen = Image.open(io.BytesIO(visitor.page.locator("#frame").screenshot())).convert("RGB")
    difference = np.asarray(seen.resize((64, 48)), float) - np.asarray(upright.resize((64, 48)))
    assert np.abs(difference).mean() < 4


def test_text_stays_text(visit):
    phrases = ["<img src=x onerror=hit=1>", "${hit=1}", "{{x}}", "../x"]
    visitor = visit()
    visitor.upload("<img src=x onerror=hit=1>.png", SCENE.read_bytes())
    visitor.drag(*corners(YELLOW_CIRCLE))  # so that these phrases have objects in the table
    visitor.page.get_by_label("range slider for Confidence").press("Home")
    visitor.ask(",".join(phrases))
    expect(visitor.counts.locator("bdi")).to_have_text(phrases)
    expect(visitor.page.locator("#objects")).to_contain_text(phrases[0])
    assert [category["name"] for category in visitor.coco()["categories"]] == phrases
    assert visitor.download("Picture")[0] == "img-src-x-onerror-hit-1-segmented.png"
    assert phrases[0] in visitor.copy("python")
    visitor.page.get_by_label("range slider for Confidence").press("End")
    expect(visitor.messages).to_contain_text(phrases[0])
    assert visitor.page.locator("img[src=x]").count() == 0
    assert visitor.page.evaluate("window.hit") is None


def test_examples_paste_drop_and_webcam(visit):
    visitor = visit()
    page = visitor.page
    for title, counts in {
        "Name several things": ["circle 2", "triangle 2", "ring 2"],
        "Box one, find its like": ["object 3"],
        "Rule some out": ["ring 2"],
        "Add a colour": ["yellow square 2", "green triangle 1"],
    }.items():
        visitor.press(title)
        expect(visitor.counts).to_have_text(counts)

    visitor.ask("ring")
    scene = f"Uint8Array.from(atob('{base64.b64encode(SCENE.read_bytes()).decode()}'), "
    scene += "letter => letter.charCodeAt(0))"
    item = f"new ClipboardItem({{'image/png': new Blob([{scene}], {{type: 'image/png'}})}})"
    page.evaluate(f"navigator.clipboard.write([{item}])")
    page.keyboard.press("Control+v")
    expect(visitor.counts).to_have_text(["ring 3"])

    dropped = page.evaluate_handle("new DataTransfer()")
    dropped.evaluate(f"transfer => transfer.items.add(new File([{scene}], 'dropped.png'))")
    page.dispatch_event("#stage", "drop", {"dataTransfer": dropped})
    expect(visitor.caption).to_contain_text("dropped.png")

    visitor.press("Webcam")
    visitor.press("Take picture")
    expect(visitor.caption).to_contain_text("webcam.jpg")
    expect(visitor.counts).to_contain_text(["ring"])
    assert page.evaluate("document.querySelector('#stage video').srcObject") is None


def test_visitors_are_apart_and_their_pictures_go_when_they_leave(visit, backend):
    first = visit()
    first.upload("mine.png", SCENE.read_bytes())
    first.ask("circle")
    expect(first.counts).to_have_text(["circle 3"])
    second = visit()
    assert "mine.png" not in second.page.content()
    second.upload("yours.png", SCENE.read_bytes())
    second.ask("ring")
    expect(second.counts).to_have_text(["ring 3"])
    assert set(detections(first.coco()).labels) == {"circle"}

    token = re.findall(r"pictures/([\w-]+)/preview", " ".join(second.requests))[-1]
    assert backend.pictures.get(token).name == "yours.png"
    second.page.goto("about:blank")
    wait_until(lambda: backend.pictures.get(token) is None)

    backend.pictures.remove_idle(0)  # as when the app is full
    first.drag(*corners(RED_CIRCLE), button="right")
    expect(first.counts).to_have_text(["circle 2"])


@contextmanager
def forwarding(port, target):
    """While this lasts, `port` leads to the shared server, which must itself stay up."""
    host, target_port = target.split(":")
    listener = socket.create_server(("127.0.0.1", port))
    sockets = [listener]

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                pair = [listener.accept()[0], socket.create_connection((host, int(target_port)))]
                sockets.extend(pair)
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    try:
        yield
    finally:
        for each in sockets:
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)


def test_bad_files_and_a_server_that_comes_and_goes(visit, server):
    from sam3_triton.app.backend import Service

    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with ExitStack() as stack:
        client = stack.enter_context(Client(f"127.0.0.1:{port}", retries=0))
        small = Service(client, limits=Limits(max_bytes=50_000))
        visitor = visit(stack.enter_context(running_app(small)))
        status = visitor.page.locator("#server")
        expect(status).to_contain_text("down or still starting")
        visitor.upload("scene1.png", SCENE.read_bytes())
        visitor.ask("circle")
        expect(visitor.messages).to_contain_text("as soon as it answers")

        with forwarding(port, server.grpc):
            expect(visitor.counts).to_have_text(["circle 3"])
            for name, data, message in [
                ("cut.png", SCENE.read_bytes()[:2000], "cut.png: the image is truncated"),
                ("big.png", bytes(50_001), "has 50,001 bytes; the limit is 50,000"),
            ]:
                visitor.choose_file(name, data)
                expect(visitor.messages).to_contain_text(message)
                expect(visitor.counts).to_have_text(["circle 3"])
            visitor.ask("a " * 40)
            expect(visitor.messages).to_contain_text("has 40 tokens; the limit is 30")

        visitor.ask("ring")
        expect(visitor.messages).to_contain_text("as soon as it answers")
        with forwarding(port, server.grpc):
            expect(visitor.counts).to_have_text(["ring 3"])
            expect(status).to_contain_text("demo")


def test_the_semantic_view_paints_the_objects_that_are_counted(visit):
    visitor = visit()
    page, scene = visitor.page, np.asarray(Image.open(SCENE).convert("RGB"))

    def assert_agree(count):
        expect(visitor.rows).to_have_count(count)
        found, wanted = detections(visitor.coco()), np.zeros((480, 640), bool)
        for row in range(count):
            wanted |= found.mask(row)
        painted = page.locator("#frame .region").evaluate_all(
            """(paths, points) => points.map(
                ([y, x]) => paths.some(path => path.isPointInFill({x: x + 0.5, y: y + 0.5})))""",
            [(y, x) for y in range(0, 480, 8) for x in range(0, 640, 8)],
        )
        assert painted == wanted[::8, ::8].ravel().tolist()
        saved = np.asarray(Image.open(io.BytesIO(visitor.download("Picture")[1])))
        np.testing.assert_array_equal((saved != scene).any(2), wanted)

    visitor.upload("scene1.png", SCENE.read_bytes())
    page.get_by_label("Semantic").check()
    visitor.drag(*corners(YELLOW_CIRCLE))  # one of two
    assert_agree(1)
    visitor.press("Clear")
    visitor.ask("circle, ring")
    assert_agree(6)
    page.get_by_label("range slider for Confidence").press("End")
    assert_agree(0)


def test_undo_takes_the_box_and_leaves_the_phrase(visit):
    visitor = visit()
    page, field = visitor.page, visitor.page.get_by_label("What to find")
    visitor.upload("scene1.png", SCENE.read_bytes())
    field.press_sequentially("ring")
    visitor.drag(*corners(RED_CIRCLE))
    expect(visitor.boxes).to_have_count(1)
    for _ in range(2):  # the second has no box to take
        page.keyboard.press("Control+z")
        assert (visitor.boxes.count(), field.input_value()) == (0, "ring")
    field.press("Control+z")
    assert field.input_value() != "ring"


def test_work_done_offline_is_kept_and_answered(visit):
    visitor = visit()
    page = visitor.page
    visitor.upload("scene1.png", SCENE.read_bytes())
    visitor.ask("circle")
    expect(visitor.counts).to_have_text(["circle 3"])
    visitor.context.set_offline(True)
    with page.expect_event("requestfailed", lambda request: request.method == "POST"):
        visitor.drag(*corners(RED_CIRCLE), button="right")
    page.get_by_label("number input for Confidence").fill("0.4")
    visitor.click(*RING, click_count=2)  # a double click is one object
    visitor.click(*HOLE, button="right")
    visitor.context.set_offline(False)
    expect(page.locator("#python")).to_contain_text("conf=0.4)")
    expect(visitor.counts).to_have_text(["circle 3"])  # one ruled out, and one added
    expect(page.locator("#curl")).to_contain_text(re.compile(r"object=[\d,]+ neg:[\d,]+'\s*$"))
    expect(visitor.boxes).to_have_count(1)
    assert page.get_by_text("Connection Lost").count() == 0


def test_a_phone_scrolls_over_the_picture_and_shows_what_matters(visit):
    visitor = visit(**PHONE | {"viewport": {"width": 390, "height": 560}})
    page = visitor.page
    visitor.upload("scene1.png", SCENE.read_bytes())
    visitor.ask("circle, ring")
    expect(visitor.rows).to_have_count(6)
    visitor.choose_file("cut.png", SCENE.read_bytes()[:2000])
    expect(visitor.messages.locator(".error")).to_be_in_viewport(ratio=0.99)

    page.locator("#curl").scroll_into_view_if_needed()
    visitor.rows.last.tap()
    expect(page.locator("#frame path.chosen")).to_be_in_viewport(ratio=0.99)

    visitor.swipe((300, 100), (330, 400), hold=1)
    expect(visitor.boxes).to_have_count(1)
    before = page.evaluate("scrollY")
    visitor.swipe((130, 400), (100, 100))
    page.wait_for_function("before => scrollY > before", arg=before)
    assert visitor.boxes.count() == 1


def test_a_new_picture_starts_afresh(visit):
    visitor = visit()
    page, conf = visitor.page, visitor.page.get_by_label("number input for Confidence")
    visitor.press("Name several things")
    for start in (
        lambda: visitor.press("Name several things"),
        lambda: visitor.upload("scene1.png", SCENE.read_bytes()),
    ):
        visitor.rows.first.click()
        visitor.press("Not this")
        conf.fill("1")
        expect(visitor.rows).to_have_count(0)
        start()
        expect(conf).to_have_value("0.5")
        expect(page.locator("#python")).to_contain_text("conf=0.5)")
        expect(visitor.rows.first).to_be_visible()
        expect(page.locator("#frame .chosen, #objects [aria-selected=true]")).to_have_count(0)
        expect(page.get_by_role("button", pressed=True)).to_contain_text("Like this")


def test_a_refusal_outlasts_the_run_in_progress(visit):
    visitor, held = visit(), []
    visitor.upload("scene1.png", SCENE.read_bytes())
    expect(visitor.messages).to_contain_text("Type what to find")
    visitor.page.route("**/run/**", lambda route: held.append(route), times=1)
    visitor.ask("circle")
    visitor.choose_file("cut.png", SCENE.read_bytes()[:2000])
    expect(visitor.messages).to_contain_text("cut.png")
    held[0].continue_()
    expect(visitor.counts).to_have_text(["circle 3"])
    assert "cut.png" in visitor.messages.inner_text()
    visitor.ask("ring")
    expect(visitor.messages).to_be_empty()


def test_a_negative_box_that_leaves_nothing_is_named(visit):
    visitor = visit()
    visitor.upload("scene1.png", SCENE.read_bytes())
    visitor.drag(*corners(YELLOW_CIRCLE), button="right")
    visitor.ask("yellow circle")
    expect(visitor.counts).to_have_text(["yellow circle 0"])
    expect(visitor.messages).to_contain_text("A negative box rules out all that look like it")
