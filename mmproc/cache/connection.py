"""A client's sockets, and its watch on a server that has stopped answering."""

from __future__ import annotations

import itertools
import math
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import zmq
from msgspec import DecodeError, msgpack

from mmproc.cache.protocol import VERSION, Reply, Request, check_frames, new_socket
from mmproc.errors import CacheError
from mmproc.forks import after_fork

_SLOWEST_BYTES_PER_SECOND = 25e6
_PROBE_INTERVAL_SECONDS = 0.25
_PROBE_WAIT_SECONDS = 0.01

Socket = zmq.Socket[bytes]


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
