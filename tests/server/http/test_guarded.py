"""A server with an API key, under a memory cap."""

import re
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from PIL import Image
from support.pictures import black_png, saved
from support.scenes import SCENE
from support.servers import holdable, metric, occupied, wait_for

from sam3_triton import Client, DeadlineExceeded, InvalidInput

KEY = "a-key-for-this-test"
SIGNED = {"Authorization": f"Bearer {KEY}"}
HEALTH = ["/v2/health/live", "/v2/health/ready"]
MODELS = [
    f"/v2/models/pipeline{version}{tail}"
    for version in ("", "/versions/1")
    for tail in ("", "/config", "/ready", "/infer")
]
DOCS = ["/", "/docs", "/docs/swagger-ui.css", "/openapi.json"]
GUARDED = ["/v1/segment", "/v2", *MODELS, *DOCS, "/v2/repository/index", "/v2/health/live/"]
HEADROOM = 350_000_000  # less than a 20,000 x 20,000 picture needs at one byte a pixel


@pytest.fixture(scope="module")
def guarded():
    with holdable("--checkpoint=demo", "--device=cpu", env={"SAM3_API_KEY": KEY}) as server:
        yield server
        assert KEY not in server.log() and "Traceback" not in server.log()
        assert server.log().count("Loading pipeline") == 1  # nothing made it restart


@pytest.fixture
def signed(guarded, connect):
    return connect(guarded.http, headers=SIGNED)


@pytest.fixture
def capped(guarded, signed):
    signed.segment(prompt="circle")
    parent = psutil.Process(guarded.process.pid)
    before = {p: p.rlimit(resource.RLIMIT_DATA) for p in (parent, *parent.children(recursive=True))}
    for process, (_, hard) in before.items():
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + HEADROOM, hard))
    yield
    for process, limit in before.items():
        process.rlimit(resource.RLIMIT_DATA, limit)


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer wrong", f"Bearer {KEY}x", KEY, "Basic é"])
def test_only_health_and_metrics_answer_without_the_key(guarded, connect, header):
    http = connect(guarded.http, headers={"Authorization": header.encode()} if header else {})
    for path in GUARDED:
        for reply in http.get(path, params={"key": KEY}), http.post(path, json={}):
            assert reply.status_code == 401 and "API key" in reply.json()["error"], path
    assert all(http.get(path).is_success for path in HEALTH)
    assert "nv_inference_count" in connect(guarded.metrics).get("/metrics").text


def test_the_key_opens_everything_and_as_a_password_only_the_docs(guarded, connect, signed):
    assert len(signed.segment(prompt="circle").json()["detections"]) == 3
    assert signed.get("/v2/models/pipeline/config").is_success
    browser = connect(guarded.http, auth=("anyone", KEY), follow_redirects=True)
    assert all(browser.get(path).is_success for path in DOCS)
    assert browser.segment(prompt="circle").status_code == 401


def test_huge_requests_are_refused_and_the_next_works(guarded, connect, signed, capped):
    form = {"content": b"a=" + b"b" * 5_000_000}
    form["headers"] = {"Content-Type": "application/x-www-form-urlencoded"}
    ports = [(signed, [*GUARDED, *HEALTH]), (connect(guarded.metrics), ["/", "/metrics"])]
    for caller, paths in ports:
        for path in paths:
            reply = caller.post(path, **form)
            assert reply.is_client_error and reply.json()["error"], path
    assert connect(guarded.metrics).request("GET", "/metrics", **form).is_success

    many = [f"thing {number}" for number in range(1000)]
    for image, prompts, message in [
        (black_png(20_000), ["circle"], "400,000,000 pixels (20000 x 20000); the limit is 120,"),
        (SCENE, many, "1000 prompts; the limit is 256"),
    ]:
        reply = signed.segment(image, prompt=",".join(prompts))
        assert reply.status_code == 400 and message in reply.text
        for url in guarded.grpc, guarded.http:
            with Client(url, api_key=KEY, retries=0) as client:
                with pytest.raises(InvalidInput, match=re.escape(message)):
                    client.segment(image, prompts)
                assert len(client.segment(SCENE, "circle")) == 3


def test_many_masks_of_a_large_picture_need_no_memory_for_each(signed, capped):
    """At one byte a pixel, these masks would fill the cap five times."""
    large = saved(Image.open(SCENE).resize((3500, 2600), Image.Resampling.NEAREST), "JPEG")
    prompt = ",".join(f"circle {number}" for number in range(7))
    reply = signed.segment(large, prompt=prompt, conf=0, max_detections=200)
    assert [entry["mask"]["size"] for entry in reply.json()["detections"]] == [[2600, 3500]] * 200


@pytest.mark.parametrize("route", ["/v1", "/v2"])
def test_a_request_that_times_out_in_the_queue_is_not_run(guarded, signed, route):
    def count(outcome):
        return metric(guarded, "sam3_requests", outcome=outcome)

    expired = count("expired")
    with occupied(guarded, api_key=KEY), Client(guarded.http, api_key=KEY) as client:
        if route == "/v1":
            assert signed.segment(prompt="ring", timeout=0.3).status_code == 504
        else:
            with pytest.raises(DeadlineExceeded):
                client.segment(SCENE, "ring", timeout=0.3)
        wait_for(lambda: metric(guarded, "sam3_http_in_flight") == 0)  # it has seen them leave
    wait_for(lambda: count("expired") == expired + 1, timeout=10)


def test_schemathesis_finds_no_server_error(guarded, tmp_path):
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance,ignored_auth"
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{guarded.http}/openapi.json",
    ]
    command += [f"--header=Authorization: Bearer {KEY}", f"--checks={checks}", "--seed=1"]
    command += ["--max-examples=15", "--phases=examples,fuzzing", "--no-color"]
    # 504 is the right answer to the tiny timeouts that it makes up.
    settings = '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "4xx", "504"]\n'
    (tmp_path / "schemathesis.toml").write_text(settings)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Tested: 9" in done.stdout, done.stdout[-5000:] + done.stderr
