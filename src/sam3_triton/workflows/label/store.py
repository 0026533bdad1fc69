"""What a run keeps in order to resume: its settings, its answers, and which files it wrote.

Answers are appended to `results.bin` and indexed in SQLite, with a checksum. One that a kill or
a power cut left incomplete is asked for again. Output files have a checksum too, so that one
which the user has corrected is never lost.
"""

import io
import itertools
import json
import logging
import os
import shutil
import sqlite3
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from sam3_triton.errors import InvalidInput, Sam3Error
from sam3_triton.workflows.label.checksums import Summing, file_checksum

log = logging.getLogger(__name__)

STATE_FOLDER = ".sam3-label"
VERSION = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT);
CREATE TABLE results (
    name BLOB PRIMARY KEY, stamp TEXT, content TEXT, start INT, length INT, checksum INT
);
CREATE TABLE outputs (path BLOB PRIMARY KEY, owner TEXT, stamp TEXT, run TEXT, checksums TEXT);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Kept(NamedTuple):
    stamp: str  # the image file's size and time
    content: str  # a hash of its bytes
    answer: bytes


class Store:
    """Safe across threads. Only one process can have it open."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self._run = uuid.uuid4().hex
        self._lock = threading.Lock()
        self._edits: Path | None = None
        state = output / STATE_FOLDER
        state.mkdir(parents=True, exist_ok=True)
        self._database = sqlite3.connect(
            state / "run.sqlite", timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            self._prepare_database()
            self._results = (state / "results.bin").open("a+b")
        except BaseException:
            self._database.close()
            raise
        self.scratch = state / "scratch"
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()

    def close(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        with suppress(OSError):  # a full disk has been reported already
            self._results.close()
        self._database.close()

    def adopt(self, folder: Path, settings: dict[str, Any]) -> None:
        """Go on with these, unless there are results from others."""
        facts = dict(self._ask("SELECT key, value FROM facts"))
        if self._ask("SELECT 1 FROM results LIMIT 1"):
            changes = _differences(json.loads(facts["settings"]), settings)
            before = Path(json.loads(facts["folder"]))
            if before.exists() and not before.samefile(folder):  # else it has only been moved
                changes.append(f"the folder was {before}")
            if changes:
                raise InvalidInput(
                    f"{self.output} holds results from other settings: {'; '.join(changes)}. "
                    "Choose another output folder, or discard them with --restart"
                )
        self._ask(
            "REPLACE INTO facts VALUES ('settings', ?), ('folder', ?)",
            json.dumps(settings),
            json.dumps(str(folder.resolve())),
        )

    def discard(self) -> None:
        """Forget every answer, and delete the files that were made from them."""
        for (owner,) in self._ask("SELECT DISTINCT owner FROM outputs"):
            self.prune(owner)
        self._ask("DELETE FROM results")
        self._results.truncate(0)

    def get(self, name: str) -> Kept | None:
        query = "SELECT stamp, content, start, length, checksum FROM results WHERE name = ?"
        for stamp, content, start, length, checksum in self._ask(query, os.fsencode(name)):
            with self._lock:
                self._results.seek(start)
                data = self._results.read(length)
            if zlib.crc32(data) == checksum:
                return Kept(stamp, content, data)
        return None

    def restamp(self, name: str, stamp: str) -> None:
        self._ask("UPDATE results SET stamp = ? WHERE name = ?", stamp, os.fsencode(name))

    def put(self, name: str, stamp: str, content: str, data: bytes) -> None:
        with self._lock:
            start = self._results.seek(0, os.SEEK_END)
            self._results.write(data)
            self._results.flush()
        row = (os.fsencode(name), stamp, content, start, len(data), zlib.crc32(data))
        self._ask("REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?)", *row)

    def owns(self, path: str) -> bool:
        """Whether a run wrote this file, or any file in this folder."""
        key = os.fsencode(path)
        query = "SELECT 1 FROM outputs WHERE path = ? OR path > ? AND path < ? LIMIT 1"
        return bool(self._ask(query, key, key + b"/", key + b"0"))  # "0" follows "/"

    @contextmanager
    def writing(self, path: str, owner: str, stamp: str | None = None) -> Iterator[BinaryIO]:
        """A file of the output folder, which appears whole or not at all."""
        target, partial = self.output / path, self.scratch / uuid.uuid4().hex
        if os.path.lexists(target) and not self.owns(path):
            raise in_the_way(target)
        with io.FileIO(partial, "w") as raw, io.BufferedWriter(summing := Summing(raw)) as file:
            yield file
        old, new = self._rescue(path), summing.checksum
        claim = "REPLACE INTO outputs VALUES (?, ?, ?, ?, ?)"
        # A kill may leave either file in place.
        self._ask(claim, os.fsencode(path), owner, None, self._run, f"{old} {new}")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(target)
        self._ask(claim, os.fsencode(path), owner, stamp, self._run, new)

    def write_once(
        self, path: str, owner: str, stamp: str, write: Callable[[BinaryIO], object]
    ) -> None:
        """Like `writing`, unless an earlier run made the file from the same `stamp`."""
        key = os.fsencode(path)
        made = self._ask("SELECT 1 FROM outputs WHERE path = ? AND stamp = ?", key, stamp)
        if made and (self.output / path).exists():
            self._ask("UPDATE outputs SET run = ?, owner = ? WHERE path = ?", self._run, owner, key)
        else:
            with self.writing(path, owner, stamp) as file:
                write(file)

    def prune(self, owner: str) -> None:
        """Delete what earlier runs wrote for `owner` and this one did not."""
        query = "SELECT path FROM outputs WHERE owner = ? AND run != ?"
        for (key,) in self._ask(query, owner, self._run):
            path = Path(os.fsdecode(key))
            self._rescue(str(path))
            (self.output / path).unlink(missing_ok=True)
            with suppress(OSError):  # not empty yet
                for parent in path.parents[:-1]:
                    (self.output / parent).rmdir()
            self._ask("DELETE FROM outputs WHERE path = ?", key)

    def _rescue(self, path: str) -> str:
        """Move a file aside if it is no longer as a run wrote it. Else return its checksum."""
        file = self.output / path
        if not file.is_file():
            return ""
        checksum = file_checksum(file)
        written = self._ask("SELECT checksums FROM outputs WHERE path = ?", os.fsencode(path))
        if any(checksum in checksums.split() for (checksums,) in written):
            return checksum
        with self._lock:
            if self._edits is None:
                folders = (self.output / f"edited-{number}" for number in itertools.count(1))
                self._edits = next(folder for folder in folders if not os.path.lexists(folder))
                log.warning(
                    "Warning: this run replaces or removes files that you edited, such as %s. "
                    "Your versions are moved to %s",
                    path,
                    self._edits,
                )
            (self._edits / path).parent.mkdir(parents=True, exist_ok=True)
            file.rename(self._edits / path)
        return ""

    def _prepare_database(self) -> None:
        # The exclusive lock keeps a second run out, and lets WAL work on network file systems.
        for setting in ("locking_mode=EXCLUSIVE", "journal_mode=WAL", "synchronous=NORMAL"):
            self._ask(f"PRAGMA {setting}")
        self._ask("PRAGMA cache_size=-512")
        ((version,),) = self._ask("PRAGMA user_version")
        if version == 0:
            self._database.executescript(_SCHEMA)
        elif version != VERSION:
            raise InvalidInput(
                f"{self.output} holds a run of format version {version}; this sam3 reads {VERSION}"
            )

    def _ask(self, query: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._database.execute(query, values).fetchall()
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise Sam3Error(f"another run is writing to {self.output}") from None
            raise Sam3Error(f"cannot use {self.output / STATE_FOLDER}: {error}") from None


def in_the_way(path: Path) -> InvalidInput:
    return InvalidInput(
        f"{path} exists, and no labelling run made it; move it, or choose another output folder"
    )


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changes = []
    for key, new in now.items():
        old = before.get(key)
        if old == new:
            continue
        if key == "prompts" and len(old or ()) != len(new):
            key, old, new = "the number of prompts", len(old or ()), len(new)
        elif key == "prompts":
            pairs = enumerate(zip(old or (), new, strict=True), 1)
            key, old, new = next((f"prompt {n}", a, b) for n, (a, b) in pairs if a != b)
        was, is_now = (json.dumps(value, ensure_ascii=False) for value in (old, new))
        changes.append(f"{key} was {was} and is now {is_now}")
    return changes
