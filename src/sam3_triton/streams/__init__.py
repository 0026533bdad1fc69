"""Following objects through frames, the same on a client and in process."""

import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

from sam3_triton import hints, images
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput, Sam3Error
from sam3_triton.hints import Hints, Objects
from sam3_triton.prompts import Prompt, Prompts, as_prompts
from sam3_triton.request import STREAM_OPTIONS, Seed, TrackRequest, check_id
from sam3_triton.streams.channel import IN_FLIGHT, Channel
from sam3_triton.streams.ledger import seeds_of
from sam3_triton.streams.line import Line


@dataclass(frozen=True)
class Step:
    """A frame, and what happens on it.

    >>> Step(demo.SAMPLE, add=Point(88, 93), time=0.04).time
    0.04
    """

    frame: images.ImageLike
    _: KW_ONLY
    add: Objects | None = None  # to follow as well, given as to `select`
    correct: Mapping[int, Objects] | None = None  # hints, by the id of their track
    prompts: Prompts = ()  # to look for as well, from now on
    seeds: Detections | None = None  # tracks to take over, with their ids and their masks here
    time: float | None = None  # in seconds; by default, now


class Stream:
    """The frames of one video or camera, in order. Use it from one thread at a time.

    >>> with client.track("ring") as stream:
    ...     first, second = stream.steps([demo.SAMPLE] * 2)
    >>> sorted(first.ids) == sorted(second.ids)
    True
    """

    def __init__(
        self,
        channel: Channel,
        prompts: Prompts,
        options: Mapping[str, Any],
        read: Callable[[Any], Any] = images.read,
        timeout: float = 1e6,
        retries: int = 0,
    ) -> None:
        if unknown := [name for name in options if name not in STREAM_OPTIONS]:
            raise TypeError(
                f"track() has no option {unknown[0]!r}; it has {', '.join(STREAM_OPTIONS)}"
            )
        self._asked = TrackRequest(b"", prompts=_some_prompts(prompts), **options)
        # Whatever the caller is shown, it takes every mask to take the stream up again.
        self._options = replace(self._asked, prompts=(), masks=True, max_detections=None)
        self._line, self._read = Line(channel, self._options, timeout, retries), read
        self._line.ledger.prompts = self._line.ledger.with_prompts(self._asked.prompts)
        self._removed: dict[int, int] = {}  # ids, and how many more answers may still have them
        self._opened = time.monotonic()
        self._close = weakref.finalize(self, self._line.close)

    def step(self, frame: images.ImageLike, **changes: Any) -> Detections:
        """The objects that are in view on this frame. `changes` are the fields of `Step`.

        A frame that is refused changes nothing, and the stream goes on.

        >>> with client.track() as stream:
        ...     stream.step(demo.SAMPLE, add=Point(88, 93)).ids.tolist()
        [1]
        """
        with images.naming(frame):
            self._check_idle()
            self.put(Step(frame, **changes))
            return self.take()

    def steps(self, frames: Iterable[images.ImageLike | Step]) -> Iterator[Detections]:
        """`step` for each, but faster: it sends a frame before it gives the last one's answer."""
        self._check_idle()
        check_many(frames)
        try:
            source = iter(frames)
            while True:
                try:
                    self.put(next(source))
                except Exception as error:  # the frame before it is still owed its answer
                    if len(self._line):
                        yield self.take()
                    if isinstance(error, StopIteration):
                        return
                    raise
                if len(self._line) == IN_FLIGHT:
                    yield self.take()
        finally:
            self.drain()

    def remove(self, track: int) -> None:
        """End a track. If a prompt finds its object again, that is a new one."""
        if check_id(track) >= self._line.ledger.next_id:
            raise InvalidInput(f"there has been no track {track} to remove")
        self._removed[int(track)] = len(self._line) + 1

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def put(self, step: images.ImageLike | Step) -> None:
        """The first half of `step`."""
        if not self._close.alive:
            raise InvalidInput("the stream is closed")
        step = step if isinstance(step, Step) else Step(step)
        added = () if _is_nothing(step.add) else hints.as_objects(step.add or ())
        corrections, prompts = step.correct or {}, _some_prompts(step.prompts)
        with images.naming(step.frame):
            image = self._read(_own(step.frame))
        request = replace(
            self._options,
            image=image,
            prompts=prompts,
            objects=(*added, *map(_correction, corrections.items())),
            object_ids=(*[0] * len(added), *map(check_id, corrections)),
            remove_ids=tuple(self._removed),
            seeds=_seeds(step.seeds, self._line.ledger.with_prompts(prompts)),
            time=time.monotonic() - self._opened if step.time is None else step.time,
        )
        self._line.put(request)

    def take(self) -> Detections:
        """The second half of `step`."""
        found = self._line.take()
        assert found.ids is not None
        if self._removed or self._asked.max_detections:
            shown = [
                row for row, x in enumerate(found.ids.tolist()) if x and x not in self._removed
            ]
            found = found[
                [*shown[: self._asked.max_detections], *(found.ids == 0).nonzero()[0]] or slice(0)
            ]
        self._removed = {x: left - 1 for x, left in self._removed.items() if left > 1}
        return found if self._asked.masks else replace(found, rles=None)

    def drain(self) -> None:
        """Let the frames that have been put be tracked, unseen."""
        with suppress(Sam3Error):
            while self._close.alive and len(self._line):
                self.take()

    def _check_idle(self) -> None:
        if self._close.alive and len(self._line):
            raise InvalidInput(
                "the stream is busy with `steps`; give that a Step, or close it first"
            )


def check_many(frames: object) -> None:
    """A name or one picture could be iterated over too."""
    if isinstance(frames, str | bytes | os.PathLike) or getattr(frames, "ndim", 4) < 4:
        raise InvalidInput(
            "`steps` takes many frames. For one, use `step`; for a file, workflows.video.track"
        )


def _is_nothing(given: object) -> bool:
    return given is None or (isinstance(given, list | tuple) and not given)


def _some_prompts(prompts: Prompts) -> tuple[Prompt, ...]:
    return () if _is_nothing(prompts) else as_prompts(prompts)


def _correction(item: tuple[int, Objects]) -> Hints:
    objects = hints.as_corrections(item[1])
    if len(objects) != 1:
        raise InvalidInput(
            f"track {item[0]} is one object, but its correction lists {len(objects)}"
        )
    return objects[0]


def _seeds(found: Detections | None, prompts: tuple[Prompt, ...]) -> tuple[Seed, ...]:
    if found is not None and (found.ids is None or found.rles is None):
        raise InvalidInput("seeds need ids and masks, as a stream's answers have")
    return () if found is None else tuple(seeds_of(found, prompts))


def _own(frame: Any) -> Any:
    """A camera's loop reuses its array, and the frame may have to be sent again."""
    if not hasattr(frame, "shape"):
        return frame
    return frame.clone() if hasattr(frame, "clone") else frame.copy()
