"""What every source of frames does, live or not."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av

from sam3_triton.workflows.video.frame import Frame

Item = Frame | av.Packet  # a picture, or a piece of sound
_SOUND_LAG = 6  # seconds by which a file's sound may come after its picture


class VideoSource(ABC):
    """An open video. `faults` says, once it has been read, what was wrong with it."""

    live = False
    audio: Any = None  # the main sound track
    joinable = False  # recordings can be put end to end, each with its own clock and format
    is_mp4 = False
    aspect: Fraction | None = None  # of a pixel
    tick = Fraction(1, 90_000)  # the unit of its timestamps

    def __init__(self, name: str, rate: Fraction, seconds: float | None) -> None:
        self.name, self.rate, self.seconds = name, rate, seconds
        self.faults: list[str] = []
        self.dropped = 0
        self.finished = False  # all that was asked for has been read

    def read(self, stride: int, seconds: float | None, stop: threading.Event) -> Iterator[Item]:
        """A file's every frame and piece of sound; of a live source, only the newest frame."""
        limit = seconds or float("inf")
        seen, heard_all, known_faults = False, self.audio is None, 0
        for item in self._items(stride, stop):
            if stop.is_set():
                break
            if not isinstance(item, Frame):
                heard_all = heard_all or (item.pts or 0) * item.time_base >= limit
                if not heard_all:
                    yield item
            elif not seen or float(item.time) < limit:
                seen, known_faults = True, len(self.faults)
                yield item
            else:
                self.finished = True
                if heard_all or item.time >= limit + _SOUND_LAG:
                    break
        if self.finished:
            del self.faults[known_faults:]  # they are past the part that was asked for
        elif not self.live:  # a stream that ends cannot be told from one that broke off
            self.finished = not stop.is_set()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _items(self, stride: int, stop: threading.Event) -> Iterator[Item]: ...
