"""Visitors' clips. Each has a private temporary folder, and a token that cannot be guessed."""

import secrets
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from sam3_triton.errors import Overloaded

MAX_BYTES = 1_000_000_000
AWAY_SECONDS = 300  # a page in the background still asks once a minute
IDLE_SECONDS = 3600
_MOST_CLIPS = 32
_LARGEST_KEPT = 4  # clips of the largest size that fit at once
_PREFIX, _LOCK = "sam3-clip-", "in-use.lock"


class Clip:
    def __init__(self, name: str, size: int) -> None:
        from filelock import FileLock  # slow to import, and every command loads this module

        self.name, self.size = name, size
        self.token = secrets.token_urlsafe()
        self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self.path = self.folder / "clip"  # no ending: only its content says what it is
        self.closed = threading.Event()
        self.last_used = time.monotonic()
        self.stop = threading.Event()  # of its latest run
        self.work: Any = None  # the video tab's, once the clip has arrived whole
        self._in_use = FileLock(self.folder / _LOCK, thread_local=False)
        self._in_use.acquire()

    def is_silent_for(self, seconds: float) -> bool:
        return time.monotonic() - self.last_used > seconds

    def public(self, message: object) -> str:
        """With the visitor's name for the file, and no path of this machine."""
        return str(message).replace(str(self.path), self.name).replace(str(self.folder), "…")

    def close(self) -> None:
        self.closed.set()
        self.stop.set()
        self._in_use.release()
        shutil.rmtree(self.folder, ignore_errors=True)


class Clips:
    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.max_bytes = max_bytes  # of one
        self._kept: dict[str, Clip] = {}
        self._lock = threading.Lock()

    def add(self, name: str, size: int) -> Clip:
        """An empty one. Room is never made at the cost of a visitor who is still here."""
        if not self._has_room(size):
            self.remove_idle(AWAY_SECONDS)
        with self._lock:
            if not self._has_room(size):
                raise Overloaded("the app holds as many clips as it can; try again later")
            clip = Clip(name, size)
            self._kept[clip.token] = clip
        return clip

    def get(self, token: str) -> Clip | None:
        if clip := self._kept.get(token):
            clip.last_used = time.monotonic()
        return clip

    def remove(self, token: str) -> None:
        if clip := self._kept.pop(token, None):
            clip.close()

    def remove_idle(self, seconds: float = IDLE_SECONDS) -> None:
        """For pages that went away without saying so. Their runs stop sooner."""
        for clip in list(self._kept.values()):
            if clip.is_silent_for(seconds):
                self.remove(clip.token)
            elif clip.is_silent_for(AWAY_SECONDS):
                clip.stop.set()

    def clear(self) -> None:
        for token in list(self._kept):
            self.remove(token)

    def _has_room(self, size: int) -> bool:
        sizes = [clip.size for clip in list(self._kept.values())]
        return len(sizes) < _MOST_CLIPS and sum(sizes) + size <= _LARGEST_KEPT * self.max_bytes


def remove_orphans() -> None:
    """The folders of an app that was killed."""
    from filelock import FileLock

    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError):  # another user's, or in use
            # The clip comes after the lock is taken, so this is no folder in the making.
            if not lock.parent.is_symlink() and lock.with_name("clip").exists():
                with FileLock(lock, timeout=0):
                    shutil.rmtree(lock.parent)
