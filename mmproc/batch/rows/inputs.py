"""Opens whatever a job is given as its input: files, a folder, a table in memory or any iterable."""

from __future__ import annotations

import glob
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmproc.batch.job_options import JobOptions
from mmproc.batch.rows.files import Folder, InputFile, LocalFolder, StorageFolder
from mmproc.batch.rows.folders import folder_source, media_reader
from mmproc.batch.rows.kinds import MEDIA_FILES, kind_of_content, kind_of_name, name_says_nothing
from mmproc.batch.rows.pages import Counted, Pager
from mmproc.batch.rows.readers import file_reader, numbered
from mmproc.batch.rows.row import RawRow
from mmproc.batch.rows.row_options import RowOptions
from mmproc.batch.rows.sources import RowSource
from mmproc.batch.rows.tables.memory import memory_table
from mmproc.batch.rows.tables.records import records_table
from mmproc.batch.rows.tables.rows import TableRows
from mmproc.batch.rows.windows import WindowCutter
from mmproc.batch.scratch import scratch_file
from mmproc.errors import BatchError, OptionError, located
from mmproc.media import DecodeOptions, MediaPolicy, is_object_url
from mmproc.media.sources.urls import printable

StrPath = str | os.PathLike[str]
Rows = StrPath | Iterable[Mapping[str, Any]] | Any
"""`Any` stands for the tables of libraries that may not be installed."""

ALLOW_OPTIONS = ("allow_dir", "allow_private_addresses", "allow_bucket")

_BEFORE_THE_WILDCARD = re.compile(r"([^*?\[]*/)?(.*)", re.DOTALL)


@contextmanager
def open_rows(
    rows: Rows,
    options: RowOptions | None = None,
    job: JobOptions | None = None,
    counted: Counted = lambda _: None,
) -> Iterator[RowSource]:
    """Open any kind of input, under the job's media policy and limits."""
    options, job = options or RowOptions(), job or JobOptions(workers=1)
    with ExitStack() as stack:
        if not isinstance(rows, str | os.PathLike):
            source, is_table = _from_memory(rows, options)
        elif is_object_url(os.fspath(rows)):
            with located(printable(os.fspath(rows))):
                found = _find_in_storage(os.fspath(rows), job)
            source, is_table = _from_files(*found, options, job)
        else:
            source, is_table = _from_disk(os.fspath(rows), options, job, stack)

        decoding = DecodeOptions(allow_damaged=job.processor.get("allow_damaged", False))
        policy = job.media_policy(source.base_dir)
        settings = options, policy, job.limits, decoding, job.row_timeout, counted
        pager = stack.enter_context(closing(Pager(*settings)))
        cutter = None if options.every is None else stack.enter_context(closing(WindowCutter(*settings)))

        def read() -> Iterator[RawRow]:
            pages = pager.rows(source.read(), is_table)
            return pages if cutter is None else cutter.rows(pages)

        yield replace(source, read=read, location=_location(rows))


def _location(rows: Rows) -> str | None:
    if not isinstance(rows, str | os.PathLike) or os.fspath(rows) in ("-", "/dev/stdin"):
        return None
    if is_object_url(os.fspath(rows)):
        return printable(os.fspath(rows))
    path = Path(rows).expanduser()
    return None if path.is_fifo() else str(path.absolute())


def _from_memory(rows: Any, options: RowOptions) -> tuple[RowSource, bool]:
    if table := memory_table(rows, options):
        return RowSource(TableRows(table, options, "the table").read, options, Path.cwd()), True
    if not isinstance(rows, Iterable) or isinstance(rows, Mapping | bytes):
        raise OptionError(f"rows must be a file, a folder, a table or an iterable, got {type(rows).__name__}")
    repeatable = isinstance(rows, Sequence)
    read: Callable[[], Iterator[RawRow]] = partial(numbered, rows)
    if options.reads_columns:
        read = TableRows(records_table(read, repeatable), options, "the input").read
    return RowSource(read, options, Path.cwd(), repeatable), options.reads_columns


def _from_disk(given: str, options: RowOptions, job: JobOptions, stack: ExitStack) -> tuple[RowSource, bool]:
    location = os.path.expanduser(given)
    path = Path(location)
    if given != "-" and not os.path.exists(location):
        parent, pattern = _split_at_wildcard(location)
        folder = LocalFolder(Path(parent))
        names = folder.glob(pattern) if glob.has_magic(pattern) else []
        if not names:
            raise BatchError(f"cannot read {given}: no such file or folder")
        return _from_files(folder, names, given, options, job, pattern)
    if given != "-" and path.is_dir():
        return _from_files(LocalFolder(path), LocalFolder(path).walk(), given, options, job, pattern="*")
    if path.is_file() and given not in ("-", "/dev/stdin"):
        return _from_files(LocalFolder(path.parent), path.name, given, options, job)

    copy = stack.enter_context(scratch_file())  # a pipe can be read only once
    _copy_pipe(path, given, copy)
    source, is_table = _from_rows(InputFile(LocalFolder(copy.parent), copy.name, given), options, job)
    return replace(source, base_dir=Path.cwd()), is_table


