"""Triton's HTTP protocol with binary tensors, on httpx, which threads can share."""

import asyncio
import json
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import httpx

from sam3_triton.client.address import Address
from sam3_triton.errors import InvalidInput, ServerError
from sam3_triton.protocol import kserve
from sam3_triton.protocol.plain import Tensors

T = TypeVar("T")


@dataclass(frozen=True)
class Call(Generic[T]):
    path: str
    read: Callable[[httpx.Headers, bytes], T]
    body: bytes | None = None
    headers: dict[str, str] = field(default_factory=dict)


class HttpTransport:
    def __init__(
        self,
        address: Address,
        asynchronous: bool = False,
        api_key: str | None = None,
        ca_file: Path | None = None,
    ) -> None:
        self._address = address
        self._http: Any = (httpx.AsyncClient if asynchronous else httpx.Client)(
            base_url=address.target,
            trust_env=not address.is_loopback,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            verify=_trust(address, ca_file),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32),
        )

    def infer(
        self, model: str, inputs: Tensors, request_id: str = "", outputs: Sequence[str] = ()
    ) -> Call[Tensors]:
        head, contents = kserve.write_http(inputs, request_id, outputs)
        headers = {kserve.JSON_LENGTH: str(len(head)), "Content-Type": "application/octet-stream"}
        headers |= {"X-Request-Id": request_id} if request_id else {}
        body = b"".join([head, *contents])
        return Call(f"/v2/models/{model}/infer", kserve.read_http, body, headers)

    def parameters(self, model: str) -> Call[dict[str, str]]:
        return Call(f"/v2/models/{model}/config", _read_parameters)

    def ready(self, model: str) -> Call[bool]:
        return Call(f"/v2/models/{model}/ready", lambda headers, body: True)

    def run(self, call: Call[T], timeout: float) -> T:
        # httpx times each read alone, so a trickling reply is checked against the deadline here.
        deadline = time.monotonic() + timeout
        with self._plain_errors(), self._http.stream(**_arguments(call, timeout)) as reply:
            chunks = []
            for chunk in reply.iter_bytes():
                if time.monotonic() > deadline:
                    raise self._address.late()
                chunks.append(chunk)
        return self._read(call, reply, b"".join(chunks))

    async def run_async(self, call: Call[T], timeout: float) -> T:
        with self._plain_errors():
            async with asyncio.timeout(timeout):
                reply = await self._http.request(**_arguments(call, timeout))
        return self._read(call, reply, reply.content)

    def close(self) -> None:
        self._http.close()

    async def close_async(self) -> None:
        await self._http.aclose()

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.TimeoutException, TimeoutError):
            raise self._address.late() from None
        except httpx.TransportError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise self._address.untrusted(str(error)) from None
            raise self._address.unreachable(str(error)[:80] or type(error).__name__) from None

    def _read(self, call: Call[T], reply: httpx.Response, body: bytes) -> T:
        status = reply.status_code
        if status == 200:
            try:
                return call.read(reply.headers, body)
            except (KeyError, ValueError):
                raise ServerError(f"{self._address.target} is not a Triton server") from None
        try:
            message = json.loads(body)["error"]
        except (ValueError, KeyError, TypeError):
            message = f"HTTP {status} {reply.reason_phrase}"
        if status in (400, 413, 415):
            raise InvalidInput(message)
        if status in (401, 403):
            raise self._address.refused_key("Authorization" in self._http.headers)
        if status in (429, 502, 503):
            raise self._address.unavailable(message)
        if status == 504:
            raise self._address.late()
        raise self._address.failed(str(message))


def _trust(address: Address, ca_file: Path | None) -> ssl.SSLContext | bool:
    if not address.is_tls:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # trusts no one, and loads in no time
    return ssl.create_default_context(cafile=ca_file) if ca_file else True


def _arguments(call: Call[Any], timeout: float) -> dict[str, Any]:
    return {
        "method": "GET" if call.body is None else "POST",
        "url": call.path,
        "content": call.body,
        "headers": call.headers,
        "timeout": timeout,
    }


def _read_parameters(headers: httpx.Headers, body: bytes) -> dict[str, str]:
    return {key: value["string_value"] for key, value in json.loads(body)["parameters"].items()}
