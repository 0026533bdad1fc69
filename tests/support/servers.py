"""Real servers for tests."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from sam3_triton import Client
from sam3_triton.host import keys
from sam3_triton.server.launch import launched
from support import scenes
from support.clicks import check_all_clicks


@contextmanager
def serve(*flags, env=None):
    """`sam3 serve` on free ports, once it is ready: a `launch.RunningServer`."""
    with launched([str(flag) for flag in flags], env) as server:
        server.wait_until_ready(timeout=540)
        yield server


@contextmanager
def holdable(*flags, env=None):
    """`serve`, for a server that can be `occupied`."""
    hooks = str(Path(__file__).with_name("holding"))
    path = os.pathsep.join(filter(None, [hooks, os.environ.get("PYTHONPATH")]))
    with (
        TemporaryDirectory() as held,
        serve(*flags, env={"PYTHONPATH": path, "HELD_REQUESTS": held, **(env or {})}) as server,
    ):
        yield server


def triton_process(server):
    children = psutil.Process(server.process.pid).children()
    return next(child for child in children if child.name() == "tritonserver")


def stub_process(server, model="pipeline"):
    stubs = triton_process(server).children()
    return next(stub for stub in stubs if f"/{model}/1/model.py" in " ".join(stub.cmdline()))


def metric(server, name, **labels):
    """The sum of the samples that have these labels."""
    text = httpx.get(f"{server.metrics}/metrics", trust_env=False, timeout=30).text
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name in (name, f"{name}_total") and labels.items() <= sample.labels.items()
    )


def wait_for(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.05)
    return result


def traces(server):
    """The processes and files of a running server, for `assert_gone`."""
    triton = triton_process(server)
    prefix = triton.cmdline()[-1].rpartition("=")[2]
    files = list(Path("/dev/shm").glob(f"{prefix}*"))
    assert files
    files += [Path(triton.environ()["PROMETHEUS_MULTIPROC_DIR"]).parent, admin_key_file(server)]
    assert all(file.exists() for file in files)
    return psutil.Process(server.process.pid).children(recursive=True), files


def assert_gone(processes, files):
    def running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    wait_for(lambda: not any(map(running, processes)), timeout=15)
    assert [file for file in files if file.exists()] == []


def admin_key_file(server):
    return keys.admin_key_file(int(server.grpc.rpartition(":")[2]))


@contextmanager
def occupied(server, **client_options):
    """Both workers of a `holdable` server have a request until the block ends, so others queue.

    Stopping the stub would not do: after a second Triton gives it up, and may crash.
    """
    held = Path(triton_process(server).environ()["HELD_REQUESTS"])
    with Client(server.grpc, retries=0, **client_options) as client, ThreadPoolExecutor(2) as pool:
        calls = []
        try:
            for _ in range(2):  # one by one, so that they are not one batch
                calls.append(pool.submit(client.segment, scenes.SCENE, ["hold", "circle"]))
                wait_for(lambda: len(list(held.iterdir())) == len(calls))
            yield
        finally:
            for file in held.iterdir():
                file.unlink()
        assert all(len(call.result()) for call in calls)


def check_all_cases(server, tolerances, threads=6):
    def check(case):
        scenes.assert_matches(scenes.ask(client, case, use_cache=False), case, **tolerances)

    with Client(server.grpc, retries=0) as client, ThreadPoolExecutor(threads) as pool:
        assert len(list(pool.map(check, scenes.CASES))) == 48
        check_all_clicks(client, threads)
        return client.info()
