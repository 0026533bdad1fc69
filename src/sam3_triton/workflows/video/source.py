"""A decoded frame, and what every source of frames does, live or not."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import av
import numpy as np
from PIL import Image

from sam3_triton.images import Pixels
from sam3_triton.limits import Limits
from sam3_triton.workflows.video import colour

_T = Image.Transpose
# By the signs of a display matrix's a, b, c and d.
_TURNS = {
    (0, -1, 1, 0): _T.ROTATE_90,
    (-1, 0, 0, -1): _T.ROTATE_180,
    (0, 1, -1, 0): _T.ROTATE_270,
    (-1, 0, 0, 1): _T.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): _T.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): _T.TRANSPOSE,
    (0, -1, -1, 0): _T.TRANSVERSE,
}
USUAL_RATE = Fraction(25)  # frames a second, where nothing says
_SOUND_LAG = 6  # seconds by which a file's sound may come after its picture


@dataclass(frozen=True)
class Layout:
    """How frames are stored. Taken from the first one."""

    size: tuple[int, int]
    matrix: list[int] | None  # the display matrix: how a player turns the frames

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Layout":
        Limits().check_pixels(frame.width, frame.height)
        data = frame.side_data.get("DISPLAYMATRIX")
        matrix = None if data is None else np.frombuffer(bytes(data), np.int32).tolist()
        return cls((frame.width, frame.height), matrix)

    @property
    def upright_size(self) -> tuple[int, int]:
        sideways = self._turn in (_T.ROTATE_90, _T.ROTATE_270, _T.TRANSPOSE, _T.TRANSVERSE)
        return self.size[::-1] if sideways else self.size

    def upright(self, pixels: Pixels) -> Pixels:
        turn = self._turn
        return pixels if turn is None else np.asarray(Image.fromarray(pixels).transpose(turn))

    def stored(self, picture: Image.Image) -> Image.Image:
        if (turn := self._turn) is None:
            return picture
        back = {_T.ROTATE_90: _T.ROTATE_270, _T.ROTATE_270: _T.ROTATE_90}
        return picture.transpose(back.get(turn, turn))

    @property
    def _turn(self) -> Image.Transpose | None:
        if self.matrix is None:
            return None
        terms = np.array(self.matrix, float)[[0, 1, 3, 4]]
        a, b, c, d = (np.sign(terms) * (abs(terms) > abs(terms).max() / 8)).astype(int).tolist()
        return _TURNS.get((a, b, c, d))


@dataclass(frozen=True)
class Frame:
    index: int  # counts every frame of the source, skipped and dropped ones too
    time: Fraction  # seconds from the start
    duration: Fraction
    layout: Layout
    decoded: av.VideoFrame
    _prepared: list[Pixels] = field(default_factory=list, init=False, repr=False, compare=False)

    def prepare(self) -> None:
        """Do the work of the next call of `pixels` now. They are not kept beyond that call."""
        self._prepared.append(self.pixels())

    def pixels(self) -> Pixels:
        """Upright, and of the first frame's size even if the source changes its own."""
        if self._prepared:
            return self._prepared.pop()
        return self.layout.upright(colour.to_rgb(self.decoded, self.layout.size))


Item = Frame | av.Packet  # a picture, or a piece of sound


class VideoSource(ABC):
    """An open video. `faults` says, once it has been read, what was wrong with it."""

    live = False
    repeatable = True  # it can be opened again, and gives the same frames
    audio: Any = None  # the main sound track
    joinable = False  # recordings can be put end to end, each with its own clock and format
    is_mp4 = False
    aspect: Fraction | None = None  # of a pixel
    tick = Fraction(1, 90_000)  # the unit of its timestamps

    def __init__(self, name: str, rate: Fraction, seconds: float | None) -> None:
        self.name, self.rate, self.seconds = name, rate, seconds
        self.faults: list[str] = []
        self.warnings: list[str] = []
        self.dropped = self.reconnections = 0
        self.finished = False  # all that was asked for has been read

    def read(
        self, stride: int, seconds: float | None, stop: threading.Event, beyond: float = 0.0
    ) -> Iterator[Item]:
        """A file's every frame and piece of sound; of a live source, only the newest frame.

        The frames of `beyond` seconds more follow, once it is `finished`.
        """
        limit = seconds or float("inf")
        seen, heard_all, known_faults = False, self.audio is None, 0
        for item in self._items(stride, stop):
            if stop.is_set() and not (self.finished and beyond):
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
                if beyond and item.time < limit + beyond:
                    yield item
                elif heard_all or item.time >= limit + _SOUND_LAG:
                    break
        if self.finished:
            del self.faults[known_faults:]  # they are past the part that was asked for
        elif not self.live:  # a stream that ends cannot be told from one that broke off
            self.finished = not stop.is_set()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _items(self, stride: int, stop: threading.Event) -> Iterator[Item]: ...
