"""Writes a job's results as one file: a table, or subtitles."""

from __future__ import annotations

import codecs
import csv
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from mmproc import checks
from mmproc.batch.cells import import_arrow
from mmproc.batch.output.records import encode_line, is_from_a_job
from mmproc.batch.output.results import Results, as_text
from mmproc.batch.output.subtitles import check_one_recording, write_srt, write_vtt
from mmproc.batch.output.workbook import write_workbook
from mmproc.batch.rows.sources import RowSource
from mmproc.batch.scratch import writing
from mmproc.errors import MissingDependencyError, OptionError

_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"-\d+(\.\d+)?", re.ASCII)
_LONGEST_LINE = 16 * 2**20  # of a longer one, the start has to tell


def check_export(table: Any, output: Path, source: RowSource, *, of_vectors: bool = False) -> Path:
    """The path of a table that can be written once the job ends, without harm to its input and output."""
    if not isinstance(table, str | os.PathLike) or Path(table).suffix.lower() not in _WRITERS:
        raise checks.refusal("export", f"the path of a file that ends in one of {', '.join(_WRITERS)}", table)
    path, suffix = Path(table).expanduser(), Path(table).suffix.lower()
    with writing(path):
        if source.would_read(path) or _is_standard_input(path):
            raise OptionError(f"cannot export to {table}: the job would read that file as input")
    check_destination(path, output)
    if suffix == ".parquet":
        import_arrow()
    elif suffix == ".xlsx" and find_spec("openpyxl") is None:
        raise MissingDependencyError("writing xlsx needs mmproc's 'tables' extra")
    elif suffix in (".srt", ".vtt") and of_vectors:
        raise OptionError(f"cannot export to {table}: vectors are no subtitles; export a table")
    elif suffix in (".srt", ".vtt") and source.repeatable:
        check_one_recording(row.id for row in source)
    return path


def check_destination(path: Path, output: Path) -> None:
    """Refuse a path at which a file that is made from a job's `output` cannot or must not be written."""
    with writing(path):
        folder = path.resolve().parent
        if not folder.is_dir() or (path.exists() and not path.is_file()):
            raise OptionError(f"cannot export to {path}: it must be a file in a local folder that exists")
        if not os.access(folder, os.W_OK):
            raise OptionError(f"cannot export to {path}: its folder cannot be written to")
        if path.resolve() == output.resolve():
            raise OptionError(f"cannot export to {path}: that is the job's output")
        _refuse_an_output(path)


def _is_standard_input(path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(0), path.stat())
    return False


def _refuse_an_output(path: Path) -> None:
    """An output or a shard index is its job's only state. One that is still empty is known by its lock."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OptionError(f"cannot export to {path}: a job is writing its output there") from None
        lines = iter(lambda: file.readline(_LONGEST_LINE).removeprefix(codecs.BOM_UTF8), b"")
        if is_from_a_job(next(filter(bytes.strip, lines), b"")):
            raise OptionError(f"cannot export to {path}: that is a job's output; choose another name")


def export_results(output: Path, table: Path) -> None:
    """Write the table anew from the job's `output`."""
    with replacing(table) as file:
        _WRITERS[table.suffix.lower()](Results(output), file)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which gets the name `path` only once it is whole."""
    real = path.resolve()
    draft = real.with_name(f".{real.name}.mmproc-draft")
    with writing(path):
        try:
            draft.unlink(missing_ok=True)
            with draft.open("xb") as file:
                _take_access_of(real, file)
                yield file
                file.flush()
                os.fsync(file.fileno())
            _refuse_an_output(real)  # another job may have started on it while this one ran
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)


def _take_access_of(old: Path, draft: BinaryIO) -> None:
    """Before a row is written, so that a private table is never open to others."""
    with suppress(FileNotFoundError):
        status = old.stat()
        for owner in (-1, status.st_uid):  # any member may give a file to a group, and only root to a user
            with suppress(OSError):
                os.fchown(draft.fileno(), owner, status.st_gid)
        os.fchmod(draft.fileno(), stat.S_IMODE(status.st_mode))


def _write_parquet(results: Results, file: BinaryIO) -> None:
    schema = results.schema()
    with import_module("pyarrow.parquet").ParquetWriter(file, schema) as writer:
        for batch in results.batches(schema):
            # An index has no place for a row without a vector. Its error stays in the output.
            writer.write_batch(batch.filter(batch["vector"].is_valid()) if results.dimensions else batch)


def _write_json_lines(results: Results, file: BinaryIO) -> None:
    file.writelines(map(encode_line, results.rows()))


def _write_csv(results: Results, file: BinaryIO) -> None:
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file))  # without a BOM, Excel garbles accents
    writer.writerow(map(_csv_cell, results.names))
    writer.writerows(map(_csv_cell, row.values()) for row in results.rows())


def _csv_cell(value: Any) -> str:
    """A spreadsheet takes a cell as text if it starts with an apostrophe."""
    text = "" if value is None else as_text(value)
    looks_like_a_formula = isinstance(value, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text)
    return f"'{text}" if looks_like_a_formula else text


_WRITERS = {
    ".parquet": _write_parquet,
    ".csv": _write_csv,
    ".jsonl": _write_json_lines,
    ".xlsx": write_workbook,
    ".srt": write_srt,
    ".vtt": write_vtt,
}
