"""Runs a task in a process of its own, so that a decoder that crashes or hangs costs one row or request.

The process is a fresh interpreter, not a fork or a `multiprocessing` child: it is safe beside CUDA and
threads, and does not run the caller's script again.
"""

from __future__ import annotations

import math
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from mmproc.errors import BatchError, format_warning
from mmproc.protocols.openai.responses import Failure

T = TypeVar("T")

_LAUNCH = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_START_SECONDS = 600
_WATCH_SECONDS = 0.05  # memory fills at about 1 GB a second, so it passes its bound by some 50 MB
_REPLY_BUFFER_BYTES = 2**18  # what a socket holds, so that one read takes all the replies that wait
_PEER_GONE = (EOFError, ConnectionError, pickle.UnpicklingError)


class Worker(Generic[T]):
    """A child process that calls `task(row)` for each pickled row, and is started again if it dies.

    One thread uses a worker, and any thread may `stop` it.
    """

    def __init__(self, task: Callable[[Any], T], timeout: float = math.inf) -> None:
        self._task = task
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._bytes_at_start = 0
        self.is_stopped = False

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def run(self, payload: bytes, timeout: float | None = None, max_bytes: float = math.inf) -> T | Failure:
        """The task's result or failure. Raises only if no process can be started.

        On Linux, the process is ended if this row adds over `max_bytes` to its resident memory.
        """
        (result,) = self._answers([payload], self._timeout if timeout is None else timeout, max_bytes)
        return result

    def run_each(self, payloads: Iterable[bytes]) -> Iterator[T | Failure]:
        """`run` for several rows, sent at once so that the process need not wait between them.

        Each is answered by itself, so a crash or a timeout still costs one row. Take all, or `close`.
        """
        return self._answers(payloads, self._timeout, math.inf)

    def _answers(self, payloads: Iterable[bytes], timeout: float, max_bytes: float) -> Iterator[T | Failure]:
        unanswered = deque(payloads)
        is_sent = has_crashed = False
        while unanswered:
            if self._process is None:
                self.start()
                is_sent = False
            to_send, is_sent = [] if is_sent else list(unanswered), True
            try:
                result: T | Failure = self._exchange(to_send, timeout, max_bytes)
                if max_bytes < math.inf and self._resident_bytes() > self._bytes_at_start + max_bytes:
                    self.close()  # what decoders leave behind must not add up
            except MemoryError:
                self.close()
                result = Failure("out_of_memory", f"not prepared within {max_bytes:,} bytes of memory")
            except TimeoutError:
                self.close()
                result = Failure("timeout", f"not prepared within {timeout:g} s (--row-timeout)")
            except _PEER_GONE:
                cause = self.close(wait_seconds=5)
                if not has_crashed:  # it may not be the row's doing: the system kills for want of memory
                    has_crashed = True
                    continue
                message = f"the process that prepared this row crashed twice ({cause})"
                result = Failure("worker_crashed", message)
            unanswered.popleft()
            has_crashed = False
            yield result

    def stop(self) -> None:
        """Make `run` raise promptly, now and from now on."""
        self.is_stopped = True
        if process := self._process:
            process.kill()

    def close(self, wait_seconds: float = 0) -> str:
        """End the process, and say how it ended. A later `run` starts another."""
        process, self._process = self._process, None
        if process is None:
            return "not running"
        with suppress(subprocess.TimeoutExpired):
            process.wait(wait_seconds)
        process.kill()
        with process, self._socket, self._replies:
            code = process.wait()
        if code >= 0:
            return f"exit status {code}"
        return signal.strsignal(-code) or f"signal {-code}"

    def start(self) -> None:
        """Start a process and send it the task. One that dies meanwhile gets two more tries."""
        for _ in range(3):
            self._launch()
            if self.is_stopped:
                raise BatchError("the job has stopped")
            try:
                failure = self._exchange([pickle.dumps(self._task)], _START_SECONDS)
            except (*_PEER_GONE, TimeoutError):
                cause = self.close(wait_seconds=5)
                continue
            if failure is None:
                self._bytes_at_start = self._resident_bytes()
                return
            cause = failure.message
            break
        self.close()
        raise BatchError(f"a worker process could not start: {cause}")

    def _launch(self) -> None:
        self._socket, childs_end = socket.socketpair()
        self._replies = self._socket.makefile("rb", _REPLY_BUFFER_BYTES)
        with childs_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _LAUNCH, str(childs_end.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                pass_fds=[childs_end.fileno()],
                process_group=0,  # Ctrl-C is for the job, which then ends its workers
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"},
            )

    def _exchange(self, messages: list[bytes], timeout: float, max_bytes: float = math.inf) -> Any:
        """Send the messages, if there are any, and return the next reply."""
        ceiling = self._resident_bytes() + max_bytes if max_bytes < math.inf else None
        if messages:
            self._socket.settimeout(min(timeout, 1e6))  # infinity is allowed, but not by sockets
            self._socket.sendall(pickle.dumps(messages, 5))
        if ceiling is not None:
            self._watch(time.monotonic() + timeout, ceiling)
        return pickle.load(self._replies)

    def _watch(self, deadline: float, ceiling: float) -> None:
        """Wait until the reply begins. A resource limit would count threads' stacks and mapped files too."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            while not selector.select(_WATCH_SECONDS):
                if self._resident_bytes() > ceiling:
                    raise MemoryError
                if time.monotonic() > deadline:
                    raise TimeoutError

    def _resident_bytes(self) -> int:
        """0 where the system does not say."""
        assert self._process is not None
        try:
            pages = Path(f"/proc/{self._process.pid}/statm").read_bytes().split()[1]
        except OSError:
            return 0
        return int(pages) * os.sysconf("SC_PAGE_SIZE")


def serve(descriptor: int) -> None:
    """The worker process: the first message is the task, and each later one a row."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it is a background process that may print a warning
    warnings.formatwarning = format_warning
    task = None
    with suppress(*_PEER_GONE), socket.socket(fileno=descriptor) as link, link.makefile("rwb") as stream:
        while True:
            for message in pickle.load(stream):
                try:
                    if task is None:
                        task = pickle.loads(message)
                        reply = None
                    else:
                        reply = task(pickle.loads(message))
                except Exception as error:
                    reply = Failure.of(error)
                pickle.dump(reply, stream, 5)
                stream.flush()
                del message, reply  # an idle worker holds no pixels


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end closes, even after kill -9
    os._exit(0)
