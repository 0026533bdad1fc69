"""Telling whether files have changed."""

import hashlib
import shutil
from pathlib import Path

from sam3_triton.host.cache import cache_dir
from sam3_triton.outputs import replacing, write_text


def copy(source: Path, target: Path) -> None:
    if not target.exists() or digest(source) != digest(target):
        with replacing(target) as partial:
            shutil.copyfile(source, partial)


def digest(path: Path) -> str:
    """A hash of the content, remembered for as long as the file is untouched."""
    import xxhash

    status = path.stat()
    if status.st_size < 1 << 24:  # quick to read, and could change twice within one clock tick
        return str(xxhash.xxh3_64_hexdigest(path.read_bytes()))
    memo = cache_dir("fingerprints", short_hash(path.resolve(), status.st_size, status.st_ctime_ns))
    if not memo.exists():
        state = xxhash.xxh3_64()
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                state.update(block)
        write_text(memo, state.hexdigest())
    return memo.read_text()


def short_hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
