"""What a run keeps: every image that it has met, and what the model said of each.

Answers are appended to `results.bin`, and indexed in SQLite with a checksum: one that a kill left
incomplete is asked for again. As blobs in SQLite, large masks cost a third of the throughput.
"""

import json
import os
import threading
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, fields
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import xxhash

from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.label import layout, schema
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
    excluded: bool = False  # the user does not want it in the data set

    @property
    def title(self) -> str:
        if layout.is_video(self.name):
            return f"{self.name}, frame {self.page}"
        return f"{self.name}, page {self.page + 1}" if self.page else self.name

    @property
    def picture(self) -> str:
        """What was labelled, for an annotation tool to hand back."""
        return f"{(self.version or self.content)[:16]}-{self.page}"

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


_COLUMNS = [item.name for item in fields(Entry)]


@dataclass(frozen=True, eq=False)
class Store:
    """Safe across threads.

    The shelf holds forgotten images that someone had corrected or excluded, until they return.
    Their corrections lie under the negative of their id there.
    """

    database: Database
    written: Written
    _results: BinaryIO
    _seeking: threading.Lock = field(default_factory=threading.Lock)

    def adopt(self, folder: Path, restart: bool) -> None:
        """Go on with this folder, unless there are results from another."""
        database = self.database
        if not restart and database.ask("SELECT 1 FROM answers LIMIT 1"):
            before = Path(database.fact("folder"))
            if before.exists() and not before.samefile(folder):  # else it has only been moved
                raise InvalidInput(
                    f"{database.output} holds the labels of other images: the folder was {before}. "
                    "Choose another output folder, or discard them with --restart"
                )
        database.set_fact("folder", str(folder.resolve()))

    def discard(self) -> None:
        """Forget all but people's work, and delete the files that were made."""
        self.written.remove(self.written.files())
        with self.database.transaction():
            for entry in self.entries():
                self._shelve(entry)
            for table in ("answers", "images", "numbers", "traces"):
                self.database.ask(f"DELETE FROM {table}")
            kept = "'classes', 'folder', 'every', 'exports', 'former'"
            self.database.ask(f"DELETE FROM facts WHERE key NOT IN ({kept})")
            self.database.ask("DELETE FROM sqlite_sequence WHERE name = 'images'")
        self._results.truncate(0)

    def entries(self, table: str = "images") -> list[Entry]:
        rows = self.database.ask(f"SELECT * FROM {table} ORDER BY id")
        return [Entry(number, os.fsdecode(name), *rest) for number, name, *rest in rows]

    def add(self, source: Source) -> Entry:
        ((number,),) = self.database.ask("INSERT INTO images DEFAULT VALUES RETURNING id")
        return Entry(number, *source)

    def save(self, entry: Entry) -> None:
        number, name, *rest = (getattr(entry, column) for column in _COLUMNS)
        query = "REPLACE INTO images VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self.database.ask(query, number, os.fsencode(name), *rest)

    def forget(self, entry: Entry) -> None:
        self.written.remove(self.written.files(entry.id))
        with self.database.transaction():
            self._shelve(entry)
            for table in ("answers", "numbers", "traces"):
                self.database.ask(f"DELETE FROM {table} WHERE image = ?", entry.id)
            self.database.ask("DELETE FROM images WHERE id = ?", entry.id)

    def unshelve(self, shelved: Entry, entry: Entry) -> None:
        """Give what was done to a forgotten image to the one that it has returned as."""
        ask = self.database.ask
        entry.excluded = shelved.excluded
        ask("UPDATE corrections SET image = ? WHERE image = ?", entry.id, -shelved.id)
        ask("DELETE FROM shelf WHERE id = ?", shelved.id)

    def recognise(self, entries: Sequence[Entry]) -> None:
        """Corrections follow their picture into another file, under any name."""
        ask = self.database.ask
        rows = ask("SELECT DISTINCT image, pixels, version FROM corrections")
        by_id = {entry.id: entry for entry in entries} if rows else {}
        in_use = {
            image
            for image, _, version in rows
            if image in by_id and version in (by_id[image].content, by_id[image].version)
        }
        free = {x.pixels: x for x in by_id.values() if x.stamp and x.pixels and x.id not in in_use}
        for image, pixels, version in rows:
            entry, place = by_id.get(image), "WHERE image = ? AND version = ?"
            if entry and pixels and entry.pixels == pixels:
                entry.content = version
            elif entry and entry.content == version and entry.pixels:
                ask(f"UPDATE corrections SET pixels = ? {place}", entry.pixels, image, version)
            elif entry and entry.stamp and entry.pixels and (heir := free.pop(pixels, None)):
                heir.content = version
                ask(f"UPDATE corrections SET image = ? {place}", heir.id, image, version)

    def answers(
        self, image: int, version: str | None, asker: str, until: int
    ) -> Iterator[tuple[int, bytes]]:
        """Each with the run that got it, oldest first."""
        query = """SELECT run, start, length, checksum FROM answers
            WHERE image = ? AND version = ? AND asker = ? AND run <= ? ORDER BY rowid"""
        for run, start, length, checksum in self.database.ask(query, image, version, asker, until):
            data = os.pread(self._results.fileno(), length, start)
            if zlib.crc32(data) == checksum:
                yield run, data

    def has_answer(self, image: int, version: str) -> bool:
        query = "SELECT 1 FROM answers WHERE image = ? AND version = ? LIMIT 1"
        return bool(self.database.ask(query, image, version))

    def put(self, entry: Entry, asker: str, answer: bytes) -> None:
        with self._seeking:
            start, rest = self._results.seek(0, os.SEEK_END), memoryview(answer)
            while rest:
                rest = rest[self._results.write(rest) :]
        row = (entry.id, entry.version, asker, self.written.run, start, len(answer))
        with self.database.transaction():
            query = "INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?, ?)"
            self.database.ask(query, *row, zlib.crc32(answer))
            self.save(entry)

    def number_objects(self, entry: Entry, keys: Iterable[int]) -> dict[int, int]:
        """The COCO id for each key. No other object ever has one of theirs."""
        database, pairs = self.database, array("q")
        for (stored,) in database.ask("SELECT pairs FROM numbers WHERE image = ?", entry.id):
            pairs.frombytes(stored)
        numbers = dict(zip(pairs[::2], pairs[1::2], strict=True))
        if new := [key for key in dict.fromkeys(keys) if key not in numbers]:
            with database.transaction():
                used = database.fact("objects") or 0
                numbers |= {key: number for number, key in enumerate(new, used + 1)}
                database.set_fact("objects", used + len(new))
                pairs = array("q", chain(*numbers.items()))
                database.ask("REPLACE INTO numbers VALUES (?, ?)", entry.id, pairs.tobytes())
        return numbers

    def traces(
        self, entry: Entry, format: str, masks: Sequence[str], trace: Callable[[str], str]
    ) -> list[str]:
        """Each mask as a format writes it. Tracing is slow, so the last ones are kept."""
        query = "SELECT texts FROM traces WHERE image = ? AND format = ?"
        rows = self.database.ask(query, entry.id, format)
        known = json.loads(zlib.decompress(rows[0][0])) if rows else {}
        keys = [xxhash.xxh3_64_hexdigest(f"{entry.version} {mask}".encode()) for mask in masks]
        if new := {key: trace(x) for key, x in zip(keys, masks, strict=True) if key not in known}:
            known = {key: new[key] if key in new else known[key] for key in keys}
            texts = zlib.compress(json.dumps(known).encode(), 1)
            self.database.ask("REPLACE INTO traces VALUES (?, ?, ?)", entry.id, format, texts)
        return [known[key] for key in keys]

    def _shelve(self, entry: Entry) -> None:
        ask = self.database.ask
        if entry.excluded or ask("SELECT 1 FROM corrections WHERE image = ? LIMIT 1", entry.id):
            query = f"INSERT INTO shelf SELECT NULL, {', '.join(_COLUMNS[1:])} FROM images"
            ((number,),) = ask(f"{query} WHERE id = ? RETURNING id", entry.id)
            ask("UPDATE corrections SET image = ? WHERE image = ?", -number, entry.id)


@contextmanager
def open_store(output: Path) -> Iterator[Store]:
    """Only one process can have it open."""
    with closing(Database(output)) as database:
        database.lock()
        written = Written(database)
        with written.sweeping():
            schema.prepare(database)
            # Unbuffered, so that nothing is left to fail again when a full disk closes it.
            with (database.folder / "results.bin").open("a+b", buffering=0) as results:
                yield Store(database, written, results)
