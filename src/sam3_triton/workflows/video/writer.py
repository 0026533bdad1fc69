"""An H.264 MP4 with its source's timestamps, rotation and sound.

The sound is copied where that is safe, and otherwise encoded as AAC.
"""

from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

from sam3_triton.workflows.video import colour
from sam3_triton.workflows.video.clock import LONGEST_PAUSE
from sam3_triton.workflows.video.source import Frame, VideoSource

SUFFIXES = (".mp4", ".m4v", ".mov")
# A recording in fragments of a second still plays if the process is killed.
_LIVE_MUXING = {"movflags": "empty_moov", "frag_duration": "1000000", "flush_packets": "1"}
_ENCODER_THREADS = 6
_STEADY = ("aac", "alac")  # a track's header fixes their format
_CHANGEABLE = ("mp3", "ac3", "eac3")  # each packet states its own, and MP4 allows only one
_LEAST_MP3_RATE = 16_000  # that MP4 allows
_BROADCAST = ("aac", "aac_latm", "mp3", "eac3")  # the last two also decode MP2 and AC-3
_RATE = 48_000
_IN_STEP = _RATE // 25  # samples by which sound may be early or late


def as_coded(frame: Frame, picture: Image.Image) -> av.VideoFrame:
    """`picture` is upright. It is stored as its frame was, for players to turn."""
    pixels = np.asarray(frame.layout.stored(picture))
    height, width = pixels.shape[:2]
    if height % 2 or width % 2:  # the only H.264 that plays everywhere has even sides
        pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
    return colour.to_bt709(pixels)


class VideoWriter:
    def __init__(self, path: Path, source: VideoSource, audio: bool) -> None:
        self._source, self._wants_sound = source, audio and source.audio is not None
        per_second = source.tick.denominator
        self._ticks = per_second if 1000 <= per_second <= 1_000_000 else 90_000
        muxing = _LIVE_MUXING if source.live else {"movflags": "faststart"}
        self._container = av.open(f"file:{path}", "w", "mp4", container_options=muxing)
        self._video: Any = None
        self._sound: CopiedSound | EncodedSound | None = None
        self._early: list[av.Packet] = []  # sound from before the first frame
        self._durations: dict[int, int] = {}
        self._last_pts = -1

    @property
    def warnings(self) -> list[str]:
        if self._wants_sound and self._source.audio.codec_context is None:
            return [f"the sound of {self._source.name} cannot be decoded, and is left out"]
        if self._sound is not None and (count := self._sound.damaged):
            return [f"{count} damaged pieces of the sound of {self._source.name} are left out"]
        return []

    def write(self, frame: Frame, coded: av.VideoFrame) -> None:
        coded.pts = self._last_pts = max(round(frame.time * self._ticks), self._last_pts + 1)
        coded.time_base = Fraction(1, self._ticks)
        self._durations[coded.pts] = max(round(frame.duration * self._ticks), 1)
        if self._video is None:
            self._add_tracks(frame, coded.width, coded.height)
        self._mux(self._video.encode(coded))
        while self._early:
            self.write_sound(self._early.pop(0))

    def write_sound(self, packet: av.Packet) -> None:
        if self._video is None:
            self._early.append(packet)
        elif self._sound is not None:
            self._sound.write(packet)

    def close(self) -> None:
        with self._container:
            if self._video is not None:
                self._mux(self._video.encode(None))
            if self._sound is not None:
                self._sound.finish()

    def _add_tracks(self, frame: Frame, width: int, height: int) -> None:
        # B-frames would make the length of a clip with uneven timing inexact.
        options = {"crf": "20", "preset": "veryfast", "bf": "0", "g": "60"}
        if self._source.live:
            options["tune"] = "zerolatency"
        video: Any = self._container.add_stream("libx264", self._source.rate, options)
        if not self._source.live:  # it then works while the next frames are being tracked
            video.thread_type, video.thread_count = "FRAME", _ENCODER_THREADS
        video.width, video.height, video.pix_fmt = width, height, "yuv420p"
        video.time_base = video.codec_context.time_base = Fraction(1, self._ticks)
        video.colorspace, video.color_range = Colorspace.ITU709, ColorRange.MPEG
        video.color_primaries, video.color_trc = colour.tags(frame.decoded)
        if self._source.aspect:
            video.codec_context.sample_aspect_ratio = self._source.aspect
        video.set_display_matrix(frame.layout.matrix)
        if self._wants_sound and self._source.audio.codec_context is not None:
            self._sound = _add_sound(self._container, self._source)
        self._video = video

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)


