"""What a line was made from, beyond its row: the local files that the row names, and the model's weights.

A line's `provenance` may have these, and a line that lacks one is not checked for it:

    files      [{"path", "size", "digest", "stat"}, ...]   each path as the row spells it, if that is relative
    weights    {"digest", "stat"}
    document   {"pages", "is_pdf"}                         of the file that the row is a page of
    backend, dtype, quantization                           for the user; a job may resume with others

`digest` decides whether content has changed. `stat` only saves the reading: while it is the same, so is that.
"""

from __future__ import annotations

import hashlib
import os
import posixpath
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from blake3 import blake3

from mmproc.batch.disk_dict import DiskDict
from mmproc.batch.output.records import Record
from mmproc.batch.rows.digest import digest_of
from mmproc.batch.rows.kinds import kind_of_name
from mmproc.batch.rows.media_fields import replace_sources
from mmproc.errors import BatchError, MMProcError
from mmproc.limits import Limits
from mmproc.media import DecodeOptions, MediaPolicy, count_pages, is_pdf, is_remote, open_source
from mmproc.media.sources.files import FileSource
from mmproc.media.sources.urls import DATA_URL

# Two writes within one tick of a file system's clock get the same time. In nanoseconds:
_FINE_TICK = 20 * 10**6  # twice the 10 ms of a kernel at 100 Hz
_COARSE_TICK = 2 * 10**9  # where times are whole seconds; FAT's are even ones

PAGE_ID = re.compile(r"(?P<file>.*)#page=(?P<number>[0-9]{1,6})", re.DOTALL)
PageCounts = DiskDict[tuple[int, bool, bool]]
"""What `rows.pages.Counted` gives, by id."""


def describe_files(messages: Any, policy: MediaPolicy, limits: Limits) -> list[dict[str, Any]]:
    """The `files` of a conversation. One that cannot be read is left for the processor to refuse."""
    named: list[str] = []
    replace_sources({"messages": messages}, named.append)
    files = []
    for name in dict.fromkeys(named):
        if is_remote(name) or DATA_URL.match(name):
            continue
        with suppress(MMProcError, OSError), open_source(name, policy, limits) as source:
            if isinstance(source, FileSource):
                files.append(_describe_file(name, source.path, policy))
    return files


def _describe_file(name: str, path: str, policy: MediaPolicy) -> dict[str, Any]:
    is_plain_path = os.path.exists(os.path.join(policy.base_dir or "", name))  # not a file: URL, nor under ~
    status = os.stat(path)
    stat = _settled_stat(status)
    digest = _file_digest(path, stat)
    return {"path": name if is_plain_path else path, "size": status.st_size, "digest": digest, "stat": stat}


def describe_document(document: Any, policy: MediaPolicy, limits: Limits) -> dict[str, Any]:
    """The `document` of a page that has been read, with which its file's rows are made once that is gone."""
    with open_source(document, policy, limits) as source:
        pages = count_pages(source, DecodeOptions(allow_damaged=True), limits)
        return {"pages": pages, "is_pdf": is_pdf(source)}


class Provenance:
    """Holds the lines of an output against the files and weights that a job has now."""

    def __init__(self, weights: Sequence[Path], policy: MediaPolicy, page_counts: PageCounts) -> None:
        self._page_counts = page_counts
        self._base_dir = os.fspath(policy.base_dir or "")
        self._weights = weights
        stats = [_settled_stat(path.stat()) for path in weights]
        self._weights_stat = None if None in stats else digest_of(stats)
        self._weights_digest: str | None = None

    def weights(self) -> dict[str, Any]:
        """The `weights` of a new line. They are read once, and not at all if a line had their `stat`."""
        if self._weights_digest is None:
            self._weights_digest = digest_of([(path.name, _readable_digest(path)) for path in self._weights])
        return {"digest": self._weights_digest, "stat": self._weights_stat}

    def recall(self, record: Record, is_checked: bool) -> None:
        """Learn what a line knows that would otherwise be read again, or can no longer be.

        `is_checked` says that the job is refused if one of the line's files has changed.
        """
        weights = record.provenance.get("weights")
        if weights and self._weights_stat and weights["stat"] == self._weights_stat:
            self._weights_digest = weights["digest"]

        is_unchanged = is_checked and "files" in record.provenance
        if page := PAGE_ID.fullmatch(record.row.id):
            # An earlier release kept no count, so its last finished page has to stand for one.
            guess = {"pages": int(page["number"]), "is_pdf": kind_of_name(page["file"]) != "tiff"}
            document, known = record.provenance.get("document", guess), self._page_counts.get(page["file"])
            if known is None or document["pages"] > known[0]:
                count = document["pages"], document["is_pdf"], is_unchanged and document is not guess
                self._page_counts.put(page["file"], count)
        elif is_unchanged:
            self._page_counts.add(record.row.id, (1, False, True))

    def changed_files(self, record: Record) -> Iterator[str]:
        """The paths of a line's files that now hold something else. One that is gone is not among them."""
        for file in record.provenance.get("files", ()):
            path = os.path.join(self._base_dir, file["path"])
            try:
                status = os.stat(path)
            except OSError:
                continue
            if _stat(status) != file["stat"] and (
                status.st_size != file["size"] or _readable_digest(path) != file["digest"]
            ):
                yield os.path.normpath(path)

    def is_of_a_deleted_file(self, record: Record) -> bool:
        """Whether a line's row stood for a file in a folder, or for one of its pages, and left with it."""
        page = PAGE_ID.fullmatch(record.row.id)
        name = page["file"] if page else record.row.id
        return any(
            posixpath.normpath(file["path"]) == name
            and not os.path.exists(os.path.join(self._base_dir, file["path"]))
            for file in record.provenance.get("files", ())
        )


def _stat(status: os.stat_result) -> str:
    """No program can set the time of the last change, as `cp -p` and `unzip` do that of the last write."""
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"


def _settled_stat(status: os.stat_result) -> str | None:
    """None for a file that changed so lately that another change might not show."""
    tick = _FINE_TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK
    return _stat(status) if time.time_ns() - status.st_ctime_ns > tick else None


def _readable_digest(path: str | Path) -> str:
    try:
        return _file_digest(path, _settled_stat(os.stat(path)))
    except OSError as error:
        raise BatchError(f"cannot read {path}: {error.strerror}") from None


def _file_digest(path: str | Path, stat: str | None) -> str:
    """The last few are remembered, since a document or a clip may serve thousands of rows."""
    return _hash(path) if stat is None else _remembered_hash(path, stat)


@lru_cache(256)
def _remembered_hash(path: str | Path, _stat: str) -> str:
    return _hash(path)


def _hash(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, blake3).hexdigest()[:16]  # type: ignore[type-var]
