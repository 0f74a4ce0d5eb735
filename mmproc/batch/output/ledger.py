"""The output file, which is also the job's only record of what is done, and so of what is left."""

from __future__ import annotations

import fcntl
import itertools
import os
import random
import shutil
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

from mmproc.batch.output.provenance import Provenance, describe_input
from mmproc.batch.output.records import (
    ANSWER_KIND,
    SHARD_KIND,
    Ordering,
    Record,
    Stamp,
    could_start_a_line,
    encode_line,
    format_line,
    is_cut_short,
    order_of,
    parse_line,
    read_records,
)
from mmproc.batch.progress import Summary, project
from mmproc.batch.rows.released import ReleasedRows, is_retired, with_released_cells
from mmproc.batch.rows.row import Order, Row
from mmproc.batch.rows.sources import RowSource
from mmproc.batch.scratch import DiskDict, writing
from mmproc.errors import BatchError, OptionError
from mmproc.protocols.openai.responses import Failure

_SYNC_SECONDS = 5
_ELSEWHERE = "write to another output"


class _Finished(NamedTuple):
    number: int
    """Counts the finished rows, from 0."""
    digest: str
    order: Order


class Ledger:
    """Says which rows earlier runs finished, and appends a line for each row that this run finishes.

    Entering locks and reads the file, and refuses one that is not this job's. Nothing in it changes until
    `begin`, which must come before `append`.
    """

    def __init__(
        self,
        path: Path,
        stamp: Stamp,
        retry_failed: bool,
        retry_truncated: bool = False,
        provenance: Provenance | None = None,
    ) -> None:
        self.path = path
        self._provenance = provenance
        self._stamp = stamp
        self._retry_failed = retry_failed
        self._retry_truncated = retry_truncated
        self.finished = DiskDict[_Finished]()
        """The rows that earlier runs finished, by id."""
        self.errors = Counter[str]()
        """How many of those failed, by code."""
        self.cut_short = 0
        """How many of those have an answer that ended for want of tokens."""
        self.shards = set[int]()
        """In an index, the numbers of the shards that hold those rows."""
        self.ordering = Ordering()
        self.began_at = time.monotonic()
        self.appended_at = self.began_at
        """When `begin` and `append` were last called."""
        self._input: Mapping[str, Any] | None = None
        self._weights: Mapping[str, Any] | None = None
        self._has_rows_to_retry = False
        self._was_begun_by_a_release = False
        self._whole_lines_end = 0
        self._last_sync = time.monotonic()

    def __enter__(self) -> Self:
        with writing(self.path):
            self._is_unused = not os.path.lexists(self.path)
            self._fd = self._open_locked(self.path)
            try:
                self._scan()
            except BaseException:
                os.close(self._fd)
                raise
        return self

    def __exit__(self, *exception: object) -> None:
        with writing(self.path):
            try:
                os.fsync(self._fd)
                if self._is_unused and not os.fstat(self._fd).st_size:  # a refused job leaves no file
                    self.path.unlink(missing_ok=True)
            finally:
                os.close(self._fd)

    def pending(self, rows: Iterable[Row]) -> Iterator[Row]:
        """The rows still to do, with order keys. Refuses an input that lacks a finished row as it was."""
        seen = bytearray(len(self.finished))
        self.ordering.rewind()
        released = ReleasedRows()
        for row in rows:
            if found := self._find(row, released):
                _, finished = found
                seen[finished.number] = True
                self.ordering.pass_finished(row, finished.order)
            else:
                row = with_released_cells(row) if self._was_begun_by_a_release else row
                yield row._replace(order=self.ordering.next_key(row), origin=None)
        if not all(seen):
            self._check_missing(seen)

    def read_weights(self) -> None:
        """Take the weights' digest for the new lines. Call it before the model loads."""
        if self._provenance:
            self._weights = self._provenance.weights()

    def note_input(self, source: RowSource) -> None:
        """Have the next answer's line say where the rows came from."""
        if self._stamp.kind == ANSWER_KIND:
            self._input = describe_input(source, self.path)

    def begin(self) -> None:
        """Repair a torn last line, and take out the rows that are to run again."""
        self._is_unused = False
        self.began_at = time.monotonic()
        with writing(self.path):
            end = self._whole_lines_end
            os.ftruncate(self._fd, end)
            if end > 0 and os.pread(self._fd, 1, end - 1) != b"\n":
                os.write(self._fd, b"\n")
            if self._has_rows_to_retry:
                self._replace(line for line, record in self.records() if not self._runs_again(record))

    def renumber(self, rows: Iterable[Row]) -> None:
        """Write the finished rows' order keys anew, from the input's order. Only after `begin`."""
        keys, released = DiskDict[Order](), ReleasedRows()
        for row in rows:
            if found := self._find(row, released):
                keys.add(found[0], order_of(row))
        with writing(self.path):
            self._replace(
                encode_line({**record.fields, "place": keys.get(record.row.id) or order_of(record.row)})
                for _, record in self.records()
            )
        self.finished, self.ordering, self.errors, self.cut_short = DiskDict(), Ordering(), Counter(), 0
        self._scan()

    def append(
        self,
        row: Row,
        fields: Mapping[str, Any],
        failure: Failure | None = None,
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        """Add a row's line, whole or not at all. The weights are added to its `provenance`, if it has one."""
        if provenance is not None:
            fields = {**fields, "provenance": {**provenance, "weights": self._weights}}
            if self._input:
                fields["provenance"]["input"], self._input = self._input, None
        self.appended_at = time.monotonic()
        data = format_line(self._stamp, row, fields, failure)
        with writing(self.path):
            end = os.lseek(self._fd, 0, os.SEEK_END)
            try:
                while data:
                    data = data[os.write(self._fd, data) :]
            except OSError:
                with suppress(OSError):  # the next run repairs it otherwise
                    os.ftruncate(self._fd, end)
                raise
            if time.monotonic() - self._last_sync > _SYNC_SECONDS:
                os.fsync(self._fd)
                self._last_sync = time.monotonic()

    def records(self) -> Iterator[tuple[bytes, Record]]:
        """Each whole line and its record. Passes over a torn last line, and refuses anything else."""
        kind = self._stamp.kind
        is_ours = False
        self._whole_lines_end = 0
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(0)
            if file.peek(1)[:1] not in (b"", b"{", b"\r", b"\n"):  # before a long binary "line" is read
                self._refuse_foreign()
            for number, line in enumerate(file, 1):
                if record := parse_line(line, kind):
                    is_ours = True
                    yield line, record
                elif not line.endswith(b"\n") and (is_ours or could_start_a_line(line, kind)):
                    return
                elif line.strip():
                    if not is_ours:
                        self._refuse_foreign()
                    raise BatchError(f"line {number} of {self.path} is damaged; delete that line to resume")
                self._whole_lines_end += len(line)

    def _open_locked(self, path: Path) -> int:
        while True:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            try:
                if not stat.S_ISREG(os.fstat(fd).st_mode):
                    raise BatchError(f"{path} must be a regular file, so that the job can resume")
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(fd), os.stat(path)):  # else a retry has just replaced it
                    return os.dup(fd)
            except BlockingIOError:
                raise BatchError(f"another job is writing {self.path}") from None
            finally:
                os.close(fd)

    def _scan(self) -> None:
        """Fill `finished` and `errors` from the file, and refuse it if it came from anything else."""
        option_digests, weights_digests = set(), set()
        for _, record in self.records():
            if record.stamp.model_digest != self._stamp.model_digest:
                self._refuse_model()
            option_digests.add(record.stamp.option_digest)
            if weights := record.provenance.get("weights"):
                weights_digests.add(weights["digest"])
            if self._provenance:
                self._provenance.recall(record, is_checked=not self._runs_again(record))
            if self._runs_again(record):
                self._has_rows_to_retry = True
                continue
            self._check_files(record)
            row = record.row
            if not self.finished.add(row.id, _Finished(len(self.finished), row.digest, order_of(row))):
                raise BatchError(f"{self.path} has row {row.id!r} twice; delete one to resume")
            self.ordering.note_stored(order_of(row))
            if record.failure:
                self.errors[record.failure.code] += 1
            elif self._stamp.kind == SHARD_KIND:
                self.shards.add(record.fields["shard"])
            if is_cut_short(record.completion):
                self.cut_short += 1

        if self._provenance and any(each != self._provenance.weights()["digest"] for each in weights_digests):
            self._refuse_model()
        options_changed = bool(option_digests) and self._stamp.option_digest not in option_digests
        if options_changed and not (self._retry_failed or self._retry_truncated):
            raise BatchError(
                f"{self.path} was written with other generation or processor options; use the same ones, "
                f"{_ELSEWHERE}, or add --retry-failed to run the failed and unfinished rows with these"
            )

    def _runs_again(self, record: Record) -> bool:
        if record.failure and self._retry_failed:
            return True
        return self._retry_truncated and is_cut_short(record.completion)

    def _check_files(self, record: Record) -> None:
        if self._provenance and (path := next(self._provenance.changed_files(record), None)):
            raise BatchError(
                f"{path} is not the file that row {record.row.id!r} of {self.path} was made from; "
                f"restore it, delete that row's line to run it again, or {_ELSEWHERE}"
            )

    def _check_missing(self, seen: bytearray) -> None:
        """Refuse for a finished row that the input lacks, unless its file was deleted from the input folder.

        A folder that has none of the finished files is taken for another job's.
        """
        provenance = self._provenance if any(seen) else None
        for _, record in read_records(self.path, self._stamp.kind):
            row_id, finished = record.row.id, self.finished.get(record.row.id)
            if finished is None or seen[finished.number] or is_retired(row_id):
                continue
            if not (provenance and provenance.is_of_a_deleted_file(record)):
                self._refuse_change(f"the input has changed: it no longer has row {row_id!r}")

    def _find(self, row: Row, released: ReleasedRows) -> tuple[str, _Finished] | None:
        """The id under which a row was finished, and what is known of it. Refuses if it has changed."""
        if not self.finished:
            return None
        earlier, own = released.of(row), self.finished.get(row.id)
        if own and own.digest == row.digest:
            return row.id, own
        readings = list(earlier)
        for row_id in dict.fromkeys([row.id, *(reading.id for reading in readings)]):
            if (finished := own if row_id == row.id else self.finished.get(row_id)) is None:
                continue
            digests = (reading.digest() for reading in readings)
            if finished.digest == row.digest or finished.digest in digests:
                self._was_begun_by_a_release = True
                return row_id, finished
            self._refuse_change(
                f"row {row.id!r} (line {row.line}) has changed, or the options that make it have,"
            )
        return None

    def _replace(self, lines: Iterable[bytes]) -> None:
        """Replace the file, in one step."""
        real = self.path.resolve()
        draft = real.with_name(f".{real.name}.mmproc-draft")
        draft.unlink(missing_ok=True)
        fd = self._open_locked(draft)  # locked before it takes the output's name
        try:
            shutil.copymode(real, draft)
            with open(fd, "ab", closefd=False) as file:
                file.writelines(lines)
            os.fsync(fd)
            draft.replace(real)
            fd, self._fd = self._fd, fd  # so that it is the old file that is closed
        finally:
            os.close(fd)
            draft.unlink(missing_ok=True)

    def _refuse_change(self, what: str) -> NoReturn:
        hint = "; if you mended a failed row, add --retry-failed" if self.errors else ""
        raise BatchError(f"{what} since {self.path} was written; restore it, or {_ELSEWHERE}{hint}")

    def _refuse_model(self) -> NoReturn:
        raise BatchError(
            f"{self.path} was written with another model, or another revision of it; "
            f"resume with that model, or {_ELSEWHERE}"
        )

    def _refuse_foreign(self) -> NoReturn:
        raise BatchError(
            f"{self.path} exists and is not the output of this kind of mmproc job, so it is left as it is; "
            f"{_ELSEWHERE}"
        )


