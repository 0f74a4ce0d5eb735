"""What the server holds: an LRU in memory, in front of an optional one on disk."""

from __future__ import annotations

import threading

from mmproc.cache.protocol import MAX_FRAME_BYTES
from mmproc.cache.server.disk import DiskTier, Entry
from mmproc.lru import ENTRY_OVERHEAD, Lru

_TAG_BYTES = 64  # what CURVE may add to a frame


class Store:
    """Writes go to both tiers. A read from disk brings the entry back into memory.

    Callers hold `lock`. The disk tier lets go of it while it moves a large entry.
    """

    def __init__(self, max_bytes: int, disk: DiskTier | None = None) -> None:
        self._memory = Lru[str, Entry](max_bytes)
        self._disk = disk
        self.lock = disk.lock if disk else threading.Lock()
        self._counts = dict.fromkeys(["hits", "misses", "puts", "declined"], 0)
        self._disk_hits = 0
        largest = max(max_bytes - ENTRY_OVERHEAD, disk.max_item_bytes if disk else 0)
        self.max_item_bytes = min(largest, MAX_FRAME_BYTES - _TAG_BYTES)

    def touch(self, key: str) -> int:
        """Mark the entry as just used in both tiers. Returns about its size, or 0, without reading it."""
        on_disk = self._disk.touch(key) if self._disk else 0
        entry = self._memory.get(key)
        return len(entry.data) if entry else on_disk

    def get(self, key: str) -> Entry | None:
        entry = self._memory.get(key)
        if entry is None and self._disk:
            entry = self._disk.get(key)
            if entry is not None:
                self._disk_hits += 1
                self._remember(key, entry)
        self._counts["hits" if entry else "misses"] += 1
        return entry

    def put(self, key: str, entry: Entry | None) -> None:
        """Replace the key's entry. None stands for one that the client found too large to send."""
        if entry is None or len(entry.data) > self.max_item_bytes:
            self._counts["declined"] += 1
            self.discard(key)
            return
        self._counts["puts"] += 1
        self._remember(key, entry)
        if self._disk:
            self._disk.put(key, entry)

    def discard(self, key: str) -> None:
        self._memory.discard(key)
        if self._disk:
            self._disk.discard(key)

    def clear(self) -> None:
        self._memory.clear()
        if self._disk:
            self._disk.clear()

    def stats(self) -> dict[str, int]:
        stats = _usage(self._memory) | self._counts
        if disk := self._disk:
            counts = {"hits": self._disk_hits, "corrupt": disk.corrupt, "write_errors": disk.write_errors}
            stats |= {f"disk_{name}": value for name, value in (_usage(disk.files) | counts).items()}
        return stats

    def _remember(self, key: str, entry: Entry) -> None:
        self._memory.put(key, entry, len(entry.data) + ENTRY_OVERHEAD)


def _usage(tier: Lru[str, Entry] | Lru[str, int]) -> dict[str, int]:
    return {
        "entries": len(tier),
        "bytes": tier.bytes,
        "max_bytes": tier.max_bytes,
        "evictions": tier.evictions,
    }
