"""Busy or hung? Judged against a real Triton, with the waits made short."""

import io
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image
from support.scenes import SCENE
from support.servers import metric, stub_process, triton_process, wait_for

from sam3_triton import Client, ServerError
from sam3_triton.server.shared.pulse import PulseWriter
from sam3_triton.server.shared.settings import Supervision
from sam3_triton.server.supervisor import health


@pytest.fixture
def watch(server, monkeypatch):
    """A second watcher of the shared server, which restarts nothing."""
    monkeypatch.setattr(health, "ASLEEP_SECONDS", 1.0)
    monkeypatch.setattr(health, "QUIET_SECONDS", 1.0)
    triton = triton_process(server)
    monkeypatch.setenv("SAM3_SUPERVISION", triton.environ()["SAM3_SUPERVISION"])
    pulses = Path(Supervision.from_environment().pulses)
    port = next(flag for flag in triton.cmdline() if flag.startswith("--http-port=")).split("=")[1]
    watchers = []

    def start(folder=pulses, hang_timeout=100):
        process = SimpleNamespace(exit_code=None, stubs=triton.children)
        watchers.append(health.Health(process, folder, int(port), None, hang_timeout))
        assert first_fault(watchers[-1], lambda: watchers[-1].ready) is None
        return watchers[-1]

    yield start
    for watcher in watchers:
        watcher.close()


def first_fault(watcher, until, timeout=60):
    deadline = time.monotonic() + timeout
    while not (fault := watcher.check()) and not until():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return fault


def after(seconds):
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def test_a_long_request_is_only_hung_past_the_timeout(server, watch):
    with Client(server.grpc) as client, ThreadPoolExecutor(1) as pool:
        ask = partial(client.segment, SCENE, ["circle"] * 250, masks=False)
        seconds = ask().timings["total"] / 1000  # on this machine
        patient, hasty = watch(), watch(hang_timeout=seconds / 4)
        call = pool.submit(ask)
        assert "--hang-timeout" in first_fault(hasty, call.done)
        assert first_fault(patient, call.done) is None
        assert patient.ready and len(call.result())


def test_work_that_no_one_does_is_a_hang(watch, tmp_path):
    watcher = watch(tmp_path)
    PulseWriter(tmp_path).received(1)
    assert (tmp_path / f"{os.getpid()}.pulse").exists()
    assert "done none" in first_fault(watcher, after(20))
    assert not watcher.ready


def test_stages_that_answer_are_life_and_one_that_never_does_is_a_hang(watch, tmp_path):
    watcher, pulse = watch(tmp_path, hang_timeout=3), PulseWriter(tmp_path)
    pulse.received(1)
    for _ in range(8):
        with pulse.calling():
            assert first_fault(watcher, after(0.5)) is None
    with pulse.calling():
        assert "--hang-timeout" in first_fault(watcher, after(20))


def test_a_frozen_tritonserver_is_found_by_the_probe(server, watch):
    watcher = watch()
    watcher._next_probe = 0
    triton = triton_process(server)
    triton.suspend()
    try:
        assert "done none" in first_fault(watcher, after(8))
    finally:
        triton.resume()


def test_real_answers_spare_the_probe(server, watch):
    watcher = watch()
    watcher._next_probe = 0
    with Client(server.grpc) as client:
        client.segment(SCENE, "ring")
        before, sent, done = metric(server, "nv_inference_count"), 0, after(2)
        while not done():
            client.segment(SCENE, "ring")
            sent += 1
            assert watcher.check() is None
    assert metric(server, "nv_inference_count") == before + sent


def test_a_failing_probe_ends_readiness_and_then_the_process(watch, monkeypatch, tmp_path):
    def fail(call, timeout):
        raise ServerError("an illegal memory access")

    monkeypatch.setattr(health, "_RETRY_SECONDS", 0.2)
    watcher = watch(tmp_path)
    monkeypatch.setattr(watcher._transport, "run", fail)
    assert first_fault(watcher, lambda: not watcher.ready) is None
    assert "illegal memory access" in first_fault(watcher, after(20))


def test_running_out_of_memory_fails_one_request(server):
    large = io.BytesIO()
    Image.new("1", (10000, 10000)).save(large, "PNG")  # 400 MB once it is RGB
    stub, restarts = stub_process(server), metric(server, "sam3_restarts")
    usual = stub.rlimit(psutil.RLIMIT_AS)
    with Client(server.grpc, retries=0) as client:
        stub.rlimit(psutil.RLIMIT_AS, (stub.memory_info().vms + 2**27, usual[1]))
        try:
            with pytest.raises(ServerError, match=r"ran out of memory.* request (\w+)") as caught:
                client.segment(large.getvalue(), "circle")
        finally:
            stub.rlimit(psutil.RLIMIT_AS, usual)
        assert len(client.segment(SCENE, "circle"))
    assert "Traceback" not in str(caught.value)
    wait_for(lambda: f"request {str(caught.value).split()[-1]} failed" in server.log())
    assert metric(server, "sam3_restarts") == restarts
