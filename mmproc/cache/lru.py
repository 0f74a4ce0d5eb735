"""The eviction rule of every tier."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

V = TypeVar("V")

ENTRY_OVERHEAD = 512
"""Bytes of key and bookkeeping charged to an entry in memory, so that tiny entries are bounded too."""


class Lru(Generic[V]):
    """Values with a cost in bytes. The least recently used go first. Not thread-safe."""

    def __init__(self, max_bytes: int, max_items: int | None = None) -> None:
        self.max_bytes = max_bytes
        self.max_items = max_items
        self.bytes = 0
        self.evictions = 0
        self._entries: OrderedDict[str, tuple[V, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def get(self, key: str) -> V | None:
        """The key's value, which becomes the most recently used."""
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: str, value: V, cost: int) -> list[str]:
        """Replace the key's value, and return the keys that had to go.

        A value that could never fit evicts nothing else: the one key returned is its own.
        """
        self.discard(key)
        if cost > self.max_bytes:
            return [key]
        evicted = []
        while self.bytes + cost > self.max_bytes or len(self) == self.max_items:
            evicted.append(next(iter(self._entries)))
            self.discard(evicted[-1])
        self.evictions += len(evicted)
        self._entries[key] = (value, cost)
        self.bytes += cost
        return evicted

    def discard(self, key: str) -> None:
        if key in self._entries:
            self.bytes -= self._entries.pop(key)[1]

    def clear(self) -> None:
        self._entries.clear()
        self.bytes = 0
