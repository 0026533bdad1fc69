"""The files that runs wrote. Each has a checksum, so that one which the user corrected is kept."""

import filecmp
import io
import itertools
import logging
import os
import threading
import uuid
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from sam3_triton.errors import InvalidInput
from sam3_triton.outputs import replacing
from sam3_triton.workflows.label.database import Database
from sam3_triton.workflows.label.layout import COPIES, FOLDERS, YOLO_IMAGES

log = logging.getLogger(__name__)

_ASIDE = {
    "edited": "this run replaces or removes files that you edited, such as %s. Your versions",
    "replaced": "this run replaces images whose originals are gone, such as %s. The earlier ones",
}


class File(NamedTuple):
    path: str  # within the output folder
    owner: str  # formats with the same owner replace each other's files
    image: int | None = None  # the id of the one image that it is about
    kind: str | None = None  # which of that image's files it is: see `layout`
    stamp: str | None = None  # what it was made from: the image's version, a space, and any more
    checksums: str = ""
    made: str = ""  # the run whose labels it holds. Two, where a kill may have left either's
    taken: str = ""  # the checksum of the user's version, once that has been read
    modified: int = 0  # its time, as written

    @property
    def version(self) -> str:
        return (self.stamp or "").partition(" ")[0]

    @property
    def runs(self) -> list[int]:
        """Newest first."""
        return sorted(map(int, self.made.split()), reverse=True)


_COLUMNS = ", ".join(File._fields)


