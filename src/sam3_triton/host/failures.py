"""Telling a lack of memory or disk from a runtime's other failures."""

import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from sam3_triton import errors
from sam3_triton.errors import OutOfDisk, OutOfMemory, RuntimeFailed

# TensorRT, ONNX Runtime, cuBLAS and Triton have no type for these, only words in a log.
_NO_MEMORY = re.compile(
    r"out ?of ?memory|MemoryError|bad_alloc|ALLOC_FAILED|insufficient (device )?memory"
    r"|(can ?not|can't|could not|failed to|unable to) (allocate|map segment)",
    re.IGNORECASE,
)
_NO_DISK = re.compile("No space left on device|Disk quota exceeded")


def failure(message: str) -> RuntimeFailed:
    """The error for what another program or library has said."""
    if _NO_DISK.search(message):
        return OutOfDisk(message)
    return OutOfMemory(message) if _NO_MEMORY.search(message) else RuntimeFailed(message)


def ended(doing: str, status: int) -> errors.SetupError:
    """The error for a child process that has ended with no explanation."""
    if status == -signal.SIGKILL:
        return OutOfMemory(f"{doing} was killed, most likely for lack of memory")
    if -status in (signal.SIGINT, signal.SIGTERM):  # someone meant it
        return errors.SetupError(f"{doing} was stopped")
    return RuntimeFailed(
        f"{doing} ended with {ending(status)}{'; the cause is above' * (status > 0)}"
    )


def ending(status: int) -> str:
    return (
        f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
    )


@contextmanager
def failing_on(stage: str, doing: str) -> Iterator[None]:
    try:
        with failing(doing):
            yield
    except RuntimeFailed as error:
        error.stage = stage
        raise


@contextmanager
def failing(doing: str) -> Iterator[None]:
    """Whatever goes wrong in the block, but for the user's own input, is the runtime's failure."""
    try:
        yield
    except (errors.InvalidInput, RuntimeFailed):
        raise
    except errors.Sam3Error as error:
        found = failure(str(error))
        unreadable = isinstance(error, errors.CheckpointError) and type(found) is RuntimeFailed
        raise (errors.Unloadable(str(error)) if unreadable else found) from None
    except Exception as error:
        found = failure(f"{doing} failed: {type(error).__name__}: {str(error).strip()}")
        if isinstance(error, OSError) and error.filename and type(found) is RuntimeFailed:
            raise  # a file that is missing or forbidden would stop any other runtime too
        raise found from error
