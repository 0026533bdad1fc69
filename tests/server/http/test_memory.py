"""No error keeps a decoded picture, even where the garbage collector never comes."""

import gc
import socket
import weakref

import pytest
from PIL import Image
from support.pictures import saved
from support.servers import wait_for

from sam3_triton import Box, InvalidInput, InvalidPrompt, Prompt, images
from sam3_triton.limits import Limits
from sam3_triton.request import DetectRequest
from sam3_triton.server.http import Backend, create_api
from sam3_triton.server.http.api import Front
from sam3_triton.workflows.tiles import segment_tiled

WHOLE = saved(Image.new("RGB", (900, 700), "grey"), "PNG")
WIDE = saved(Image.new("1", (12_000, 10_000)), "PNG")


@pytest.fixture
def pictures(monkeypatch):
    """A weak reference to each picture that is loaded, a tile included."""
    loaded, load = [], Image.Image.load
    monkeypatch.setattr(
        Image.Image, "load", lambda image: loaded.append(weakref.ref(image)) or load(image)
    )
    gc.disable()
    yield loaded
    gc.enable()


def assert_freed(pictures):
    assert pictures
    wait_for(lambda: all(picture() is None for picture in pictures), timeout=10)


@pytest.fixture
def front(connect):
    """The HTTP port in this process, before any Triton."""
    fronts = []

    def start(triton):
        backend = Backend(triton, triton, Limits(), None, 0, lambda: True, lambda: True, str)
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        fronts.append(Front(create_api(backend), listener))
        return connect(url)

    yield start
    for each in fronts:
        each.stop()
    wait_for(lambda: not any(each.running for each in fronts))


def test_too_many_tiles_are_refused_before_decoding(server, front, pipeline, pictures):
    reply = front(server.http).segment(WIDE, prompt="circle", tile=64)
    assert reply.status_code == 400 and "into 52,000; the limit is 10,000" in reply.text
    with pytest.raises(InvalidInput, match="the limit is 10,000"):
        segment_tiled(pipeline, WIDE, "circle", 64)
    with pytest.raises(InvalidInput, match="only negative boxes"):
        segment_tiled(pipeline, WIDE, Prompt("circle", [Box(5, 5, 9, 9, False)]), 4000)
    assert pictures == []


@pytest.mark.parametrize(
    ("image", "fields", "message"),
    [
        (WHOLE, {"prompt": "a b " * 40}, "the limit is 30"),
        (WHOLE, {"boxes": "2000,5,5,5"}, "wholly outside"),
        (WHOLE[:-500], {"prompt": "circle"}, "truncated"),
    ],
    ids=["by the model", "by the tiling", "by the decoder"],
)
def test_a_refused_request_frees_its_picture(server, front, pictures, image, fields, message):
    http = front(server.http)
    assert message in http.segment(image, tile=400, **fields).json()["error"]
    assert_freed(pictures)


def test_a_request_that_times_out_frees_its_picture(front, pictures):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        http = front(f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert http.segment(WHOLE, prompt="circle", tile=400, timeout=0.5).status_code == 504
        wait_for(lambda: pictures)
        assert_freed(pictures)


def test_an_error_that_a_program_keeps_holds_no_picture(pipeline, pictures):
    kept = []
    for call in (
        lambda: images.load(WHOLE[:-500]),
        lambda: pipeline.segment(WHOLE[:-500], "circle"),
        lambda: segment_tiled(pipeline, WHOLE, "a b " * 40, 400),
    ):
        with pytest.raises(InvalidInput) as caught:
            call()
        kept.append(caught.value)
        assert_freed(pictures)


def test_a_failed_request_leaves_no_cycle_in_the_pipeline(pipeline, pictures):
    requests = [DetectRequest.of(images.load(WHOLE), Box(2000, 5, 5, 5))]
    pixels = weakref.ref(requests[0].image)
    assert [type(answer) for answer in pipeline.run_batch(requests)] == [InvalidPrompt]
    with pytest.raises(InvalidInput, match="wholly outside"):
        pipeline.run(requests.pop())
    assert pixels() is None


def test_the_callers_own_error_keeps_its_traceback():
    try:
        raise KeyError
    except KeyError as own:
        with pytest.raises(InvalidInput):
            images.load(WHOLE[:-500])
        assert own.__traceback__
