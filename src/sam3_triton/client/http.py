"""Triton's HTTP protocol with binary tensors, on httpx, which threads can share."""

import asyncio
import json
import ssl
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import httpx

from sam3_triton.client.transport import Call, Transport
from sam3_triton.errors import InvalidInput, ServerError, from_wire
from sam3_triton.protocol import kserve
from sam3_triton.protocol.kserve import Arrays, Sequenced

T = TypeVar("T")
STREAM_HEADER = "Sam3-Stream"  # by which a balancer keeps a stream on one replica


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class HttpTransport(Transport):
    def infer(
        self,
        model: str,
        inputs: Arrays,
        request_id: str = "",
        outputs: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
        *,
        sequence: Sequenced | None = None,
    ) -> Call[Arrays]:
        head, contents = kserve.write_http(inputs, request_id, outputs, sequence)
        named = {**(headers or {}), **({"X-Request-Id": request_id} if request_id else {})}
        if sequence:  # not the id itself, which proxies would log
            named[STREAM_HEADER] = str(sequence.sequence_id % 65_521)
        return inference(f"/v2/models/{model}/infer", head, contents, named)

    def parameters(self, model: str) -> Call[dict[str, str]]:
        return Call(f"/v2/models/{model}/config", None, _read_parameters)

    def ready(self, model: str) -> Call[bool]:
        return Call(f"/v2/models/{model}/ready", None, lambda reply: True)

    def run(self, call: Call[T], timeout: float) -> T:
        # httpx times each read alone, so a trickling reply is checked against the deadline here.
        deadline, http = time.monotonic() + timeout, self._connection()
        with self._plain_errors(), http.stream(**_arguments(call, timeout)) as reply:
            chunks = []
            for chunk in reply.iter_bytes():
                if time.monotonic() > deadline:
                    raise self.address.late()
                chunks.append(chunk)
        return self._read(call, Reply(reply.status_code, reply.headers, b"".join(chunks)))

    async def run_async(self, call: Call[T], timeout: float) -> T:
        return self._read(call, await self.exchange(call, timeout))

    async def exchange(self, call: Call[Any], timeout: float) -> Reply:
        """The reply as it is, whatever its status."""
        http = self._connection(asyncio.get_running_loop())
        with self._plain_errors():
            async with asyncio.timeout(timeout):
                reply = await http.request(**_arguments(call, None))
        return Reply(reply.status_code, reply.headers, reply.content)

    async def close_async(self) -> None:
        if http := self._connections.pop(asyncio.get_running_loop(), None):
            await http.aclose()
        self.close()  # streams use that one

    def _connect(self, asynchronous: bool) -> Any:
        trust: ssl.SSLContext | bool = True
        if not self.address.is_tls:
            trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # trusts no one, and loads in no time
        elif self._ca_file:
            trust = ssl.create_default_context(cafile=self._ca_file)
        return (httpx.AsyncClient if asynchronous else httpx.Client)(
            base_url=self.address.target,
            trust_env=not self.address.is_loopback,
            headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else {},
            verify=trust,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32),
        )

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.TimeoutException, TimeoutError):
            raise self.address.late() from None
        except httpx.TransportError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise self.address.untrusted(str(error)) from None
            raise self.address.unreachable(str(error)[:80] or type(error).__name__) from None

    def _read(self, call: Call[T], reply: Reply) -> T:
        if (status := reply.status) == 200:
            try:
                return call.read(reply)
            except (KeyError, ValueError):
                raise ServerError(f"{self.address.target} is not a Triton server") from None
        try:
            failure = json.loads(reply.body)
            message, code = str(failure["error"]), failure.get("code")
        except (ValueError, KeyError, TypeError):
            message, code = f"HTTP {status} {httpx.codes.get_reason_phrase(status)}", None
        if status in (401, 403):
            raise self.address.refused_key(bool(self._api_key))
        if ours := from_wire(f"{message} [{code}]" if code else message):
            raise ours
        if status in (400, 413, 415):
            raise InvalidInput(message)
        if status in (429, 502, 503):
            raise self.address.unavailable(message)
        raise self.address.late() if status == 504 else self.address.failed(message)


def inference(
    path: str, head: bytes, contents: Sequence[bytes | memoryview], headers: Mapping[str, str]
) -> Call[Arrays]:
    """A request's JSON, and the binary tensors that follow it."""
    framing = {kserve.JSON_LENGTH: str(len(head)), "Content-Type": "application/octet-stream"}
    body = b"".join([head, *contents])
    return Call(path, body, lambda x: kserve.read_http(x.headers, x.body), {**framing, **headers})


def _arguments(call: Call[Any], timeout: float | None) -> dict[str, Any]:
    return {
        "method": "GET" if call.message is None else "POST",
        "url": call.method,
        "content": call.message,
        "headers": call.headers,
        "timeout": timeout,
    }


def _read_parameters(reply: Reply) -> dict[str, str]:
    parameters = json.loads(reply.body)["parameters"]
    return {key: value["string_value"] for key, value in parameters.items()}
