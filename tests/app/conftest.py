import pytest
from support.browser import CountingClient


@pytest.fixture(scope="module")
def backend(server):
    pytest.importorskip("gradio")
    from sam3_triton.app.backend import Service

    with CountingClient(server.grpc, retries=0) as client:
        yield Service(client, server.http)
