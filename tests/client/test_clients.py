import asyncio
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as stock
from PIL import Image
from support import scenes
from support.scenes import SCENE
from support.servers import metric, occupied, wait_for
from tritonclient.utils import InferenceServerException

from sam3_triton import (
    AsyncClient,
    Box,
    Client,
    DeadlineExceeded,
    InvalidImage,
    InvalidInput,
    InvalidPrompt,
    Prompt,
    ServerUnavailable,
)
from sam3_triton.host.ports import free_ports
from sam3_triton.workflows.tiles import segment_tiled


@pytest.fixture(params=["grpc", "http"])
def url(request, server):
    return getattr(server, request.param)


def assert_same(found, wanted):
    assert found.labels == wanted.labels
    np.testing.assert_allclose(found.scores, wanted.scores, atol=1e-4)
    np.testing.assert_allclose(found.boxes, wanted.boxes, atol=0.01)
    assert (found.rles, found.semantic_rles) == (wanted.rles, wanted.semantic_rles)


@pytest.mark.parametrize(
    "options", [{}, {"masks": False, "conf": 0.2}, {"semantic": True, "max_detections": 2}]
)
def test_answers_as_in_process(url, pipeline, options):
    x1, y1, x2, y2 = pipeline.segment(SCENE, "circle").boxes[0].tolist()
    prompts = ["circle", Prompt("square", conf=0.3), Prompt(boxes=[Box(x1, y1, x2 - x1, y2 - y1)])]
    with Client(url) as client:
        found = client.segment(SCENE, prompts, **options)
    assert len(found) >= 2
    assert_same(found, pipeline.segment(SCENE, prompts, **options))
    assert 0 < found.timings["total"] < found.timings["round_trip"]


def test_the_address_that_curl_takes(server):
    with Client(f"{server.http}/v1/segment") as client:
        assert len(client.segment(SCENE, "circle")) == 3


def test_nothing_found(url):
    with Client(url) as client:
        found = client.segment(SCENE, "person")
    assert (len(found), found.boxes.shape, found.to_dict()["detections"]) == (0, (0, 4), [])


def test_exemplar_travels_both_ways(url, pipeline):
    x1, y1, x2, y2 = pipeline.segment(SCENE, "circle").boxes[0].tolist()
    with Client(url) as client:
        exemplar = client.exemplar(SCENE, Box(x1, y1, x2 - x1, y2 - y1), "coin")
        found = client.segment(SCENE, Prompt(exemplar=exemplar))
    assert set(found.labels) == {"coin"}


def test_threads_share_a_client_and_a_bad_request_fails_alone(url):
    def ask(number):
        if number % 3 == 0:
            with pytest.raises(InvalidInput, match=r"has \d+ tokens; the limit is 30"):
                client.segment(SCENE, "ring " * 40)
        else:
            scenes.assert_matches(scenes.ask(client, scenes.CASES[number]), scenes.CASES[number])

    with Client(url, retries=0) as client, ThreadPoolExecutor(12) as pool:
        list(pool.map(ask, range(18)))


def test_async(url, pipeline):
    async def ask():
        async with AsyncClient(url) as client:
            assert await client.is_ready()
            assert await client.info() == pipeline.info()
            with pytest.raises(InvalidInput, match="damaged"):
                await client.segment(b"not an image", "ring")
            return await asyncio.gather(*(scenes.ask(client, case) for case in scenes.CASES[:6]))

    for found, case in zip(asyncio.run(ask()), scenes.CASES[:6], strict=True):
        scenes.assert_matches(found, case)


def test_request_over_4_mb(url, pipeline):
    pixels = np.asarray(Image.open(SCENE).convert("RGB").resize((1600, 1200)))
    with Client(url) as client:
        found = client.segment(pixels, "circle")
    assert pixels.nbytes > 2**22 and len(found)
    assert_same(found, pipeline.segment(pixels, "circle"))


def test_a_request_whose_deadline_passes_in_the_queue_is_not_run(holdable_server):
    server = holdable_server

    async def ask(url):
        async with AsyncClient(url) as client:
            await client.segment(SCENE, "ring", timeout=0.15)

    answered = metric(server, "sam3_requests", outcome="ok")
    expired = metric(server, "sam3_requests", outcome="expired")
    with Client(server.grpc) as grpc, Client(server.http) as http:
        assert grpc.is_ready() and http.is_ready()
        with occupied(server):
            for client in (grpc, http):
                with pytest.raises(DeadlineExceeded, match="before the deadline"):
                    client.segment(SCENE, "ring", timeout=0.15)
                with pytest.raises(DeadlineExceeded):
                    asyncio.run(ask(client.url))
            wait_for(lambda: metric(server, "sam3_http_in_flight") == 0)  # it has seen them leave
        assert len(grpc.segment(SCENE, "circle"))
    wait_for(lambda: metric(server, "sam3_requests", outcome="expired") > expired)
    wait_for(lambda: metric(server, "sam3_requests", outcome="ok") == answered + 3, timeout=5)


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_no_server(scheme):
    with Client(f"{scheme}127.0.0.1:{free_ports(1)[0]}", retries=1) as client:
        assert not client.is_ready()
        with pytest.raises(ServerUnavailable, match="Is `sam3 serve` running"):
            client.segment(SCENE, "ring")


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_a_port_that_never_speaks(scheme):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        Client(f"{scheme}127.0.0.1:{silent.getsockname()[1]}", timeout=0.3) as client,
        pytest.raises(DeadlineExceeded),
    ):
        client.segment(SCENE, "ring")


