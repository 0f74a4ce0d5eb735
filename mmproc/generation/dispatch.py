"""Lets many callers share one back end: whoever steps it delivers each output to its request's owner."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mmproc.errors import GenerationError, RequestError
from mmproc.generation.backend import Backend, PreparedRequest
from mmproc.generation.events import StepOutput
from mmproc.generation.failures import as_mmproc_error, failed_output
from mmproc.generation.interrupts import uninterrupted

T = TypeVar("T")

_CLOSED = "the engine is closed"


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
    was_added: bool = False
    latest: StepOutput | None = None


class Dispatcher:
    """Gives threads turns at the back end, and keeps each output in an outbox until its owner takes it.

    Adding and aborting do not wait for a turn. They change `_wanted`, and the back end is brought into line
    with it at once if it is free, or else when the turn that is going on ends.

    Ctrl-C is held back during a turn, but another signal's handler, such as a timeout's, may raise anywhere.
    So every lock is taken by a `with` statement, which cannot be left holding it.
    """

    def __init__(self, backend: Backend[Any]) -> None:
        self._backend = backend
        self._closed = False
        self._wanted: dict[Hashable, _Entry] = {}  # the requests whose owners wait for a result
        self._changed: deque[_Entry] = deque()  # those that have entered or left `_wanted`
        self._running: dict[Hashable, _Entry] = {}  # those that the back end has; it changes only in a turn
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
        """Take all from the outbox. If it is empty, run a step first."""

        def step_if_empty() -> None:
            if not outbox.outputs:
                self._step()

        self._in_turn(step_if_empty)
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
                self._in_turn(self._step)
            except Exception as error:
                self._fail([entry for entry in self._entries() if entry.outbox.notify], error)

    def clear_caches(self) -> None:
        def clear() -> None:
            self.require_open()
            self._backend.clear_caches()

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

    def _step(self) -> None:
        if not self._running:
            return
        for output in self._backend.step():
            if entry := self._running.get(output.request_id):
                self._deliver(entry, output)
                if output.result:
                    del self._running[output.request_id]

    def _deliver(self, entry: _Entry, output: StepOutput) -> None:
        with self._entries_lock:
            if not self._is_wanted(entry):
                return
            if output is not entry.latest:  # a back end gives it again after an interrupt
                entry.latest = output
                entry.outbox.outputs.append(output)
            if output.result:
                self._withdraw(entry)
        if entry.outbox.notify:
            entry.outbox.notify()

    def _fail(self, entries: list[_Entry], error: Exception) -> None:
        for entry in entries:
            self._deliver(entry, failed_output(entry.request.id, as_mmproc_error(error)))

    def _in_turn(self, work: Callable[[], T]) -> T:
        """Call `work` with the back end to itself."""
        with uninterrupted():
            with self._next_in_line, self._turn_lock:
                pass  # whoever had the turn must now queue behind this thread
            with self._turn_lock:
                self._apply_changes()
                result = work()
            self._apply_changes_if_free()
        return result

    def _apply_changes_if_free(self) -> None:
        while self._changed and not self._turn_lock.locked():
            with self._turn_lock:
                self._apply_changes()

    def _apply_changes(self) -> None:
        """A change stays in the queue until it is made, so that one which was cut short is made again."""
        while self._changed:
            entry = self._changed[0]
            if not self._is_wanted(entry):
                self._stop(entry)
            elif not entry.was_added:
                self._stop(entry)  # in case an earlier try was cut short
                self._running[entry.request.id] = entry
                self._backend.add(entry.request)
                entry.was_added = True
            self._changed.popleft()

    def _stop(self, entry: _Entry) -> None:
        if self._running.get(entry.request.id) is entry:
            self._backend.abort(entry.request)
            del self._running[entry.request.id]
