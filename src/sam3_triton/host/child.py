"""Running a job in a process of its own, which takes its memory and its CUDA context with it.

Unlike multiprocessing, this never imports the caller's main script a second time.
"""

import ctypes
import logging
import os
import pickle
import signal
import subprocess
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

from sam3_triton.errors import RuntimeFailed, Sam3Error
from sam3_triton.host.failures import ended, failing

_PR_SET_PDEATHSIG = 1


def run_in_child(doing: str, function: str, *arguments: Any) -> None:
    """Call `module:name` there. Its log records and its errors come back here."""
    reading, writing = os.pipe()
    root = str(Path(__file__).parents[2])
    start = f"import sys; sys.path.append({root!r}); from {__name__} import serve; serve({writing})"
    with os.fdopen(reading, "rb") as replies:
        try:
            # Standard output is for our results, so whatever libraries print goes to the other.
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", start],
                stdin=subprocess.PIPE,
                stdout=2,
                pass_fds=[writing],
            )
        finally:
            os.close(writing)
        with child:
            try:
                assert child.stdin is not None
                pickle.dump((doing, function, arguments), child.stdin)
                child.stdin.close()
                while replies.peek(1):
                    reply = pickle.load(replies)
                    if isinstance(reply, Exception):
                        raise reply
                    name, level, message = reply
                    logging.getLogger(name).log(level, "%s", message)
            except BaseException:
                child.kill()
                raise
    if child.returncode:
        raise ended(doing, child.returncode)


def die_with_parent() -> None:
    """A build takes minutes, and must not outlive its caller."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no second traceback
    die_with_parent()
    os.set_inheritable(descriptor, False)

    with os.fdopen(descriptor, "wb") as replies:

        def send(reply: object) -> None:
            replies.write(pickle.dumps(reply))
            replies.flush()

        class Forward(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                send((record.name, record.levelno, record.getMessage()))

        log = logging.getLogger("sam3_triton")
        log.handlers[:], log.propagate = [Forward()], False
        log.setLevel(logging.INFO)
        doing, function, arguments = pickle.load(sys.stdin.buffer)
        module, name = function.split(":")
        try:
            with failing(doing):
                getattr(import_module(module), name)(*arguments)
        except (Sam3Error, OSError) as error:
            if error.__cause__ and type(error) is RuntimeFailed:  # no one foresaw it
                traceback.print_exception(error.__cause__)
            send(error)
