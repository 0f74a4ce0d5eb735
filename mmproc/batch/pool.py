"""Workers that prepare rows ahead of their consumer, through a queue bounded in bytes."""

from __future__ import annotations

import math
import pickle
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from mmproc.batch.job_options import JobOptions
from mmproc.batch.rows.kinds import replace_sources
from mmproc.batch.rows.row import Row
from mmproc.batch.scratch import scratch_file, writing
from mmproc.errors import LimitError, MMProcError
from mmproc.limits import Limits
from mmproc.media import MediaPolicy, Source, open_source
from mmproc.media.formats import PDF
from mmproc.media.sources.base import Encoded
from mmproc.media.sources.files import FileSource
from mmproc.media.sources.transfer import FailedDownload
from mmproc.media.sources.urls import host_of
from mmproc.protocols.openai.responses import Failure
from mmproc.worker import Worker

# Beyond either of these, the worker downloads for itself: latency is then a small part of the row's time.
_LARGEST_FILE_BYTES = 16 * 2**20
_MOST_URLS_IN_A_ROW = 8

_MOST_ROWS_AT_ONCE = 128
_FIRST_GUESS_BYTES = 4 * 2**20

_MOST_ROWS_AHEAD = 256
_MOST_DOCUMENTS_AHEAD = 64  # each is an open file

# Quick rows go to a worker in groups: it would otherwise idle after each, for up to the 5 ms that its
# thread here may wait for the GIL. Ten times that is work enough, and too little to leave others idle.
_GROUP_SECONDS = 0.05
_GROUP_BYTES = 2**18


class _Result(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=_Result, covariant=True)


class RowTask(Protocol[T]):
    """What a worker does with each row, such as a `Preparer`. It pickles."""

    options: JobOptions
    media_policy: MediaPolicy

    def __call__(self, row: Any) -> T | Failure: ...


class _Work(NamedTuple):
    row: Row
    payload: bytes
    nbytes: int
    """What it adds to the queue. A shared document counts with its first page."""
    document: _SharedDocument | None = None
    """Held here so that it lasts until the row is prepared."""


