"""Frames from a file, a camera or a stream, with steady timestamps and the way up."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from sam3_triton import images
from sam3_triton.errors import InvalidInput, Sam3Error
from sam3_triton.limits import Limits

TIMEOUT = 10.0  # seconds that a stream may stay silent
_LIVE_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "srt", "udp", "tcp")
_WEB_SCHEMES = ("http", "https")
_EXACT_LENGTH = {"mp4", "matroska"}  # containers whose stated duration is no estimate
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


@dataclass(frozen=True)
class Layout:
    """How frames are stored. Taken from the first one."""

    size: tuple[int, int]
    matrix: list[int] | None  # the display matrix: how a player turns the frames

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Layout":
        images.check_pixels(frame.width, frame.height, Limits())
        data = frame.side_data.get("DISPLAYMATRIX")
        matrix = None if data is None else np.frombuffer(bytes(data), np.int32).tolist()
        return cls((frame.width, frame.height), matrix)

    def upright(self, picture: Image.Image) -> Image.Image:
        return picture if self._turn is None else picture.transpose(self._turn)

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

    def picture(self) -> Image.Image:
        """Upright, and of the first frame's size even if the source changes its own."""
        width, height = self.layout.size
        pixels = self.decoded.to_ndarray(width=width, height=height, format="rgb24")
        return self.layout.upright(Image.fromarray(pixels))


class Source:
    """An open video. `faults` says, once it has been read, what was wrong with it."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        location = os.fspath(location)
        self.name = public_name(location)
        target, options, live = _locate(location)
        started = time.monotonic()
        try:
            self._container = av.open(target, "r", metadata_errors="replace", **options)
        except (av.FFmpegError, ValueError) as error:
            if target.startswith("file:"):
                raise InvalidInput(f"cannot open {self.name}: {_cause(error)}") from None
            # RTSP reports silence as bad data.
            cause = _silence() if time.monotonic() - started >= TIMEOUT else _cause(error)
            raise Sam3Error(f"cannot open {self.name}: {cause}") from None
        stream: Any = self._container.streams.best("video")
        if stream is None or stream.codec_context is None:
            self._container.close()
            raise InvalidInput(f"cannot open {self.name}: it has no video that can be decoded")
        self.live: bool = not self._container.duration if live is None else live
        stream.thread_type = "SLICE"  # frame threads add delay, and swallow errors at the end
        self.stream = stream
        self.audio: Any = None if self.live else self._container.streams.best("audio")
        self.rate: Fraction = stream.guessed_rate or stream.average_rate or Fraction(25)
        self.start = Fraction(self._container.start_time or 0, av.time_base)
        self.seconds = None if self.live else (self._container.duration or 0) / av.time_base or None
        self.faults: list[str] = []
        self.dropped = 0
        self._reader: threading.Thread | None = None
        self._closing = threading.Event()

    def read(self, stride: int, stop: threading.Event) -> Iterator[Frame | av.Packet]:
        """A file's every frame and audio packet; of a live source, only the newest frame."""
        for item in self._newest(stride, stop) if self.live else self._everything():
            if stop.is_set():
                return
            yield item

    def close(self) -> None:
        self._closing.set()
        if self._reader is None:
            self._container.close()
        else:
            self._reader.join(1)  # it closes the container itself, when its read returns

    def _everything(self) -> Iterator[Frame | av.Packet]:
        clock = _Clock(None if self.live else self.start, 1 / self.rate, self.stream.time_base)
        layout, index, damaged, end = None, 0, 0, 0.0
        try:
            for packet in self._container.demux():
                if packet.pts is not None and packet.time_base:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream is self.audio and packet.size:
                    yield packet
                if packet.stream is not self.stream:
                    continue
                try:
                    frames = self.stream.decode(packet)
                except av.InvalidDataError:
                    damaged += 1
                    continue
                for decoded in frames:
                    layout = layout or Layout.of(decoded)
                    damaged += decoded.is_corrupt
                    yield Frame(index, *clock.place(decoded), layout, decoded)
                    index += 1
        except av.FFmpegError as error:
            self.faults.append(f"{self.name} broke off after {index} frames: {_cause(error)}")
        if damaged and not self.live:  # a stream is joined in mid-picture, and loses packets
            self.faults.append(f"{self.name} has {damaged} damaged frames")
        exact = not _EXACT_LENGTH.isdisjoint(self._container.format.name.split(","))
        if exact and self.seconds and end < self.seconds - 0.25 - 2 / self.rate:
            self.faults.append(
                f"{self.name} is cut short: it ends at {end:.1f} s of {self.seconds:.1f} s"
            )

    def _newest(self, stride: int, stop: threading.Event) -> Iterator[Frame]:
        """A thread keeps up with the source, so that a slow model falls no further behind."""
        changed = threading.Condition()
        waiting: list[Frame] = []

        def keep_up() -> None:
            try:
                for frame in self._everything():
                    if self._closing.is_set():
                        break
                    if isinstance(frame, Frame) and frame.index % stride == 0:
                        with changed:
                            self.dropped += len(waiting)
                            waiting[:] = [frame]
                            changed.notify()
            except Exception as error:
                self.faults.append(f"cannot read {self.name}: {_cause(error)}")
            finally:
                self._container.close()

        self._reader = threading.Thread(target=keep_up, name="video-source", daemon=True)
        self._reader.start()
        while not stop.is_set() and (self._reader.is_alive() or waiting):
            with changed:
                frame = waiting.pop() if changed.wait_for(lambda: waiting, 0.1) else None
            if frame is not None:
                yield frame


