"""How a server learns that a client has done with its shared memory, even if it was killed.

The client locks an empty file for as long as it uses a region.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

_FOLDER = Path("/dev/shm")


def claim_path(grpc_port: int, region: str) -> Path:
    # Hashed: anyone can list the folder, and a region's name is enough to use it.
    return _FOLDER / f"sam3-claim-{grpc_port}-{hashlib.sha256(region.encode()).hexdigest()[:32]}"


class Claim:
    def __init__(self, grpc_port: int, region: str) -> None:
        self._path = claim_path(grpc_port, region)
        self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def release(self, unregistered: bool) -> None:
        if unregistered:
            self._path.unlink(missing_ok=True)
        os.close(self._file)


def lapsed_claims(grpc_port: int) -> Iterator[Path]:
    for path in _FOLDER.glob(f"sam3-claim-{grpc_port}-*"):
        try:
            file = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except OSError:  # gone, or another user's
            continue
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            continue
        finally:
            os.close(file)
        yield path
