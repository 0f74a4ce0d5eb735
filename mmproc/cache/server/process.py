"""The cache server's process. One thread answers, and hands only large disk transfers to others."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import resource
import signal
import socket as sockets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import zmq

from mmproc.cache.endpoint import Endpoint, make_folders
from mmproc.cache.protocol import LARGE_BYTES, new_socket
from mmproc.cache.server.disk import open_disk
from mmproc.cache.server.handler import Handler, Message, Tiers
from mmproc.errors import CacheError

_DISK_THREADS = 16
_M_MMAP_THRESHOLD = -3


def serve(
    endpoint: Endpoint, max_bytes: int, folder: Path | None, max_disk_bytes: int, on_ready: Callable[[], None]
) -> None:
    """Answer requests until SIGTERM, SIGINT or SIGHUP."""
    _tune_process()
    with _stop_signals() as stop, _listening(endpoint) as socket:
        disk = open_disk(folder, max_disk_bytes) if folder else None
        on_ready()
        _answer_until(stop, socket, Tiers(max_bytes, disk), _DISK_THREADS if disk else 0)
        if disk:
            disk.close()  # before the socket goes, which is the sign for a successor to start


def _answer_until(stop: int, socket: zmq.Socket[bytes], store: Tiers, threads: int) -> None:
    woken, waker = sockets.socketpair()
    running: set[Future[Message]] = set()

    def take_request() -> None:
        handler = Handler(store, socket.recv_multipart(copy=False))
        if handler.get_bytes > LARGE_BYTES:
            socket.send_multipart(handler.notice())
        if handler.get_bytes + handler.put_bytes > LARGE_BYTES and len(running) < threads:
            future = pool.submit(handler.answer)
            running.add(future)
            future.add_done_callback(lambda _: waker.send(b"."))
        else:
            socket.send_multipart(handler.answer(), copy=False)

    def send_finished() -> None:
        woken.recv(threads)
        for future in [future for future in running if future.done()]:
            running.remove(future)
            socket.send_multipart(future.result(), copy=False)

    poller = zmq.Poller()
    for source in (socket, stop, woken.fileno()):
        poller.register(source, zmq.POLLIN)
    with woken, waker, ThreadPoolExecutor(max(threads, 1)) as pool:
        while stop not in (ready := dict(poller.poll())):
            if woken.fileno() in ready:
                send_finished()
            if socket in ready:
                take_request()


def _tune_process() -> None:
    with suppress(AttributeError):
        # Give each large entry a mapping of its own, which eviction returns to the system. Left to itself
        # glibc raises this threshold, and then keeps freed entries in a fragmented heap.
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


@contextmanager
def _listening(endpoint: Endpoint) -> Iterator[zmq.Socket[bytes]]:
    """A ROUTER socket bound to `endpoint`, which if it has keys admits only the clients that hold one."""
    with ExitStack() as stack:
        context = stack.enter_context(zmq.Context())
        socket = stack.enter_context(new_socket(context, zmq.ROUTER, endpoint.address))
        socket.rcvhwm = 2  # a sender that does not wait for replies queues in its own memory
        if endpoint.keys:
            from mmproc.cache.curve import guarded  # brings asyncio with it

            stack.enter_context(guarded(socket, endpoint.keys))
        try:
            if endpoint.path:
                stack.enter_context(_bound_to_file(socket, endpoint.path))
            else:
                socket.bind(endpoint.address)
        except (OSError, zmq.ZMQError) as error:
            reason = os.strerror(error.errno) if error.errno else error
            raise CacheError(f"cannot listen on {endpoint.address}: {reason}") from None
        yield socket


@contextmanager
def _bound_to_file(socket: zmq.Socket[bytes], path: Path) -> Iterator[None]:
    make_folders(path.parent)
    with _folder_locked(path.parent):
        _refuse_if_taken(path)  # ZeroMQ's bind removes whatever is there
        umask = os.umask(0o177)
        try:
            socket.bind(f"ipc://{path}")
        finally:
            os.umask(umask)
        ours = path.stat()
    try:
        yield
    finally:
        with suppress(OSError):
            if os.path.samestat(ours, path.stat()):
                path.unlink()


@contextmanager
def _folder_locked(folder: Path) -> Iterator[None]:
    """Keep two servers that start together from both finding the path free."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        for _ in range(50):  # not for ever: anyone can lock a shared folder, and some cannot be locked
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)


def _refuse_if_taken(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_socket():
        raise CacheError(f"{path} exists and is not a socket")
    with sockets.socket(sockets.AF_UNIX) as probe:
        probe.setblocking(False)
        code = probe.connect_ex(str(path))
    if code in (0, errno.EAGAIN):  # the second: frozen, with a full backlog
        raise CacheError(f"a server is already running on ipc://{path}")
    if code not in (errno.ECONNREFUSED, errno.ENOENT):
        raise OSError(code, os.strerror(code))
