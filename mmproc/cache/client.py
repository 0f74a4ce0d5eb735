"""The cache that a server holds, as its clients see it: their sockets, and their watch on a silent server."""

from __future__ import annotations

import itertools
import math
import os
import time
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import zmq
from msgspec import DecodeError, msgpack

from mmproc import checks
from mmproc.cache.base import Cache, Record, check_items, seal
from mmproc.cache.endpoint import Endpoint
from mmproc.cache.protocol import (
    BATCH_KEYS,
    MAX_KEY_BYTES,
    VERSION,
    Reply,
    Request,
    batch_length,
    check_frames,
    new_socket,
)
from mmproc.errors import CacheError, OptionError
from mmproc.forks import after_fork
from mmproc.kernel.layout import Pixels

_MAX_UNDELIVERED = 10_000
_CLEAR_SECONDS = 60  # it deletes every file of the disk tier
_SLOWEST_BYTES_PER_SECOND = 25e6
_PROBE_INTERVAL_SECONDS = 0.25
_PROBE_WAIT_SECONDS = 0.01

Socket = zmq.Socket[bytes]


class CacheClient(Cache):
    """A client of `mmproc cache serve`. It connects on first use, and pickles as its settings.

    `keys` is a folder of CURVE keys; for TCP it defaults to $MMPROC_CACHE_KEYS. A server that takes more than
    `timeout` seconds, plus the time to move the arrays, causes one warning. Then every `get` misses and every
    `put` is dropped, with no waiting, until the server answers again.
    """

    def __init__(
        self, endpoint: str | None = None, keys: str | os.PathLike[str] | None = None, timeout: float = 1.0
    ) -> None:
        timeout = checks.positive("timeout", timeout, most=3600)
        target = Endpoint.parse(endpoint, keys)
        options = {}
        if target.keys:
            from mmproc.cache.curve import client_options

            options = client_options(target.keys)
        self._settings = (target.address, target.keys, timeout)
        self._connection = Connection(target.address, options, timeout)
        self._down = False
        self._max_item_bytes: int | None = None
        # Records whose new value may not have arrived. The server must forget their old one, or a reused
        # uuid would return its earlier picture. A value only tells one failed put from the next.
        self._undelivered: dict[str, object] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._settings

    def __repr__(self) -> str:
        return f"CacheClient({self._settings[0]!r})"

    def get(self, keys: Sequence[str]) -> list[Pixels | None]:
        _check_keys(keys)
        answers: list[Pixels | None] = []
        try:
            while len(answers) < len(keys) and self._is_up():
                answers += self._get_batch(list(keys[len(answers) : len(answers) + BATCH_KEYS]))
        except CacheError as error:
            self._went_down(error)
        return answers + [None] * (len(keys) - len(answers))

    def put(self, items: Mapping[str, Pixels]) -> None:
        check_items(items)
        _check_keys(items)
        left = dict(items)
        try:
            while left and self._is_up():
                for key in self._put_batch(left):
                    del left[key]
        except CacheError as error:
            self._went_down(error)
        finally:
            for key, array in left.items():
                if isinstance(array, Record) and len(self._undelivered) < _MAX_UNDELIVERED:
                    self._undelivered[key] = object()

    def stats(self) -> dict[str, int]:
        """The server's sizes and counts. Raises CacheError if it does not answer."""
        return self._call("stats")[0].stats

    def clear(self) -> None:
        """Empty the server's memory and disk. Raises CacheError if it does not answer."""
        self._call("ping")
        self._call("clear", timeout=_CLEAR_SECONDS)

    def _get_batch(self, keys: list[str]) -> list[Pixels | None]:
        reply, frames = self._call("get", keys=keys)
        if not 0 < len(reply.shapes) <= len(keys):
            raise CacheError(f"the cache server gave {len(reply.shapes)} answers to {len(keys)} keys")
        arrays = (np.frombuffer(frame.buffer, np.uint8) for frame in frames)
        return [None if shape is None else seal(next(arrays).reshape(shape)) for shape in reply.shapes]

    def _put_batch(self, items: Mapping[str, Pixels]) -> list[str]:
        """Send the leading items, and return their keys."""
        limit = self._max_item_bytes or self._call("ping")[0].max_item_bytes
        arrays = [array if array.nbytes <= limit else None for array in islice(items.values(), BATCH_KEYS)]
        sizes = [0 if array is None else array.nbytes for array in arrays]
        arrays = arrays[: batch_length(sizes)]
        keys = list(islice(items, len(arrays)))
        data = [array.ravel().data for array in arrays if array is not None]
        self._call("put", data, keys=keys, shapes=[None if a is None else a.shape for a in arrays])
        return keys

    def _call(self, op: str, data: Sequence[memoryview] = (), **fields: Any) -> tuple[Reply, list[zmq.Frame]]:
        forget = self._undelivered.copy()
        reply, frames = self._connection.call(op, data, forget=tuple(forget), **fields)
        self._max_item_bytes = reply.max_item_bytes
        for key, failure in forget.items():
            if self._undelivered.get(key) is failure:  # not a later one, of another thread
                self._undelivered.pop(key, None)
        return reply, frames

    def _is_up(self) -> bool:
        if self._down and self._connection.probe():
            self._down = False
        return not self._down

    def _went_down(self, error: CacheError) -> None:
        was_down = self._down
        self._down = True
        self._max_item_bytes = None  # the next server may have another limit
        if not was_down:
            warnings.warn(
                f"{error}; going on without the cache until it is back", RuntimeWarning, stacklevel=3
            )


