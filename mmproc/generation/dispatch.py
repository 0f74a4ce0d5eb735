"""Lets many callers share one back end: whoever steps it delivers each output to its request's owner."""

from __future__ import annotations

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

from mmproc.errors import DeviceError, GenerationError, RequestError
from mmproc.generation.backend import ModelBackend, PreparedRequest, as_mmproc_error, failed_output
from mmproc.generation.events import StepOutput

_PATIENCE_SECONDS = 1.0


class _Hold:
    """Stands in for the SIGINT handler, and notes when a signal came that the real one has yet to see."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.since: float | None = None
        self.is_over = False  # it stays installed if another signal's exception cuts its removal short
        self._handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_over:
            self._handler(number, frame)
        elif self.since is None:
            self.since = time.monotonic()
        elif time.monotonic() - self.since > _PATIENCE_SECONDS:
            self.since = None
            self._handler(number, frame)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Run the block to its end, and only then the handler of a SIGINT that came meanwhile.

    Someone who has waited a second and presses Ctrl-C again gets through at once, in case the block hangs.
    """
    handler = signal.getsignal(signal.SIGINT)
    runs_handlers = threading.current_thread() is threading.main_thread()
    is_held = isinstance(handler, _Hold) and not handler.is_over
    if not runs_handlers or not callable(handler) or is_held:
        yield
        return

    hold = _Hold(handler)
    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        try:
            signal.signal(signal.SIGINT, handler)
        finally:
            hold.is_over = True
        if hold.since is not None:
            handler(signal.SIGINT, None)


T = TypeVar("T")

_CLOSED = "the engine is closed"
_INTERRUPTED = "the engine was interrupted in the middle of a step; send the request again"


@dataclass(eq=False)
class Outbox:
    """One caller's undelivered outputs. It also stands for the caller."""

    notify: Callable[[], object] | None = None
    """For a caller that does not step: called after each delivery, by the thread that made it."""
    outputs: list[StepOutput] = field(default_factory=list)


@dataclass(eq=False)
class _Entry:
    request: PreparedRequest
    outbox: Outbox


