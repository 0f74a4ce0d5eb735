"""Answers a list of conversations, preprocessing the next ones while the model works on the first."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from mmproc.cores import available_cores
from mmproc.errors import MMProcError
from mmproc.generation.backend import PreparedRequest
from mmproc.generation.dispatch import Dispatcher, Outbox
from mmproc.generation.interrupts import uninterrupted
from mmproc.protocols.results import GenerationResult

_MAX_THREADS = 8
_AHEAD_PER_THREAD = 8  # bounds the pixels that wait in memory
_WAIT_SECONDS = 0.1  # short, since Ctrl-C is held back during a wait


def answer_all(
    dispatcher: Dispatcher, prepare: Callable[[int], PreparedRequest], count: int
) -> list[GenerationResult]:
    """The result for each index below `count`. Threads call `prepare` with the index."""
    run = _Run(dispatcher, prepare, count)
    try:
        while len(run.results) < count:
            with uninterrupted():  # an interrupt inside a thread pool can leave one of its locks held
                run.advance()
    finally:
        with uninterrupted():
            run.close()
    return [run.results[index] for index in range(count)]


class _Run:
    """Each conversation goes from `_ahead`, where a thread prepares it, to `_active`, and to `results`."""

    def __init__(self, dispatcher: Dispatcher, prepare: Callable[[int], PreparedRequest], count: int) -> None:
        threads = min(_MAX_THREADS, max(1, available_cores() // 2))
        self.results: dict[int, GenerationResult] = {}
        self._dispatcher = dispatcher
        self._prepare = prepare
        self._outbox = Outbox()
        self._pool = ThreadPoolExecutor(threads, "mmproc-prepare")
        self._most_ahead = _AHEAD_PER_THREAD * threads
        self._unsubmitted = deque(range(count))
        self._ahead: deque[tuple[int, Future[PreparedRequest]]] = deque()
        self._active: dict[Hashable, int] = {}

    def advance(self) -> None:
        """Add a request if one is ready and wanted, or else step. Wait for a thread only when idle."""
        while self._unsubmitted and len(self._ahead) < self._most_ahead:
            index = self._unsubmitted.popleft()
            self._ahead.append((index, self._pool.submit(self._prepare, index)))

        next_is_ready = bool(self._ahead) and self._ahead[0][1].done()
        if next_is_ready and (not self._active or self._dispatcher.wants_requests()):
            self._add(*self._ahead.popleft())
        elif self._active:
            for output in self._dispatcher.step(self._outbox):
                if output.result:
                    self.results[self._active.pop(output.request_id)] = output.result
        else:
            wait([self._ahead[0][1]], _WAIT_SECONDS)

    def close(self) -> None:
        self._dispatcher.drop(self._outbox)
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _add(self, index: int, future: Future[PreparedRequest]) -> None:
        try:
            request = future.result()
        except MMProcError as error:
            self.results[index] = GenerationResult.failure(None, error)
        else:
            self._active[request.id] = index
            self._dispatcher.add(request, self._outbox)
