"""The interface of a cache, and arrays that nobody can change."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmproc.errors import OptionError
from mmproc.kernel.layout import Pixels


class Cache(ABC):
    """A store of uint8 arrays that may forget any of them. It is safe across threads and after fork."""

    @abstractmethod
    def get(self, keys: Sequence[str]) -> list[Pixels | None]:
        """Each key's array, read-only, or None for a miss."""

    @abstractmethod
    def put(self, items: Mapping[str, Pixels]) -> None:
        """Store the arrays in place of any that the keys had. It has taken effect when it returns.

        A 1-D array is a record, whose key may be given another value later. The key of any other array
        is a digest of all that made it, so its value never changes.
        """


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
