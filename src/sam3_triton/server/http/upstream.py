"""Calls to Triton's private HTTP port, on the clients' own transport."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import h11

from sam3_triton.client.http import HttpTransport, Reply, inference
from sam3_triton.client.transport import Address, Call
from sam3_triton.detections import Detections
from sam3_triton.errors import Overloaded, ServerUnavailable
from sam3_triton.protocol import compact
from sam3_triton.request import Request
from sam3_triton.server.http.backend import Backend
from sam3_triton.server.shared import tickets

_FOR_EVER = 1e6  # seconds: the routes have deadlines of their own
_READ_BYTES = 1 << 20


class Upstream:
    """If a call is cancelled, the model skips its request unless it has begun on it."""

    def __init__(self, backend: Backend) -> None:
        self._tickets = backend.tickets
        self._triton = Loopback(Address.parse(backend.triton_http), backend.api_key)
        self._metrics = Loopback(Address.parse(backend.triton_metrics))

    async def get(self, path: str) -> Reply:
        with _without_our_address():
            return await self._triton.exchange(Call(path, None, bytes), 10)

    async def metrics(self) -> str:
        with _without_our_address():
            return await self._metrics.run_async(
                Call("/metrics", None, lambda x: x.body.decode()), 3
            )

    async def infer(self, path: str, head: bytes, tensors: memoryview) -> Reply:
        """Never with the caller's headers: a large form-encoded body crashes Triton."""
        with _without_our_address(), tickets.issued(self._tickets) as ticket:
            reply = await self._triton.exchange(inference(path, head, [tensors], ticket), _FOR_EVER)
        if reply.status != 200 and b"Stub process" in reply.body:  # Triton's words for a dead model
            raise ServerUnavailable("the model has stopped, and is being restarted")
        return reply

    async def run(self, request: Request, request_id: str) -> Detections:
        with _without_our_address(), tickets.issued(self._tickets) as ticket:
            call = self._triton.ask(compact.encode_request(request), request_id, headers=ticket)
            return await self._triton.run_async(call, _FOR_EVER)


@contextmanager
def _without_our_address() -> Iterator[None]:
    try:
        yield
    except Overloaded:
        raise
    except ServerUnavailable:
        message = "Triton is not answering: it is starting, restarting or stopping"
        raise ServerUnavailable(message) from None


class Loopback(HttpTransport):
    """A connection for each call: httpx's pool costs 7 ms more CPU for each of 64 at once."""

    async def exchange(self, call: Call[Any], timeout: float) -> Reply:
        body, address = call.message or b"", urlsplit(self.address.target)
        headers = {"Host": address.netloc, "Connection": "close", "Content-Length": str(len(body))}
        headers |= {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        method = "GET" if call.message is None else "POST"
        request = h11.Request(
            method=method, target=call.method, headers=[*{**headers, **call.headers}.items()]
        )
        try:
            async with asyncio.timeout(timeout):
                return await _exchange(address.hostname, address.port, request, body)
        except (OSError, h11.RemoteProtocolError) as error:  # timeouts too
            raise self.address.unreachable(error) from None


async def _exchange(host: str | None, port: int | None, request: h11.Request, body: bytes) -> Reply:
    protocol = h11.Connection(h11.CLIENT)
    reader, writer = await asyncio.open_connection(host, port, limit=_READ_BYTES)
    try:
        writer.write(protocol.send(request))
        writer.write(body)
        status, received, chunks = 0, {}, []
        while not isinstance(event := protocol.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                status = event.status_code
                received = {name.decode(): value.decode() for name, value in event.headers}
            elif isinstance(event, h11.Data):
                chunks.append(event.data)
            else:
                protocol.receive_data(await reader.read(_READ_BYTES))
        return Reply(status, received, b"".join(chunks))
    finally:
        writer.transport.abort()
