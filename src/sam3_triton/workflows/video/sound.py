"""A source's sound in an MP4: copied where that is safe, and otherwise encoded as AAC."""

from contextlib import suppress
from fractions import Fraction
from typing import Any

import av
import numpy as np

from sam3_triton.workflows.video.clock import LONGEST_PAUSE
from sam3_triton.workflows.video.source import VideoSource

_STEADY = ("aac", "alac")  # a track's header fixes their format
_CHANGEABLE = ("mp3", "ac3", "eac3")  # each packet states its own, and MP4 allows only one
_LEAST_MP3_RATE = 16_000  # that MP4 allows
_BROADCAST = ("aac", "aac_latm", "mp3", "eac3")  # the last two also decode MP2 and AC-3
_RATE = 48_000
_IN_STEP = _RATE // 25  # samples by which sound may be early or late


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


def add_sound(container: Any, source: VideoSource) -> CopiedSound | EncodedSound:
    codec = source.audio.codec_context.codec.canonical_name
    if codec in _CHANGEABLE:
        fits = source.is_mp4 and source.audio.rate >= _LEAST_MP3_RATE
    else:
        fits = codec in _STEADY and not source.joinable
    return (CopiedSound if fits else EncodedSound)(container, source)
