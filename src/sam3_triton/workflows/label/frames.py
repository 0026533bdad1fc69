"""Videos as pictures. Seeking is slow and inexact, so a video's samples are saved in one pass."""

import hashlib
import logging
import os
import shutil
import threading
from collections.abc import Collection, Iterable
from contextlib import closing
from fractions import Fraction
from pathlib import Path

from PIL import Image

from sam3_triton.errors import InvalidImage, InvalidInput
from sam3_triton.outputs import replacing
from sam3_triton.workflows.label.sources import Source, stamp_of

log = logging.getLogger(__name__)

EVERY = 1.0  # seconds


class VideoSampler:
    def __init__(self, state: Path, every: float) -> None:
        self._folder, self._every = state / "frames", every

    def stamp(self, video: Path) -> str:
        return f"{stamp_of(video)} {float(self._every)}"

    def file(self, name: str, stamp: str, index: int) -> Path:
        digest = hashlib.sha256(os.fsencode(f"{stamp} {name}")).hexdigest()[:16]
        return self._folder / digest / f"{index}.jpg"

    def sample(self, path: Path, name: str, stamp: str, also: Collection[int]) -> list[Source]:
        """The first frame of each period, and `also` those with these numbers."""
        from sam3_triton.workflows.video.opening import open_source
        from sam3_triton.workflows.video.source import Frame

        content, period, last, found = _content(path), Fraction(str(self._every)), -1, []
        try:
            with closing(open_source(path.absolute(), None)) as video:
                for frame in video.read(1, None, threading.Event()):
                    if not isinstance(frame, Frame):
                        continue
                    if frame.time // period > last or frame.index in also:
                        last = max(last, frame.time // period)
                        with replacing(self.file(name, stamp, frame.index)) as partial:
                            picture = Image.fromarray(frame.pixels())
                            picture.save(partial, "JPEG", quality=95, subsampling=0)
                        found.append(Source(name, frame.index, stamp, content, None))
        except InvalidInput as error:
            raise InvalidImage(str(error)) from None
        if not found:
            raise InvalidImage(next(iter(video.faults), "it has no frames"))
        for warning in video.warnings:
            log.warning("Warning: %s", warning)
        if video.faults:
            with replacing(self._fault_file(name, stamp)) as partial:
                partial.write_bytes(os.fsencode("; ".join(video.faults).replace(video.name, "it")))
        else:
            self._fault_file(name, stamp).unlink(missing_ok=True)
        return found

    def fault(self, name: str, stamp: str) -> str:
        """Why frames were missing when the video was last sampled."""
        file = self._fault_file(name, stamp)
        return os.fsdecode(file.read_bytes()) if file.exists() else ""

    def keep_only(self, frames: Iterable[Source]) -> None:
        wanted = {
            self.file(name, stamp, 0).parent for name, stamp in {(x.name, x.stamp) for x in frames}
        }
        for folder in set(self._folder.glob("*")) - wanted:
            shutil.rmtree(folder)

    def _fault_file(self, name: str, stamp: str) -> Path:
        return self.file(name, stamp, 0).with_name("fault.txt")


def _content(path: Path) -> str:
    try:
        if not path.is_file():  # reading a pipe would never end
            raise InvalidImage("it is not a regular file")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise InvalidImage(f"cannot read it: {error.strerror}") from None
