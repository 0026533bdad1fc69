"""A file's frames, decoded and converted on a thread while the model works on earlier ones."""

import threading
from collections import deque
from collections.abc import Callable, Iterator

from sam3_triton.workflows.video.source import Frame, Item, VideoSource

_FRAMES = 3
_ITEMS = 256  # with the pieces of sound


class ReadAhead(VideoSource):
    """Its faults are those up to the last item that was taken, as if it had read no further."""

    def __init__(self, source: VideoSource, needs_pixels: Callable[[Frame], bool]) -> None:
        """`source` must be a file: a pipe's read may never return, and closing waits for it."""
        super().__init__(source.name, source.rate, source.seconds)
        self.audio, self.joinable, self.is_mp4 = source.audio, source.joinable, source.is_mp4
        self.aspect, self.tick, self.warnings = source.aspect, source.tick, source.warnings
        self._source, self._needs_pixels = source, needs_pixels
        # Each with the faults so far. The last is an error, or None.
        self._ready: deque[tuple[Item | BaseException | None, list[str]]] = deque()
        self._changed = threading.Condition()
        self._reader: threading.Thread | None = None
        self._closing = False

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        if self._reader is not None:
            self._reader.join()
        self._source.close()

    def _items(self, stride: int, stop: threading.Event) -> Iterator[Item]:
        items = self._source._items(stride, stop)
        self._reader = threading.Thread(None, self._read, "video-reader", [items], daemon=True)
        self._reader.start()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready)
                item, self.faults[:] = self._ready.popleft()
                self._changed.notify_all()
            if isinstance(item, BaseException):
                raise item
            if item is None:
                return
            yield item

    def _read(self, items: Iterator[Item]) -> None:
        try:
            for item in items:
                if isinstance(item, Frame) and self._needs_pixels(item):
                    item.prepare()
                if not self._put(item):
                    return
        except BaseException as error:
            self._put(error)
        else:
            self._put(None)

    def _put(self, item: Item | BaseException | None) -> bool:
        """Whether more is wanted."""
        with self._changed:
            self._ready.append((item, list(self._source.faults)))
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closing or self._has_room())
            return not self._closing

    def _has_room(self) -> bool:
        frames = sum(isinstance(item, Frame) for item, _ in self._ready)
        return frames < _FRAMES and len(self._ready) < _ITEMS
