"""The frames and sound that were read while the model's answers were still to come."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from sam3_triton.errors import Sam3Error
from sam3_triton.workflows.video.moment import Moment
from sam3_triton.workflows.video.source import Frame, Item, VideoSource

_MOST_BYTES = 500_000_000  # of skipped frames; a large stride would hold gigabytes


class FrameBacklog:
    """Puts the answers back among the rest. Skipped frames that do not fit are read again."""

    def __init__(self, shows_skipped: bool, reopen: Callable[[], VideoSource] | None) -> None:
        self.warnings: list[str] = []
        self._shows_skipped, self._reopen = shows_skipped, reopen
        self._items: deque[tuple[Item, bool, int]] = deque()  # whether analysed, and bytes kept
        self._bytes = 0
        self._analysed: Frame
        self._again: VideoSource | None = None
        self._replay: Iterator[Item]

    def add(self, item: Item, analysed: bool) -> None:
        size = 0
        if isinstance(item, Frame) and analysed:
            self._analysed = item
        elif isinstance(item, Frame):
            size = sum(plane.buffer_size for plane in item.decoded.planes)
            if not self._shows_skipped or self._bytes + size > _MOST_BYTES:
                item, size = replace(item, decoded=self._analysed.decoded), 0
        self._bytes += size
        self._items.append((item, analysed, size))

    def merged(self, moments: Iterator[Moment]) -> Iterator[tuple[Item, Moment | None]]:
        """Everything in order, up to the first analysed frame that has no answer."""
        for moment in moments:
            yield from self._skipped()
            yield self._items.popleft()[0], moment
            yield from self._skipped()
        yield from self._skipped()

    def close(self) -> None:
        if self._again is not None:
            self._again.close()

    def _skipped(self) -> Iterator[tuple[Item, None]]:
        while self._items and not self._items[0][1]:
            item, _, size = self._items.popleft()
            self._bytes -= size
            if isinstance(item, Frame) and self._shows_skipped and not size:
                item = self._restored(item)
            yield item, None

    def _restored(self, frame: Frame) -> Frame:
        if self._reopen is None:
            self.warnings = [
                "a pipe cannot be read twice, so some skipped frames repeat the analysed one; "
                "lower the stride, or save the video as a file"
            ]
            return frame
        if self._again is None:
            self._again = self._reopen()
            self._replay = self._again.read(1, None, threading.Event())
        for item in self._replay:
            if isinstance(item, Frame) and item.index == frame.index:
                return item
        raise Sam3Error(f"{self._again.name} changed while it was being read")
