"""Faults under load: no call hangs, and service returns by itself."""

import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import scenes, tracks
from support.scenes import SCENE
from support.servers import (
    assert_gone,
    holdable,
    metric,
    occupied,
    stub_process,
    traces,
    triton_process,
    wait_for,
)

from sam3_triton import Client, ServerUnavailable
from sam3_triton.server.supervisor import health


@pytest.fixture(scope="module")
def fragile():
    with holdable("--checkpoint=demo", "--device=cpu", "--stream-timeout=10") as server:
        yield server


@contextmanager
def streaming(server):
    """A stream is cut in the middle by the block, and must go on with the same ids."""
    steps = tracks.steps_of("drift", clicked=True)
    with Client(server.grpc, shared_memory=True) as client, client.track("ring") as stream:
        answers = stream.steps(steps[:12:2])
        before = [next(answers) for _ in range(3)][-1]
        yield
        after = list(answers)[-1]
    tracks.assert_same_objects(before, after, "drift", (4, 10))


def test_a_killed_clients_stream_is_freed(fragile):
    script = f"""from sam3_triton import Client, demo
from itertools import repeat
for _ in Client({fragile.grpc!r}).track("ring").steps(repeat(demo.SAMPLE)): pass"""
    with subprocess.Popen([sys.executable, "-c", script]) as client:
        try:
            wait_for(lambda: metric(fragile, "sam3_tracking", kind="objects"), 120)
        finally:
            client.kill()
    wait_for(lambda: not metric(fragile, "sam3_tracking"))
    assert "Freed 1 streams" in fragile.log() and not metric(fragile, "sam3_restarts")


@pytest.mark.parametrize("victim", [lambda x: stub_process(x, "tracker"), triton_process])
def test_a_stream_outlives_its_server(fragile, victim, caplog):
    restarts = metric(fragile, "sam3_restarts")
    with streaming(fragile):
        victim(fragile).kill()
    assert "going on from its last masks" in caplog.text
    assert metric(fragile, "sam3_restarts") == restarts + 1


@contextmanager
def load(server):
    """Three kinds of client ask without pause. A late or wrong answer fails the test."""
    answers, done = Counter(), threading.Event()

    def ask(number, url, shared_memory):
        case = scenes.CASES[number * 9]
        with Client(url, timeout=25, retries=0, shared_memory=shared_memory) as client:
            while not done.is_set():
                try:
                    scenes.assert_matches(scenes.ask(client, case), case)
                    answers[number] += 1
                except ServerUnavailable:
                    done.wait(0.2)

    def all_are_answered():
        before = answers.copy()
        wait_for(lambda: len(answers - before) == 3 or any(call.done() for call in calls), 120)

    kinds = [(server.grpc, False), (server.grpc, True), (server.http, False)]
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(ask, number, *kind) for number, kind in enumerate(kinds)]
        try:
            all_are_answered()
            yield
            all_are_answered()
        finally:
            done.set()
        for call in calls:
            call.result()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda server: stub_process(server).kill(), "a Python model's process died"),
        (lambda server: triton_process(server).kill(), "tritonserver ended with signal 9 (Killed)"),
        # Triton itself may crash of this before the supervisor gives up.
        (lambda server: stub_process(server).suspend(), ""),
    ],
    ids=["stub killed", "tritonserver killed", "stub hung"],
)
def test_service_returns(fragile, fault, words):
    restarts = metric(fragile, "sam3_restarts")
    old = [triton_process(fragile), stub_process(fragile)]
    shared = [file for file in traces(fragile)[1] if file.is_relative_to("/dev/shm")]
    with load(fragile):
        answered = metric(fragile, "sam3_requests", outcome="ok")
        fault(fragile)
        wait_for(lambda: not fragile.is_ready(), timeout=10)
        wait_for(fragile.is_ready, timeout=120)
    assert f"Not ready: {words}" in fragile.log()
    assert metric(fragile, "sam3_restarts") == restarts + 1
    assert metric(fragile, "sam3_requests", outcome="ok") > answered, "counters began again"
    assert_gone(old, shared)


def assert_drains(server):
    def ask(url):
        with Client(url, retries=0) as client:
            return client.segment(SCENE, ["circle", "square"], use_cache=False).labels

    def latecomer():
        with Client(server.grpc, retries=0) as client, pytest.raises(ServerUnavailable):
            while True:
                client.segment(SCENE, "circle")

    wanted = ask(server.grpc)
    left = traces(server)
    with ThreadPoolExecutor(13) as pool:
        with occupied(server):
            calls = [pool.submit(ask, url) for url in [server.http] * 2 + [server.grpc] * 10]
            wait_for(lambda: metric(server, "sam3_http_in_flight") == 2)
            wait_for(
                lambda: metric(server, "nv_inference_pending_request_count", model="pipeline") == 12
            )
            server.process.terminate()
            wait_for(lambda: not server.is_ready())
        endless = pool.submit(latecomer)
        assert [call.result() for call in calls] == [wanted] * 12
        assert server.process.wait(30) == 0
        endless.result()
    assert "unanswered" not in server.log()
    assert_gone(*left)


def test_sigterm_drains(fragile):
    """After the others, since it stops their server."""
    assert_drains(fragile)


@pytest.fixture(scope="module")
def fragile_split():
    with holdable("--checkpoint=demo", "--device=cpu", "--split") as server:
        yield server


@pytest.mark.slow
def test_a_stage_that_works_while_every_stub_sleeps_is_no_hang(fragile_split):
    """As a plan does, on the GPU."""
    held = Path(triton_process(fragile_split).environ()["HELD_REQUESTS"])
    (held / "decoder").write_text(str(health.ASLEEP_SECONDS + 3))
    with Client(fragile_split.grpc, retries=0) as client:
        found = client.segment(SCENE, "circle", use_cache=False)
    assert len(found) and not (held / "decoder").exists()
    assert metric(fragile_split, "sam3_restarts") == 0


@pytest.mark.slow
def test_sigterm_drains_a_split_server(fragile_split):
    assert_drains(fragile_split)
