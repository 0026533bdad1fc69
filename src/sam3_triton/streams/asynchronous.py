"""A stream for asyncio."""

import asyncio
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

from sam3_triton import images
from sam3_triton.detections import Detections
from sam3_triton.streams import Step, Stream, check_many
from sam3_triton.streams.channel import IN_FLIGHT

T = TypeVar("T")
Frames = Iterable[images.ImageLike | Step] | AsyncIterable[images.ImageLike | Step]


class AsyncStream:
    """`Stream`, on a thread of its own. A step that is cancelled is still tracked, in its turn."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._thread = stream, ThreadPoolExecutor(1, "sam3-stream")

    async def step(self, frame: images.ImageLike, **changes: Any) -> Detections:
        return await self._call(partial(self._stream.step, frame, **changes))

    def steps(self, frames: Frames) -> AsyncIterator[Detections]:
        check_many(frames)
        # After a `break`, the loop would close the generator only after the next step.
        answers = self._steps(frames, lambda: drain())
        drain = weakref.finalize(answers, self._thread.submit, self._stream.drain)
        drain.atexit = False
        return answers

    async def _steps(
        self, frames: Frames, drain: Callable[[], object]
    ) -> AsyncIterator[Detections]:
        source, owed = _each(frames), 0
        try:
            while True:
                try:
                    await self._call(partial(self._stream.put, await anext(source)))
                except Exception as error:  # the frame before it is still owed its answer
                    if owed:
                        yield await self._call(self._stream.take)
                    if isinstance(error, StopAsyncIteration):
                        return
                    raise
                if (owed := owed + 1) == IN_FLIGHT:
                    owed -= 1
                    yield await self._call(self._stream.take)
        finally:
            drain()

    async def remove(self, track: int) -> None:
        await self._call(partial(self._stream.remove, track))

    async def close(self) -> None:
        await self._call(self._stream.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, work: Callable[[], T]) -> T:
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(work)))


async def _each(frames: Frames) -> AsyncIterator[images.ImageLike | Step]:
    if isinstance(frames, AsyncIterable):
        async for frame in frames:
            yield frame
    else:
        for frame in frames:
            yield frame