@dataclass(frozen=True)
class Remainder:
    """What this run of a job has to do."""

    rows: Iterator[Row] | None
    """The unfinished rows, or None if there are none."""
    total: int | None
    """Those and the finished ones. None if the input can be read only once."""
    summary: Summary
    """The totals of earlier runs, for this one to add to."""


@contextmanager
def resume(source: RowSource, ledger: Ledger, sample: int | None = None) -> Iterator[Remainder]:
    """Hold the ledger open for a run, and time the run. Refuses an input whose finished rows have changed.

    With `sample`, the run is of that many rows, and the summary projects the whole job from them.
    """
    if sample is not None and not source.repeatable:
        raise OptionError("sample spreads its rows over the whole input, so give a list and not an iterator")
    started = time.monotonic()
    with ledger:
        finished = len(ledger.finished)
        summary = Summary(
            rows=finished, resumed=finished, errors=ledger.errors.copy(), cut_short=ledger.cut_short
        )
        total = job_rows = None
        if source.repeatable:  # this pass also finds a changed row before anything is written
            total = job_rows = finished + sum(1 for _ in ledger.pending(source.without_urls()))
            chosen = None if sample is None else _spread(sample, job_rows)
            if chosen is not None:
                total = finished + sum(1 for _ in _pending(source, ledger, chosen))
            rows = _pending(source, ledger, chosen) if total > finished else None
        else:
            ledger.ordering.has_moved = finished > 0  # nothing can tell beforehand
            rows = _unless_empty(ledger.pending(source))
        if rows is not None:
            ledger.read_weights()
            ledger.note_input(source)
        yield Remainder(rows, total, summary)
        if sample is not None and job_rows is not None:
            project(summary, job_rows, seconds=ledger.appended_at - ledger.began_at)
    source.check_unchanged()  # it may have been rewritten after its last row was read
    summary.without_media = source.without_media
    summary.seconds = time.monotonic() - started


def _spread(count: int, total: int) -> set[int]:
    """One index from each of `count` equal stretches, and always the same.

    Even steps would not do: among documents of ten pages, they might meet only the covers.
    """
    count, draw = min(count, total), random.Random(0)
    return {draw.randrange(total * part // count, total * (part + 1) // count) for part in range(count)}


def _pending(source: RowSource, ledger: Ledger, chosen: set[int] | None) -> Iterator[Row]:
    """The unfinished rows: all, or those at the chosen indices of the input."""
    if chosen is None:
        return ledger.pending(source)
    ids = set()

    def noting_ids() -> Iterator[Row]:
        for index, row in enumerate(source):
            if index in chosen:
                ids.add(row.id)
            yield row

    return (row for row in ledger.pending(noting_ids()) if row.id in ids)


def _unless_empty(rows: Iterator[Row]) -> Iterator[Row] | None:
    first = next(rows, None)
    return None if first is None else itertools.chain([first], rows)
