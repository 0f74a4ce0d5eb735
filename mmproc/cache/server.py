"""The cache server. One thread answers one request at a time, while ZeroMQ's own moves the bytes."""

from __future__ import annotations

import ctypes
import resource
import signal
import socket as sockets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import zmq
from msgspec import DecodeError, msgpack

from mmproc.cache.disk import Entry, open_disk
from mmproc.cache.endpoint import Endpoint
from mmproc.cache.listener import listening
from mmproc.cache.protocol import (
    BATCH_BYTES,
    BATCH_KEYS,
    MAX_HEADER_BYTES,
    VERSION,
    Header,
    Reply,
    Request,
    batch_length,
    check_frames,
)
from mmproc.cache.store import Store

_NOTICE_BYTES = BATCH_BYTES // 2
_SMALL_FRAME_BYTES = 8192  # ZeroMQ packs these into shared buffers, which one kept frame would hold whole
_M_MMAP_THRESHOLD = -3


def serve(
    endpoint: Endpoint, max_bytes: int, folder: Path | None, max_disk_bytes: int, on_ready: Callable[[], None]
) -> None:
    """Answer requests until SIGTERM, SIGINT or SIGHUP."""
    _tune_process()
    with _stop_signals() as stop, listening(endpoint) as socket:
        disk = open_disk(folder, max_disk_bytes) if folder else None
        store = Store(max_bytes, disk)
        poller = zmq.Poller()
        poller.register(socket, zmq.POLLIN)
        poller.register(stop, zmq.POLLIN)
        on_ready()
        while stop not in dict(poller.poll()):
            _answer(socket, store)
        if disk:
            disk.close()  # before the socket goes, which is the sign for a successor to start


def _tune_process() -> None:
    with suppress(AttributeError):
        # Give each large entry a mapping of its own, which eviction returns to the system. Left to itself
        # glibc raises this threshold, and its heap fragments to well past the bound.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 * 2**10)
    with suppress(ValueError, OSError):  # each thread of each client may hold a connection
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextmanager
def _stop_signals() -> Iterator[int]:
    """A descriptor that turns readable at a signal to stop, so that no request is left half done."""
    reader, writer = sockets.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            numbers.append(signal.SIGHUP)
        for number in numbers:
            signal.signal(number, lambda *_: None)
        try:
            yield reader.fileno()
        finally:
            signal.set_wakeup_fd(-1)


def _answer(socket: zmq.Socket[bytes], store: Store) -> None:
    message = socket.recv_multipart(copy=False)
    split = 2 if len(message) > 2 and not len(message[1]) else 1  # a REQ socket adds an empty frame
    envelope, (header, *frames) = message[:split], message[split:]
    request_id = 0

    def reply(*data: Any, **fields: Any) -> None:
        head = msgpack.encode(Reply(VERSION, request_id, max_item_bytes=store.max_item_bytes, **fields))
        socket.send_multipart([*envelope, head, *data], copy=False)

    try:
        if len(header) > MAX_HEADER_BYTES:
            raise ValueError(f"the header is too large: {len(header)} bytes, limit is {MAX_HEADER_BYTES}")
        opening = msgpack.decode(header.buffer, type=Header)
        request_id = opening.id
        if opening.version != VERSION:
            raise ValueError(f"the server speaks protocol version {VERSION}, not {opening.version}")
        request = msgpack.decode(header.buffer, type=Request)
        _check(request, frames, max(store.max_item_bytes, BATCH_BYTES))
    except (ValueError, DecodeError, RecursionError) as error:
        reply(error=f"bad request: {error}"[:300])
    else:
        _perform(request, frames, store, reply)


def _check(request: Request, frames: list[zmq.Frame], max_bytes: int) -> None:
    if (size := sum(map(len, frames))) > max_bytes:
        raise ValueError(f"the message is too large: {size} bytes, limit is {max_bytes}")
    if len(request.keys) > BATCH_KEYS:
        raise ValueError(f"too many keys: got {len(request.keys)}, limit is {BATCH_KEYS}")
    if len(request.shapes) != (len(request.keys) if request.op == "put" else 0):
        raise ValueError("a put has one shape for each key, and other requests have none")
    check_frames(request.shapes, frames)


def _perform(request: Request, frames: list[zmq.Frame], store: Store, reply: Callable[..., None]) -> None:
    for key in request.forget:
        store.discard(key)
    match request.op:
        case "get":
            sizes = [store.touch(key) for key in request.keys]
            count = batch_length(sizes)
            if (size := sum(sizes[:count])) > _NOTICE_BYTES:
                reply(pending_bytes=size)  # so that a long transfer is not taken for a frozen server
            entries = [store.get(key) for key in request.keys[:count]]
            reply(*(e.data for e in entries if e), shapes=[e.shape if e else None for e in entries])
        case "put":
            data = (frame.bytes if len(frame) <= _SMALL_FRAME_BYTES else frame for frame in frames)
            for key, shape in zip(request.keys, request.shapes, strict=True):
                store.put(key, None if shape is None else Entry(shape, next(data)))
            reply()
        case "stats":
            reply(stats=store.stats())
        case "clear":
            store.clear()
            reply()
        case "ping":
            reply()
