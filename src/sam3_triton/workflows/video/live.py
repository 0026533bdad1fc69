"""A camera or a stream: always its newest frame, and a new connection when it drops out."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np

from sam3_triton.errors import Sam3Error
from sam3_triton.images import Pixels
from sam3_triton.workflows.video.source import Frame, VideoSource
from sam3_triton.workflows.video.stream import FfmpegSource, cause_of

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0  # seconds between tries


class LiveSource(VideoSource):
    live = True
    repeatable = False

    def __init__(
        self, first: FfmpegSource, connect: Callable[[], FfmpegSource], patience: float
    ) -> None:
        """`patience` is the seconds without a frame after which it is not tried again."""
        super().__init__(first.name, first.rate, None)
        self.aspect, self.tick = first.aspect, first.tick
        self._first, self._connect, self._patience = first, connect, patience
        self._reader: threading.Thread | None = None
        self._closing = threading.Event()
        self._last: Frame | None = None
        self._arrived = 0.0  # when the last frame did
        self._opening: Pixels | None = None  # the first picture, if it may be a recording's
        self._replays = False  # it came back with what it has sent already

    def close(self) -> None:
        self._closing.set()
        if self._reader is None:
            self._first.close()
        else:
            self._reader.join(1)  # it closes the stream itself, when its read returns

    def _items(self, stride: int, stop: threading.Event) -> Iterator[Frame]:
        """A thread keeps up with the source, so that a slow model falls no further behind."""
        changed = threading.Condition()
        waiting: list[Frame] = []

        def keep_up() -> None:
            try:
                for frame in self._frames():
                    if frame.index % stride == 0:
                        with changed:
                            self.dropped += len(waiting)
                            waiting[:] = [frame]
                            changed.notify()
            except Exception as error:
                self.faults.append(f"cannot read {self.name}: {cause_of(error)}")

        self._reader = threading.Thread(target=keep_up, name="video-source", daemon=True)
        self._reader.start()
        while not stop.is_set() and (self._reader.is_alive() or waiting):
            with changed:
                frame = waiting.pop() if changed.wait_for(lambda: waiting, 0.1) else None
            if frame is not None:
                yield frame

    def _frames(self) -> Iterator[Frame]:
        stream = self._first
        yield from self._continued(stream)
        # A recording that is sent like a stream would only start again.
        while self._last and self._patience and not (stream.has_an_end or self._closing.is_set()):
            log.warning("%s has stopped; trying it again for %g s.", self.name, self._patience)
            last, faults = self._last, stream.faults
            for stream in self._connections():
                yield from self._continued(stream)
                if self._replays:
                    self.faults += faults
                    return
                if self._last is not last:
                    break
            else:
                if not self._closing.is_set():
                    self.warnings.append(f"{self.name} did not come back in {self._patience:g} s")
                    self.faults += faults
                return
        self.faults += stream.faults

    def _connections(self) -> Iterator[FfmpegSource]:
        pause, deadline = _FIRST_PAUSE, time.monotonic() + self._patience
        while (left := deadline - time.monotonic()) > 0:
            if self._closing.wait(min(pause, left)):
                return
            pause = min(2 * pause, _LONGEST_PAUSE)
            with suppress(Sam3Error):
                yield self._connect()

    def _continued(self, stream: FfmpegSource) -> Iterator[Frame]:
        """One connection's frames, which go on from the last one's numbers, clock and size."""
        last, shift = self._last, None
        with closing(stream):
            for frame in stream.everything():
                if self._closing.is_set():
                    return
                if not isinstance(frame, Frame):
                    continue
                if self._last is None and stream.may_be_a_recording:
                    self._opening = frame.pixels()
                if last is not None:
                    if shift is None:
                        self._replays = stream.has_an_end or self._opens_alike(frame)
                        if self._replays:
                            return
                        gap = Fraction(round((time.monotonic() - self._arrived) * 1000), 1000)
                        shift = last.time + max(gap, last.duration) - frame.time
                        self.reconnections += 1
                        log.info("%s is back after %.1f s.", self.name, gap)
                    index, moment = last.index + 1 + frame.index, frame.time + shift
                    frame = replace(frame, index=index, time=moment, layout=last.layout)
                self._last, self._arrived = frame, time.monotonic()
                yield frame

    def _opens_alike(self, frame: Frame) -> bool:
        return self._opening is not None and np.array_equal(self._opening, frame.pixels())
