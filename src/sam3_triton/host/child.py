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
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from sam3_triton.errors import RuntimeFailed, Sam3Error
from sam3_triton.host.failures import ended

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1
# This very copy of the package, without the packages that lie beside it.
_START = f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("sam3_triton", sys.argv[1])
sys.modules["sam3_triton"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["sam3_triton"])
from {__name__} import _serve
_serve(int(sys.argv[2]))
"""


def run_in_child(
    doing: str, function: Callable[..., T], *arguments: Any, python: str = sys.executable
) -> T:
    """Its log records, its result and the errors that it raises on purpose come back here."""
    reading, writing = os.pipe()
    command = [python, "-P", "-c", _START, str(Path(__file__).parents[1] / "__init__.py")]
    results = []
    with os.fdopen(reading, "rb") as replies:
        try:
            # Standard output is for our results, so whatever libraries print goes to the other.
            child = subprocess.Popen(
                [*command, str(writing)], stdin=subprocess.PIPE, stdout=2, pass_fds=[writing]
            )
        finally:
            os.close(writing)
        with child:
            try:
                assert child.stdin is not None
                with suppress(BrokenPipeError), child.stdin:  # its exit status says more
                    pickle.dump((function, arguments), child.stdin)
                while replies.peek(1):
                    kind, value = pickle.load(replies)
                    if kind == "error":
                        raise value
                    if kind == "result":
                        results.append(value)
                    else:
                        logging.getLogger(value[0]).log(value[1], "%s", value[2])
            except BaseException:
                child.kill()
                raise
    if not results:
        raise ended(doing, child.returncode)
    return results[0]


def die_with_parent() -> None:
    """A build takes minutes, and must not outlive its caller."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no second traceback
    die_with_parent()
    os.set_inheritable(descriptor, False)

    with os.fdopen(descriptor, "wb") as replies:

        def send(kind: str, value: object) -> None:
            replies.write(pickle.dumps((kind, value)))
            replies.flush()

        class Forward(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                send("log", (record.name, record.levelno, record.getMessage()))

        log = logging.getLogger("sam3_triton")
        log.handlers[:], log.propagate = [Forward()], False
        log.setLevel(logging.INFO)
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            send("result", function(*arguments))
        except (Sam3Error, OSError) as error:
            if error.__cause__ and type(error) is RuntimeFailed:  # no one foresaw it
                traceback.print_exception(error.__cause__)
            send("error", error)
