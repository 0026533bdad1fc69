"""An H.264 MP4 with its source's timestamps, rotation and sound."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

from sam3_triton.errors import Sam3Error
from sam3_triton.workflows.video.source import Frame, Source

SUFFIXES = (".mp4", ".m4v", ".mov")
_PLAYABLE_AUDIO = ("aac", "mp3", "ac3", "eac3", "alac")  # anything else is encoded as AAC
_AAC_RATE = 48_000


class VideoWriter:
    """The file is made with the first frame, so a run that fails before it destroys nothing."""

    def __init__(self, path: Path, source: Source, audio: bool = True) -> None:
        self._path, self._source = path, source
        self._sound: Any = source.audio if audio else None
        if self._sound is not None and self._sound.codec_context is None:
            self._sound = None
        # Read now: a live source closes its stream when it ends.
        tick = source.stream.time_base
        self._ticks = tick.denominator if 1000 <= tick.denominator <= 1_000_000 else 90_000
        self._aspect = source.stream.sample_aspect_ratio
        self._container: Any = None
        self._video: Any = None
        self._audio: Any = None
        self._early: list[av.Packet] = []
        self._durations: dict[int, int] = {}
        self._last_pts = -1
        self._last_audio_dts: int | None = None

    def write(self, frame: Frame, picture: Image.Image) -> None:
        """`picture` is upright. It is stored as its frame was, for players to turn."""
        pixels = np.asarray(frame.layout.stored(picture))
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:  # the only H.264 that plays everywhere has even sides
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        coded = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
            format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
        )
        coded.pts = self._last_pts = max(round(frame.time * self._ticks), self._last_pts + 1)
        coded.time_base = Fraction(1, self._ticks)
        self._durations[coded.pts] = max(round(frame.duration * self._ticks), 1)
        with self._writing():
            if self._container is None:
                self._open(frame, coded.width, coded.height)
            self._mux(self._video.encode(coded))
        while self._early:
            self.write_audio(self._early.pop(0))

    def write_audio(self, packet: Any) -> None:
        if self._sound is None:
            return
        if self._container is None:
            self._early.append(packet)
            return
        start = round(self._source.start / packet.time_base)
        if packet.dts is not None and packet.pts is not None:
            if self._last_audio_dts is not None and packet.dts <= self._last_audio_dts:
                return  # the muxer would give up on the whole file
            self._last_audio_dts = packet.dts
            packet.pts, packet.dts = packet.pts - start, packet.dts - start
        with self._writing():
            if self._copies_audio:
                packet.stream = self._audio
                self._container.mux(packet)
                return
            try:
                sounds = packet.decode()
            except av.InvalidDataError:
                return
            for sound in sounds:
                self._container.mux(self._audio.encode(sound))

    def close(self) -> None:
        if self._container is None:
            return
        with self._writing(), self._container:
            self._mux(self._video.encode(None))
            if self._audio is not None and not self._copies_audio:
                self._container.mux(self._audio.encode(None))

    @property
    def _copies_audio(self) -> bool:
        return self._sound.codec_context.codec.canonical_name in _PLAYABLE_AUDIO

    def _open(self, frame: Frame, width: int, height: int) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # A recording in fragments still plays if the process is killed.
        flags = "frag_keyframe+empty_moov" if self._source.live else "faststart"
        container = av.open(f"file:{self._path}", "w", "mp4", container_options={"movflags": flags})
        # B-frames would make the length of a clip with uneven timing inexact.
        options = {"crf": "20", "preset": "veryfast", "bf": "0", "g": "60"}
        if self._source.live:
            options["tune"] = "zerolatency"
        video = container.add_stream("libx264", self._source.rate, options)
        video.width, video.height, video.pix_fmt = width, height, "yuv420p"
        video.time_base = video.codec_context.time_base = Fraction(1, self._ticks)
        video.colorspace, video.color_range = Colorspace.ITU709, ColorRange.MPEG
        video.color_primaries = frame.decoded.color_primaries
        video.color_trc = frame.decoded.color_trc
        if self._aspect:
            video.codec_context.sample_aspect_ratio = self._aspect
        video.set_display_matrix(frame.layout.matrix)
        if self._sound is not None and self._copies_audio:
            self._audio = container.add_stream_from_template(self._sound)
        elif self._sound is not None:
            layout = "mono" if self._sound.channels == 1 else "stereo"
            self._audio = container.add_stream("aac", _AAC_RATE, layout=layout)
        self._container, self._video = container, video

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise Sam3Error(f"cannot write {self._path}: {error.strerror}") from None
