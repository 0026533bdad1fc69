"""Marking or hiding each frame's objects, and encoding it, on threads: the model never waits."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import av
from PIL import Image

from sam3_triton import draw
from sam3_triton.workflows.video.moment import Moment
from sam3_triton.workflows.video.results import Results
from sam3_triton.workflows.video.source import Frame, Item
from sam3_triton.workflows.video.writer import as_coded

_FEWEST, _MOST = 4, 12  # frames under way
_PIXELS = _MOST * 1920 * 1080  # in those, so that larger frames are fewer

Analysed = tuple[Item, Moment | None]
_Picture = Callable[[], av.VideoFrame]


def filmed(
    items: Iterable[Analysed], results: Results, redacts: bool, solid: bool, live: bool
) -> Generator[Analysed, None, None]:
    """Each in order, once it is in the files.

    A frame that the model did not see takes the marks of the last one that it did.
    """
    waiting: deque[tuple[Item, Moment | None, Future[None]]] = deque()
    cores, most = os.cpu_count() or 1, 0
    last: Moment | None = None
    ended = threading.Event()

    def write(item: Item, moment: Moment | None, picture: _Picture | None) -> None:
        """Ctrl-C does not reach this thread, so it cannot part a frame from its lines."""
        if ended.is_set():  # nothing may follow a gap
            return
        try:
            if not isinstance(item, Frame):
                results.add_sound(item)
            elif picture is not None:
                results.add_picture(item, picture())
                results.add_frame(item, moment)
        except BaseException:
            ended.set()
            raise

    def due(most: int) -> Generator[Analysed, None, None]:
        while waiting and (
            waiting[0][2].done()
            or not most
            or not isinstance(waiting[0][0], Frame)
            or sum(isinstance(entry[0], Frame) for entry in waiting) > most
        ):
            item, moment, written = waiting.popleft()
            written.result()
            yield item, moment

    with (
        ThreadPoolExecutor(min(cores, _MOST), "paint") as painters,
        ThreadPoolExecutor(1, "encode") as encoder,
    ):
        try:
            picture = None
            for item, moment in items:
                if isinstance(item, Frame) and not live:  # a queue would make a live picture late
                    width, height = item.layout.size
                    most = max(min(_PIXELS // (width * height), cores, _MOST), _FEWEST)
                if isinstance(item, Frame) and not redacts:
                    last = moment or last
                    assert last is not None  # the first frame is always analysed
                    picture = painters.submit(_marked, item, last, moment is not None).result
                elif moment is not None:
                    picture = painters.submit(_hidden, moment, solid).result
                # Old masks would let a moving object slip out, so an unseen frame repeats the last.
                waiting.append((item, moment, encoder.submit(write, item, moment, picture)))
                yield from due(most)
            yield from due(0)
        finally:
            ended.set()


def _marked(frame: Frame, marks: Moment, analysed: bool) -> av.VideoFrame:
    picture = Image.fromarray(marks.pixels() if analysed else frame.pixels())
    draw.draw(picture, marks.found, semantic=True, ids=marks.ids, in_place=True)
    return as_coded(frame, picture)


def _hidden(moment: Moment, solid: bool) -> av.VideoFrame:
    picture = Image.fromarray(moment.pixels())
    moment.cover.hide(picture, solid)
    return as_coded(moment.frame, picture)