def _check_keys(keys: Iterable[str]) -> None:
    for key in keys:
        if not isinstance(key, str) or len(key.encode()) > MAX_KEY_BYTES:
            raise OptionError(f"a cache key is a string of at most {MAX_KEY_BYTES} bytes, got {key!r:.200}")


class Connection:
    """Keeps one DEALER socket for each request in flight, so threads never wait for each other."""

    def __init__(self, address: str, options: Mapping[int, bytes], timeout: float) -> None:
        self._address = address
        self._options = options
        self._timeout = timeout
        self._ids = itertools.count(1)
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        """Start with no sockets. Those of a parent process are left alone: they have no I/O thread here."""
        self._context: zmq.Context[Socket] = zmq.Context()
        self._open: set[Socket] = set()
        self._idle: list[Socket] = []
        self._probes: list[Socket] = []  # waiting for the answer to a ping
        self._probed_at = -math.inf
        weakref.finalize(self, _shut_down, self._context, self._open, self._idle, self._probes)

    def call(
        self, op: Any, data: Sequence[memoryview] = (), timeout: float | None = None, **fields: Any
    ) -> tuple[Reply, list[zmq.Frame]]:
        """Send one request and return its reply. Any fault of the server raises CacheError."""
        request = Request(VERSION, next(self._ids), op, **fields)
        seconds = (timeout or self._timeout) + sum(map(len, data)) / _SLOWEST_BYTES_PER_SECOND
        socket = None
        try:
            socket = _pop(self._idle) or self._connect()
            # Copied: a send can outlast its timeout, and pyzmq's zero-copy needs a thread that forks lose.
            socket.send_multipart([msgpack.encode(request), *data], zmq.DONTWAIT)
            answer = self._receive(socket, request.id, seconds)
        except BaseException as error:
            self._close(socket)  # which also drops what is still unsent
            if isinstance(error, zmq.ZMQError):
                raise CacheError(f"cannot reach the cache server at {self._address}: {error}") from None
            raise
        self._idle.append(socket)
        return answer

    def probe(self) -> bool:
        """Whether a server that had failed answers again. It never waits for more than a moment."""
        if (socket := _pop(self._probes)) is not None and self._answered(socket, 0):
            return True
        if time.monotonic() < self._probed_at + _PROBE_INTERVAL_SECONDS:
            return False
        self._probed_at = time.monotonic()
        # A new socket connects at once, and has no earlier ping that a dying server swallowed.
        self._close(_pop(self._probes))
        try:
            socket = self._connect()
        except zmq.ZMQError:
            return False
        with suppress(zmq.Again):
            socket.send(msgpack.encode(Request(VERSION, 0, "ping")), zmq.DONTWAIT)
        return self._answered(socket, _PROBE_WAIT_SECONDS)

    def _answered(self, probe: Socket, seconds: float) -> bool:
        try:
            self._receive(probe, 0, seconds)
        except CacheError:
            self._probes.append(probe)
            return False
        self._idle.append(probe)
        while (other := _pop(self._probes)) is not None:  # its answer would seem to end the next outage
            self._close(other)
        return True

    def _receive(self, socket: Socket, request_id: int, seconds: float) -> tuple[Reply, list[zmq.Frame]]:
        deadline = time.monotonic() + seconds
        while socket.poll(math.ceil(max(deadline - time.monotonic(), 0) * 1000)):
            header, *frames = socket.recv_multipart(copy=False)
            try:
                reply = msgpack.decode(header.buffer, type=Reply)
                if reply.id != request_id:
                    continue
                if reply.error:
                    raise ValueError(reply.error)
                if reply.version != VERSION:
                    raise ValueError(f"it speaks protocol version {reply.version}, not {VERSION}")
                check_frames(reply.shapes, frames)
            except (ValueError, DecodeError, RecursionError) as error:
                raise CacheError(f"cannot use the cache server at {self._address}: {error}") from None
            if not reply.pending_bytes:
                return reply, frames
            deadline = time.monotonic() + seconds + reply.pending_bytes / _SLOWEST_BYTES_PER_SECOND
        hint = " (or the CURVE keys do not match)" if self._address.startswith("tcp://") else ""
        raise CacheError(f"no cache server answered at {self._address} within {seconds:.1f} s{hint}")

    def _connect(self) -> Socket:
        socket = new_socket(self._context, zmq.DEALER, self._address)
        self._open.add(socket)
        try:
            for option, value in self._options.items():
                socket.set(option, value)
            socket.connect(self._address)
        except zmq.ZMQError:
            self._close(socket)
            raise
        return socket

    def _close(self, socket: Socket | None) -> None:
        if socket is not None:
            self._open.discard(socket)
            socket.close()


def _shut_down(context: zmq.Context[Socket], sockets: set[Socket], *parked: list[Socket]) -> None:
    """Close all that is not in use: at exit a daemon thread may be in the middle of a request.

    In a forked child pyzmq only marks the parent's sockets and context as closed.
    """
    for pool in parked:
        while (socket := _pop(pool)) is not None:
            sockets.discard(socket)
            socket.close()
    if not sockets:
        context.term()


def _pop(pool: list[Socket]) -> Socket | None:
    """Take a socket for this thread alone. `pop` is atomic, so there is no lock for a fork to catch held."""
    try:
        return pool.pop()
    except IndexError:
        return None
