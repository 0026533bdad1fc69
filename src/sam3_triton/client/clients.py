"""`Client` and `AsyncClient`. They differ only in how they wait."""

import asyncio
import json
import os
import random
import sys
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

import numpy as np

from sam3_triton import images
from sam3_triton.client.address import Address
from sam3_triton.client.outgoing import Outgoing, wait_for_writers
from sam3_triton.contract import PIPELINE
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput, Sam3Error, ServerUnavailable
from sam3_triton.exemplars import Exemplar
from sam3_triton.host import keys
from sam3_triton.prompts import BOX_LABEL, Box, Prompts
from sam3_triton.protocol import compact, plain
from sam3_triton.request import ModelInfo, Options, Request

if TYPE_CHECKING:
    from sam3_triton.client.shared_memory import SharedMemory

DEFAULT_URL = "localhost:8001"
_READY_TIMEOUT = 5.0


class _Attempts:
    """One call's deadline, and the pauses between its tries."""

    def __init__(self, timeout: float, retries: int) -> None:
        if not timeout > 0:
            raise InvalidInput(f"timeout is {timeout!r}; it must be more than 0 seconds")
        self._deadline = time.monotonic() + min(timeout, 1e6)  # gRPC overflows on infinity
        self._pauses = (min(0.25 * 2**attempt, 5.0) for attempt in range(retries))

    @property
    def time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 1e-3)

    def pause_after(self, error: ServerUnavailable) -> float:
        """Seconds to wait before the next try. Raises `error` if there is to be none."""
        pause = next(self._pauses, float("inf")) * random.uniform(0.75, 1.25)
        if pause >= self.time_left:
            raise error
        return pause


class _BaseClient:
    _asynchronous: ClassVar[bool]

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        timeout: float = 120.0,
        retries: int = 3,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        shared_memory: bool = False,
    ) -> None:
        """`url` is HOST:PORT for gRPC, or http://HOST:PORT; with TLS, grpcs:// or https://.

        `timeout` is each call's deadline in seconds, retries included. Only a server that is
        down, starting or overloaded is tried again.

        `api_key` defaults to SAM3_API_KEY, and `ca_file`, the PEM file of the authority that
        signed the server's certificate, to SAM3_CA_FILE.

        `shared_memory` passes images to a server on this machine through memory, not the socket.
        """
        self.url, self.timeout, self.retries = url, timeout, retries
        address = Address.parse(url, tls=ca_file is not None)
        access = keys.api_key(api_key), _authority(ca_file) if address.is_tls else None
        self._shared: SharedMemory | None = None
        if shared_memory:
            if sys.platform != "linux":
                raise InvalidInput("shared memory needs Linux, with the server on this machine")
            from sam3_triton.client import shared_memory as sharing

            self._shared = sharing.SharedMemory(address, access[1])
            weakref.finalize(self, self._shared.close)  # or the server would keep its regions
        _keep_large_buffers()
        self._transport: Any
        # Imported on demand: each protocol's libraries take a good part of a second to load.
        if address.is_http:
            from sam3_triton.client.http import HttpTransport

            self._transport = HttpTransport(address, self._asynchronous, *access)
        else:
            from sam3_triton.client.grpc import GrpcTransport

            self._transport = GrpcTransport(address, self._asynchronous, *access)

    def _attempts(self, timeout: float | None) -> _Attempts:
        return _Attempts(self.timeout if timeout is None else timeout, self.retries)

    def _outgoing(self, image: images.ImageLike, make: Callable[[Any], Request]) -> Outgoing:
        return Outgoing.of(image, make, gpu_allowed=self._shared is not None)


