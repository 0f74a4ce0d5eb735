"""The in-process cache."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmproc import checks
from mmproc.cache.base import Cache, Sealed, check_items, is_sealed
from mmproc.kernel.layout import Pixels
from mmproc.lru import ENTRY_OVERHEAD, Lru


class MemoryCache(Cache):
    """An LRU in this process, within `max_bytes` and any `max_items`. A pickled copy starts empty."""

    def __init__(self, max_bytes: int = 512 * 2**20, max_items: int | None = None) -> None:
        max_bytes = checks.count("max_bytes", max_bytes, most=math.inf)
        if max_items is not None:
            max_items = checks.count("max_items", max_items)
        self._entries = Lru[str, Sealed](max_bytes, max_items)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._entries.max_bytes, self._entries.max_items)

    def __repr__(self) -> str:
        return f"MemoryCache(max_bytes={self._entries.max_bytes}, max_items={self._entries.max_items})"

    def get(self, keys: Sequence[str]) -> list[Pixels | None]:
        entries = [self._entries.get(key) for key in keys]
        return [None if sealed is None else np.asarray(sealed) for sealed in entries]

    def put(self, items: Mapping[str, Pixels]) -> None:
        check_items(items)
        for key, array in items.items():
            cost = array.nbytes + ENTRY_OVERHEAD
            needs_copy = cost <= self._entries.max_bytes and not is_sealed(array)
            # Even a read-only array can be given another shape, so the entry has a view of its own.
            sealed = Sealed(array.copy() if needs_copy else array.view())
            self._entries.put(key, sealed, cost)
