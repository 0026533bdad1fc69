import asyncio
import copy
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as stock
from PIL import Image
from support import scenes
from support.scenes import SCENE
from support.servers import admin_key_file, metric, occupied, wait_for

from sam3_triton import AsyncClient, Client, DeadlineExceeded, InvalidInput
from sam3_triton.client import shared_memory
from sam3_triton.errors import AuthenticationError

OTHERS = set()  # the names of the regions that other tests' clients hold on the shared server


def regions(server):
    headers = {"triton-grpc-protocol-admin-key": admin_key_file(server).read_text()}
    with stock.InferenceServerClient(server.grpc) as client:
        status = client.get_system_shared_memory_status(headers=headers)
    return [region for region in status.regions.values() if region.name not in OTHERS]


@pytest.fixture(autouse=True)
def _only_its_own(server):
    OTHERS.update(region.name for region in regions(server))


def test_a_client_that_is_dropped_unclosed_leaves_no_region(server):
    client = Client(server.grpc, shared_memory=True)
    client.segment(SCENE, "ring", use_cache=False)
    assert regions(server)
    del client
    gc.collect()
    wait_for(lambda: not regions(server), timeout=20)


def test_a_region_is_reused_grows_and_is_given_back(server, pipeline):
    large = np.asarray(Image.open(SCENE).convert("RGB").resize((1400, 1000)))
    with Client(server.grpc, shared_memory=True) as client:
        for image in (SCENE, large, SCENE):
            assert client.segment(image, "circle").rles == pipeline.segment(image, "circle").rles
        with pytest.raises(InvalidInput, match="empty"):
            client.segment(b"", "circle")
        (region,) = regions(server)
        assert region.byte_size >= large.nbytes
        assert not Path("/dev/shm", region.name).exists()
    wait_for(lambda: not regions(server), timeout=10)


def test_concurrent_calls_keep_their_own_images(server):
    cases = scenes.CASES[::5]

    async def ask():
        async with AsyncClient(server.grpc, shared_memory=True) as client:
            return await asyncio.gather(*(scenes.ask(client, case) for case in cases))

    with Client(server.grpc, shared_memory=True) as client, ThreadPoolExecutor(5) as pool:
        answers = list(pool.map(lambda case: scenes.ask(client, case), cases))
    for found, case in zip(answers + asyncio.run(ask()), cases * 2, strict=True):
        scenes.assert_matches(found, case)
    wait_for(lambda: not regions(server), timeout=10)


def test_leaving_while_the_request_is_queued_does_no_harm(holdable_server):
    server = holdable_server
    restarts = metric(server, "sam3_restarts")
    with occupied(server), Client(server.grpc, shared_memory=True) as client:
        with pytest.raises(DeadlineExceeded):
            client.segment(SCENE, "circle", timeout=0.5)
        client.close()
    with Client(server.grpc, retries=0) as client:
        assert len(client.segment(SCENE, "circle"))
    assert metric(server, "sam3_restarts") == restarts
    wait_for(lambda: not regions(server), timeout=10)


def test_a_killed_clients_region_is_freed_and_a_living_ones_is_not(server):
    code = (
        "import os, sys, sam3_triton; client = sam3_triton.Client(sys.argv[1], shared_memory=True);"
        "client.segment(sys.argv[2], 'ring'); os._exit(7)"
    )
    with Client(server.grpc, shared_memory=True) as client:
        client.segment(SCENE, "ring")
        own = regions(server)
        assert subprocess.run([sys.executable, "-c", code, server.grpc, SCENE]).returncode == 7
        wait_for(lambda: regions(server) == own, timeout=10)
    port = server.grpc.rpartition(":")[2]
    wait_for(lambda: not list(Path("/dev/shm").glob(f"sam3-claim-{port}-*")), timeout=10)


@pytest.mark.parametrize("way", ["by default", "refused", "no key", "little room"])
def test_large_images_go_that_way_unasked_where_it_works(way, server, monkeypatch, tmp_path):
    large = np.asarray(Image.open(SCENE).convert("RGB").resize((800, 600)))
    with monkeypatch.context() as patch:
        patch.setattr(shared_memory, "_LEFT_FREE", 2**60 if way == "little room" else 0)
        if way == "no key":
            patch.setenv("SAM3_ADMIN_KEY_FILE", str(tmp_path / "absent"))
        client = Client(server.grpc, **{"shared_memory": False} if way == "refused" else {})
        pictures = [SCENE] * 3 + [large, large[::-1]] * 2
        answers = [client.segment(x, "circle", use_cache=False).rles for x in pictures]
    with client:
        assert answers[3] != answers[4] and answers[5:] == answers[3:5]
        assert len(regions(server)) == (way == "by default")
    wait_for(lambda: not regions(server), timeout=10)


def test_a_region_that_the_server_has_lost_costs_no_retry(server):
    headers = {"triton-grpc-protocol-admin-key": admin_key_file(server).read_text()}
    with Client(server.grpc, shared_memory=True, retries=0) as client:
        first = client.segment(SCENE, "ring", use_cache=False)
        with stock.InferenceServerClient(server.grpc) as other:
            other.unregister_system_shared_memory(headers=headers)
        assert client.segment(SCENE, "ring", use_cache=False).rles == first.rles


def test_a_forked_child_leaves_its_parents_regions_alone(server, monkeypatch):
    with Client(server.grpc, shared_memory=True) as client:
        client.segment(SCENE, "ring", use_cache=False)
        (parents,), sharing = regions(server), copy.copy(client._shared)
        with monkeypatch.context() as patch:
            patch.setattr(shared_memory.os, "getpid", lambda: -1)
            sharing.close()
            assert sharing.place(np.zeros((1, 9), np.uint8), 5).region.name != parents.name
            sharing.close()
        assert regions(server) == [parents]


def test_it_needs_the_admin_key(server, monkeypatch, tmp_path):
    assert admin_key_file(server).stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("SAM3_ADMIN_KEY_FILE", str(tmp_path / "absent"))
    with (
        Client(server.grpc, shared_memory=True) as client,
        pytest.raises(AuthenticationError, match=r"admin key.*absent"),
    ):
        client.segment(SCENE, "circle")


def test_it_needs_grpc(server):
    with pytest.raises(InvalidInput, match="gRPC port of a server on this machine"):
        Client(server.http, shared_memory=True)


@pytest.mark.parametrize("outage", ["late", "no key"])
def test_a_passing_fault_leaves_no_region_and_does_not_end_the_default(server, monkeypatch, outage):
    large = np.asarray(Image.open(SCENE).convert("RGB").resize((800, 600)))
    monkeypatch.setattr(shared_memory, "_LEFT_FREE", 0)
    monkeypatch.setattr(shared_memory, "_FIRST_FEW", 0)
    with Client(server.grpc, retries=0) as client:
        sharing, call = client._shared, client._shared._call

        def answered_too_late(*arguments):
            call(*arguments)
            raise sharing.address.late()

        with monkeypatch.context() as patch, suppress(DeadlineExceeded):
            if outage == "late":
                patch.setattr(sharing, "_call", answered_too_late)
            else:
                patch.setattr(sharing, "_key_file", Path("/absent"))
            client.segment(large, "circle", use_cache=False)
        wait_for(lambda: not regions(server), timeout=20)
        client.segment(large, "circle", use_cache=False)
        assert len(regions(server)) == 1