class Dispatcher:
    """Gives threads turns at the back end, and keeps each output in an outbox until its owner takes it.

    Adding and aborting do not wait for a turn. They change `_wanted`, and the back end is brought into line
    with it at once if it is free, or else when the turn that is going on ends.

    Ctrl-C is held back during a turn. A second one, or another signal's handler such as a timeout's, may
    still raise anywhere. The next turn then fails the requests in flight and resets the back end. For the
    same reason every lock is taken by a `with` statement, which cannot be left holding it.
    """

    def __init__(self, backend: ModelBackend[Any]) -> None:
        self._backend = backend
        self._closed = False
        self._wanted: dict[Hashable, _Entry] = {}  # the requests whose owners wait for a result
        self._changed: deque[_Entry] = deque()  # those that have entered or left `_wanted`
        self._running: dict[Hashable, _Entry] = {}  # those that the back end has; it changes only in a turn
        self._needs_reset = False  # set while the back end changes, so an exception leaves it set
        # Guards `_wanted` and the outboxes. The garbage collector can close a stream while it is held.
        self._entries_lock = threading.RLock()
        self._turn_lock = threading.Lock()
        self._next_in_line = threading.Lock()  # or a thread that steps in a loop would win every turn

    def require_open(self) -> None:
        if self._closed:
            raise GenerationError(_CLOSED)

    def wants_requests(self) -> bool:
        return self._in_turn(lambda: not self._closed and self._backend.wants_requests)

    def num_unfinished(self, outbox: Outbox) -> int:
        """How many results this caller has yet to be given."""
        with self._entries_lock:
            running = [entry for entry in self._entries() if entry.outbox is outbox]
            undelivered = [output for output in outbox.outputs if output.result]
            return len(running) + len(undelivered)

    def add(self, request: PreparedRequest, outbox: Outbox) -> None:
        with uninterrupted():
            with self._entries_lock:
                self.require_open()
                if request.id in self._wanted:
                    raise RequestError(f"request id {request.id!r} is in use")
                entry = _Entry(request, outbox)
                self._changed.append(entry)
                self._wanted[request.id] = entry
            self._apply_changes_if_free()

    def abort(self, request_id: Hashable, outbox: Outbox) -> None:
        """End a request, and discard its outputs that wait in this outbox."""
        with uninterrupted():
            with self._entries_lock:
                if request_id in self._wanted:
                    self._withdraw(self._wanted[request_id])
                outbox.outputs = [output for output in outbox.outputs if output.request_id != request_id]
            self._apply_changes_if_free()

    def drop(self, outbox: Outbox) -> None:
        """End all the requests of a caller that has gone."""
        with uninterrupted():
            for entry in self._entries():
                if entry.outbox is outbox:
                    self._withdraw(entry)
            self._apply_changes_if_free()

    def step(self, outbox: Outbox) -> list[StepOutput]:
        """Take all from the outbox. If it is empty, run a step first, and deliver every caller's outputs."""
        with uninterrupted():
            with self._next_turn():
                self._apply_changes()
                if self._running and not outbox.outputs:
                    self._needs_reset = True
                    try:
                        self._deliver_all(self._backend.step())
                    except DeviceError:  # the back end's books are in order
                        self._needs_reset = False
                        raise
                    self._needs_reset = False
            self._apply_changes_if_free()
        return self.take(outbox)  # after the turn, so that an interrupt which it held back loses nothing

    def take(self, outbox: Outbox) -> list[StepOutput]:
        """Take all from the outbox, without a step."""
        with self._entries_lock:
            outputs, outbox.outputs = outbox.outputs, []
        return outputs

    def step_for_listeners(self) -> None:
        """Step until the callers that are notified have their results. A step that raises fails them."""
        while any(entry.outbox.notify for entry in self._entries()):
            try:
                self.step(Outbox())
            except Exception as error:
                self._fail([entry for entry in self._entries() if entry.outbox.notify], error)

    def clear_caches(self) -> None:
        def clear() -> None:
            self.require_open()
            self._needs_reset = True
            self._backend.clear_caches()
            self._needs_reset = False

        self._in_turn(clear)

    def close(self) -> None:
        self._in_turn(self._close)

    def _close(self) -> None:
        if self._closed:
            return
        with self._entries_lock:
            self._closed = True
            self._fail(self._entries(), GenerationError(_CLOSED))
        self._apply_changes()
        self._backend.close()

    def _entries(self) -> list[_Entry]:
        with self._entries_lock:
            return list(self._wanted.values())

    def _is_wanted(self, entry: _Entry) -> bool:
        with self._entries_lock:
            return self._wanted.get(entry.request.id) is entry  # its id may have been used again

    def _withdraw(self, entry: _Entry) -> None:
        with self._entries_lock:
            if self._is_wanted(entry):
                self._changed.append(entry)
                self._wanted.pop(entry.request.id, None)

    def _deliver_all(self, outputs: Iterable[StepOutput]) -> None:
        for output in outputs:
            self._deliver(self._running[output.request_id], output)
            if output.result:
                del self._running[output.request_id]

    def _deliver(self, entry: _Entry, output: StepOutput) -> None:
        with self._entries_lock:
            if self._is_wanted(entry):
                if output.result:
                    self._changed.append(entry)
                    # Python runs a signal's handler only at a call or a loop, so none parts these two lines.
                    del self._wanted[output.request_id]
                entry.outbox.outputs.append(output)
        if entry.outbox.notify:
            entry.outbox.notify()

    def _fail(self, entries: list[_Entry], error: Exception) -> None:
        for entry in entries:
            self._deliver(entry, failed_output(entry.request.id, as_mmproc_error(error)))

    def _next_turn(self) -> threading.Lock:
        """Wait in line, and return the lock to hold for a turn."""
        with self._next_in_line, self._turn_lock:
            pass  # whoever had the turn must now queue behind this thread
        return self._turn_lock

    def _in_turn(self, work: Callable[[], T]) -> T:
        """Call `work` with the back end to itself."""
        with uninterrupted():
            with self._next_turn():
                self._apply_changes()
                result = work()
            self._apply_changes_if_free()
        return result

    def _apply_changes_if_free(self) -> None:
        while self._changed and not self._turn_lock.locked():
            with self._turn_lock:
                self._apply_changes()

    def _apply_changes(self) -> None:
        """Bring the back end into line with `_wanted`. Every turn starts here."""
        if self._needs_reset:
            self._fail(list(self._running.values()), GenerationError(_INTERRUPTED))
            self._backend.reset()
            self._running.clear()
        self._needs_reset = True
        while self._changed:
            entry = self._changed[0]  # it leaves the queue only once `_running` accounts for it
            is_wanted, is_running = self._is_wanted(entry), self._running.get(entry.request.id) is entry
            if is_wanted and not is_running:
                self._running[entry.request.id] = entry
                self._backend.add(entry.request)
            elif is_running and not is_wanted:
                self._backend.abort(entry.request)
                del self._running[entry.request.id]
            self._changed.popleft()
        self._needs_reset = False
