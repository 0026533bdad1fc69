"""One call's deadline, and the pauses between its tries."""

import random
import time
from itertools import count, islice

from sam3_triton.errors import InvalidInput, ServerUnavailable


class RegionLost(ServerUnavailable):
    """The server is there, but has restarted since it was shown the image's shared memory."""


class Attempts:
    def __init__(self, timeout: float, retries: int | None) -> None:
        """With None for `retries`, it tries until the deadline."""
        if not timeout > 0:
            raise InvalidInput(f"timeout is {timeout!r}; it must be more than 0 seconds")
        self._deadline = time.monotonic() + min(timeout, 1e6)  # gRPC overflows on infinity
        self._has_lost_region = False
        longest = 5.0 if retries is not None else 1.0
        self._pauses = (
            min(0.25 * 2 ** min(n, 8), longest)
            for n in islice(count(), retries and max(retries, 0))
        )

    @property
    def time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 1e-3)

    def pause_after(self, error: ServerUnavailable) -> float:
        """Seconds to wait before the next try. Raises `error` if there is to be none."""
        if isinstance(error, RegionLost) and not self._has_lost_region:
            self._has_lost_region = True
            return 0.0
        pause = next(self._pauses, float("inf")) * random.uniform(0.75, 1.25)
        if pause >= self.time_left:
            raise error
        return pause
