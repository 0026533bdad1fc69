"""The MP4 and the text files of a run, and what becomes of them when it ends."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TextIO

import av

from sam3_triton import outputs
from sam3_triton.errors import Sam3Error
from sam3_triton.workflows.video.lines import as_json, as_mot
from sam3_triton.workflows.video.moment import Moment
from sam3_triton.workflows.video.source import Frame, VideoSource
from sam3_triton.workflows.video.writer import VideoWriter

_LONGEST_STEM = 220  # bytes, which leaves room for the rest in a name of 255


class Results:
    """Only a whole result replaces a file. A partial one is kept if it can be read."""

    def __init__(
        self,
        source: VideoSource,
        output: Path | None,
        lines: Path | TextIO | None,
        mot: Path | None,
        audio: bool,
    ) -> None:
        self._live, self._output, self._lines, self._mot = source.live, output, lines, mot
        self._frames = 0
        self.added: deque[tuple[Frame, Moment | None]] = deque()  # until they are counted
        self._texts: dict[Path, TextIO] = {}
        self._whole_bytes: dict[Path, int] = {}  # of each text, once it has a frame
        self._errors: dict[Path | None, Sam3Error] = {}
        self._drafts = Drafts([path for path in (output, lines, mot) if isinstance(path, Path)])
        self._writer = VideoWriter(self._drafts.places[output], source, audio) if output else None

    @property
    def files(self) -> list[Path]:
        return list(self._drafts.places.values())

    @property
    def warnings(self) -> list[str]:
        return self._writer.warnings if self._writer else []

    def add_picture(self, frame: Frame, picture: av.VideoFrame) -> None:
        if self._writer is not None:
            with self._writing(self._output):
                self._writer.write(frame, picture)

    def add_frame(self, frame: Frame, moment: Moment | None) -> None:
        if moment is not None and self._lines is not None:
            self._put(self._lines, as_json(frame.index, moment.time, moment.found) + "\n")
        if moment is not None and self._mot is not None:
            self._put(self._mot, as_mot(frame.index, moment.found, moment.ids))
        self._frames += 1
        self.added.append((frame, moment))
        if self._live and self._frames == 1:  # for whoever follows it, and in case of a kill
            self._drafts.show()

    def add_sound(self, packet: av.Packet) -> None:
        if self._writer is not None:
            with self._writing(self._output):
                self._writer.write_sound(packet)

    def close(self, whole: bool) -> None:
        if self._writer is not None:
            with suppress(Sam3Error), self._writing(self._output):
                self._writer.close()
        for path, text in self._texts.items():
            with suppress(Sam3Error), self._writing(path):
                text.close()
        for path, draft in list(self._drafts.places.items()):
            broken = path in self._errors
            if path != self._output:
                if broken and not outputs.is_stream(draft):
                    os.truncate(draft, self._whole_bytes.get(path, 0))
                readable = path in self._whole_bytes
            else:  # an MP4 without its index does not play, unless it is in fragments
                readable = self._frames > 0 and (not broken or (self._live and _starts(draft)))
            if not readable:
                self._drafts.discard(path)
        self._drafts.settle(whole and not self._errors)
        for error in self._errors.values():
            raise error

    def _put(self, place: Path | TextIO, text: str) -> None:
        if not isinstance(place, Path):
            print(text, end="", file=place, flush=True)
            return
        with self._writing(place):
            if place not in self._texts:
                self._texts[place] = self._drafts.places[place].open("a", newline="")
            print(text, end="", file=self._texts[place], flush=True)
        self._whole_bytes[place] = self._whole_bytes.get(place, 0) + len(text)  # it is ASCII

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


class Drafts:
    """Files that grow during a run, and are worth keeping even if it does not finish.

    For `out.mp4`, an `out.partial.mp4` that no other run writes to. Pipes stand for themselves.
    The files of one run take their own names together or not at all, so that they stay a set.
    """

    def __init__(self, paths: list[Path]) -> None:
        self._targets = {
            path: path.resolve() if path.is_symlink() else path
            for path in paths
            if not outputs.is_stream(path)
        }
        self.places = {path: path for path in paths}  # where each is now
        for target in self._targets.values():
            target.parent.mkdir(parents=True, exist_ok=True)
        next(n for n in count(1) if self._claim(".partial" + f"-{n}" * (n > 1)))

    def show(self) -> None:
        """Give the drafts their own names as well, if those are free. A link replaces nothing."""
        if not any(target.exists() for target in self._targets.values()):
            for path, target in self._targets.items():
                with suppress(OSError):  # taken just now, or a disk without links
                    target.hardlink_to(self.places[path])

    def discard(self, path: Path) -> None:
        draft = self.places.pop(path)
        if target := self._targets.pop(path, None):
            if target.exists() and target.samefile(draft):
                target.unlink()
            draft.unlink()

    def settle(self, whole: bool) -> None:
        if not whole:
            self.show()
        for path, target in self._targets.items():
            draft = self.places[path]
            if target.exists() and target.samefile(draft):
                draft.unlink()
            elif whole:
                outputs.put_in_place(draft, target)
            else:
                continue
            self.places[path] = path

    def _claim(self, mark: str) -> bool:
        claimed: dict[Path, Path] = {}
        try:
            for path, target in self._targets.items():
                stem = os.fsdecode(os.fsencode(target.stem)[:_LONGEST_STEM])
                draft = target.with_name(stem + mark + target.suffix)
                mode = target.stat().st_mode | 0o600 if target.exists() else 0o666
                if draft in self._targets.values():
                    raise FileExistsError
                draft.touch(mode & 0o666, exist_ok=False)
                claimed[path] = draft
        except OSError as error:
            for draft in claimed.values():
                draft.unlink()
            if not isinstance(error, FileExistsError):
                raise
            return False
        self.places |= claimed
        return True