class CopiedSound:
    damaged = 0

    def __init__(self, container: Any, source: VideoSource) -> None:
        self._container = container
        self._track = container.add_stream_from_template(source.audio)
        self._last_dts: int | None = None

    def write(self, packet: Any) -> None:
        if packet.dts is not None:
            if self._last_dts is not None:  # or the muxer would give up on the whole file
                packet.pts = packet.dts = max(packet.dts, self._last_dts + 1)
            self._last_dts = packet.dts
        packet.stream = self._track
        self._container.mux(packet)

    def finish(self) -> None:
        pass


class EncodedSound:
    """Follows changes of codec, rate and channels, and fills gaps with silence."""

    def __init__(self, container: Any, source: VideoSource) -> None:
        self.damaged = 0  # packets
        self._container = container
        self._layout = {1: "mono", 6: "5.1"}.get(source.audio.channels, "stereo")
        self._track = container.add_stream("aac", _RATE, layout=self._layout)
        self._decoders = [source.audio.codec_context]
        if source.joinable:
            self._decoders += [av.CodecContext.create(name, "r") for name in _BROADCAST]
        self._format: object = None
        self._resampler = av.AudioResampler()
        self._written = 0  # samples

    def write(self, packet: Any) -> None:
        for sound in self._decode(packet):
            if (form := (sound.format.name, sound.layout.name, sound.rate)) != self._format:
                self._resample(None)
                self._format = form
                self._resampler = av.AudioResampler("fltp", self._layout, _RATE)
            if sound.pts is not None:
                gap = round(sound.pts * packet.time_base * _RATE) - self._written
                if gap < -_IN_STEP:
                    continue
                if gap > _IN_STEP:
                    self._pause(gap)
            self._resample(sound)

    def finish(self) -> None:
        self._resample(None)
        self._container.mux(self._track.encode(None))

    def _decode(self, packet: Any) -> list[av.AudioFrame]:
        for decoder in self._decoders:
            with suppress(av.FFmpegError):
                sounds = decoder.decode(packet)
                self._decoders.sort(key=lambda other: other is not decoder)
                return sounds
        self.damaged += 1
        return []

    def _resample(self, sound: av.AudioFrame | None) -> None:
        for piece in self._resampler.resample(sound):
            if piece is not None:
                self._encode(piece)

    def _pause(self, samples: int) -> None:
        filled = min(samples, LONGEST_PAUSE * _RATE)
        zeros = np.zeros((self._track.layout.nb_channels, filled), np.float32)
        silence = av.AudioFrame.from_ndarray(zeros, "fltp", self._layout)
        silence.sample_rate = _RATE
        self._written += (samples - filled) // 2
        self._encode(silence)
        self._written += (samples - filled + 1) // 2

    def _encode(self, sound: av.AudioFrame) -> None:
        sound.pts, sound.time_base = self._written, Fraction(1, _RATE)
        self._written += sound.samples
        self._container.mux(self._track.encode(sound))


def _add_sound(container: Any, source: VideoSource) -> CopiedSound | EncodedSound:
    codec = source.audio.codec_context.codec.canonical_name
    if codec in _CHANGEABLE:
        fits = source.is_mp4 and source.audio.rate >= _LEAST_MP3_RATE
    else:
        fits = codec in _STEADY and not source.joinable
    return (CopiedSound if fits else EncodedSound)(container, source)
