import inspect
import io
import json
import shutil
import socket
import subprocess

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco
from support.browser import chromium
from support.masks import mask_iou
from support.pictures import oriented, saved
from support.scenes import SCENE
from support.servers import wait_for

from sam3_triton import Box, Client
from sam3_triton.cli.main import build_app, main
from sam3_triton.server.http.schema import Answer, SegmentForm

BOX = "pos:281,9,116,116"
UNFINISHED = b'--b\r\nContent-Disposition: form-data; name="prompt"\r\n\r\nabc'
FORM = {"Content-Type": "multipart/form-data; boundary=b"}


@pytest.fixture
def command(server, capsys):
    def run(*flags):
        with pytest.raises(SystemExit, match="0"):
            main(["segment", str(SCENE), "--url", server.grpc, "--json", *map(str, flags)])
        return capsys.readouterr().out.strip()

    return run


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        ({"prompt": "circle"}, "--prompt circle"),
        ({"prompt": ["circle", "ring"], "masks": False}, "--prompt circle,ring --no-masks"),
        ({"prompt": "ring", "semantic": "1", "conf": ""}, "--prompt ring --semantic"),
        ({"boxes": BOX, "group-similar": "on"}, f"--boxes {BOX} --group-similar"),
        ({"boxes": f"{BOX} 286,168,107,107"}, f"--boxes {BOX} --boxes 286,168,107,107"),
        ({"prompt": "a", "conf": 0, "max_detections": 2}, "--prompt a --conf 0 --max-detections 2"),
        ({"prompt": "ring,blue", "one_label": True}, "--prompt ring,blue --one-label"),
    ],
)
def test_the_answer_is_the_command_lines(http, command, fields, flags):
    reply = http.segment(**fields, use_cache=False)
    assert reply.text == command(*flags.split())
    assert Answer.model_validate_json(reply.text, extra="forbid").detections
    assert "vision;dur=" in reply.headers["Server-Timing"]


@pytest.mark.parametrize("asked", [{"prompt": "circle"}, {"boxes": BOX, "group_similar": True}])
def test_tiles_give_the_command_lines_objects(http, command, asked):
    flags = ["--prompt=circle"] if "prompt" in asked else [f"--boxes={BOX}", "--group-similar"]
    wanted = json.loads(command(*flags, "--tile=480"))["detections"]
    found = http.segment(**asked, tile=480).json()["detections"]
    assert len(found) == len(wanted) >= 2
    np.testing.assert_allclose(
        *(sorted(e["box"] for e in side) for side in (found, wanted)), atol=1
    )


def test_an_exemplar_is_sent_as_a_file(server, http, command, tmp_path):
    with Client(server.grpc) as client:
        client.exemplar(SCENE, Box(281, 9, 116, 116), "sun").save(path := tmp_path / "sun.json")
    files = {"image": SCENE.read_bytes(), "exemplar": path.read_bytes()}
    reply = http.post("/v1/segment?use_cache=false", files=files)
    assert reply.text == command("--exemplar", path) and '"sun"' in reply.text


def test_every_option_of_the_command_has_a_field():
    (segment,) = (c.callback for c in build_app().registered_commands if c.name == "segment")
    of_the_server = {"image", "url", "checkpoint", "runtime", "size", "precision", "device"}
    of_the_server |= {"max_pixels", "max_bytes"}
    fields = {"phrases": "prompt", "exemplars": "exemplar", "no_masks": "masks"}
    fields |= {"output": "format", "as_json": "format", "cutouts": "format"}
    options = set(inspect.signature(segment).parameters) - of_the_server
    assert {fields.get(name, name) for name in options} <= set(SegmentForm.model_fields)


def test_the_body_may_be_the_image_itself(http):
    headers = {"Content-Type": "image/png"}
    reply = http.post("/v1/segment?prompt=red+circle", content=SCENE.read_bytes(), headers=headers)
    assert reply.json()["detections"][0]["box"] == pytest.approx([29, 34, 148, 153], abs=6)


def test_polygons_keep_a_rings_hole(http):
    with_masks = http.segment(prompt="ring", polygons=True, semantic=True).json()
    for entry in with_masks["detections"] + with_masks["semantic"]:
        filled = coco.merge(coco.frPyObjects(entry["polygons"], 480, 640))["counts"].decode()
        assert mask_iou(filled, entry["mask"]["counts"]) >= 0.95
    alone = http.segment(prompt="ring", polygons=True, masks=False).json()["detections"]
    assert [set(entry) for entry in alone] == [{"label", "score", "box", "polygons"}] * 3


@pytest.mark.parametrize("flags", [[], ["--blur"]])
def test_the_picture_is_the_command_lines(http, command, tmp_path, flags):
    command("--prompt=ring", "--output", tmp_path / "drawn.png", *flags)
    reply = http.segment(prompt="ring", format="png", blur=bool(flags))
    drawn = np.asarray(Image.open(io.BytesIO(reply.content)))
    assert np.array_equal(drawn, Image.open(tmp_path / "drawn.png"))
    assert not np.array_equal(drawn, Image.open(SCENE))


@pytest.mark.parametrize(("prompt", "count"), [("ring", 3), ("person", 0)])
@pytest.mark.parametrize("format", ["png", "jpeg"])
def test_a_blurred_picture_says_how_many_objects_it_hides(http, prompt, count, format):
    reply = http.segment(prompt=prompt, format=format, blur=True)
    assert reply.headers["X-Object-Count"] == str(count)
    assert "X-Warnings" not in reply.headers


