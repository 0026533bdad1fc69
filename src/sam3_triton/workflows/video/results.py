"""The MP4 and the JSON Lines of a run, and what becomes of them when it ends."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import av
from PIL import Image

from sam3_triton import outputs
from sam3_triton.errors import Sam3Error
from sam3_triton.workflows.video.drafts import Drafts
from sam3_triton.workflows.video.frame import Frame
from sam3_triton.workflows.video.source import VideoSource
from sam3_triton.workflows.video.writer import VideoWriter


class Results:
    """Only a whole result replaces a file. A partial one is kept if it can be read."""

    def __init__(
        self, source: VideoSource, output: Path | None, lines: Path | TextIO | None, audio: bool
    ) -> None:
        self.warnings: list[str] = []
        self._live, self._output = source.live, output
        self._lines = lines if isinstance(lines, Path) else None
        self._text = None if isinstance(lines, Path) else lines
        self._frames = self._whole_lines = 0  # the latter in bytes
        self._early: list[av.Packet] = []  # sound from before the first frame
        self._errors: dict[Path | None, Sam3Error] = {}
        self._drafts = Drafts([path for path in (output, self._lines) if path])
        self._writer = None
        if output is not None:
            self._writer = VideoWriter(self._drafts.places[output], source, audio)

    @property
    def files(self) -> list[Path]:
        return list(self._drafts.places.values())

    def add_frame(self, frame: Frame, picture: Image.Image | None, line: str | None) -> None:
        if self._writer is not None and picture is not None:
            with self._writing(self._output):
                self._writer.write(frame, picture)
        if line is not None and self._lines is not None:
            with self._writing(self._lines):
                self._text = self._text or self._drafts.places[self._lines].open("a", newline="")
                self._whole_lines += _put(self._text, line)
        elif line is not None and self._text is not None:
            _put(self._text, line)
        self._frames += 1
        if self._live and self._frames == 1:  # for whoever follows it, and in case of a kill
            self._drafts.show()
        while self._early:
            self.add_sound(self._early.pop(0))

    def add_sound(self, packet: av.Packet) -> None:
        if self._writer is None:
            return
        if not self._frames:
            self._early.append(packet)
            return
        with self._writing(self._output):
            self._writer.write_sound(packet)

    def close(self, whole: bool) -> None:
        if self._writer is not None:
            self.warnings = self._writer.warnings
            with suppress(Sam3Error), self._writing(self._output):
                self._writer.close()
        if self._lines is not None and self._text is not None:
            with suppress(Sam3Error), self._writing(self._lines):
                self._text.close()
        for path, draft in list(self._drafts.places.items()):
            broken = path in self._errors
            if path == self._lines:
                if broken and not outputs.is_stream(draft):
                    os.truncate(draft, self._whole_lines)
                readable = self._whole_lines > 0
            else:  # an MP4 without its index does not play, unless it is in fragments
                readable = self._frames > 0 and (not broken or (self._live and _starts(draft)))
            if not readable:
                self._drafts.discard(path)
        self._drafts.settle(whole and not self._errors)
        for error in self._errors.values():
            raise error

    @contextmanager
    def _writing(self, path: Path | None) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            failure = Sam3Error(f"cannot write {path}: {error.strerror}")
            raise self._errors.setdefault(path, failure) from None


def _starts(video: Path) -> bool:
    with suppress(av.FFmpegError), av.open(f"file:{video}") as container:
        return next(container.decode(), None) is not None
    return False


def _put(text: TextIO, line: str) -> int:
    text.write(line + "\n")
    text.flush()
    return len(line) + 1  # JSON is written as ASCII
