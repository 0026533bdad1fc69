"""Where exports, compiled kernels and generated repositories are kept between runs."""

import atexit
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

# The names that we give to builds: SAM3_CACHE may be a folder that holds other things too.
_BUILDS = {
    "exports": r"[0-9a-f]{16}-\d+-[a-z]+\d+|whole-[0-9a-f]{16}",
    "plans": r"[0-9a-f]{16}-\d+-[a-z]+\d+-[0-9a-f]{8}",
    "answers": r"[0-9a-f]{16}",
    "repositories": r".*-(torch|onnx|tensorrt)-[0-9a-f]{16}",
    "checkpoints": r"random-\d+|[0-9a-f]{16}",
}
_held: set[Path] = set()


def cache_dir(*parts: str) -> Path:
    """A path under `SAM3_CACHE`, by default ~/.cache/sam3-triton."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sam3-triton"
    return Path(os.environ.get("SAM3_CACHE") or default).expanduser().absolute().joinpath(*parts)


def build_once(folder: Path, build: Callable[[Path], object]) -> Path:
    """Fill `folder` unless it exists. It appears whole or not at all, also across processes."""
    from filelock import FileLock

    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                partial = Path(f"{folder}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                build(partial)
                partial.rename(folder)
    hold(folder)
    return folder


def hold(folder: Path) -> None:
    """If this is a build in the cache, it counts as in use until this process ends."""
    if folder.parent.parent == cache_dir() and folder not in _held and os.name == "posix":
        import fcntl

        with suppress(OSError):  # not built yet, or on a file system with no locks
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
            _held.add(folder)
        _touch(folder)
        atexit.register(_touch, folder)


def usage() -> dict[str, int]:
    """The bytes in each of the cache's folders."""
    return {folder.name: size(folder) for folder in sorted(cache_dir().glob("*/"))}


def size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # a build is under way
            total += 0 if path.is_dir() else path.lstat().st_size
    return total


def unused_builds(days: float) -> Iterator[Path]:
    """Builds that no process holds or has held for so long. None can until the next is given."""
    import fcntl

    for kind, pattern in _BUILDS.items():
        for folder in sorted(cache_dir(kind).glob("*/")):
            if folder.is_symlink() or not re.fullmatch(pattern, folder.name):
                continue
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if time.time() - folder.stat().st_mtime >= days * 86400:
                    yield folder
            except BlockingIOError:
                pass
            finally:
                os.close(descriptor)


def _touch(folder: Path) -> None:
    with suppress(OSError):  # a cache that is read-only
        os.utime(folder)
