"""The processes that read requests' media, lent to one request at a time from the event loop."""

from __future__ import annotations

import asyncio
import pickle
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from mmproc.errors import BatchError
from mmproc.protocols.openai.responses import Failure
from mmproc.server.errors import HttpError
from mmproc.worker import Worker

T = TypeVar("T")

_ABANDONED_SECONDS = 1  # about what a new process costs, so work whose client has left may go on that long
_STALLED_SECONDS = 30


class MediaWorkers(Generic[T]):
    """`count` workers for one task. They have started when this returns."""

    def __init__(self, task: Callable[[Any], T], count: int) -> None:
        self.count = count
        self._task = task
        self._threads = ThreadPoolExecutor(count, "mmproc-worker")
        self._idle = [Worker(task) for _ in range(count)]  # a stack: the last one used has the warmest cache
        self._busy_since: dict[Worker[T], float] = {}
        self._vacancies = asyncio.Semaphore(count)
        self._start_fault: str | None = None
        list(self._threads.map(Worker.start, self._idle))

    @property
    def fault(self) -> str | None:
        """Why no media can be read now, if that is so."""
        if not self._idle and time.monotonic() - max(self._busy_since.values()) > _STALLED_SECONDS:
            return f"every worker has been reading one request's media for over {_STALLED_SECONDS} s"
        return self._start_fault

    async def run(self, order: Callable[[], tuple[Any, float]], seconds: float) -> T | Failure:
        """Wait for a worker, and only then ask `order` for the task's argument and its bound on memory."""
        await self._vacancies.acquire()
        try:
            argument, max_bytes = order()
        except BaseException:
            self._vacancies.release()
            raise
        worker, loop = self._idle.pop(), asyncio.get_running_loop()
        self._busy_since[worker] = time.monotonic()
        running = loop.run_in_executor(
            self._threads, lambda: worker.run(pickle.dumps(argument, 5), seconds, max_bytes)
        )
        running.add_done_callback(lambda done: self._take_back(worker, done))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            loop.call_later(_ABANDONED_SECONDS, lambda: None if running.done() else worker.stop())
            raise
        except BatchError as error:
            raise HttpError(503, "unavailable", str(error)) from None

    def close(self) -> None:
        workers = [*self._idle, *self._busy_since]
        for worker in workers:
            worker.stop()
        self._threads.shutdown()
        for worker in workers:
            worker.close()

    def _take_back(self, worker: Worker[T], done: asyncio.Future[T | Failure]) -> None:
        del self._busy_since[worker]
        error = done.exception()
        if worker.is_stopped:
            worker.close()
            worker = Worker(self._task)
        else:
            self._start_fault = str(error) if isinstance(error, BatchError) else None
        self._idle.insert(len(self._idle) if worker.is_running else 0, worker)
        self._vacancies.release()
