"""Serves asyncio callers: threads preprocess and step, and the event loop only hears of the outputs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor

from mmproc.cores import available_cores
from mmproc.generation.backend import PreparedRequest
from mmproc.generation.dispatch import Dispatcher, Outbox
from mmproc.generation.events import Event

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
