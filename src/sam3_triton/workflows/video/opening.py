"""From what a user calls a video to the source that reads it."""

import os
import re
import sys
from functools import partial
from pathlib import Path

from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.video import stills
from sam3_triton.workflows.video.live import LiveSource
from sam3_triton.workflows.video.source import VideoSource
from sam3_triton.workflows.video.stream import FfmpegSource

Location = str | os.PathLike[str]

_LIVE_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "srt", "udp", "tcp")
_WEB_SCHEMES = ("http", "https")


def open_source(location: Location, fps: float | None, reconnect: float = 0) -> VideoSource:
    location = os.fspath(location)
    if files := _frames(location):
        return stills.open_files(location, files, fps)
    _check_stream(location, fps)
    if (
        not _scheme(location)
        and Path(location).is_file()
        and (animation := stills.open_webp(Path(location)))
    ):
        return animation
    stream = _connect(location)
    return LiveSource(stream, partial(_connect, location), reconnect) if stream.live else stream


def _connect(location: str) -> FfmpegSource:
    if scheme := _scheme(location):
        # Over UDP, lost packets smear the picture.
        options = {"rtsp_transport": "tcp"} if scheme.startswith("rtsp") else {}
        live = scheme in _LIVE_SCHEMES or None
        return FfmpegSource(_public_name(location), location, live, options=options)
    if camera := _camera(location):
        if sys.platform == "darwin":
            options = {"framerate": "30"}
            return FfmpegSource(location, camera, True, format="avfoundation", options=options)
        return FfmpegSource(location, camera, True, format="v4l2")
    # Without the prefix, FFmpeg would read `10:30.mp4` as a protocol.
    return FfmpegSource(location, f"file:{location}", False)


def is_file(location: str, fps: float | None) -> bool:
    """Or else a live source or a pipe, which is opened only when it can be read."""
    if _frames(location) or (not _scheme(location) and Path(location).is_file()):
        return True
    _check_stream(location, fps)
    return False


def input_files(location: Location) -> list[Path]:
    location = os.fspath(location)
    return [] if _scheme(location) else _frames(location) or [Path(location)]


def _check_stream(location: str, fps: float | None) -> None:
    name = _public_name(location)
    if scheme := _scheme(location):
        if scheme not in (known := _LIVE_SCHEMES + _WEB_SCHEMES):
            raise InvalidInput(f"cannot open {name}: the protocols are {', '.join(known)}")
    elif not Path(place := _camera(location) or location).exists() and not (
        sys.platform == "darwin" and place.isdecimal()
    ):
        raise InvalidInput(f"cannot open {place}: there is no such file or camera")
    if fps is not None:
        raise InvalidInput(f"fps is for a folder of frames; {name} has its own timing")


def _frames(location: str) -> list[Path] | None:
    return None if _scheme(location) else stills.numbered_files(Path(location))


def _scheme(location: str) -> str | None:
    return location.partition("://")[0] if "://" in location else None


def _camera(location: str) -> str | None:
    if location.isdecimal() and not Path(location).exists():
        return location if sys.platform == "darwin" else f"/dev/video{location}"
    return location if str(Path(location).resolve()).startswith("/dev/video") else None


def _public_name(location: str) -> str:
    """Cameras' addresses hold passwords, before the host or in the query."""
    return re.sub(r"(?<=://).*@", "", location).split("?")[0] if "://" in location else location
