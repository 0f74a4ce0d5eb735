"""Workers that prepare rows ahead of their consumer, through a queue bounded in bytes."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Self

from mmproc.batch.prepare.fetching import FetchQueue, SharedDocument, fetch, is_worth_fetching
from mmproc.batch.prepare.preparing import Prepared, Preparer
from mmproc.batch.rows.row import Row
from mmproc.protocols.openai.responses import Failure
from mmproc.worker import Worker

_MOST_ROWS_AHEAD = 256
_MOST_DOCUMENTS_AHEAD = 64  # each is an open file


class _Work(NamedTuple):
    row: Row
    payload: bytes
    nbytes: int
    """What it adds to the queue. A shared document counts with its first page."""
    document: SharedDocument | None = None
    """Held here so that it lasts until the row is prepared."""


class WorkerPool:
    """Prepares rows in worker processes, and gives each with its result in the order they are ready.

    A worker starts on a row only while less than `queue_bytes` is waiting, so the queue exceeds that by at
    most a row a worker. Rows with URLs are first downloaded on threads, many at once, within the same bound.
    `rows` is read only on the consumer's thread, since many iterators need that.
    """

    def __init__(self, preparer: Preparer, rows: Iterator[Row]) -> None:
        options = preparer.options
        self._rows = rows
        self._queue_bytes = options.queue_bytes
        self._changed = threading.Condition()
        self._fetch = partial(fetch, policy=preparer.media_policy, limits=options.limits)
        self._to_fetch = FetchQueue(options.downloads_per_host)
        self._to_fetch_bytes = 0
        self._todo = deque[_Work]()
        self._document: tuple[bytes, SharedDocument] | None = None  # the one whose pages are being read
        self._todo_bytes = 0
        self._ready = deque[tuple[Row, Prepared | Failure]]()
        self._ready_bytes = 0
        self._rows_ahead = 0  # read from the input, and not yet taken
        self._fault: Exception | None = None  # what stopped a worker's thread, for the consumer to raise
        self._closed = False
        self._workers = [Worker(preparer, options.row_timeout) for _ in range(options.workers)]
        self._threads = [
            threading.Thread(target=self._work, args=[worker], daemon=True) for worker in self._workers
        ]

    def __enter__(self) -> Self:
        self._feed()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.stop()
        for thread in self._threads:
            thread.join()
        self._todo.clear()
        self._document = None

    def __iter__(self) -> Iterator[tuple[Row, Prepared | Failure]]:
        while ready := self.take():
            yield ready

    @property
    def exhausted(self) -> bool:
        """After a `take` that gave None: whether that is because every row has been taken."""
        return not self._rows_ahead

    def take(self, timeout: float | None = None) -> tuple[Row, Prepared | Failure] | None:
        """The next outcome. None if there are no more, or if none was ready in time."""
        self._feed()
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._fault or self.exhausted, timeout)
            if self._fault:
                raise self._fault
            if not self._ready:
                return None
            row, outcome = self._ready.popleft()
            self._ready_bytes -= _size(outcome)
            self._rows_ahead -= 1
            self._start_downloads()
            self._changed.notify_all()
        return row, outcome

    def _feed(self) -> None:
        """Read rows from the input until enough are ahead."""
        while (
            self._rows_ahead < _MOST_ROWS_AHEAD
            and self._to_fetch_bytes + self._todo_bytes < self._queue_bytes
        ):
            row = next(self._rows, None)
            page = self._share_document(row)
            if row is None:
                return
            with self._changed:
                self._rows_ahead += 1
                if isinstance(row.payload, Failure):
                    self._ready.append((row.without_payload(), row.payload))
                elif page:
                    self._add_work(page)
                elif is_worth_fetching(row.urls):
                    self._to_fetch.add(row)
                    self._to_fetch_bytes += len(row.payload)
                    self._start_downloads()
                else:
                    self._add_work(_Work(row.without_payload(), row.payload, len(row.payload)))
                self._changed.notify_all()

    def _share_document(self, row: Row | None) -> _Work | None:
        """The work for a row, if it is a page of a long file in memory."""
        if row is None or row.document is None or isinstance(row.payload, Failure):
            self._document = None
            return None
        nbytes = 0
        if self._document is None or self._document[0] is not row.document:
            self._document = row.document, SharedDocument(row.document)
            nbytes = max(len(row.document), self._queue_bytes // _MOST_DOCUMENTS_AHEAD)
        document = self._document[1]
        payload = document.put_in(row.payload)
        return _Work(row.without_payload(), payload, nbytes + len(payload), document)

    def _add_work(self, work: _Work) -> None:
        self._todo.append(work)
        self._todo_bytes += work.nbytes

    def _start_downloads(self) -> None:
        """Start as many as fit. One always does when the workers would otherwise have nothing to do."""
        while not self._closed:
            is_starved = not self._todo and not self._to_fetch.running
            free_bytes = self._queue_bytes - self._todo_bytes - self._ready_bytes
            row = self._to_fetch.start_next(math.inf if is_starved and free_bytes > 0 else free_bytes)
            if row is None:
                return
            threading.Thread(target=self._download, args=[row], daemon=True).start()

    def _download(self, row: Row) -> None:
        """The thread that fetches one row's media."""
        assert isinstance(row.payload, bytes)
        try:
            payload = self._fetch(row.payload, row.urls)
        except Exception:  # the worker will meet the same fault, and report it as the row's
            payload = row.payload
        with self._changed:
            self._to_fetch.finish(row, len(payload))
            self._to_fetch_bytes -= len(row.payload)
            self._add_work(_Work(row.without_payload(), payload, len(payload)))
            self._start_downloads()
            self._changed.notify_all()

    def _wait_for_work(self) -> _Work | None:
        """The next row, once the queue has room for its result. None once closed."""
        with self._changed:
            while not self._closed:
                if self._todo and self._ready_bytes < self._queue_bytes:
                    work = self._todo.popleft()
                    self._todo_bytes -= work.nbytes
                    return work
                self._changed.wait()
            return None

    def _work(self, worker: Worker[Prepared]) -> None:
        """The thread that keeps one worker busy."""
        try:
            while work := self._wait_for_work():
                outcome = worker.run(work.payload)
                with self._changed:
                    self._ready.append((work.row, outcome))
                    self._ready_bytes += _size(outcome)
                    self._start_downloads()
                    self._changed.notify_all()
        except Exception as error:
            with self._changed:
                self._fault = error
                self._changed.notify_all()
        finally:
            worker.close()


def _size(outcome: Prepared | Failure) -> int:
    return 0 if isinstance(outcome, Failure) else outcome.nbytes
