"""Where a JPEG's first picture ends. Phones append gain maps, previews and films to it."""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

START, END = b"\xff\xd8", b"\xff\xd9"
_SEQUENTIAL, _SCAN = (b"\xff\xc0", b"\xff\xc1"), b"\xff\xda"
# Not a stuffed zero, a restart or padding, nor what decoders pass over in damaged data.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
_MOST_MARKERS = 4096
_BLOCK = 2**18  # bytes that are searched at once, and stay in the processor's cache
_SMALL_FILE = 2**19


def last_scan_stop(data: bytes) -> int | None:
    """The place of the marker at which the first picture's coded data stops, if there is one."""
    stop = None
    for (earlier, _), (marker, after) in pairwise(_markers(data)):
        if earlier == _SCAN:
            stop = after - len(marker)
        if marker == END and stop:
            break
    return stop


def only_scan_end(data: bytes, start: int) -> int | None:
    """The place after the closing marker of a picture of one scan, whose data begins at `start`.

    NumPy finds it several times sooner than `re` or `bytes.find`.
    """
    closing = int.from_bytes(END, "little")
    for block in range(start, len(data) - 1, _BLOCK):
        ends = []
        for at in range(block, min(block + 2, len(data) - 1)):  # even places, then odd ones
            found = np.frombuffer(data, "<u2", min(_BLOCK, len(data) - at) // 2, at) == closing
            if found[first := int(found.argmax())]:
                ends.append(at + 2 * first + len(END))
        if ends:
            return min(ends)
    return None


def without_trailer(data: bytes) -> bytes:
    """Less what follows a JPEG of one scan, if that is worth a copy.

    Decoding starts with this too, so a client that sends only the result gets the same answer.
    """
    if len(data) < _SMALL_FILE or not data.startswith(START):
        return data
    channels = None
    for marker, after in _markers(data):
        if marker in _SEQUENTIAL:
            channels = data[after + 7 : after + 8]
        elif marker == _SCAN:
            one_scan = data[after + 2 : after + 3] == channels
            end = one_scan and only_scan_end(data, _past_segment(data, after))
            return data[:end] if end and len(data) - end > end // 16 else data
    return data


def _markers(data: bytes) -> Iterator[tuple[bytes, int]]:
    """Each with the place after it. What segments hold, such as a thumbnail, is passed over."""
    at = len(START)
    for _ in range(_MOST_MARKERS):
        if not (found := _MARKER.search(data, at)):
            return
        yield found[0], found.end()
        at = found.end() if found[0] in (START, END) else _past_segment(data, found.end())


def _past_segment(data: bytes, after_marker: int) -> int:
    return after_marker + int.from_bytes(data[after_marker : after_marker + 2])
