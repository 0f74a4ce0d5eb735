"""Brings rows' media to the workers: downloads ahead, so that none waits on a link, and shared documents."""

from __future__ import annotations

import pickle
import weakref
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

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

# Beyond either of these, the worker downloads for itself: latency is then a small part of the row's time.
_LARGEST_FILE_BYTES = 16 * 2**20
_MOST_URLS_IN_A_ROW = 8

_MOST_ROWS_AT_ONCE = 128
_FIRST_GUESS_BYTES = 4 * 2**20


@dataclass(frozen=True)
class FetchedRow:
    """A pickled row, and what came from each of its URLs."""

    payload: bytes
    downloads: Mapping[str, Source | FailedDownload]

    def value(self) -> Any:
        """The row, with each download in place of its URL.

        An image may only now turn out to be a document. All its pages then stay in this row.
        """
        row = replace_sources(pickle.loads(self.payload), lambda url: self.downloads.get(url, url))
        image = row.get("image")
        if isinstance(image, Encoded) and image.kind() in (PDF, "TIFF") and row.get("document") is None:
            row["document"] = row.pop("image")
        return row


class SharedDocument:
    """A long file from a table or an archive, written out once for all its pages' workers to read.

    The copy has no name, and is freed with the last reference to this.
    """

    def __init__(self, content: bytes) -> None:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        with writing("the temporary copy of a document"):
            path = stack.enter_context(scratch_file())
            path.write_bytes(content)
        self._source = FileSource(str(path), f"data of {len(content):,} bytes")
        self._source.digest()  # which it keeps, so that no page hashes the file again

    def put_in(self, payload: bytes) -> bytes:
        return _with_document(payload, self._source)


def self_contained(row: Row) -> Row:
    """The row with its own copy of a shared document, for another machine."""
    if row.document is None or not isinstance(row.payload, bytes):
        return row
    return row._replace(payload=_with_document(row.payload, row.document), document=None)


def _with_document(payload: bytes, document: Source | bytes) -> bytes:
    return pickle.dumps({**pickle.loads(payload), "document": document}, protocol=5)


def is_worth_fetching(urls: Sequence[str]) -> bool:
    return 0 < len(urls) <= _MOST_URLS_IN_A_ROW


def fetch(payload: bytes, urls: Sequence[str], policy: MediaPolicy, limits: Limits) -> bytes:
    """Download a row's URLs, one at a time. Returns a pickled `FetchedRow`, for a worker."""
    small_files = replace(limits, max_download_bytes=min(limits.max_download_bytes, _LARGEST_FILE_BYTES))
    downloads: dict[str, Source | FailedDownload] = {}
    for url in urls:
        try:
            downloads[url] = open_source(url, policy, small_files)
        except LimitError:  # the worker holds it to the job's own limits
            continue
        except MMProcError as error:
            downloads[url] = FailedDownload(error)
    return pickle.dumps(FetchedRow(payload, downloads), protocol=5)


class FetchQueue:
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
