"""A number of bytes that requests share. It is used only on the event loop, so it needs no lock."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Share:
    """What one request holds of a budget."""

    nbytes: int = 0


class Budget:
    """Requests that wait for room get it in turn. One that needs more than all of it gets it when alone."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._waiting = deque[asyncio.Event]()

    @property
    def free(self) -> int:
        """What may be taken now, without passing a request that waits."""
        return 0 if self._waiting else max(0, self.capacity - self.used)

    @contextmanager
    def share(self) -> Iterator[Share]:
        """An empty share. Whatever it comes to hold is given back when the block ends."""
        share = Share()
        try:
            yield share
        finally:
            self.resize(share, 0)

    def fits(self, share: Share, nbytes: int) -> bool:
        others = self.used - share.nbytes
        return others == 0 or others + nbytes <= self.capacity

    def resize(self, share: Share, nbytes: int) -> None:
        """Set a share's size, whether or not it fits."""
        self.used += nbytes - share.nbytes
        share.nbytes = nbytes
        self._wake_first()

    async def wait_for(self, share: Share, nbytes: int) -> None:
        """Set a share's size once it fits. Meanwhile it holds nothing, so no two can wait for each other."""
        self.resize(share, 0)
        self._waiting.append(turn := asyncio.Event())
        try:
            while self._waiting[0] is not turn or not self.fits(share, nbytes):
                await turn.wait()
                turn.clear()
            self.resize(share, nbytes)
        finally:
            self._waiting.remove(turn)
            self._wake_first()

    def _wake_first(self) -> None:
        if self._waiting:
            self._waiting[0].set()
