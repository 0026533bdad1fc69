"""Frames and sound that FFmpeg reads, from a file, a camera or the network."""

import threading
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from sam3_triton.errors import InvalidInput, Sam3Error
from sam3_triton.workflows.video import colour, cutoff
from sam3_triton.workflows.video.clock import Clock
from sam3_triton.workflows.video.losses import LossWatch
from sam3_triton.workflows.video.source import USUAL_RATE, Frame, Item, Layout, VideoSource

TIMEOUT = 10.0  # seconds that a stream may stay silent


class FfmpegSource(VideoSource):
    def __init__(self, name: str, target: str, live: bool | None, **how: Any) -> None:
        """`live` is None where only the source can tell."""
        # Or, in joined MPEG-TS recordings, tracks that are numbered anew would be passed over.
        how["container_options"] = {"merge_pmt_versions": "1"}
        if "://" in target and not target.startswith("file:"):
            how["timeout"] = TIMEOUT
        started = time.monotonic()
        try:
            self._container = av.open(target, "r", metadata_errors="replace", **how)
        except (av.FFmpegError, ValueError) as error:
            if target.startswith("file:"):
                raise InvalidInput(f"cannot open {name}: {cause_of(error)}") from None
            # RTSP reports silence as bad data.
            cause = _silence() if time.monotonic() - started >= TIMEOUT else cause_of(error)
            raise Sam3Error(f"cannot open {name}: {cause}") from None
        stream: Any = self._container.streams.best("video")
        if stream is None or stream.codec_context is None:
            self._container.close()
            raise InvalidInput(f"cannot open {name}: it has no video that can be decoded")
        self.live = not self._container.duration if live is None else live
        self.may_be_a_recording = live is None
        sized = (self._container.size or 0) > 0  # which a pipe and a camera are not
        self.repeatable = not self.live and sized
        self.has_an_end = sized or bool(self._container.duration)
        seconds = None if self.live else (self._container.duration or 0) / av.time_base or None
        super().__init__(name, stream.guessed_rate or stream.average_rate or USUAL_RATE, seconds)
        stream.thread_type = "SLICE"  # frame threads add delay, and swallow errors at the end
        if not self.live and (tracks := self._container.streams.audio):
            self.audio = self._container.streams.best("audio") or tracks[0]  # it may start late
        self.joinable = bool(self._container.format.flags & av.format.Flags.ts_discont.value)
        self.is_mp4 = "mp4" in self._container.format.name.split(",")
        self.aspect, self.tick = stream.sample_aspect_ratio, stream.time_base
        self._stream = stream
        is_file = self.repeatable and target.startswith("file:")
        self._file = Path(target.removeprefix("file:")) if is_file else None

    def close(self) -> None:
        self._container.close()

    def _items(self, stride: int, stop: threading.Event) -> Iterator[Item]:
        return self.everything()

    def everything(self) -> Iterator[Item]:
        start = None if self.live else Fraction(self._container.start_time or 0, av.time_base)
        clock = Clock(start, 1 / self.rate, self.tick, self.joinable)
        layout, index, end, last = None, 0, 0.0, None
        formats = self._container.format.name.split(",")
        losses = LossWatch(formats, self.joinable, 1 / self.rate, self._file)
        try:
            for packet in self._container.demux():
                if packet.pts is not None and packet.time_base:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                losses.follow(packet)
                if packet.stream is self._stream and packet.pos is not None:
                    last = packet.pos
                if packet.stream is self._stream and losses.shows_a_loss(packet):
                    self._note_damage()
                if packet.stream is self.audio and packet.size:
                    clock.hold(packet)
                for decoded in self._decode(packet) if packet.stream is self._stream else ():
                    colour.check(decoded, self.name)
                    layout = layout or Layout.of(decoded)
                    yield Frame(index, *clock.place(decoded), layout, decoded)
                    index += 1
                yield from clock.release()
        except av.FFmpegError as error:
            self.faults.append(f"{self.name} broke off after {index} frames: {cause_of(error)}")
        yield from clock.release(everything=True)
        file = self._file if self._file and self._file.exists() else None  # it may have been moved
        exact = cutoff.has_exact_duration(file, formats)
        if exact and self.seconds and end < self.seconds - 0.25 - 2 / self.rate:
            self.faults.append(
                f"{self.name} is cut short: it ends at {end:.1f} s of {self.seconds:.1f} s"
            )
        elif file and last is not None and cutoff.is_cut_off(file, formats, last):
            self.faults.append(f"{self.name} is cut short: it ends after {index} frames")

    def _decode(self, packet: av.Packet) -> list[av.VideoFrame]:
        if not packet.size and packet.pts is not None:  # "the same again", and not the end
            return []
        try:
            frames = self._stream.decode(packet)
        except av.InvalidDataError:
            self._note_damage()
            return []
        if any(frame.is_corrupt for frame in frames):
            self._note_damage()
        return frames

    def _note_damage(self) -> None:
        if not self.live:  # a stream is joined in mid-picture, and loses packets
            self.faults[:] = [f"{self.name} has damaged or missing frames"]


def _silence() -> str:
    return f"nothing came for {TIMEOUT:g} s"


def cause_of(error: Exception) -> str:
    """Without the address, which PyAV's own message repeats, password and all."""
    if isinstance(error, av.ExitError):
        return _silence()
    if isinstance(error, av.InvalidDataError | av.EOFError):
        return "it is damaged, or not a video"
    return getattr(error, "strerror", None) or str(error)
