"""Frames and sound that FFmpeg reads, from a file, a camera or the network."""

import threading
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from sam3_triton.errors import InvalidInput, Sam3Error
from sam3_triton.workflows.video import colour
from sam3_triton.workflows.video.clock import Clock
from sam3_triton.workflows.video.ending import EndWatch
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
        layout, index = None, 0
        formats = self._container.format.name.split(",")
        losses = LossWatch(formats, self.joinable, 1 / self.rate, self._file)
        ends, failure = EndWatch(formats, self._file), None
        try:
            for packet in self._packets(ends):
                is_picture = packet.stream is self._stream
                losses.follow(packet)
                if is_picture and losses.shows_a_loss(packet):
                    self._note_damage()
                pictures = self._decode(packet) if is_picture else []
                ends.follow(packet, is_picture)  # only now has it been read
                if is_picture and ends.shows_a_join(packet):
                    self._note_join()
                if packet.stream is self.audio and packet.size:
                    clock.hold(packet)
                for decoded in pictures:
                    colour.check(decoded, self.name)
                    layout = layout or Layout.of(decoded)
                    yield Frame(index, *clock.place(decoded), layout, decoded)
                    index += 1
                yield from clock.release()
        except av.FFmpegError as error:
            failure = error
        yield from clock.release(everything=True)
        self._note_end(ends, index, failure)

    def _packets(self, ends: EndWatch) -> Iterator[av.Packet]:
        is_at_a_trailer = False
        while True:
            try:
                yield from self._container.demux()
                return
            except (av.InvalidDataError, av.BlockingIOError) as error:
                is_at_a_trailer = is_at_a_trailer or ends.is_at_a_trailer()
                if not is_at_a_trailer:
                    raise
                if isinstance(error, av.InvalidDataError):  # the other only asks for another try
                    break
        empty = av.Packet()  # it brings out the frames that the decoder holds
        empty.stream = self._stream
        yield empty

    def _note_end(self, ends: EndWatch, frames: int, failure: Exception | None) -> None:
        if (ending := ends.ending()) == "joined":
            self._note_join()
            return
        if failure:
            self.faults.append(f"{self.name} broke off after {frames} frames: {cause_of(failure)}")
        end, stated = ends.seconds, self.seconds or 0
        if end < stated - 0.25 - 2 / self.rate and ends.has_exact_duration():
            self.faults.append(
                f"{self.name} is cut short: it ends at {end:.1f} s of {stated:.1f} s"
            )
        elif ending == "cut":
            self.faults.append(f"{self.name} is cut short: it ends after {frames} frames")

    def _note_join(self) -> None:
        self.faults[:] = [
            f"{self.name} is several recordings put end to end, and they cannot all be read; "
            "give each by itself, or join them with `ffmpeg -f concat`"
        ]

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
    if isinstance(error, av.InvalidDataError | av.EOFError | av.BlockingIOError):
        return "it is damaged, or not a video"
    return getattr(error, "strerror", None) or str(error)
