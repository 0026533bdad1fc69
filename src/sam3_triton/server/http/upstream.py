"""Calls to Triton's private HTTP port."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager

from sam3_triton.contract import PIPELINE
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput, ServerError, ServerUnavailable
from sam3_triton.protocol import kserve, plain
from sam3_triton.protocol.kserve import JSON_LENGTH
from sam3_triton.request import Request
from sam3_triton.server.http.backend import Backend
from sam3_triton.server.http.loopback import Reply, exchange
from sam3_triton.server.shared import tickets


class Upstream:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._key = {"Authorization": f"Bearer {backend.api_key}"} if backend.api_key else {}

    async def get(self, path: str) -> Reply:
        with _unavailable_on_failure():
            async with asyncio.timeout(10):
                return await exchange("GET", self._backend.triton_http + path, self._key)

    async def metrics(self) -> str:
        with _unavailable_on_failure():
            async with asyncio.timeout(3):
                reply = await exchange("GET", self._backend.triton_metrics + "/metrics", {})
        return reply.body.decode()

    async def infer(self, path: str, head: bytes, *tensors: bytes | memoryview) -> Reply:
        """If this is cancelled, the model skips the request unless it has begun on it."""
        # Never the caller's Content-Type: a large form-encoded body crashes Triton.
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}
        url = self._backend.triton_http + path
        with _unavailable_on_failure(), tickets.issued(self._backend.tickets) as ticket:
            reply = await exchange("POST", url, headers | self._key | ticket, [head, *tensors])
        if reply.status != 200 and b"Stub process" in reply.body:  # Triton's words for a dead model
            raise ServerUnavailable("the model has stopped, and is being restarted")
        return reply

    async def segment(self, request: Request, request_id: str) -> Detections:
        head, contents = kserve.write_http(plain.encode_request(request), request_id)
        reply = await self.infer(f"/v2/models/{PIPELINE}/infer", head, *contents)
        if reply.status != 200:
            kind = {400: InvalidInput, 503: ServerUnavailable}.get(reply.status, ServerError)
            raise kind(json.loads(reply.body)["error"])
        return plain.decode_detections(kserve.read_http(reply.headers, reply.body), request)


@contextmanager
def _unavailable_on_failure() -> Iterator[None]:
    try:
        yield
    except OSError:  # timeouts too
        raise ServerUnavailable("Triton is not answering: it is starting or restarting") from None
