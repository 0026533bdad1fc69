"""One run of tritonserver, with its Python stubs."""

import logging
import os
import re
import secrets
import subprocess
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from sam3_triton.host.janitor import Janitor
from sam3_triton.server.supervisor import access
from sam3_triton.server.supervisor.command import Command
from sam3_triton.server.supervisor.memory import SHARED_MEMORY

log = logging.getLogger(__name__)
# What Triton says whenever it sees no GPU, which is how we mostly run it.
_NO_GPU = re.compile(
    r"Unable to allocate pinned system memory|CudaDriverHelper has not been initialized"
    r"|CUDA memory pool disabled|Cannot get CUDA device count|unable to get number of CUDA devices"
    r"|failed to enable peer access|^Signal \(15\) received"
)


class TritonProcess:
    def __init__(
        self, command: Command, environment: Mapping[str, str], secret: Sequence[str]
    ) -> None:
        """No string of `secret` reaches the log."""
        prefix = f"sam3_{secrets.token_hex(6)}_"
        self._process = subprocess.Popen(
            [*command.arguments, f"--backend-config=python,shm-region-prefix-name={prefix}"],
            env={**command.environment, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C must not reach it before we have drained it
        )
        self.pid = self._process.pid
        self._janitor = Janitor(group=self.pid, prefix=SHARED_MEMORY / prefix)
        self._errors: deque[str] = deque(maxlen=50)
        self._relay = threading.Thread(target=self._relay_log, args=(secret,), daemon=True)
        self._relay.start()
        threading.Thread(target=self._hide_keys, daemon=True).start()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    @property
    def first_error(self) -> str:
        return self._errors[0] if self._errors else ""

    def stubs(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self.pid).children()
        except psutil.Error:
            return []

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def stop(self) -> None:
        """Leave nothing of it."""
        self._janitor.close()
        self._process.wait()
        self._relay.join(5)  # ends when the stubs, which share its pipe, have gone too
        with suppress(ChildProcessError):  # as a container's first process, we inherit them
            while True:
                os.waitpid(-self.pid, 0)

    def _hide_keys(self) -> None:
        while self._relay.is_alive():
            if access.has_read_flags(self.pid):
                return access.hide_keys(self.pid)
            time.sleep(0.002)

    def _relay_log(self, secret: Sequence[str]) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                for text in secret:
                    line = line.replace(text, "***")
                if line.strip() and not _NO_GPU.search(line):
                    log.info("%s", line.rstrip())
                    if error := re.match(r"E\d{4} [^]]*] (.*)", line):
                        self._errors.append(error[1].strip('"').partition("\\n")[0])
