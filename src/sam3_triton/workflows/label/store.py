"""What a run keeps: its settings, every image that it has met, and their answers.

Answers are appended to `results.bin`, and indexed in SQLite with a checksum: one that a kill left
incomplete is asked for again. As blobs in SQLite, large masks cost a third of the throughput.
"""

import json
import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.label import schema
from sam3_triton.workflows.label.database import Database
from sam3_triton.workflows.label.sources import Source
from sam3_triton.workflows.label.written import Written


@dataclass(eq=False, slots=True)
class Entry:
    """An image of the data set. It outlives its file's name, and its file."""

    id: int
    name: str  # these five are as in `Source`, when the file was last seen
    page: int
    stamp: str  # empty once a run has missed the file
    content: str
    pixels: str | None
    version: str | None = None  # `content` when the model was asked, if it has been
    split: str | None = None
    pinned: bool = False  # the user chose the split
    first_object: int | None = None  # the COCO id of its first annotation

    @property
    def title(self) -> str:
        return f"{self.name}, page {self.page + 1}" if self.page else self.name

    def as_source(self) -> Source:
        return Source(self.name, self.page, self.stamp, self.content, self.pixels)

    def is_same_picture(self, source: Source) -> bool:
        if self.pixels and self.pixels == source.pixels:
            return True
        return (self.page, self.content) == (source.page, source.content)

    def follow(self, source: Source) -> None:
        """`content` stays while the picture does, so that new metadata does not outdate labels."""
        is_same_picture = self.is_same_picture(source)
        self.name, self.page, self.stamp = source.name, source.page, source.stamp
        self.content = self.content if is_same_picture else source.content
        self.pixels = source.pixels or (self.pixels if is_same_picture else None)


@dataclass(frozen=True, eq=False)
class Labelled:
    found: Detections  # its prompts are the classes
    areas: list[int]  # [objects]; kept, since counting them again would read every mask
    turned: bool  # a JPEG that is not stored upright

    def to_bytes(self) -> bytes:
        """A line of JSON, then a line for each mask. Part of the stored run's format."""
        found = self.found
        header = {
            "width": found.width,
            "height": found.height,
            "boxes": found.boxes.tolist(),
            "scores": found.scores.tolist(),
            "classes": found.prompt_indexes.tolist(),
            "best_scores": found.best_scores.tolist(),
            "areas": self.areas,
            "turned": self.turned,
            "warnings": found.warnings,
        }
        return "\n".join([json.dumps(header), *(found.rles or ())]).encode()

    @classmethod
    def from_bytes(cls, data: bytes, class_names: list[str]) -> "Labelled":
        first, *rles = data.decode().split("\n")
        header = json.loads(first)
        found = Detections(
            header["width"],
            header["height"],
            np.array(header["boxes"], np.float32).reshape(-1, 4),
            np.array(header["scores"], np.float32),
            np.array(header["classes"], np.int32),
            class_names,
            np.array(header["best_scores"], np.float32),
            rles,
            warnings=header["warnings"],
        )
        return cls(found, header["areas"], header["turned"])


@dataclass(frozen=True, eq=False)
class Store:
    """Safe across threads."""

    database: Database
    written: Written
    _results: BinaryIO
    _seeking: threading.Lock = field(default_factory=threading.Lock)

    def adopt(self, folder: Path, settings: dict[str, Any]) -> None:
        """Go on with these, unless there are results from others."""
        database = self.database
        if database.ask("SELECT 1 FROM answers LIMIT 1"):
            changes = _differences(database.fact("settings"), settings)
            before = Path(database.fact("folder"))
            if before.exists() and not before.samefile(folder):  # else it has only been moved
                changes.append(f"the folder was {before}")
            if changes:
                raise InvalidInput(
                    f"{database.output} holds results from other settings: {'; '.join(changes)}. "
                    "Choose another output folder, or discard them with --restart"
                )
        database.set_fact("settings", settings)
        database.set_fact("folder", str(folder.resolve()))

    def discard(self) -> None:
        """Forget everything, and delete the files that were made from it."""
        self.written.remove(self.written.files())
        with self.database.transaction():
            for table in ("answers", "images", "facts", "sqlite_sequence"):
                self.database.ask(f"DELETE FROM {table}")
        self._results.truncate(0)

    def entries(self) -> list[Entry]:
        rows = self.database.ask("SELECT * FROM images ORDER BY id")
        return [Entry(number, os.fsdecode(name), *rest) for number, name, *rest in rows]

    def add(self, source: Source) -> Entry:
        ((number,),) = self.database.ask("INSERT INTO images DEFAULT VALUES RETURNING id")
        return Entry(number, *source)

    def save(self, entry: Entry) -> None:
        number, name, *rest = (getattr(entry, item.name) for item in fields(entry))
        query = "REPLACE INTO images VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self.database.ask(query, number, os.fsencode(name), *rest)

    def forget(self, entry: Entry) -> None:
        self.written.remove(self.written.files(entry.id))
        self.database.ask("DELETE FROM answers WHERE image = ?", entry.id)
        self.database.ask("DELETE FROM images WHERE id = ?", entry.id)

    def answer(self, entry: Entry) -> bytes | None:
        query = "SELECT start, length, checksum FROM answers WHERE image = ?"
        for start, length, checksum in self.database.ask(query, entry.id):
            with self._seeking:
                self._results.seek(start)
                data = self._results.read(length)
            if zlib.crc32(data) == checksum:
                return data
        return None

    def put(self, entry: Entry, answer: bytes) -> None:
        with self._seeking:
            start = self._results.seek(0, os.SEEK_END)
            self._results.write(answer)
            self._results.flush()
        row = (entry.id, start, len(answer), checksum := zlib.crc32(answer))
        same = "SELECT 1 FROM answers WHERE image = ? AND checksum = ?"
        with self.database.transaction():
            if not self.database.ask(same, entry.id, checksum):
                entry.first_object = None
            self.database.ask("REPLACE INTO answers VALUES (?, ?, ?, ?)", *row)
            self.save(entry)

    def number_objects(self, entry: Entry, count: int) -> int:
        """The id of the first of this answer's objects. No other object ever has one of theirs."""
        if entry.first_object is None:
            with self.database.transaction():
                used = self.database.fact("objects") or 0
                self.database.set_fact("objects", used + count)
                entry.first_object = used + 1
                self.save(entry)
        return entry.first_object


@contextmanager
def open_store(output: Path) -> Iterator[Store]:
    """Only one process can have it open."""
    with closing(Database(output)) as database:
        database.lock()
        written = Written(database)
        with written.sweeping():
            schema.prepare(database)
            with (database.folder / "results.bin").open("a+b") as results:
                yield Store(database, written, results)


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
