"""Putting a head before a row of buffers, where possible without copying them.

On an H100's host, `bytes.join` adds about 1 ms to a reply with 1.7 MB of masks.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

HEADROOM = 8192  # bytes to leave free at the start of an array that may get a head
_WORTHWHILE = 100_000


def splice(head: bytes, parts: Sequence[memoryview]) -> NDArray[np.uint8]:
    """`head`, then `parts`. Where those follow one another in an array, from its `HEADROOM` on,
    the head is written into that room and the result is a view."""
    size = sum(map(len, parts))
    if size > _WORTHWHILE and len(head) <= HEADROOM and _follow_headroom(parts):
        whole: Any = parts[0].obj
        whole.data[HEADROOM - len(head) : HEADROOM] = head
        return np.asarray(whole[HEADROOM - len(head) : HEADROOM + size])
    return np.frombuffer(b"".join([head, *parts]), np.uint8)


def _follow_headroom(parts: Sequence[memoryview]) -> bool:
    whole = parts[0].obj
    if not isinstance(whole, np.ndarray) or any(
        part.obj is not whole or part.readonly or not part for part in parts
    ):
        return False
    due = _address(whole.data) + HEADROOM
    for part in parts:
        if _address(part) != due:
            return False
        due += len(part)
    return True


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
