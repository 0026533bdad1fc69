import pytest
from support.browser import CountingClient, Visitor, chromium, running_app


@pytest.fixture(scope="module")
def backend(server):
    pytest.importorskip("gradio")
    from sam3_triton.app.backend import Service

    with CountingClient(server.grpc, retries=0) as client:
        yield Service(client, server.http)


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
