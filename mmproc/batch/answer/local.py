"""Runs a job on this machine: worker processes prepare the rows, and this process answers them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from mmproc.batch.answer.answering import Answerer, BackendSpec, Outcome
from mmproc.batch.prepare.pool import WorkerPool
from mmproc.batch.prepare.preparing import Preparer
from mmproc.batch.progress import Summary
from mmproc.batch.rows.row import Row


@contextmanager
def answer_locally(
    rows: Iterator[Row], preparer: Preparer, backend: BackendSpec, summary: Summary
) -> Iterator[Iterator[tuple[Row, Outcome]]]:
    """Start the workers and the back end, and give each row with its outcome, as they finish."""
    # In this order, the workers prepare the first rows while the weights load.
    with WorkerPool(preparer, rows) as pool, closing(backend.start(preparer.processor)) as started:
        yield _outcomes(pool, Answerer(started), summary)


def _outcomes(pool: WorkerPool, answerer: Answerer[Row], summary: Summary) -> Iterator[tuple[Row, Outcome]]:
    while True:
        while answerer.has_room:
            ready = pool.take(timeout=None if answerer.idle else 0)  # a busy model never waits for a row
            if ready is None:
                break
            row, prepared = ready
            if failure := answerer.add(row, prepared):
                yield row, failure
        if answerer.idle:
            summary.waited_seconds = answerer.waited_seconds
            return
        yield from answerer.step()
