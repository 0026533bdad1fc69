"""Marking or hiding each frame's objects, on threads of their own so that the model never waits."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import av
from PIL import Image

from sam3_triton import draw
from sam3_triton.workflows.video.moment import Moment
from sam3_triton.workflows.video.source import Frame, Item
from sam3_triton.workflows.video.writer import as_coded

_THREADS = 4

Painted = tuple[Item, Moment | None, av.VideoFrame | None]


def painted(
    items: Iterable[tuple[Item, Moment | None]], redacts: bool, solid: bool, live: bool
) -> Generator[Painted, None, None]:
    """In order. A frame that the model did not see takes the marks of the last one that it did."""
    waiting: deque[tuple[Item, Moment | None, Future[av.VideoFrame] | None]] = deque()
    most = 0 if live else _THREADS  # any queue would only make a live picture later
    last: Moment | None = None

    def due(most: int) -> Generator[Painted, None, None]:
        while waiting and (
            waiting[0][2] is None or sum(entry[2] is not None for entry in waiting) > most
        ):
            item, moment, picture = waiting.popleft()
            yield item, moment, None if picture is None else picture.result()

    with ThreadPoolExecutor(_THREADS, "paint") as pool:
        for item, moment in items:
            if isinstance(item, Frame) and not redacts:
                last = moment or last
                assert last is not None  # the first frame is always analysed
                picture = pool.submit(_marked, item, last, moment is not None)
            elif moment is not None:
                picture = pool.submit(_hidden, moment, solid)
            # Old masks would let a moving object slip out, so an unseen frame repeats the last.
            waiting.append((item, moment, picture if isinstance(item, Frame) else None))
            yield from due(most)
        yield from due(0)


def _marked(frame: Frame, marks: Moment, analysed: bool) -> av.VideoFrame:
    picture = Image.fromarray(marks.pixels() if analysed else frame.pixels())
    draw.draw(picture, marks.found, semantic=True, ids=marks.ids, in_place=True)
    return as_coded(frame, picture)


def _hidden(moment: Moment, solid: bool) -> av.VideoFrame:
    picture = Image.fromarray(moment.pixels())
    moment.cover.hide(picture, solid)
    return as_coded(moment.frame, picture)