class Client(_BaseClient):
    """A connection to a server. Threads may share one."""

    _asynchronous = False

    def segment(
        self,
        image: images.ImageLike,
        prompts: Prompts,
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Detections:
        """Find every object in `image` that matches one of `prompts`."""
        started = time.perf_counter()
        outgoing = self._outgoing(image, partial(Request.of, prompts=prompts, **options))
        with images.naming(image):
            return _answer(self._retry(partial(self._send, outgoing), timeout), started)

    def exemplar(
        self, image: images.ImageLike, boxes: Box | Sequence[Box], label: str = BOX_LABEL
    ) -> Exemplar:
        """Keep the boxed object as a prompt for other images. Experimental."""
        outgoing = self._outgoing(image, partial(Request.for_exemplar, boxes=boxes))
        with images.naming(image):
            outputs = self._retry(partial(self._send, outgoing), None)
        return replace(compact.decode_detections(outputs).exemplars[0], label=label)

    def info(self, timeout: float | None = None) -> ModelInfo:
        call = self._transport.parameters(PIPELINE)
        return _model_info(self._retry(partial(self._transport.run, call), timeout))

    def is_ready(self, timeout: float = _READY_TIMEOUT) -> bool:
        try:
            return bool(self._transport.run(self._transport.ready(PIPELINE), timeout))
        except Sam3Error:
            return False

    def close(self) -> None:
        self._transport.close()
        if self._shared:
            self._shared.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, outgoing: Outgoing, timeout: float) -> plain.Tensors:
        if not (self._shared and outgoing.size):
            return self._transport.run(outgoing.call(self._transport), timeout)
        with self._shared.place(outgoing, timeout) as lease:
            return self._transport.run(
                outgoing.call(self._transport, lease.placed), lease.time_left
            )

    def _retry(self, attempt: Callable[[float], Any], timeout: float | None) -> Any:
        attempts = self._attempts(timeout)
        while True:
            try:
                return attempt(attempts.time_left)
            except ServerUnavailable as error:
                time.sleep(attempts.pause_after(error))


class AsyncClient(_BaseClient):
    """`Client` for asyncio. Tasks of one event loop may share one."""

    _asynchronous = True

    async def segment(
        self,
        image: images.ImageLike,
        prompts: Prompts,
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Detections:
        """Find every object in `image` that matches one of `prompts`."""
        started = time.perf_counter()
        make = partial(Request.of, prompts=prompts, **options)
        wait_for_writers(image)
        outgoing = await asyncio.to_thread(self._outgoing, image, make)
        with images.naming(image):
            outputs = await self._retry(partial(self._send, outgoing), timeout)
        return _answer(outputs, started)

    async def exemplar(
        self, image: images.ImageLike, boxes: Box | Sequence[Box], label: str = BOX_LABEL
    ) -> Exemplar:
        """Keep the boxed object as a prompt for other images. Experimental."""
        make = partial(Request.for_exemplar, boxes=boxes)
        wait_for_writers(image)
        outgoing = await asyncio.to_thread(self._outgoing, image, make)
        with images.naming(image):
            outputs = await self._retry(partial(self._send, outgoing), None)
        return replace(compact.decode_detections(outputs).exemplars[0], label=label)

    async def info(self, timeout: float | None = None) -> ModelInfo:
        call = self._transport.parameters(PIPELINE)
        return _model_info(await self._retry(partial(self._transport.run_async, call), timeout))

    async def is_ready(self, timeout: float = _READY_TIMEOUT) -> bool:
        try:
            return bool(await self._transport.run_async(self._transport.ready(PIPELINE), timeout))
        except Sam3Error:
            return False

    async def close(self) -> None:
        await self._transport.close_async()
        if self._shared:
            await asyncio.to_thread(self._shared.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _send(self, outgoing: Outgoing, timeout: float) -> plain.Tensors:
        if not (self._shared and outgoing.size):
            return await self._transport.run_async(outgoing.call(self._transport), timeout)
        with await asyncio.to_thread(self._shared.place, outgoing, timeout) as lease:
            call = outgoing.call(self._transport, lease.placed)
            return await self._transport.run_async(call, lease.time_left)

    async def _retry(
        self, attempt: Callable[[float], Awaitable[Any]], timeout: float | None
    ) -> Any:
        attempts = self._attempts(timeout)
        while True:
            try:
                return await attempt(attempts.time_left)
            except ServerUnavailable as error:
                await asyncio.sleep(attempts.pause_after(error))


def _keep_large_buffers() -> None:
    """Freeing one large block teaches glibc to reuse such blocks, where it would map fresh pages
    for every request and reply. This touches no page."""
    np.empty(30 << 20, np.uint8)


def _authority(given: str | os.PathLike[str] | None) -> Path | None:
    if not (named := given or os.environ.get("SAM3_CA_FILE")):
        return None
    try:
        if b"-----BEGIN CERTIFICATE-----" not in Path(named).read_bytes():
            raise InvalidInput(f"{named} holds no PEM certificate")
    except OSError as error:
        raise InvalidInput(f"cannot read the authority's file {named}: {error.strerror}") from None
    return Path(named)


def _answer(outputs: plain.Tensors, started: float) -> Detections:
    found = compact.decode_detections(outputs)
    found.timings["round_trip"] = round((time.perf_counter() - started) * 1000, 3)
    return found


def _model_info(parameters: dict[str, str]) -> ModelInfo:
    described = json.loads(parameters["model_info"])
    return ModelInfo(**{field.name: described[field.name] for field in fields(ModelInfo)})
