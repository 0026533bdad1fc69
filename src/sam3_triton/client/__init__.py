"""`Client` and `AsyncClient`, which differ only in how they wait. Nothing here imports torch."""

import asyncio
import json
import os
import sys
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from sam3_triton import images
from sam3_triton.attempts import Attempts
from sam3_triton.client.channels import GrpcChannel, HttpChannel
from sam3_triton.client.image_ids import ImageIds
from sam3_triton.client.transport import DEFAULT_URL, Address, Transport, authority
from sam3_triton.contract import PIPELINE, TRACK
from sam3_triton.detections import Detections
from sam3_triton.errors import (
    InvalidImage,
    InvalidInput,
    Sam3Error,
    ServerUnavailable,
    UnknownImage,
    Unsupported,
)
from sam3_triton.exemplars import Exemplar
from sam3_triton.hints import Objects
from sam3_triton.host import keys
from sam3_triton.images.jpeg import without_trailer
from sam3_triton.prompts import BOX_LABEL, Box, Prompts
from sam3_triton.protocol import compact
from sam3_triton.request import DetectRequest, ModelInfo, Request, SelectRequest, TrackRequest
from sam3_triton.streams import Stream
from sam3_triton.streams.asynchronous import AsyncStream
from sam3_triton.workflows import tiles

if TYPE_CHECKING:
    from sam3_triton.client.shared_memory import SharedMemory

T = TypeVar("T")
_READY_TIMEOUT = 5.0


class _BaseClient:
    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        timeout: float = 120.0,
        retries: int = 3,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        shared_memory: bool | None = None,
    ) -> None:
        """`url` is HOST:PORT for gRPC, or http://HOST:PORT; with TLS, grpcs:// or https://.

        `timeout` is each call's deadline in seconds, retries included. Only a server that is
        down, starting or overloaded is tried again.

        `api_key` defaults to SAM3_API_KEY, and `ca_file`, the PEM file of the authority that
        signed the server's certificate, to SAM3_CA_FILE.

        `shared_memory` passes images to a server on this machine through memory, not the socket.
        By default large ones go that way, where that works.
        """
        self.url, self.timeout, self.retries = url, timeout, retries
        address = Address.parse(url, tls=ca_file is not None)
        access = keys.api_key(api_key), authority(address, ca_file)
        self._shared: SharedMemory | None = None
        self._takes_gpu_images = bool(shared_memory)
        if shared_memory and sys.platform != "linux":
            raise InvalidInput("shared memory needs Linux, with the server on this machine")
        near = sys.platform == "linux" and address.is_loopback and not address.is_http
        if shared_memory or (shared_memory is None and near):
            from sam3_triton.client import shared_memory as sharing

            kind = sharing.SharedMemory if shared_memory else sharing.UnaskedSharedMemory
            self._shared = kind(address, access[1])
            weakref.finalize(self, self._shared.close)  # or the server would keep its regions
        self._ids = ImageIds()
        _keep_large_buffers()
        self._transport: Transport
        # Imported on demand: each protocol's libraries take a good part of a second to load.
        if address.is_http:
            from sam3_triton.client.http import HttpTransport

            self._transport = HttpTransport(address, *access)
        else:
            from sam3_triton.client.grpc import GrpcTransport

            self._transport = GrpcTransport(address, *access)

    def _attempts(self, timeout: float | None) -> Attempts:
        return Attempts(self.timeout if timeout is None else timeout, self.retries)

    def _stream(self, prompts: Prompts, timeout: float | None, options: dict[str, Any]) -> Stream:
        transport, seconds = self._transport, self._attempts(timeout).time_left

        def check() -> None:
            info = _model_info(transport.run(transport.parameters(PIPELINE), seconds))
            if TRACK not in info.tasks:
                raise Unsupported(
                    f"the server's model, {info.checkpoint}, cannot track. Upgrade the server, "
                    "and give it a checkpoint with the tracker's weights, such as facebook/sam3"
                )

        def read(frame: Any) -> Any:
            return self._request(lambda x: TrackRequest(images.read(x)), frame).image

        kind = HttpChannel if transport.address.is_http else GrpcChannel
        channel = kind(transport, check, self._shared, seconds)
        return Stream(channel, prompts, options, read, seconds, self.retries)

    def _request(self, make: Callable[[Any], Request], image: Any) -> Request:
        """`make(image)`, also where the image is on a GPU."""
        if not (described := getattr(image, "__cuda_array_interface__", None)):
            request = make(image)
            if isinstance(request.image, bytes):
                picture = without_trailer(request.image)
                return request if picture is request.image else replace(request, image=picture)
            return request
        if not self._takes_gpu_images:
            raise InvalidImage(
                "the image is on a GPU: copy it to the host, or use Client(shared_memory=True)"
            )
        shape = tuple(described["shape"])
        if len(shape) != 3 or shape[2] != 3 or 0 in shape or described["typestr"] != "|u1":
            raise InvalidImage(
                f"the image on the GPU has shape {shape} and type {image.dtype}; "
                "give one H x W x 3 uint8 RGB array"
            )
        if described.get("strides") not in (None, (shape[1] * 3, 3, 1)):
            image = image.contiguous() if hasattr(image, "contiguous") else image.copy()
        _wait_for_writers(image)
        return replace(make(b""), image=image)