def _find_in_storage(url: str, job: JobOptions) -> tuple[Folder, str | list[str], str]:
    policy = job.media_policy(Path.cwd())
    parent, pattern = _split_at_wildcard(url)
    if glob.has_magic(pattern):
        folder = StorageFolder(parent, policy)
        names = folder.glob(pattern)
    elif pattern and not parent.endswith("://") and StorageFolder(parent, policy).is_file(pattern):
        return StorageFolder(parent, policy), pattern, url
    else:
        folder = StorageFolder(url, policy)
        names = folder.walk()
    if not names:
        raise BatchError("no such file or folder")
    return folder, names, url


def _split_at_wildcard(location: str) -> tuple[str, str]:
    """The folder before the first wildcard, or else before the last name, and the rest."""
    match = _BEFORE_THE_WILDCARD.fullmatch(location)
    assert match is not None
    return match[1] or "", match[2]


def _from_files(
    folder: Folder,
    names: str | list[str],
    label: str,
    options: RowOptions,
    job: JobOptions,
    pattern: str | None = None,
) -> tuple[RowSource, bool]:
    """The source, and whether it is anything but JSON rows. `names` is one file, or a listing."""
    if not isinstance(names, str):
        source = folder_source(folder, names, label, options, job.limits)
        return replace(source, pattern=pattern if source.files else None), True
    if options.plain_files:
        raise OptionError(f"--plain-files applies to a folder or a pattern, and {label} is one file")
    kind = kind_of_name(names)
    if name_says_nothing(names) and options.prompt is not None and not options.reads_columns:
        head = folder.head(names)
        kind = None if head.lstrip().startswith((b"{", b"[")) else kind_of_content(head) or kind
    if kind in MEDIA_FILES:
        return RowSource(media_reader(folder, {names: kind}, label, options), options, folder.base_dir), True
    return _from_rows(InputFile(folder, names, label), options, job)


def _from_rows(file: InputFile, options: RowOptions, job: JobOptions) -> tuple[RowSource, bool]:
    read, is_table = file_reader(file, options, job.limits)
    return RowSource(read, options, file.folder.base_dir, files=[file]), is_table


def with_media_policy(rows: Rows, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A job's keywords, with the `media_policy` of rows from object storage in place of `ALLOW_OPTIONS`.

    Someone else may have written those rows, so they may name only their own bucket and public hosts.
    """
    allowed = {name: keywords[name] for name in ALLOW_OPTIONS if keywords.get(name)}
    others = {name: value for name, value in keywords.items() if name not in ALLOW_OPTIONS}
    url = os.fspath(rows) if isinstance(rows, str | os.PathLike) else ""
    if not is_object_url(url) or others.get("media_policy") is not None:
        if allowed:
            raise OptionError(
                f"--{min(allowed).replace('_', '-')} applies to an input in object storage, with no "
                "media_policy; any other input may name every file and host that the policy allows"
            )
        return others
    buckets = allowed.get("allow_bucket", [])
    policy = MediaPolicy(
        allow_files="allow_dir" in allowed,
        allowed_dirs=allowed.get("allow_dir"),
        allow_private_addresses=allowed.get("allow_private_addresses", False),
        allowed_buckets=[_bucket_of(url), *([buckets] if isinstance(buckets, str) else buckets)],
    )
    return others | {"media_policy": policy}


def _bucket_of(url: str) -> str:
    """`s3://bucket`, or on the Hub a repository: `hf://datasets/owner/name`."""
    scheme, _, path = url.strip().partition("://")
    parts = path.split("/")
    depth = 1 if scheme.lower() != "hf" else 3 if parts[0] in ("datasets", "spaces", "buckets") else 2
    named = itertools.takewhile(lambda part: not glob.has_magic(part), parts[:depth])
    return f"{scheme.lower()}://{'/'.join(named)}"


def _copy_pipe(path: Path, name: str, copy: Path) -> None:
    is_stdin = name == "-"
    try:
        with open(0 if is_stdin else path, "rb", closefd=not is_stdin) as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
    except OSError as error:
        raise BatchError(f"cannot copy {name} to a temporary file: {error.strerror}") from None
