"""Describes the files that a row names, so that a later run can tell whether they have changed."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from blake3 import blake3

from mmproc.batch.rows.kinds import replace_sources
from mmproc.errors import BatchError, MMProcError
from mmproc.limits import Limits
from mmproc.media import DecodeOptions, MediaPolicy, Source, count_pages, is_pdf, is_remote, open_source
from mmproc.media.sources.files import CHUNK_BYTES, FileSource, in_memory_if_small
from mmproc.media.sources.urls import DATA_URL

# Two writes within one tick of a file system's clock get the same time. In nanoseconds:
_FINE_TICK = 20 * 10**6  # twice the 10 ms of a kernel at 100 Hz
_COARSE_TICK = 2 * 10**9  # where times are whole seconds; FAT's are even ones
_DIGEST_DIGITS = 16

PAGE_ID = re.compile(r"(?P<file>.*)#page=(?P<number>[0-9]{1,6})", re.DOTALL)
WINDOW_ID = re.compile(
    r"(?P<file>.*)#t=(?P<start>[0-9]{1,9}(\.[0-9]+)?),(?P<end>[0-9]{1,9}(\.[0-9]+)?)", re.DOTALL
)


def describe_files(messages: Any, policy: MediaPolicy, limits: Limits) -> tuple[list[dict[str, Any]], Any]:
    """The `files` of a conversation, and its messages with each small picture's content in place of its name.

    That spares the processor a second reading and hash. A file that cannot be read is left for it to refuse.
    """
    files: dict[str, dict[str, Any]] = {}
    in_memory: dict[str, Source] = {}

    def describe(name: str) -> Source | str:
        if name not in files and not is_remote(name) and not DATA_URL.match(name):
            with suppress(MMProcError, OSError), open_source(name, policy, limits) as source:
                if isinstance(source, FileSource):
                    files[name], content = _describe_file(name, source, policy)
                    if content is not source:
                        in_memory[name] = content
        return in_memory.get(name, name)

    messages = replace_sources({"messages": messages}, describe)["messages"]
    return list(files.values()), messages


def _describe_file(name: str, file: FileSource, policy: MediaPolicy) -> tuple[dict[str, Any], Source]:
    is_plain_path = os.path.exists(os.path.join(policy.base_dir or "", name))  # not a file: URL, nor under ~
    stat = settled_stat(os.stat(file.path))
    content = in_memory_if_small(file)
    digest = _file_digest(file.path, stat) if content is file else content.digest().hex()[:_DIGEST_DIGITS]
    path = name if is_plain_path else file.path
    return {"path": path, "size": file.size, "digest": digest, "stat": stat}, content


def describe_document(document: Any, policy: MediaPolicy, limits: Limits) -> dict[str, Any]:
    """The `document` of a page that has been read, with which its file's rows are made once that is gone."""
    with open_source(document, policy, limits) as source:
        pages = count_pages(source, DecodeOptions(allow_damaged=True), limits)
        return {"pages": pages, "is_pdf": is_pdf(source)}


def stat_of(status: os.stat_result) -> str:
    """No program can set the time of the last change, as `cp -p` and `unzip` do that of the last write."""
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"


def settled_stat(status: os.stat_result) -> str | None:
    """None for a file that changed so lately that another change might not show."""
    tick = _FINE_TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK
    return stat_of(status) if time.time_ns() - status.st_ctime_ns > tick else None


def readable_digest(path: str | Path) -> str:
    try:
        return _file_digest(path, settled_stat(os.stat(path)))
    except OSError as error:
        raise BatchError(f"cannot read {path}: {error.strerror}") from None


def _file_digest(path: str | Path, stat: str | None) -> str:
    """The last few are remembered, since a document or a clip may serve thousands of rows."""
    return _hash(path) if stat is None else _remembered_hash(path, stat)


@lru_cache(256)
def _remembered_hash(path: str | Path, _stat: str) -> str:
    return _hash(path)


def _hash(path: str | Path) -> str:
    hasher = blake3()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(CHUNK_BYTES):
            hasher.update(chunk)
    return hasher.hexdigest()[:_DIGEST_DIGITS]
