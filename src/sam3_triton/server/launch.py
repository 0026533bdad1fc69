"""`sam3 serve` as a child process, on free loopback ports. Imports no torch."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from sam3_triton.deployment import ModelOptions
from sam3_triton.errors import SetupError
from sam3_triton.host.janitor import Janitor
from sam3_triton.host.ports import LOOPBACK, free_ports


@dataclass(frozen=True)
class RunningServer:
    grpc: str  # HOST:PORT
    http: str  # base URLs
    metrics: str
    process: subprocess.Popen[bytes]
    log_file: Path

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def is_ready(self) -> bool:
        with suppress(httpx.TransportError):
            url = f"{self.http}/v2/health/ready"
            # Our own child, on loopback: its certificate may well be for another name.
            return httpx.get(url, trust_env=False, verify=False).status_code == 200
        return False

    def wait_until_ready(self, timeout: float = float("inf"), echo: bool = False) -> None:
        """`echo` shows its log meanwhile: a first start may download and build for minutes."""
        deadline = time.monotonic() + timeout
        with self.log_file.open(errors="replace", newline="") as log:
            while not self.is_ready():
                if self.process.poll() is not None:
                    _, found, cause = self.log().strip().rpartition("\nError: ")
                    said = cause if found else cause.removeprefix("Error: ")[-4000:]
                    raise SetupError(said or f"the server exited with {self.process.returncode}")
                if time.monotonic() > deadline:
                    raise SetupError(f"the server was not ready in {timeout:g} s:\n{self.log()}")
                if echo and "Ready in" not in (text := log.read()) and "Error: " not in text:
                    sys.stderr.write(text)
                time.sleep(0.1)


@contextmanager
def temporary_server(options: ModelOptions, *flags: str) -> Iterator[RunningServer]:
    """A ready server. `flags` are more of `sam3 serve`'s."""
    with launched([*model_flags(options), "--no-log-requests", *flags]) as server:
        server.wait_until_ready(echo=True)
        yield server


@contextmanager
def launched(
    flags: Sequence[str], environment: Mapping[str, str] | None = None
) -> Iterator[RunningServer]:
    """A server that may not be ready yet. It ends with the block, or with this process."""
    chosen = dict(zip(("--grpc-port", "--http-port", "--metrics-port"), free_ports(3), strict=True))
    words = [word for flag in flags for word in flag.split("=", 1)]
    chosen |= {flag: int(words[words.index(flag) + 1]) for flag in chosen if flag in words}
    port_flags = [f"{flag}={port}" for flag, port in chosen.items()]
    grpc, http, metrics = (f"{LOOPBACK}:{port}" for port in chosen.values())
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile(prefix="sam3-log-", delete=False))
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sam3_triton", "serve", *port_flags, *flags],
            env=os.environ | dict(environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        stack.callback(process.wait)
        stack.callback(Janitor(group=process.pid, file=Path(log.name)).close)
        stack.callback(_ask_to_stop, process)
        tls = "--tls-cert" in words
        yield RunningServer(
            f"grpcs://{grpc}" if tls else grpc,
            f"https://{http}" if tls else f"http://{http}",
            f"http://{metrics}",
            process,
            Path(log.name),
        )


def model_flags(options: ModelOptions) -> list[str]:
    return [
        f"--checkpoint={options.checkpoint}",
        f"--runtime={options.runtime}",
        f"--precision={options.precision}",
        f"--device={options.device}",
        f"--max-batch={options.max_batch}",
        *([] if options.size is None else [f"--size={options.size}"]),
        *(f"--plugin={plugin}" for plugin in options.plugins),
        *([] if options.gate else ["--no-gate"]),
    ]


def _ask_to_stop(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGTERM)
    process.send_signal(signal.SIGINT)  # a second signal: no one is left to wait for answers
    with suppress(subprocess.TimeoutExpired):
        process.wait(40)
