"""The interface of a cache, the in-process one, and arrays that nobody can change."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmproc import checks
from mmproc.errors import OptionError
from mmproc.kernel.layout import Pixels
from mmproc.lru import ENTRY_OVERHEAD, Lru


class Cache(ABC):
    """A store of uint8 arrays that may forget any of them. It is safe across threads and after fork."""

    @abstractmethod
    def get(self, keys: Sequence[str]) -> list[Pixels | None]:
        """Each key's array, read-only, or None for a miss."""

    @abstractmethod
    def put(self, items: Mapping[str, Pixels]) -> None:
        """Store the arrays in place of any that the keys had. It has taken effect when it returns.

        The key of a `Record` may be given another value later. The key of any other array is a digest of
        all that made it, so its value never changes. An item of another type is stored as its bytes.
        """


class Record(np.ndarray[Any, np.dtype[np.uint8]]):
    """Marks an entry whose key may get another value, so that a lost `put` must not leave the old one."""

    @classmethod
    def of(cls, data: bytes) -> Record:
        return np.frombuffer(data, np.uint8).view(cls)


class Sealed:
    """Owns an array's memory and lends it read-only.

    NumPy lets anyone make a view writable again if its `.base` is writable, and this base is not.
    """

    __slots__ = ("__array", "nbytes")

    def __init__(self, array: Pixels) -> None:
        self.__array = array
        self.nbytes = array.nbytes

    @property
    def __array_interface__(self) -> dict[str, Any]:
        interface = self.__array.__array_interface__
        return {**interface, "data": (interface["data"][0], True)}


def seal(array: Pixels) -> Pixels:
    """Give up an array for a view of it that cannot be made writable, and that `put` need not copy.

    Nothing is copied, so the caller must be the array's only holder, and drop it.
    """
    return np.asarray(Sealed(array))


def is_sealed(array: Pixels) -> bool:
    """Whether `array` is the whole of a sealed one. A part would keep more memory alive than it counts."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, Sealed) and owner.nbytes == array.nbytes


def check_items(items: Mapping[str, Pixels]) -> None:
    for key, array in items.items():
        if not isinstance(array, np.ndarray) or array.dtype != np.uint8:
            found = getattr(array, "dtype", type(array).__name__)
            raise OptionError(f"a cache holds uint8 arrays, got {found} for key {key!r}")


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
