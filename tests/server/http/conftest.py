from contextlib import ExitStack

import httpx
import pytest
from support.scenes import SCENE


class Caller(httpx.Client):
    def segment(self, image=SCENE, **fields):
        data = image if isinstance(image, bytes) else image.read_bytes()
        return self.post("/v1/segment", files={"image": data}, data=fields)


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(
            Caller(base_url=url, timeout=120, trust_env=False, verify=False, **options)
        )


@pytest.fixture
def http(server, connect):
    return connect(server.http)
