"""Works out what is left of a job, from its input and its output."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mmproc.batch.output.ledger import Ledger
from mmproc.batch.progress import Summary
from mmproc.batch.rows.row import Row
from mmproc.batch.rows.sources import RowSource


@dataclass(frozen=True)
class Remainder:
    """What this run of a job has to do."""

    rows: Iterator[Row] | None
    """The unfinished rows, or None if there are none."""
    total: int | None
    """All rows, finished or not. None if the input can be read only once."""
    summary: Summary
    """The totals of earlier runs, for this one to add to."""


@contextmanager
def resume(source: RowSource, ledger: Ledger) -> Iterator[Remainder]:
    """Hold the ledger open for a run, and time the run. Refuses an input whose finished rows have changed."""
    started = time.monotonic()
    with ledger:
        finished = len(ledger.finished)
        summary = Summary(
            rows=finished, resumed=finished, errors=ledger.errors.copy(), cut_short=ledger.cut_short
        )
        total = None
        if source.repeatable:  # this pass also finds a changed row before anything is written
            total = finished + sum(1 for _ in ledger.pending(source))
            rows = ledger.pending(source) if total > finished else None
        else:
            ledger.ordering.has_moved = finished > 0  # nothing can tell beforehand
            rows = _unless_empty(ledger.pending(source))
        if rows is not None:
            ledger.read_weights()
        yield Remainder(rows, total, summary)
    source.check_unchanged()  # it may have been rewritten after its last row was read
    summary.without_media = source.without_media
    summary.seconds = time.monotonic() - started


def _unless_empty(rows: Iterator[Row]) -> Iterator[Row] | None:
    first = next(rows, None)
    return None if first is None else itertools.chain([first], rows)