class WorkerPool(Generic[T]):
    """Prepares rows in worker processes, and gives each with its result in the order they are ready.

    A worker starts on a row only while less than `queue_bytes` is waiting, so the queue exceeds that by at
    most a row a worker, besides what their sockets hold.

    Rows with URLs are first downloaded on threads, many at once, within the same bound.
    `rows` is read only on the consumer's thread, since many iterators need that.
    """

    def __init__(self, preparer: RowTask[T], rows: Iterator[Row], workers: int | None = None) -> None:
        options = preparer.options
        self._rows = rows
        self._queue_bytes = options.queue_bytes
        self._changed = threading.Condition()
        self._fetch = partial(_fetch, policy=preparer.media_policy, limits=options.limits)
        self._to_fetch = _FetchQueue(options.downloads_per_host)
        self._to_fetch_bytes = 0
        self._todo = deque[_Work]()
        self._document: tuple[bytes, _SharedDocument] | None = None  # the one whose pages are being read
        self._todo_bytes = 0
        self._ready = deque[tuple[Row, T | Failure]]()
        self._ready_bytes = 0
        self._rows_ahead = 0  # read from the input, and not yet taken
        self._fault: Exception | None = None  # what stopped a worker's thread, for the consumer to raise
        self._closed = False
        self._workers = [Worker(preparer, options.row_timeout) for _ in range(workers or options.workers)]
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

    def __iter__(self) -> Iterator[tuple[Row, T | Failure]]:
        while ready := self.take():
            yield ready

    def refill(self, rows: Iterator[Row]) -> None:
        """Go on with these rows, once the earlier ones have all been taken."""
        self._rows = rows

    @property
    def exhausted(self) -> bool:
        """After a `take` that gave None: whether that is because every row has been taken."""
        return not self._rows_ahead

    def take(self, timeout: float | None = None) -> tuple[Row, T | Failure] | None:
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
                elif _is_worth_fetching(row.urls):
                    self._to_fetch.add(row)
                    self._to_fetch_bytes += len(row.payload)
                    self._start_downloads()
                else:
                    self._add_work(_Work(row.without_payload(), row.payload, len(row.payload)))
                self._changed.notify_all()

    def _share_document(self, row: Row | None) -> _Work | None:
        """The work for a row, if it is a page or a window of a long file in memory."""
        if row is None or row.document is None or isinstance(row.payload, Failure):
            self._document = None
            return None
        nbytes = 0
        if self._document is None or self._document[0] != row.document:
            self._document = row.document, _SharedDocument(row.document)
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

    def _wait_for_work(self, most: int) -> list[_Work]:
        """The next one to `most` rows, once the queue has room for a result. Empty once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._todo and self._has_room))
            group: list[_Work] = []
            count, nbytes = min(most, math.ceil(len(self._todo) / len(self._workers))), 0
            while not self._closed and len(group) < count and nbytes < _GROUP_BYTES:
                group.append(self._todo.popleft())
                nbytes += group[-1].nbytes
            self._todo_bytes -= nbytes
            return group

    @property
    def _has_room(self) -> bool:
        return self._ready_bytes < self._queue_bytes

    def _add_outcome(self, row: Row, outcome: T | Failure) -> None:
        """Returns once the queue has room for another."""
        with self._changed:
            self._ready.append((row, outcome))
            self._ready_bytes += _size(outcome)
            self._start_downloads()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or self._has_room)

    def _work(self, worker: Worker[T | Failure]) -> None:
        """The thread that keeps one worker busy. Its groups double for as long as they are quick."""
        most = 1
        try:
            while group := self._wait_for_work(most):
                started = time.monotonic()
                outcomes = worker.run_each(work.payload for work in group)
                for work, outcome in zip(group, outcomes, strict=True):
                    self._add_outcome(work.row, outcome)
                is_quick = time.monotonic() - started < _GROUP_SECONDS
                most = 2 * len(group) if is_quick else math.ceil(len(group) / 2)
        except Exception as error:
            with self._changed:
                self._fault = error
                self._changed.notify_all()
        finally:
            worker.close()


def _size(outcome: _Result | Failure) -> int:
    return 0 if isinstance(outcome, Failure) else outcome.nbytes


class _FetchQueue:
    """The rows that wait for their downloads, and which of them may start. It has no threads and no lock.

    A download's size is not known beforehand, so each is taken to be as large as the largest recent one.
    """

    def __init__(self, downloads_per_host: int) -> None:
        self._downloads_per_host = downloads_per_host
        self._waiting: dict[frozenset[str], deque[Row]] = {}  # by their hosts
        self._running_by_host = Counter[str]()
        self._recent_sizes = deque[int](maxlen=64)
        self.running = 0

    def add(self, row: Row) -> None:
        self._waiting.setdefault(_hosts(row), deque()).append(row)

    def start_next(self, free_bytes: float) -> Row | None:
        """A row whose hosts are not too busy, if it and the running ones should fit in `free_bytes`."""
        if not self._waiting or self.running == _MOST_ROWS_AT_ONCE:
            return None
        if (self.running + 1) * max(self._recent_sizes, default=_FIRST_GUESS_BYTES) > free_bytes:
            return None
        hosts = next(filter(self._have_room, self._waiting), None)
        if hosts is None:
            return None
        rows = self._waiting.pop(hosts)
        row = rows.popleft()
        if rows:
            self._waiting[hosts] = rows  # now at the back, so that the hosts take turns
        self._running_by_host.update(hosts)
        self.running += 1
        return row

    def finish(self, row: Row, nbytes: int) -> None:
        self._running_by_host -= Counter(_hosts(row))
        self._recent_sizes.append(nbytes)
        self.running -= 1

    def _have_room(self, hosts: frozenset[str]) -> bool:
        return all(self._running_by_host[host] < self._downloads_per_host for host in hosts)


def _hosts(row: Row) -> frozenset[str]:
    return frozenset(map(host_of, row.urls))


def _is_worth_fetching(urls: Sequence[str]) -> bool:
    return 0 < len(urls) <= _MOST_URLS_IN_A_ROW


def _fetch(payload: bytes, urls: Sequence[str], policy: MediaPolicy, limits: Limits) -> bytes:
    """The pickled row with a download in place of each of its URLs, which are fetched one at a time.

    An image may only now turn out to be a document. All its pages then stay in this row.
    """
    small_files = replace(limits, max_download_bytes=min(limits.max_download_bytes, _LARGEST_FILE_BYTES))
    downloads: dict[str, Source | FailedDownload] = {}
    for url in urls:
        try:
            downloads[url] = open_source(url, policy, small_files)
        except LimitError:  # the worker holds it to the job's own limits
            continue
        except MMProcError as error:
            downloads[url] = FailedDownload(error)
    row = replace_sources(pickle.loads(payload), lambda url: downloads.get(url, url))
    image = row.get("image")
    if isinstance(image, Encoded) and image.kind() in (PDF, "TIFF") and row.get("document") is None:
        row["document"] = row.pop("image")
    return pickle.dumps(row, protocol=5)


class _PrivateFile(FileSource):
    """Nothing else writes to it, so a worker may remember what it learns of it, however new it is."""

    is_settled = True


class _SharedDocument:
    """A long file from a table or an archive, written out once for all its pages' workers to read.

    The copy has no name, and is freed with the last reference to this.
    """

    def __init__(self, content: bytes) -> None:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        with writing("the temporary copy of a document"):
            path = stack.enter_context(scratch_file())
            path.write_bytes(content)
        self._source = _PrivateFile(str(path), f"data of {len(content):,} bytes")
        self._source.digest()  # which it keeps, so that no page hashes the file again

    def put_in(self, payload: bytes) -> bytes:
        """The row, with the file in the field that has its hash."""
        row, digest = pickle.loads(payload), self._source.digest().hex()
        fields = [name for name, cell in row.items() if isinstance(cell, str) and cell == digest]
        return pickle.dumps(row | dict.fromkeys(fields, self._source), protocol=5)