def test_the_other_protocols_port(server):
    for url in (server.http.removeprefix("http://"), f"http://{server.grpc}"):
        with (
            Client(url, retries=0) as client,
            pytest.raises(ServerUnavailable, match="is this its"),
        ):
            client.segment(SCENE, "ring")


def stock_inputs(rows=1):
    image = np.tile(np.fromfile(SCENE, np.uint8), (rows, 1))
    prompts = np.array([[b"circle"]] * rows, object)
    return [
        stock.InferInput("image", image.shape, "UINT8").set_data_from_numpy(image),
        stock.InferInput("prompts", prompts.shape, "BYTES").set_data_from_numpy(prompts),
    ]


def test_stock_tritonclient(server, pipeline):
    with stock.InferenceServerClient(server.grpc) as client:
        outputs = [stock.InferRequestedOutput(name) for name in ("scores", "masks")]
        reply = client.infer("pipeline", stock_inputs(), outputs=outputs, request_id="my\nid-7")
        with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*leading axis of 2"):
            client.infer("pipeline", stock_inputs(rows=2))
    wanted = pipeline.segment(SCENE, "circle")
    np.testing.assert_allclose(reply.as_numpy("scores")[0], wanted.scores, atol=1e-4)
    assert [counts.decode() for counts in reply.as_numpy("masks")[0]] == wanted.rles
    assert reply.as_numpy("boxes") is None
    wait_for(lambda: "request my_id-7 ok in" in server.log())


def test_metrics_count_stages_caches_and_errors(server):
    def counts():
        return np.array(
            [
                metric(server, "sam3_stage_seconds_count", stage="vision"),
                metric(server, "sam3_stage_seconds_count", stage="decoder"),
                metric(server, "sam3_cache_lookups", cache="image", result="miss"),
                metric(server, "sam3_cache_lookups", cache="image", result="hit"),
                metric(server, "sam3_requests", outcome="invalid"),
            ]
        )

    before = counts()
    unseen = np.full((41, 43, 3), 7, np.uint8)
    with Client(server.grpc) as client:
        for _ in range(3):
            client.segment(unseen, "ring")
        with pytest.raises(InvalidInput):
            client.segment(unseen, "ring " * 40)
    wait_for(lambda: (counts() - before).tolist() == [1, 3, 1, 2, 1], timeout=10)
    assert metric(server, "sam3_ready") == 1


def test_the_client_and_the_servers_parent_import_no_torch():
    code = (
        "import sys, sam3_triton.server.serve, sam3_triton.server.launch, sam3_triton.client.grpc,"
        "sam3_triton.client.shared_memory; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_empty_batch_is_refused_and_not_left_waiting(server):
    empty = stock.InferInput("image", (0, 5), "UINT8")
    empty.set_data_from_numpy(np.zeros((0, 5), np.uint8))
    with (
        stock.InferenceServerClient(server.grpc) as client,
        pytest.raises(InferenceServerException, match="INVALID_ARGUMENT"),
    ):
        client.infer("pipeline", [empty], client_timeout=10)
    assert server.is_ready()


def test_an_async_client_works_in_one_event_loop_after_another(url):
    client = AsyncClient(url)
    assert [len(asyncio.run(client.segment(SCENE, "circle"))) for _ in range(3)] == [3] * 3
    asyncio.run(client.close())


def test_tiles_are_an_option_of_every_segmenter(url, pipeline):
    async def ask():
        async with AsyncClient(url) as client:
            return await client.segment(SCENE, "circle", tile=400, conf=0.6)

    wanted = segment_tiled(pipeline, SCENE, "circle", 400, conf=0.6)
    assert wanted.scores.tolist() != pipeline.segment(SCENE, "circle", conf=0.6).scores.tolist()
    with Client(url) as client:
        answers = [x.segment(SCENE, "circle", tile=400, conf=0.6) for x in (client, pipeline)]
    for found in (*answers, asyncio.run(ask())):
        np.testing.assert_allclose(found.boxes, wanted.boxes, atol=0.01)
        np.testing.assert_allclose(found.scores, wanted.scores, atol=1e-4)


def test_errors_keep_their_type_across_the_wire(url):
    with Client(url) as client:
        with pytest.raises(InvalidImage, match=r"^the image is damaged.*[^]]$"):
            client.segment(b"no image", "circle")
        with pytest.raises(InvalidPrompt, match=r"the limit is 30$") as caught:
            client.segment(SCENE, ["circle", "ring " * 40 + "[overloaded]"])
    assert caught.value.number == 2
