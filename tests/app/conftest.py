import threading
from itertools import count

import pytest
from support.browser import CountingClient, Visitor, chromium, running_app


@pytest.fixture(scope="module")
def backend(server):
    pytest.importorskip("gradio")
    from sam3_triton.app.backend import Service

    with CountingClient(server.grpc, retries=0) as client:
        yield Service(client, server.http)


@pytest.fixture
def gate(backend, monkeypatch):
    """While it is clear, each stream waits at its second answer. `waiting` counts those."""
    gate, track = threading.Event(), backend.client.track
    gate.waiting = []

    def held_track(*arguments, **options):
        stream = track(*arguments, **options)
        take, calls = stream.take, count(1)

        def held_take():
            if next(calls) == 2:
                gate.waiting.append(stream)
                gate.wait()
            return take()

        stream.take = held_take
        return stream

    monkeypatch.setattr(backend.client, "track", held_track)
    yield gate
    gate.set()


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def url(browser, backend):
    with running_app(backend) as address:
        yield address


@pytest.fixture
def visit(browser, url):
    visitors = []

    def open_page(address=url, **options):
        visitors.append((Visitor(browser, address, **options), address))
        return visitors[-1][0]

    yield open_page
    for visitor, _ in visitors:
        visitor.context.close()
    for visitor, address in visitors:
        assert visitor.errors == []
        own = (address, f"blob:{address}", "data:")
        assert [request for request in visitor.requests if not request.startswith(own)] == []
