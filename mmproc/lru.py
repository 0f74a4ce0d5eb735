"""The bounded map behind every cache in mmproc."""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeVar

from mmproc.forks import after_fork

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

ENTRY_OVERHEAD = 512
"""Bytes of key and bookkeeping charged to an entry in memory, so that tiny entries are bounded too."""


class Lru(Generic[K, V]):
    """Values within a cost in bytes, a count, or both. The least recently used go first.

    It is safe across threads and after a fork. A pickled copy starts empty.
    """

    def __init__(self, max_bytes: int = sys.maxsize, max_items: int | None = None) -> None:
        self.max_bytes = max_bytes
        self.max_items = max_items
        self.bytes = 0
        self.evictions = 0
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()
        after_fork(self._recover)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.max_bytes, self.max_items)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[K]:
        """The keys as they are now, the least recently used first."""
        with self._lock:
            return iter(list(self._entries))

    def get(self, key: K) -> V | None:
        """The key's value, which becomes the most recently used."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: K, value: V, cost: int = 0) -> dict[K, V]:
        """Replace the key's value, and return the entries that had to go.

        A value that could never fit evicts nothing else: the one entry returned is its own.
        """
        with self._lock:
            self._discard(key)
            if cost > self.max_bytes:
                return {key: value}
            evicted = {}
            while self.bytes + cost > self.max_bytes or len(self) == self.max_items:
                oldest, (old_value, freed) = self._entries.popitem(last=False)
                evicted[oldest] = old_value
                self.bytes -= freed
            self.evictions += len(evicted)
            self._entries[key] = (value, cost)
            self.bytes += cost
            return evicted

    def discard(self, key: K) -> None:
        with self._lock:
            self._discard(key)

    def clear(self) -> list[V]:
        """Empty it, and return the values that it held."""
        with self._lock:
            values = [value for value, _ in self._entries.values()]
            self._entries.clear()
            self.bytes = 0
            return values

    def _discard(self, key: K) -> None:
        if key in self._entries:
            self.bytes -= self._entries.pop(key)[1]

    def _recover(self) -> None:
        if self._lock.locked():  # by a thread that the fork left behind, maybe halfway through a change
            self._lock = threading.Lock()
            self.clear()
