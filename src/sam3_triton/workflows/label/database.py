"""The SQLite file in which a run keeps what it knows."""

import errno
import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sam3_triton.errors import Sam3Error

STATE_FOLDER = ".sam3-label"


class Database:
    """Safe across threads. Only one process can have it open."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.folder = output / STATE_FOLDER
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = threading.RLock()
        self._connection = sqlite3.connect(
            self.folder / "run.sqlite", timeout=0, isolation_level=None, check_same_thread=False
        )

    def lock(self) -> None:
        """Keep a second run out. That also lets WAL work on network file systems."""
        for setting in ("locking_mode=EXCLUSIVE", "journal_mode=WAL", "synchronous=NORMAL"):
            self.ask(f"PRAGMA {setting}")
        self.ask("PRAGMA cache_size=-512")

    def close(self) -> None:
        self._connection.close()

    def ask(self, query: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._connection.execute(query, values).fetchall()
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise Sam3Error(f"another run is writing to {self.output}") from None
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.folder)) from None
            raise Sam3Error(f"cannot use {self.folder}: {error}") from None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock:
            if self._connection.in_transaction:
                yield
                return
            with self._connection:  # which rolls back on an error
                self.ask("BEGIN")
                yield
                self.ask("COMMIT")

    def sync(self) -> None:
        """What is committed will now outlast a power cut."""
        self.ask("PRAGMA wal_checkpoint(FULL)")

    def fact(self, key: str) -> Any:
        rows = self.ask("SELECT value FROM facts WHERE key = ?", key)
        return json.loads(rows[0][0]) if rows else None

    def set_fact(self, key: str, value: object) -> None:
        self.ask("REPLACE INTO facts VALUES (?, ?)", key, json.dumps(value))
