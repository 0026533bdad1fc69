"""A cache of features, of bounded size."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


def own(tensor: Tensor) -> Tensor:
    """A row of a batch would keep the whole batch alive, and the cache would miscount."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def bytes_in(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class Cache(Generic[T]):
    """Drops what was used longest ago. Safe across threads."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # in the unit of the entries' sizes
        self.hits = self.misses = self.size = 0
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._entries:
                self.misses += 1
                return None
            self.hits += 1
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: T, size: int) -> bool:
        """Whether it is there now."""
        with self._lock:
            if size <= self.capacity and key not in self._entries:
                self._entries[key] = (value, size)
                self.size += size
            while self.size > self.capacity:
                self.size -= self._entries.popitem(last=False)[1][1]
            return key in self._entries
