"""How `pipeline` is doing: a small file from each instance, and the length of Triton's queue."""

import mmap
import os
import re
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple

from sam3_triton.contract import PIPELINE

_LAYOUT = struct.Struct("ddqqqq")
_SUFFIX = ".pulse"
_CLOSED = _LAYOUT.size  # the place of the one byte that the supervisor writes
_WAITING = re.compile(
    rb'^nv_inference_pending_request_count\{[^}]*model="%s"[^}]*\} (\d+)' % PIPELINE.encode(),
    re.MULTILINE,
)


class Pulse(NamedTuple):
    moved_at: float = (
        0.0  # when work last began or a stage or request was answered: `time.monotonic`
    )
    succeeded_at: float = 0.0
    received: int = 0
    in_flight: int = 0
    failures: int = 0  # of valid requests, since the last success
    calling: int = 0  # stages that other Triton models are running for it


class PulseWriter:
    def __init__(self, folder: Path) -> None:
        path = folder / f"{os.getpid()}{_SUFFIX}"
        path.write_bytes(bytes(_LAYOUT.size + 1))
        with path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)  # so a request costs no system call
        self._lock = threading.Lock()
        self._pulse = Pulse()

    @property
    def closed(self) -> bool:
        """Whether the server is stopping, and takes no more work."""
        return bool(self._memory[_CLOSED])

    def received(self, count: int) -> None:
        with self._lock:
            now = self._pulse
            self._write(
                moved_at=now.moved_at if now.in_flight else time.monotonic(),
                received=now.received + count,
                in_flight=now.in_flight + count,
            )

    def answered(self, succeeded: bool | None) -> None:
        """`None` is a refusal, which says nothing about the model's health."""
        with self._lock:
            now, moment = self._pulse, time.monotonic()
            self._write(
                moved_at=now.moved_at if succeeded is None else moment,
                succeeded_at=moment if succeeded else now.succeeded_at,
                in_flight=now.in_flight - 1,
                failures=0 if succeeded else now.failures + (succeeded is not None),
            )

    @contextmanager
    def calling(self) -> Iterator[None]:
        with self._lock:
            self._write(calling=self._pulse.calling + 1)
        try:
            yield
        finally:
            with self._lock:
                self._write(calling=self._pulse.calling - 1, moved_at=time.monotonic())

    def _write(self, **changes: float) -> None:
        self._pulse = self._pulse._replace(**changes)  # type: ignore[arg-type]
        self._memory[: _LAYOUT.size] = _LAYOUT.pack(*self._pulse)


def read_pulses(folder: Path) -> dict[int, Pulse]:
    """By process id."""
    contents = {int(path.stem): path.read_bytes() for path in folder.glob(f"*{_SUFFIX}")}
    return {pid: Pulse(*_LAYOUT.unpack_from(data)) for pid, data in contents.items() if data}


def close_instances(folder: Path) -> None:
    for path in folder.glob(f"*{_SUFFIX}"):
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"\1", _CLOSED)


def waiting_requests(triton_metrics_port: int) -> int:
    """Only its metrics tell. 0 if they do not."""
    try:
        with closing(HTTPConnection("127.0.0.1", triton_metrics_port, timeout=1)) as connection:
            connection.request("GET", "/metrics")
            return sum(map(int, _WAITING.findall(connection.getresponse().read())))
    except (OSError, HTTPException):
        return 0
