"""One server with a key, TLS and low limits."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc as stock
from support.scenes import SCENE
from support.servers import (
    admin_key_file,
    assert_gone,
    holdable,
    metric,
    occupied,
    traces,
    triton_process,
    wait_for,
)
from tritonclient.utils import InferenceServerException

from sam3_triton import Box, Client, InvalidInput, Prompt, ServerUnavailable
from sam3_triton.cli.main import main
from sam3_triton.errors import AuthenticationError, Overloaded
from sam3_triton.server.launch import launched

KEY = "s3cret:with,odd=signs+/=="
LIMITS = "--max-bytes=100000 --max-pixels=1000000 --max-prompts=100 --max-boxes=2 --max-queue=4"


@pytest.fixture(scope="module")
def guarded(certificate):
    tls = ["--tls-cert", certificate[0], "--tls-key", certificate[1]]
    flags = ["--checkpoint=demo", "--device=cpu", *LIMITS.split(), *tls]
    with holdable(*flags, env={"SAM3_API_KEY": f"{KEY}\n"}) as server:
        yield server


@pytest.fixture(params=["grpc", "http"])
def url(request, guarded):
    return getattr(guarded, request.param)


@pytest.fixture
def client(guarded, certificate):
    with Client(guarded.grpc, api_key=KEY, ca_file=certificate[0], retries=0) as client:
        yield client


def test_the_key_and_the_authority_come_from_the_environment(url, certificate, monkeypatch, capsys):
    monkeypatch.setenv("SAM3_API_KEY", KEY)
    monkeypatch.setenv("SAM3_CA_FILE", str(certificate[0]))
    with pytest.raises(SystemExit, match="0"):
        main(["segment", str(SCENE), "--prompt=circle", "--url", url, "--json"])
    assert '"label": "circle"' in capsys.readouterr().out


@pytest.mark.parametrize(("key", "words"), [(None, "needs an API key"), (KEY[:-1], "refused")])
def test_a_wrong_key_is_never_retried(url, certificate, key, words, monkeypatch):
    with Client(url, api_key=key, ca_file=certificate[0]) as client:
        monkeypatch.setattr("sam3_triton.attempts.Attempts.pause_after", pytest.fail)
        for call in (client.info, lambda: client.segment(SCENE, "circle")):
            with pytest.raises(AuthenticationError, match=words):
                call()


def test_an_unknown_certificate_is_refused(url):
    with Client(url, api_key=KEY) as client, pytest.raises(AuthenticationError, match="CA_FILE"):
        client.info()


def test_plain_text_is_refused(url):
    plain = url.replace("s://", "://")
    with Client(plain, retries=0) as client, pytest.raises(ServerUnavailable, match="without TLS"):
        client.info()


def test_only_health_answers_over_grpc_without_the_right_key(guarded, certificate):
    target = guarded.grpc.removeprefix("grpcs://")
    with stock.InferenceServerClient(target, ssl=True, root_certificates=certificate[0]) as triton:
        use = [
            triton.get_server_metadata,
            triton.get_inference_statistics,
            lambda **key: triton.get_model_metadata("pipeline", **key),
            lambda **key: triton.get_model_config("pipeline", **key),
        ]
        admin = [
            triton.get_model_repository_index,
            triton.get_system_shared_memory_status,
            triton.get_cuda_shared_memory_status,
            triton.unregister_system_shared_memory,
            triton.get_log_settings,
            triton.get_trace_settings,
            lambda **key: triton.load_model("pipeline", **key),
            lambda **key: triton.unload_model("pipeline", **key),
        ]
        assert triton.is_server_live() and triton.is_server_ready()
        user = {"triton-grpc-protocol-api-key": KEY, "triton-grpc-protocol-admin-key": KEY}
        for calls, headers in ((use + admin, {}), (admin, user)):
            for call in calls:
                with pytest.raises(InferenceServerException, match="restricted"):
                    call(headers=headers)
        assert all(call(headers=user) for call in use)

        replies = []
        triton.start_stream(lambda result, error: replies.append(error))
        assert "restricted" in str(wait_for(lambda: replies)[0])


def test_tritons_private_port_needs_the_key_too(guarded):
    flags = triton_process(guarded).cmdline()
    port = next(flag for flag in flags if flag.startswith("--http-port=")).partition("=")[2]
    reply = httpx.get(f"http://127.0.0.1:{port}/v2/models/pipeline/config", trust_env=False)
    assert reply.status_code == 403


def test_shared_memory_works_behind_both_keys(guarded, certificate):
    target = guarded.grpc.removeprefix("grpcs://")  # an authority given outright means TLS
    with Client(target, api_key=KEY, ca_file=certificate[0], shared_memory=True) as client:
        assert len(client.segment(SCENE, "circle"))


@pytest.mark.parametrize(
    ("image", "prompts", "message"),
    [
        (b"x" * 100001, "ring", "100,001 bytes; the limit is 100,000"),
        (np.zeros((1001, 1000, 3), np.uint8), "ring", "1,001,000 pixels.*limit is 1,000,000"),
        (SCENE, ["ring"] * 101, "101 prompts; the limit is 100"),
        (SCENE, Prompt("ring", [Box(5, 5, 9, 9)] * 3), "3 boxes; the limit is 2"),
    ],
    ids=["bytes", "pixels", "prompts", "boxes"],
)
def test_limits(client, image, prompts, message):
    with pytest.raises(InvalidInput, match=message):
        client.segment(image, prompts)


def test_overload_is_refused_and_shows_in_the_queue_time(guarded, client, certificate):
    answered = metric(guarded, "sam3_requests", outcome="ok")
    queued = metric(guarded, "nv_inference_queue_duration_us")
    with ThreadPoolExecutor(30) as pool:
        with occupied(guarded, api_key=KEY, ca_file=certificate[0]):
            calls = [pool.submit(client.segment, SCENE, "circle") for _ in range(30)]
            wait_for(lambda: sum(call.done() for call in calls) >= 26)
            assert metric(guarded, "sam3_requests", outcome="ok") == answered, "refusals waited"
        refused = [call.exception() for call in calls if call.exception()]
    assert {type(error) for error in refused} == {Overloaded}
    assert "requests are waiting; the limit is 4" in str(refused[0])
    assert len(refused) == 30 - 4
    assert all(len(call.result()) for call in calls if not call.exception())
    assert metric(guarded, "sam3_requests", outcome="overloaded") == len(refused)
    assert metric(guarded, "nv_inference_queue_duration_us") > queued + 100_000
    assert guarded.is_ready() and len(client.segment(SCENE, "circle"))


def test_keys_stay_out_of_sight_and_ctrl_c_leaves_nothing(guarded):
    """Last, since it stops the server."""
    secrets = [KEY, admin_key_file(guarded).read_text()]
    processes, files = traces(guarded)
    commands = " ".join(" ".join(process.cmdline()) for process in processes)
    guarded.process.send_signal(signal.SIGINT)
    assert guarded.process.wait(30) == 0
    assert_gone(processes, files)
    assert "Traceback" not in guarded.log()
    assert not any(secret in guarded.log() + commands for secret in secrets)


def test_the_keys_are_hidden_before_any_model_starts_to_load():
    with launched(["--checkpoint=demo", "--device=cpu"], {"SAM3_API_KEY": KEY}) as server:
        family = psutil.Process(server.process.pid)

        def first_stub():
            with suppress(psutil.Error):
                children = family.children(recursive=True)
                return next((x for x in children if x.parent().name() == "tritonserver"), None)

        flags = " ".join(wait_for(first_stub).parent().cmdline())
        assert "--grpc-restricted-protocol" in flags and KEY not in flags
        assert admin_key_file(server).read_text() not in flags
