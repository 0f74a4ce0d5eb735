"""What the server holds, and how it checks one request and carries it out."""

from __future__ import annotations

import threading
from typing import Any

import zmq
from msgspec import DecodeError, msgpack

from mmproc.cache.protocol import (
    BATCH_BYTES,
    BATCH_KEYS,
    MAX_FRAME_BYTES,
    MAX_HEADER_BYTES,
    VERSION,
    Header,
    Reply,
    Request,
    batch_length,
    check_frames,
)
from mmproc.cache.server.disk import DiskTier, Entry
from mmproc.lru import ENTRY_OVERHEAD, Lru

Message = list[Any]

_TAG_BYTES = 64  # what CURVE may add to a frame
_SMALL_FRAME_BYTES = 8192  # ZeroMQ packs these into shared buffers, which one kept frame would hold whole


class Handler:
    """One request. `get_bytes` and `put_bytes` say how much it will move, before `answer` does it."""

    def __init__(self, store: Tiers, message: list[zmq.Frame]) -> None:
        self._store = store
        self._envelope, header, self._frames = _split_message(message)
        self._id = 0
        self.get_bytes = 0
        self.put_bytes = 0
        self._request: Request | None = None
        self._error = ""
        try:
            self._request = self._parse(header)
        except (ValueError, DecodeError, RecursionError) as error:
            self._error = f"bad request: {error}"[:300]
        else:
            self._admit(self._request)

    def _admit(self, request: Request) -> None:
        """Drop what the client says to forget, and cut a get down to the keys that one reply can hold."""
        self.put_bytes = sum(map(len, self._frames))
        with self._store.lock:
            for key in request.forget:
                self._store.discard(key)
            if request.op == "get":
                sizes = [self._store.touch(key) for key in request.keys]
                count = batch_length(sizes)
                request.keys = request.keys[:count]
                self.get_bytes = sum(sizes[:count])

    def notice(self) -> Message:
        """Tells the client that a large reply is coming, so that it does not take the server for frozen."""
        return self._reply(pending_bytes=self.get_bytes)

    def answer(self) -> Message:
        """Carry out the request, on any thread, and return the reply."""
        request, store = self._request, self._store
        if request is None:
            return self._reply(error=self._error)
        with store.lock:
            match request.op:
                case "get":
                    entries = [store.get(key) for key in request.keys]
                    shapes = [entry.shape if entry else None for entry in entries]
                    return self._reply(*(entry.data for entry in entries if entry), shapes=shapes)
                case "put":
                    data = (each.bytes if len(each) <= _SMALL_FRAME_BYTES else each for each in self._frames)
                    for key, shape in zip(request.keys, request.shapes, strict=True):
                        store.put(key, None if shape is None else Entry(shape, next(data)))
                case "stats":
                    return self._reply(stats=store.stats())
                case "clear":
                    store.clear()
        return self._reply()

    def _parse(self, header: zmq.Frame) -> Request:
        if len(header) > MAX_HEADER_BYTES:
            raise ValueError(f"the header is too large: {len(header)} bytes, limit is {MAX_HEADER_BYTES}")
        opening = msgpack.decode(header.buffer, type=Header)
        self._id = opening.id
        if opening.version != VERSION:
            raise ValueError(f"the server speaks protocol version {VERSION}, not {opening.version}")
        request = msgpack.decode(header.buffer, type=Request)
        size, limit = sum(map(len, self._frames)), max(self._store.max_item_bytes, BATCH_BYTES)
        if size > limit:
            raise ValueError(f"the message is too large: {size} bytes, limit is {limit}")
        if len(request.keys) > BATCH_KEYS:
            raise ValueError(f"too many keys: got {len(request.keys)}, limit is {BATCH_KEYS}")
        if len(request.shapes) != (len(request.keys) if request.op == "put" else 0):
            raise ValueError("a put has one shape for each key, and other requests have none")
        check_frames(request.shapes, self._frames)
        return request

    def _reply(self, *data: object, **fields: Any) -> Message:
        reply = Reply(VERSION, self._id, max_item_bytes=self._store.max_item_bytes, **fields)
        return [*self._envelope, msgpack.encode(reply), *data]


def _split_message(message: list[zmq.Frame]) -> tuple[list[zmq.Frame], zmq.Frame, list[zmq.Frame]]:
    """The envelope that routes a reply, the header, and the frames of pixels."""
    has_delimiter = len(message) > 2 and len(message[1]) == 0  # a REQ socket adds an empty frame
    header_at = 2 if has_delimiter else 1
    return message[:header_at], message[header_at], message[header_at + 1 :]


class Tiers:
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