class _Summing(io.RawIOBase):
    """Sums what is written, so that a run does not end by reading all its output again.

    It cannot seek and has no `fileno`: either would let a writer get past the sum.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._sum = 0

    @property
    def checksum(self) -> str:
        return f"{self._sum:08x}"

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        count = self._file.write(data)
        self._sum = zlib.crc32(data[:count], self._sum)
        return count


class Written:
    """Safe across threads, apart from `move` and `remove`."""

    def __init__(self, database: Database) -> None:
        self.output, self._state = database.output, database.folder
        self._ask = database.ask
        self.run = 0  # see `History`
        self._lock = threading.Lock()
        self._aside: dict[str, Path] = {}

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        """Clears away the half-written files of a run that was killed."""
        running = self._state / "running"
        if running.exists():
            for pattern in (".partial-*", *(f"{folder}/**/.partial-*" for folder in FOLDERS)):
                for partial in self.output.glob(pattern):
                    partial.unlink()
        running.touch()
        try:
            yield
        finally:
            running.unlink(missing_ok=True)

    def files(self, image: int | None = None) -> list[File]:
        return self._select("1") if image is None else self._select("image = ?", image)

    def owns(self, path: str) -> bool:
        """Whether a run wrote this file, or any file in this folder."""
        key = os.fsencode(path)
        within = "path = ? OR path > ? AND path < ? LIMIT 1"
        return bool(self._select(within, key, key + b"/", key + b"0"))  # "0" follows "/"

    def exists(self, file: File) -> bool:
        return (self.output / file.path).exists()

    def is_intact(self, file: File) -> bool:
        path = self.output / file.path
        is_plain = path.is_file() and not path.is_symlink()
        return is_plain and file_checksum(path) in file.checksums.split()

    def is_edited(self, file: File) -> bool:
        """Since it was written, or since a run last read it."""
        path = self.output / file.path
        if not path.is_file() or file_checksum(path) in (file.taken or file.checksums).split():
            return False
        if (status := path.stat()).st_size or status.st_mtime_ns != file.modified:
            return True
        self.remove([file])  # emptied by a power cut, not by a person
        return False

    def update(self, file: File) -> None:
        self._claim(file, run="")

    def is_copy(self, twin: File, file: File) -> bool:
        """Of the file as it is now, or as it was written."""
        paths = (self.output / twin.path, self.output / file.path)
        return self.is_intact(twin) or (self.exists(twin) and filecmp.cmp(*paths, shallow=False))

    def is_orphan(self, labels: File) -> bool:
        """Whether these YOLO labels have no image, and can be written again if it returns."""
        images = (file for file in self.files(labels.image) if file.kind == YOLO_IMAGES)
        return not any(map(self.exists, images)) and self.is_intact(labels)

    def copy_of(self, image: int, version: str | None) -> Path | None:
        for file in self.files(image):
            if file.kind in COPIES and file.version == version and self.exists(file):
                return self.output / file.path
        return None

    @contextmanager
    def writing(self, file: File) -> Iterator[BinaryIO]:
        """It appears whole or not at all."""
        target = self.output / file.path
        if os.path.lexists(target) and not self.owns(file.path):
            raise in_the_way(target)
        if os.path.lexists(target) and (target.is_symlink() or not target.is_file()):
            self.set_aside(file.path, "edited")  # writing through a link could destroy a source
        with replacing(target) as partial:
            with io.FileIO(partial, "w") as raw, io.BufferedWriter(summing := _Summing(raw)) as out:
                yield out
            modified = partial.stat().st_mtime_ns
            new = file._replace(checksums=summing.checksum, made=str(self.run), modified=modified)
            if old := self._rescue(file):  # a kill leaves either
                sums, runs = f"{old.checksums} {new.checksums}", f"{old.made} {new.made}"
                self._claim(new._replace(stamp=None, checksums=sums, made=runs))
            else:
                self._claim(new._replace(stamp=None))
        self._claim(new)

    def reuse(self, file: File) -> str | None:
        """Where an earlier run wrote this file from the same stamp, whatever its suffix."""
        for old in self.files(file.image):
            if (old.kind, old.stamp) == (file.kind, file.stamp) and self.exists(old):
                self._claim(old._replace(owner=file.owner, made=str(self.run)))
                return old.path
        return None

    def retire(self, image: int, kinds: Collection[str], version: str | None = None) -> None:
        """Set aside the copies that are not of `version`, and the labels that go with them."""
        files = [f for f in self.files(image) if f.stamp and f.version != version]
        files = [file for file in files if file.kind in kinds and self.exists(file)]
        if any(file.kind in COPIES for file in files):
            for file in files:
                self.set_aside(file.path, "replaced" if self.is_intact(file) else "edited")

    def stale(self, owner: str) -> list[File]:
        """What earlier runs wrote for `owner` and this one did not."""
        return self._select("owner = ? AND run != ?", owner, str(self.run))

    def at(self, path: str) -> list[File]:
        """The file that a run wrote there, if one did."""
        return self._select("path = ?", os.fsencode(path))

    def remove(self, files: Iterable[File]) -> None:
        for file in files:
            self._rescue(file)
            self._disown(file.path)
            (self.output / file.path).unlink(missing_ok=True)
            self._release(file)

    def adopt(self, file: File, path: str) -> None:
        """The user has moved or copied the file to `path`."""
        moved = file._replace(path=path)
        if self.exists(file) and not self.is_intact(file) and self.is_intact(moved):
            (self.output / file.path).replace(self.output / path)  # edited after it was copied
        self._claim(moved, run="")
        self.remove([file])

    def move(self, places: Mapping[File, str]) -> None:
        """Give files new paths, with whatever the user has corrected in them. They may swap."""
        wanted = {path.casefold() for path in places.values()}
        ready = {}
        for file, path in places.items():
            if file.path.casefold() in wanted:
                old = PurePosixPath(file.path)
                file = self._move(file, str(old.with_stem(f".moving-{uuid.uuid4().hex}")))
            ready[file] = path
        for file, path in ready.items():
            self._move(file, path)

    def set_aside(self, path: str, why: str) -> None:
        with self._lock:
            if why not in self._aside:
                folders = (self.output / f"{why}-{number}" for number in itertools.count(1))
                self._aside[why] = next(place for place in folders if not os.path.lexists(place))
                log.warning(f"Warning: {_ASIDE[why]} are moved to %s", path, self._aside[why])
            (self._aside[why] / path).parent.mkdir(parents=True, exist_ok=True)
            self._disown(path)
            (self.output / path).rename(self._aside[why] / path)

    def _move(self, file: File, path: str) -> File:
        """Both paths are claimed meanwhile, since a kill may leave the file at either."""
        moved, target = file._replace(path=path), self.output / path
        if self.exists(file):
            if os.path.lexists(target) and not self.owns(path):
                raise in_the_way(target)
            self._rescue(moved)
            self._claim(moved, run="")
            target.parent.mkdir(parents=True, exist_ok=True)
            (self.output / file.path).replace(target)
        elif not os.path.lexists(target):
            self._claim(moved, run="")
        self._release(file)
        return moved

    def _disown(self, path: str) -> None:
        """Before a file goes, so that after a kill nobody thinks that the user deleted it."""
        self._ask("UPDATE files SET stamp = NULL WHERE path = ?", os.fsencode(path))

    def _rescue(self, new: File) -> File | None:
        """Set aside what is at this path, if it must not be lost. Else return it."""
        for old in self.at(new.path):
            if not os.path.lexists(self.output / old.path):
                break
            if not self.is_intact(old):
                self.set_aside(old.path, "edited")
            elif old.kind in COPIES and old.image not in (new.image, None):
                self.set_aside(old.path, "replaced")
            else:
                return old
        return None

    def _claim(self, file: File, run: str | None = None) -> None:
        values = (os.fsencode(file.path), *file[1:], str(self.run) if run is None else run)
        self._ask(f"REPLACE INTO files ({_COLUMNS}, run) VALUES (?{', ?' * len(file)})", *values)

    def _release(self, file: File) -> None:
        with suppress(OSError):  # not empty yet
            for parent in Path(file.path).parents[:-1]:
                (self.output / parent).rmdir()
        self._ask("DELETE FROM files WHERE path = ?", os.fsencode(file.path))

    def _select(self, condition: str, *values: object) -> list[File]:
        rows = self._ask(f"SELECT {_COLUMNS} FROM files WHERE {condition}", *values)
        return [File(os.fsdecode(path), *rest) for path, *rest in rows]


def in_the_way(path: Path) -> InvalidInput:
    return InvalidInput(
        f"{path} exists, and no labelling run made it; move it, or choose another output folder"
    )


def checksum(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


def file_checksum(path: Path) -> str:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 16):
            total = zlib.crc32(block, total)
    return f"{total:08x}"
