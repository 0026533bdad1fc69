"""Which inference requests get in, and for how long they may stay."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from sam3_triton.errors import DeadlineExceeded, InvalidInput, Overloaded, ServerUnavailable
from sam3_triton.server.http.backend import Backend

T = TypeVar("T")

NOT_READY = "the server is not ready: it is starting, restarting or stopping"
STALL_SECONDS = 30.0  # an upload may take this long, plus the time it needs at the slowest rate
_SLOWEST_BYTES_A_SECOND = 10_000
BYTES_AT_ONCE = 1_000_000_000  # of all bodies together; one alone may be larger


class Intake:
    """Bounds the number of requests in flight, and the memory that their bodies hold."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._held: dict[object, int] = {}  # bytes, by request
        backend.http_metrics.in_flight.set_function(lambda: len(self._held))

    @asynccontextmanager
    async def body(self, request: Request, limit: int) -> AsyncIterator[bytes]:
        """The request's whole body. It keeps its place in the queue until the block ends."""
        _check_size(int(request.headers.get("content-length", 0)), limit, "")
        if not self._backend.is_ready():
            raise ServerUnavailable(NOT_READY)
        if 0 < self._backend.max_queue <= len(self._held):
            raise Overloaded(
                f"the server is overloaded: its queue holds {len(self._held)} requests; "
                f"the limit is {self._backend.max_queue}"
            )
        place = object()
        self._held[place] = 0
        try:
            body = await self._read(request, limit, place)
            encoding = request.headers.get("content-encoding", "identity").lower()
            if encoding != "identity":
                body = await asyncio.to_thread(_inflate, body, encoding, limit)
                self._hold(place, len(body))
            yield body
        finally:
            del self._held[place]

    async def _read(self, request: Request, limit: int, place: object) -> bytes:
        chunks, size = [], 0
        deadline = asyncio.get_running_loop().time() + STALL_SECONDS
        try:
            async with asyncio.timeout_at(deadline) as timer:
                async for chunk in request.stream():
                    size += len(chunk)
                    _check_size(size, limit, "at least ")
                    self._hold(place, size)
                    chunks.append(chunk)
                    timer.reschedule(deadline + size / _SLOWEST_BYTES_A_SECOND)
        except TimeoutError:
            message = f"the body stopped arriving after {size:,} bytes"
            raise HTTPException(408, message, {"Connection": "close"}) from None
        return b"".join(chunks)

    def _hold(self, place: object, size: int) -> None:
        self._held[place] = size
        if (total := sum(self._held.values())) > max(BYTES_AT_ONCE, size):
            raise Overloaded(
                f"the server is overloaded: its queue holds {total:,} bytes; "
                f"the limit is {BYTES_AT_ONCE:,}"
            )


async def while_wanted(request: Request, work: Coroutine[Any, Any, T], seconds: float) -> T:
    """Do `work`, but drop it once the caller has left or `seconds` have passed."""
    task = asyncio.ensure_future(work)
    left = asyncio.ensure_future(request.receive())  # after the body, only a disconnect can come
    try:
        await asyncio.wait([task, left], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        if left.done():
            raise ClientDisconnect
        raise DeadlineExceeded(f"no answer within the timeout of {seconds:g} s")
    finally:
        task.cancel()
        left.cancel()


def _check_size(size: int, limit: int, qualifier: str) -> None:
    if size > limit:
        raise HTTPException(413, f"the body has {qualifier}{size:,} bytes; the limit is {limit:,}")


def _inflate(body: bytes, encoding: str, limit: int) -> bytes:
    """Here, because Triton would inflate without a limit."""
    if encoding not in ("gzip", "deflate"):
        raise HTTPException(415, f"Content-Encoding is {encoding[:40]!r}; use gzip or deflate")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
    try:
        plain = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidInput(f"the body is not valid {encoding}: {error}") from None
    _check_size(len(plain), limit, "at least ")
    if not inflater.eof:
        raise InvalidInput(f"the body is not valid {encoding}: it is truncated")
    return plain
