"""The HTTP port's own queue, in front of a Triton that accepts calls and never answers."""

import gzip
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.scenes import SCENE
from support.servers import wait_for

from sam3_triton.limits import Limits
from sam3_triton.server.http import Backend, create_api, create_metrics, intake, v1
from sam3_triton.server.http.api import Front

RAW = {"url": "/v1/segment?prompt=a", "headers": {"Content-Type": "image/png"}}


@pytest.fixture
def stuck(connect):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    triton, api, metrics = (f"http://127.0.0.1:{each.getsockname()[1]}" for each in sockets)
    sockets[0].settimeout(60)
    backend = Backend(
        triton,
        triton,
        Limits(max_bytes=100_000),
        api_key=None,
        max_queue=2,
        is_ready=lambda: True,
        is_live=lambda: True,
        extra_metrics=lambda: "sam3_restarts_total 1",
    )
    fronts = Front(create_api(backend), sockets[1]), Front(create_metrics(backend), sockets[2])
    yield SimpleNamespace(
        backend=backend,
        triton=sockets[0],
        address=sockets[1].getsockname(),
        http=connect(api),
        metrics=connect(metrics),
        holds=lambda count: f"sam3_http_in_flight {count}.0" in backend.http_metrics.text(),
    )
    sockets[0].close()
    for front in fronts:
        front.stop()
    wait_for(lambda: not any(front.running for front in fronts))


def start_upload(stuck, length, sent=b""):
    caller = socket.create_connection(stuck.address, timeout=60)
    head = f"POST {RAW['url']} HTTP/1.1\r\nHost: a\r\nContent-Type: image/png\r\n"
    caller.sendall(f"{head}Content-Length: {length}\r\n\r\n".encode() + sent)
    return caller


def read_until_closed(connection):
    connection.settimeout(60)
    with connection, connection.makefile("rb") as file:
        return file.read()


def test_a_full_queue_refuses_and_a_dead_triton_frees_it(stuck):
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(stuck.http.segment, prompt="a") for _ in range(2)]
        calls = [stuck.triton.accept()[0] for _ in waiting]
        reply = stuck.http.segment(prompt="a")
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
        assert "overloaded: its queue holds 2 requests; the limit is 2" in reply.text
        assert stuck.http.get("/v2/health/ready").is_success
        for call in calls:
            call.close()
        assert [future.result().status_code for future in waiting] == [503, 503]
    assert stuck.holds(0)


@pytest.mark.parametrize("fields", [{}, {"tile": 200}])
def test_a_timeout_ends_the_wait(stuck, fields):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(stuck.http.segment, prompt="a", timeout=1.5, **fields)
        assert read_until_closed(stuck.triton.accept()[0]).startswith(b"POST /v2/models/pipeline")
    assert reply.result().status_code == 504 and "timeout of 1.5 s" in reply.result().text


def test_tritons_timeout_parameter_is_honoured(stuck):
    image = {"name": "image", "datatype": "UINT8", "shape": [1, 1], "data": [0]}
    body = {"inputs": [image], "parameters": {"timeout": 50_000}}
    assert stuck.http.post("/v2/models/pipeline/infer", json=body).status_code == 504


def test_a_caller_who_leaves_frees_its_place(stuck):
    with start_upload(stuck, SCENE.stat().st_size, SCENE.read_bytes()):
        call = stuck.triton.accept()[0]
    read_until_closed(call)
    wait_for(lambda: 'status="499"' in stuck.backend.http_metrics.text() and stuck.holds(0))


def test_a_stalled_upload_loses_its_place(stuck, monkeypatch):
    monkeypatch.setattr(intake, "STALL_SECONDS", 0.1)
    reply = read_until_closed(start_upload(stuck, 100, b"abc"))
    assert b" 408 " in reply and b"stopped arriving" in reply and stuck.holds(0)


def test_a_large_body_is_refused_however_it_is_sent(stuck):
    with start_upload(stuck, 10**12) as caller:
        assert b" 413 " in caller.recv(1000)  # before any of it
    chunked = stuck.http.post(**RAW, content=iter([bytes(100_000)] * 30))
    headers = RAW["headers"] | {"Content-Encoding": "gzip"}
    inflating = stuck.http.post(RAW["url"], headers=headers, content=gzip.compress(bytes(10**7)))
    for reply in chunked, inflating:
        assert reply.status_code == 413 and "the limit is 2,100,000" in reply.text


def test_bodies_share_a_budget_of_memory(stuck, monkeypatch):
    monkeypatch.setattr(intake, "BYTES_AT_ONCE", 1000)
    with start_upload(stuck, SCENE.stat().st_size, SCENE.read_bytes()), stuck.triton.accept()[0]:
        reply = stuck.http.segment(prompt="a")
    assert reply.status_code == 503 and "bytes; the limit is 1,000" in reply.text


def test_while_triton_is_down_health_and_metrics_still_answer(stuck):
    stuck.triton.close()
    stuck.backend.is_ready = lambda: False
    assert stuck.http.get("/v2/health/live").is_success
    for path in "/v2/health/ready", "/v2/models/pipeline/ready", "/v2/models/pipeline/config":
        assert stuck.http.get(path).status_code == 503
    assert "not ready" in stuck.http.segment(prompt="a").json()["error"]
    assert "\nsam3_restarts_total 1\n" in stuck.metrics.get("/metrics").text
    stuck.backend.is_live = lambda: False
    assert stuck.http.get("/v2/health/live").status_code == 503


def test_a_bug_shows_the_caller_only_a_request_id(stuck, monkeypatch):
    monkeypatch.setattr(v1, "_detect_request", lambda *_: {}["a secret"])
    reply = stuck.http.segment(prompt="a")
    message = f"internal error; see request {reply.headers['X-Request-Id']} in the log"
    assert (reply.status_code, reply.json()) == (500, {"error": message}) and stuck.holds(0)
