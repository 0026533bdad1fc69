"""The clients' HTTP transport, with a connection for each call to a port on this machine.

httpx's pool costs more CPU than connecting does here: 7 ms more for each of 64 calls at once.
"""

import asyncio
from typing import Any
from urllib.parse import urlsplit

import h11

from sam3_triton.client.http import HttpTransport, Reply
from sam3_triton.client.transport import Call

_READ_BYTES = 1 << 20


class Loopback(HttpTransport):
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
