import base64
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from support.annotation import LEGACY, PERSONAL, web_server
from support.scenes import SCENE


@pytest.fixture
def elsewhere():
    """Another host, which has the scene at every address."""
    with web_server(lambda request: (200, SCENE.read_bytes())) as host:
        yield host


@pytest.fixture
def studio(elsewhere):
    """Label Studio's routes for files and tokens, as test_real_label_studio.py finds them."""

    def answer(request):
        url = urlsplit(request.path.removeprefix(fake.prefix))
        if url.path == "/api/token/refresh/":
            return (
                (200, {"access": fake.access}) if PERSONAL.encode() in request.body else (401, {})
            )
        if request.headers["Authorization"] not in (f"Token {LEGACY}", f"Bearer {fake.access}"):
            return 401, {}
        if url.path == "/tasks/1/presign/":
            uri = base64.urlsafe_b64decode(parse_qs(url.query)["fileuri"][0]).decode()
            signed = f"{fake.storage}/{urlsplit(uri).netloc}?Signature=secret"
            return 303, b"", {"Location": signed, "Set-Cookie": "session=secret; Path=/"}
        reply = fake.files.get(unquote(request.path.removeprefix(fake.prefix)), (404, {}))
        return (200, reply) if isinstance(reply, bytes) else reply

    with web_server(answer) as fake:
        fake.prefix, fake.access, fake.storage = "", "first", elsewhere.url
        fake.files = {"/data/upload/1/a.png": SCENE.read_bytes()}
        yield fake