class _Clock:
    """Keeps a source's timestamps, and makes up for those that are absent or run backwards."""

    def __init__(self, origin: Fraction | None, usual: Fraction, tick: Fraction) -> None:
        self._origin, self._usual, self._tick = origin, usual, tick
        self._last: Fraction | None = None

    def place(self, frame: av.VideoFrame) -> tuple[Fraction, Fraction]:
        due = Fraction(0) if self._last is None else self._last + self._usual
        moment = due
        if frame.pts is not None:
            stamp = frame.pts * self._tick
            if self._origin is None or stamp - self._origin < max(due - 1, Fraction(0)):
                self._origin = stamp - due  # the source's clock starts, or starts again
            moment = stamp - self._origin
        if self._last is not None and moment <= self._last:
            moment = self._last + self._usual / 2  # half, so that the source's clock catches up
        self._last = moment
        return moment, frame.duration * self._tick if frame.duration else self._usual


def public_name(location: str) -> str:
    """Cameras' addresses hold passwords, before the host or in the query."""
    return re.sub(r"(?<=://).*@", "", location).split("?")[0] if "://" in location else location


def check(location: str) -> None:
    """Refuse a bad file at once. A live source is opened only when it can be read from."""
    if _locate(location)[0].startswith("file:") and Path(location).is_file():
        Source(location).close()


def _locate(location: str) -> tuple[str, dict[str, Any], bool | None]:
    """What to open, how, and whether it is live, if that is known before it is open."""
    scheme, is_url, _ = location.partition("://")
    if is_url:
        if scheme not in _LIVE_SCHEMES + _WEB_SCHEMES:
            known = ", ".join(_LIVE_SCHEMES + _WEB_SCHEMES)
            raise InvalidInput(f"cannot open {public_name(location)}: the protocols are {known}")
        # Over UDP, lost packets smear the picture.
        options = {"rtsp_transport": "tcp"} if scheme.startswith("rtsp") else {}
        return location, {"options": options, "timeout": TIMEOUT}, scheme in _LIVE_SCHEMES or None
    if location.isdecimal() and not Path(location).is_file():
        if sys.platform == "darwin":
            return location, {"format": "avfoundation", "options": {"framerate": "30"}}, True
        location = f"/dev/video{location}"
    if not Path(location).exists():
        raise InvalidInput(f"cannot open {location}: there is no such file or camera")
    if str(Path(location).resolve()).startswith("/dev/video"):
        return location, {"format": "v4l2"}, True
    return f"file:{location}", {}, False  # or FFmpeg would read `10:30.mp4` as a protocol


def _silence() -> str:
    return f"nothing came for {TIMEOUT:g} s"


def _cause(error: Exception) -> str:
    """Without the address, which PyAV's own message repeats, password and all."""
    if isinstance(error, av.ExitError):
        return _silence()
    if isinstance(error, av.InvalidDataError | av.EOFError):
        return "it is damaged, or not a video"
    return getattr(error, "strerror", None) or str(error)
