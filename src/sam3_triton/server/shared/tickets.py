"""Whether an HTTP caller still waits. Triton 2.51 only notices when a gRPC caller leaves.

The public port keeps an empty file for as long as it wants the answer, and sends its name in a
header that Triton hands to the model.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HEADER = "sam3-ticket"
_GIVEN = re.compile(rf'"{HEADER}": ?"([0-9a-f]{{32}})"')


@contextmanager
def issued(folder: Path | None) -> Iterator[dict[str, str]]:
    """Headers for a call to Triton that is wanted until the block ends."""
    name = os.urandom(16).hex()
    try:
        if folder:
            (folder / name).touch()
    except OSError:  # a full disk is no reason to refuse the request
        folder = None
    try:
        yield {HEADER: name} if folder else {}
    finally:
        if folder:
            (folder / name).unlink(missing_ok=True)


def find(parameters: str) -> str | None:
    """The ticket in a Triton request's parameters, which are JSON."""
    return given[1] if (given := _GIVEN.search(parameters)) else None
