"""Feeds the dispatcher from threads that preprocess while the model runs, for `generate` and `astream`."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from mmproc.cores import available_cores
from mmproc.errors import MMProcError
from mmproc.generation.backend import PreparedRequest
from mmproc.generation.dispatch import Dispatcher, Outbox, uninterrupted
from mmproc.generation.events import Event
from mmproc.protocols.results import GenerationResult

_MAX_THREADS = 8
_AHEAD_PER_THREAD = 8  # bounds the pixels that wait in memory
_WAIT_SECONDS = 0.1  # short, since Ctrl-C is held back during a wait


def answer_all(
    dispatcher: Dispatcher, prepare: Callable[[int], PreparedRequest], count: int
) -> list[GenerationResult]:
    """The result for each index below `count`. Threads call `prepare` with the index."""
    lookahead = _Lookahead(dispatcher, prepare, count)
    try:
        while len(lookahead.results) < count:
            with uninterrupted():  # an interrupt inside a thread pool can leave one of its locks held
                lookahead.advance()
    finally:
        with uninterrupted():
            lookahead.close()
    return [lookahead.results[index] for index in range(count)]


class _Lookahead:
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


_LEAST_THREADS = 8  # a download may hold one for a minute


class Streamer:
    """Its threads start with the first request. Any number of event loops may share it."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._preparers = ThreadPoolExecutor(max(_LEAST_THREADS, available_cores()), "mmproc-prepare")
        self._stepper = ThreadPoolExecutor(1, "mmproc-step")

    async def events(self, prepare: Callable[[], PreparedRequest]) -> AsyncGenerator[Event]:
        """The events of the request that `prepare` builds, and then its result."""
        self._dispatcher.require_open()
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        request = await loop.run_in_executor(self._preparers, prepare)
        request.wants_events = True

        def notify() -> None:
            try:
                loop.call_soon_threadsafe(arrived.set)
            except RuntimeError:  # the loop was closed under the stream
                self._dispatcher.drop(outbox)

        outbox = Outbox(notify)
        try:
            self._dispatcher.add(request, outbox)
            self._stepper.submit(self._dispatcher.step_for_listeners)
            while True:
                await arrived.wait()
                arrived.clear()
                for output in self._dispatcher.take(outbox):
                    for event in output.events:
                        yield event
                    if output.result and output.result.error:
                        raise output.result.error
                    if output.result:
                        yield output.result
                        return
        finally:
            self._dispatcher.drop(outbox)

    def close(self) -> None:
        """Let the threads end. The dispatcher is closed already, so they have nothing left to do."""
        self._preparers.shutdown(wait=False)
        self._stepper.shutdown(wait=False)
