"""Any frame of a clip, numbered and turned exactly as a run will see it.

The browser's own player would not do: it lacks most formats, and has no frame numbers.
"""

import io
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import av
from PIL import Image

from sam3_triton.app.pictures import PREVIEW_SIDE
from sam3_triton.errors import InvalidInput, Sam3Error
from sam3_triton.images import Pixels
from sam3_triton.limits import Limits
from sam3_triton.workflows.video import stills
from sam3_triton.workflows.video.opening import open_source
from sam3_triton.workflows.video.source import Frame, VideoSource

# Those that hold their own frames. FFmpeg also reads playlists, which name other files and hosts.
_CONTAINERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dv,rm,wtv,nut,ivf,dhav,gif,apng,"
    "h264,hevc,obu,m4v,mpegvideo,mjpeg,yuv4mpegpipe"
)
_KEY_FRAME_GAP = 12  # seconds. A file without an index is sought to any frame, key or not


class Frames:
    """They are counted in the background, so a long clip can be used at once."""

    def __init__(self, path: Path, limits: Limits, stop: threading.Event) -> None:
        self._path, self._stop = path, stop
        self._is_webp = stills.open_webp(path) is not None
        if not self._is_webp:
            _check_container(path)
        with closing(open_source(path, None)) as video:
            opening = list(islice(self._read(video), 2))
            self.has_sound, aspect = video.audio is not None, float(video.aspect or 1)
        if not opening:
            raise InvalidInput(f"{path} has no frames that can be decoded")
        if len(opening) == 1:
            raise InvalidInput(f"{path} has only one frame; pictures go in the Image tab")
        self._first = opening[0]
        self.width, self.height = size = self._first.layout.upright_size
        limits.check_pixels(*size)
        turned = size != self._first.layout.size
        self.ratio = self.width / self.height * (1 / aspect if turned else aspect)  # on a screen
        self.times = [float(frame.time) for frame in opening]
        self.faults: list[str] = []
        self.counted = False
        self._stamps: list[int | None] = []
        self._stamps_rise = True  # so that each names one frame
        self._latest = 0, self._first.pixels()
        self._decoding = threading.Lock()
        threading.Thread(target=self._count, name="count frames", daemon=True).start()

    def pixels(self, index: int) -> Pixels:
        if not 0 <= index < len(self.times):
            raise InvalidInput(f"{self._path} has no frame {index}")
        with self._decoding:
            if self._latest[0] != index:
                frame = (
                    self._by_seeking(index, 0)
                    or self._by_seeking(index, _KEY_FRAME_GAP)
                    or self._from_the_start(index)
                )
                self._latest = index, frame.pixels()
            return self._latest[1]

    def preview(self, index: int) -> bytes:
        image, file = Image.fromarray(self.pixels(index)), io.BytesIO()
        image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
        image.save(file, "JPEG", quality=90, subsampling=0)
        return file.getvalue()

    def _read(self, video: VideoSource) -> Iterator[Frame]:
        return (item for item in video.read(1, None, self._stop) if isinstance(item, Frame))

    def _count(self) -> None:
        try:
            with closing(open_source(self._path, None)) as video:
                for frame in self._read(video):
                    stamp, before = frame.decoded.pts, self._stamps[-1] if self._stamps else None
                    if stamp is None or (before is not None and stamp <= before):
                        self._stamps_rise = False
                    self._stamps.append(stamp)
                    if frame.index == len(self.times):
                        self.times.append(float(frame.time))
                self.faults = video.faults
        except (Sam3Error, OSError) as error:
            self.faults = [str(error)]
        finally:
            self.counted = True

    def _by_seeking(self, index: int, seconds_early: int) -> Frame | None:
        """None where timestamps cannot be relied on to find it."""
        if self._is_webp or not (self.counted and self._stamps_rise) or self.faults:
            return None
        if index >= len(self._stamps) or (wanted := self._stamps[index]) is None:
            return None
        whole = False  # a key frame has come, for the others to build on
        with (
            suppress(av.FFmpegError),
            av.open(f"file:{self._path}", metadata_errors="replace") as container,
        ):
            stream: Any = container.streams.best("video")
            container.seek(wanted - int(seconds_early / stream.time_base), stream=stream)
            for decoded in container.decode(stream):
                whole = whole or bool(decoded.key_frame)
                if decoded.pts is None or decoded.pts >= wanted:
                    found = whole and decoded.pts == wanted
                    return replace(self._first, decoded=decoded) if found else None
        return None

    def _from_the_start(self, index: int) -> Frame:
        with closing(open_source(self._path, None)) as video:
            for frame in islice(self._read(video), index, None):
                return frame
        raise InvalidInput(f"{self._path} has no frame {index}")


def _check_container(path: Path) -> None:
    only = {"format_whitelist": _CONTAINERS}
    try:
        av.open(f"file:{path}", container_options=only, metadata_errors="replace").close()
    except (av.FFmpegError, ValueError):
        raise InvalidInput(
            f"cannot open {path}: it is damaged, or not a video such as MP4, MOV, WebM, MKV or AVI"
        ) from None
