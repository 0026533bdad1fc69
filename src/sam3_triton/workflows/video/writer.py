"""An H.264 MP4 with its source's timestamps, rotation and sound."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

from sam3_triton.workflows.video import colour
from sam3_triton.workflows.video.frame import Frame
from sam3_triton.workflows.video.sound import CopiedSound, EncodedSound, add_sound
from sam3_triton.workflows.video.source import VideoSource

SUFFIXES = (".mp4", ".m4v", ".mov")
# A recording in fragments of a second still plays if the process is killed.
_LIVE_MUXING = {"movflags": "empty_moov", "frag_duration": "1000000", "flush_packets": "1"}


class VideoWriter:
    """Sound may be written once there is a frame."""

    def __init__(self, path: Path, source: VideoSource, audio: bool) -> None:
        self._source, self._wants_sound = source, audio and source.audio is not None
        per_second = source.tick.denominator
        self._ticks = per_second if 1000 <= per_second <= 1_000_000 else 90_000
        muxing = _LIVE_MUXING if source.live else {"movflags": "faststart"}
        self._container = av.open(f"file:{path}", "w", "mp4", container_options=muxing)
        self._video: Any = None
        self._sound: CopiedSound | EncodedSound | None = None
        self._durations: dict[int, int] = {}
        self._last_pts = -1

    @property
    def warnings(self) -> list[str]:
        if self._wants_sound and self._source.audio.codec_context is None:
            return [f"the sound of {self._source.name} cannot be decoded, and is left out"]
        if self._sound is not None and (count := self._sound.damaged):
            return [f"{count} damaged pieces of the sound of {self._source.name} are left out"]
        return []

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
        if self._video is None:
            self._add_tracks(frame, coded.width, coded.height)
        self._mux(self._video.encode(coded))

    def write_sound(self, packet: av.Packet) -> None:
        if self._sound is not None:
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
        video.width, video.height, video.pix_fmt = width, height, "yuv420p"
        video.time_base = video.codec_context.time_base = Fraction(1, self._ticks)
        video.colorspace, video.color_range = Colorspace.ITU709, ColorRange.MPEG
        video.color_primaries, video.color_trc = colour.tags(frame.decoded)
        if self._source.aspect:
            video.codec_context.sample_aspect_ratio = self._source.aspect
        video.set_display_matrix(frame.layout.matrix)
        if self._wants_sound and self._source.audio.codec_context is not None:
            self._sound = add_sound(self._container, self._source)
        self._video = video

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)
