"""Telling whether files, or installed packages, have changed."""

import hashlib
import shutil
from importlib import metadata
from pathlib import Path

import xxhash

from sam3_triton.host.cache import cache_dir
from sam3_triton.outputs import replacing, write_text


def copy(source: Path, target: Path) -> None:
    if not target.exists() or digest(source) != digest(target):
        with replacing(target) as partial:
            shutil.copyfile(source, partial)


def digest(*paths: Path) -> str:
    """A hash of their content, remembered for as long as the files are untouched."""

    def read() -> str:
        state = xxhash.xxh3_64()
        for path in paths:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: state)  # type: ignore[arg-type,return-value]
        return state.hexdigest()

    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_ctime_ns) for path in paths]
    # A small file is quick to read, and could change twice within one clock tick.
    if sum(size for _, size, _ in stamps) < 1 << 24:
        return read()
    memo = cache_dir("fingerprints", short_hash(*stamps))
    if not memo.exists():
        write_text(memo, read())
    return memo.read_text()


def short_hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def installed_version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)
