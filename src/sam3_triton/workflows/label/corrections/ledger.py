"""Every edit that a run has read, as the person made it and as it was merged. None is deleted."""

import json
import zlib
from typing import Any, NamedTuple

import xxhash

from sam3_triton.workflows.label.database import Database
from sam3_triton.workflows.label.labelled import Correction
from sam3_triton.workflows.label.things import Thing


class Revision(NamedTuple):
    run: int  # that read it
    line: str  # see `Sheet.line`. Empty for what is no person's file
    own: list[Thing]
    result: Correction | None  # None where the image was handed back to the model
    conflicts: list[dict[str, Any]]  # that are open after it


class EditLedger:
    """Safe across threads. Edits belong to one version of a picture, and wait if it changes."""

    def __init__(self, database: Database) -> None:
        self._ask = database.ask

    def last_run(self) -> int:
        """That read an edit, or 0."""
        return self._ask("SELECT max(run) FROM corrections")[0][0] or 0

    def lines(self) -> list[tuple[int, str]]:
        """Each run that has stored an edit, with each line. Oldest first."""
        return self._ask("SELECT run, line FROM corrections GROUP BY run, line ORDER BY min(id)")

    def edits(self, image: int, version: str | None) -> list[Revision]:
        """Oldest first."""
        query = "SELECT run, line, state FROM corrections WHERE image = ? AND version = ?"
        return [_edit(*row) for row in self._ask(f"{query} ORDER BY id", image, version)]

    def last(self, image: int, version: str | None, until: int = 2**62) -> Revision | None:
        query = """SELECT run, line, state FROM corrections
            WHERE image = ? AND version = ? AND run <= ? ORDER BY id DESC LIMIT 1"""
        return next((_edit(*row) for row in self._ask(query, image, version, until)), None)

    def correction(self, image: int, version: str | None, until: int = 2**62) -> Correction | None:
        """As of the end of that run."""
        return edit.result if (edit := self.last(image, version, until)) else None

    def versions(self) -> list[tuple[int, str]]:
        """The images that have edits, shelved ones too, each with the picture that they are of."""
        return self._ask("SELECT DISTINCT image, version FROM corrections")

    def add(self, image: int, version: str, edit: Revision) -> None:
        result = edit.result and (edit.result.things, edit.result.frozen, edit.result.rejected)
        state = zlib.compress(json.dumps([edit.own, result, edit.conflicts]).encode())
        row = (image, version, edit.run, edit.line.encode(errors="replace").decode(), state)
        self._ask("INSERT INTO corrections VALUES (NULL, ?, ?, ?, ?, ?, NULL)", *row)

    def disown(self, image: int, version: str, edit: Revision) -> None:
        """It was misread, so no later file starts from it."""
        place = "image = ? AND version = ? AND run = ? AND line = ?"
        values = (image, version, edit.run, edit.line)
        self._ask(f"UPDATE corrections SET line = '' WHERE {place}", *values)

    def has_seen(self, mark: str) -> bool:
        return bool(self._ask("SELECT 1 FROM seen WHERE mark = ?", mark))

    def see(self, mark: str) -> None:
        self._ask("REPLACE INTO seen VALUES (?)", mark)


def mark_of(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())


def _edit(run: int, line: str, state: bytes) -> Revision:
    own, result, conflicts = json.loads(zlib.decompress(state))
    result = result and Correction(_things(result[0]), result[1], _things(result[2]))
    return Revision(run, line, _things(own), result, conflicts)


def _things(rows: list[Any]) -> list[Thing]:
    return [thing._replace(box=tuple(thing.box)) for thing in map(Thing._make, rows)]