class Client(_BaseClient):
    """A connection to a server. Threads may share one.

    >>> with Client(url) as other:
    ...     other.is_ready()
    True
    """

    def segment(
        self,
        image: images.ImageLike,
        prompts: Prompts,
        *,
        tile: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Detections:
        """Find every object in `image` that matches one of `prompts`.

        `options` are the fields of `DetectRequest`: conf, group_similar, masks, semantic,
        max_detections, one_label and use_cache. With `tile`, it also looks at overlapping tiles of
        so many pixels a side, and `timeout` holds for each.

        >>> client.segment(demo.SAMPLE, "ring", conf=0.8, max_detections=1).labels
        ['ring']
        """
        if tile is not None:
            through = tiles.Through(partial(self.run, timeout=timeout))
            return tiles.segment_tiled(through, image, prompts, tile, **options)
        started = time.perf_counter()
        with images.naming(image):
            request = self._request(partial(DetectRequest.of, prompts=prompts, **options), image)
            return _timed(self.run(request, timeout), started)

    def select(
        self,
        image: images.ImageLike,
        objects: Objects,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> Detections:
        """Outline the object that these clicks and this box point at; or, given lists, each one.

        `options` are the fields of `SelectRequest`: alternatives, masks and use_cache.

        >>> len(client.select(demo.SAMPLE, [[Point(88, 93)], [Box(281, 9, 116, 116)]]))
        2
        """
        started = time.perf_counter()
        with images.naming(image):
            request = self._request(partial(SelectRequest.of, objects=objects, **options), image)
            return _timed(self.run(request, timeout), started)

    def track(
        self, prompts: Prompts = (), *, timeout: float | None = None, **options: Any
    ) -> Stream:
        """Follow objects through frames: those that `prompts` find, and those added on the way.

        `options` are conf, masks, max_detections, one_label, untracked, max_objects, gone_seconds
        and gone_frames. `timeout` holds for each frame.

        >>> with client.track("ring") as stream:
        ...     stream.step(demo.SAMPLE).labels[0]
        'ring'
        """
        return self._stream(prompts, timeout, options)

    def exemplar(
        self, image: images.ImageLike, boxes: Box | Sequence[Box], label: str = BOX_LABEL
    ) -> Exemplar:
        """Keep the boxed object as a prompt for other images. Experimental.

        >>> left, top, right, bottom = found["ring"].boxes[0]
        >>> nut = client.exemplar(demo.SAMPLE, Box(left, top, right - left, bottom - top), "nut")
        >>> client.segment(demo.SAMPLE, nut).prompt_labels
        ['nut']
        """
        with images.naming(image):
            request = self._request(partial(DetectRequest.for_exemplar, boxes=boxes), image)
            return replace(self.run(request).exemplars[0], label=label)

    def run(self, request: Request, timeout: float | None = None) -> Detections:
        """Send a request of any task. An image that the server still has is not sent again.

        >>> client.run(DetectRequest.of(demo.SAMPLE, "ring", masks=False)).prompt_labels
        ['ring']
        """
        attempts, (key, short) = self._attempts(timeout), self._ids.shorten(request)
        if short:
            with suppress(UnknownImage):
                return self._ids.note(key, self._send(short, attempts))
        return self._ids.note(key, self._send(request, attempts))

    def _send(self, request: Request, attempts: Attempts) -> Detections:
        tensors, transport = compact.encode_request(request), self._transport
        ask = partial(transport.ask, tensors, os.urandom(8).hex())  # the id in the server's log

        def attempt(time_left: float) -> Detections:
            if not (lease := self._shared and self._shared.place(tensors["image"], time_left)):
                return transport.run(ask(), time_left)
            with lease:
                return transport.run(ask(region=lease.region.name), lease.time_left)

        return self._retry(attempt, attempts)

    def info(self, timeout: float | None = None) -> ModelInfo:
        """What is answering.

        >>> client.info().tasks
        ('detect', 'select', 'track')
        """
        call, attempts = self._transport.parameters(PIPELINE), self._attempts(timeout)
        return _model_info(self._retry(partial(self._transport.run, call), attempts))

    def is_ready(self, timeout: float = _READY_TIMEOUT) -> bool:
        try:
            return self._transport.run(self._transport.ready(PIPELINE), timeout)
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

    def _retry(self, attempt: Callable[[float], T], attempts: Attempts) -> T:
        while True:
            try:
                return attempt(attempts.time_left)
            except ServerUnavailable as error:
                time.sleep(attempts.pause_after(error))


class AsyncClient(_BaseClient):
    """`Client` for asyncio, with the same methods. Tasks and event loops may share one.

    >>> async def rings():
    ...     async with AsyncClient(url) as client:
    ...         return await client.segment(demo.SAMPLE, "ring", max_detections=1)
    >>> asyncio.run(rings()).labels
    ['ring']
    """

    async def segment(
        self,
        image: images.ImageLike,
        prompts: Prompts,
        *,
        tile: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Detections:
        if tile is not None:
            run = partial(self.run, timeout=timeout)
            return await tiles.segment_tiled_async(run, None, image, prompts, tile, **options)
        started = time.perf_counter()
        make = partial(DetectRequest.of, prompts=prompts, **options)
        return _timed(await self._ask(make, image, timeout), started)

    async def select(
        self,
        image: images.ImageLike,
        objects: Objects,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> Detections:
        started = time.perf_counter()
        make = partial(SelectRequest.of, objects=objects, **options)
        return _timed(await self._ask(make, image, timeout), started)

    def track(
        self, prompts: Prompts = (), *, timeout: float | None = None, **options: Any
    ) -> AsyncStream:
        return AsyncStream(self._stream(prompts, timeout, options))

    async def exemplar(
        self, image: images.ImageLike, boxes: Box | Sequence[Box], label: str = BOX_LABEL
    ) -> Exemplar:
        found = await self._ask(partial(DetectRequest.for_exemplar, boxes=boxes), image, None)
        return replace(found.exemplars[0], label=label)

    async def run(self, request: Request, timeout: float | None = None) -> Detections:
        attempts, (key, short) = self._attempts(timeout), self._ids.shorten(request)
        if short:
            with suppress(UnknownImage):
                return self._ids.note(key, await self._send(short, attempts))
        return self._ids.note(key, await self._send(request, attempts))

    async def _send(self, request: Request, attempts: Attempts) -> Detections:
        tensors, transport = compact.encode_request(request), self._transport
        ask = partial(transport.ask, tensors, os.urandom(8).hex())

        async def attempt(time_left: float) -> Detections:
            lease = None
            if self._shared and self._shared.suits(tensors["image"]):
                lease = await asyncio.to_thread(self._shared.place, tensors["image"], time_left)
            if not lease:
                return await transport.run_async(ask(), time_left)
            with lease:
                return await transport.run_async(ask(region=lease.region.name), lease.time_left)

        return await self._retry(attempt, attempts)

    async def info(self, timeout: float | None = None) -> ModelInfo:
        call, attempts = self._transport.parameters(PIPELINE), self._attempts(timeout)
        return _model_info(await self._retry(partial(self._transport.run_async, call), attempts))

    async def is_ready(self, timeout: float = _READY_TIMEOUT) -> bool:
        try:
            return await self._transport.run_async(self._transport.ready(PIPELINE), timeout)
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

    async def _ask(
        self, make: Callable[[Any], Request], image: Any, timeout: float | None
    ) -> Detections:
        _wait_for_writers(image)
        with images.naming(image):
            return await self.run(await asyncio.to_thread(self._request, make, image), timeout)

    async def _retry(self, attempt: Callable[[float], Awaitable[T]], attempts: Attempts) -> T:
        while True:
            try:
                return await attempt(attempts.time_left)
            except ServerUnavailable as error:
                await asyncio.sleep(attempts.pause_after(error))


def _keep_large_buffers() -> None:
    """Freeing one large block teaches glibc to reuse such blocks, where it would map fresh pages
    for every request and reply. This touches no page."""
    np.empty(30 << 20, np.uint8)


def _wait_for_writers(image: Any) -> None:
    """Our copy of a GPU array follows the default stream. Make that follow this thread's stream."""
    if hasattr(image, "__cuda_array_interface__"):
        image.__dlpack__(stream=1)


def _timed(found: Detections, started: float) -> Detections:
    found.timings["round_trip"] = round((time.perf_counter() - started) * 1000, 3)
    return found


def _model_info(parameters: dict[str, str]) -> ModelInfo:
    return ModelInfo.from_dict(json.loads(parameters["model_info"]))