def test_a_picture_comes_with_the_warnings_that_fit(http):
    fields = {"prompt": "円\nring", "conf": 0, "masks": False}
    warnings = json.loads(http.segment(**fields, format="png").headers["X-Warnings"])
    assert warnings == http.segment(**fields).json()["warnings"]
    many = http.segment(**fields | {"prompt": list(map(str, range(20)))})
    *first, rest = json.loads(many.headers["X-Warnings"])
    assert first == many.json()["warnings"][: len(first)] and rest == f"{20 - len(first)} more"


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl_sends_every_box(server, command):
    boxes = "pos:29,34,119,119 neg:281,9,116,116"
    fields = [f"image=@{SCENE}", "prompt=circle", f"boxes={boxes}", "use_cache=false"]
    call = ["curl", "--noproxy", "*", *(f"-F{field}" for field in fields)]
    reply = subprocess.check_output([*call, f"{server.http}/v1/segment"], text=True)
    assert reply == command("--prompt=circle", *(f"--boxes={box}" for box in boxes.split()))
    assert reply != command("--prompt=circle", f"--boxes={boxes.split()[0]}")


def test_the_picture_is_upright_and_has_no_orientation(http):
    reply = http.segment(oriented(Image.open(SCENE), 6), prompt="person", format="jpeg")
    picture = Image.open(io.BytesIO(reply.content))
    assert reply.headers["Content-Type"] == "image/jpeg"
    assert (picture.format, picture.size, dict(picture.getexif())) == ("JPEG", (640, 480), {})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"threshold": 0.9}, "there is no field 'threshold'; the fields are image, prompt,"),
        ({"conf": "high"}, "conf is 'high'; it must be a valid number"),
        ({"conf": [0.1, 0.9]}, "conf is given twice"),
        ({"masks": "maybe"}, "masks is 'maybe'; it must be a valid boolean"),
        ({"format": "gif"}, "format is 'gif'; it must be 'json', 'png', 'jpeg', 'cutouts' or"),
        ({"max_detections": -1}, "max_detections is -1"),
        ({"timeout": "nan"}, "timeout is 'nan'"),
        ({"tile": 3}, "tile is 3"),
        ({"blur": True}, "add format=png"),
        ({"boxes": "1,2,3"}, "cannot read the box '1,2,3'"),
        ({"exemplar": "sun.json"}, "cannot read the exemplar"),
        ({"prompt": "café".encode("latin-1")}, "prompt is not UTF-8"),
        ({"prompt": "a," * 200_000}, "400,000 bytes; the limit is 250,000"),
        ({"prompt": ["a"] * 2000}, "over 2,000 fields"),
    ],
)
def test_a_wrong_field_is_named(http, fields, message):
    reply = http.segment(**{"prompt": "circle"} | fields)
    assert reply.status_code == 400 and message in reply.json()["error"]


@pytest.mark.parametrize(
    ("request_", "status", "message"),
    [
        ({"files": {"picture": b"x"}}, 400, "0 fields named image"),
        ({"files": [("image", b"x")] * 2}, 400, "2 fields named image"),
        ({"json": {"image": "x"}}, 415, "send multipart/form-data"),
        ({"content": b"--b\r\n\xff: x\r\n", "headers": FORM}, 400, "the form is damaged"),
        ({"content": b"--b\r\nA: b\r\n\r\nabc", "headers": FORM}, 400, "the form is damaged"),
        ({"content": UNFINISHED, "headers": FORM}, 400, "the form is truncated"),
        ({"headers": {"Content-Type": "multipart/form-data"}}, 400, "names no boundary"),
    ],
)
def test_a_wrong_body_is_explained(http, request_, status, message):
    reply = http.post("/v1/segment", **request_)
    assert reply.status_code == status and message in reply.json()["error"]


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.fixed_dictionaries(
        {"prompt": st.text(min_size=1, max_size=6)},
        optional={
            "boxes": st.builds(Box, *[st.floats(-9, 99)] * 4, st.booleans()).map(str),
            "conf": st.floats(0, 1),
            "max_detections": st.integers(0, 2**70),
            "tile": st.sampled_from([64, 2**70]),
            "format": st.sampled_from(["png", "jpeg"]),
            **dict.fromkeys(["masks", "semantic", "polygons", "one_label", "blur"], st.booleans()),
        },
    )
)
def test_no_mix_of_fields_is_a_server_error(http, fields):
    """With a real image, which schemathesis never makes."""
    reply = http.segment(saved(Image.open(SCENE).resize((80, 60)), "PNG"), **fields)
    assert reply.status_code in (200, 400), reply.text


def test_no_url_is_fetched_and_no_path_is_opened(http):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for name in f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", str(SCENE):
            reply = http.segment(name.encode(), prompt="circle")
            assert reply.status_code == 400 and "send the file itself" in reply.text
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_request_id_reaches_the_reply_and_the_models_log(server, connect):
    reply = connect(server.http, headers={"X-Request-Id": "order-17"}).segment(prompt="circle")
    assert reply.headers["X-Request-Id"] == "order-17"
    wait_for(lambda: "request order-17 ok" in server.log())
    reply = connect(server.http, headers={"X-Request-Id": "two words"}).segment()
    wait_for(lambda: f"{reply.headers['X-Request-Id']}: POST /v1/segment 400" in server.log())
    assert "two words" not in server.log()


def test_the_docs_page_works_with_no_other_host(server):
    with chromium() as browser:
        page, addresses = browser.new_page(), []
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(server.http)
        page.get_by_text("/v1/segment").first.click()
        page.locator("input[type=file]").first.set_input_files(SCENE)
        page.get_by_role("button", name="Execute").click()
        assert '"circle"' in page.locator(".live-responses-table .highlight-code").inner_text()
    assert all(address.startswith((server.http, "data:", "blob:")) for address in addresses)
