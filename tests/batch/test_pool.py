"""Workers run ahead of their consumer, but only so far."""

import itertools
import operator
import os
import pickle
import time
from functools import partial

import psutil
import pytest

from mmproc.batch import pool
from mmproc.batch.job_options import JobOptions
from mmproc.batch.prepare import Preparer
from mmproc.batch.rows.inputs import open_rows
from mmproc.errors import BatchError
from mmproc.worker import Worker
from tests.batch.helpers import Crash
from tests.support.waiting import FOREVER, wait_until


def test_the_queue_is_bounded_in_bytes_and_an_endless_input_is_read_lazily(model, folder):
    numbers = itertools.count()
    rows = ({"prompt": "What?", "image": "0.png"} for _ in numbers)
    pixels = 84 * 56 * 3
    preparer = Preparer(model, JobOptions(workers=2, queue_bytes=5 * pixels), folder)
    before = set(psutil.Process().children())
    with open_rows(rows) as source, pool.WorkerPool(preparer, iter(source)) as workers:
        for _ in range(20):
            wait_until(lambda: len(workers._ready) >= 4)
            time.sleep(0.02)  # long enough for unbounded workers to overshoot
            assert len(workers._ready) <= 5 + 2
            assert workers.take()[1].nbytes > pixels
    assert next(numbers) <= 20 + pool._MOST_ROWS_AHEAD
    assert set(psutil.Process().children()) <= before


def test_a_worker_killed_from_outside_costs_no_row():
    worker = Worker(abs, timeout=FOREVER)
    try:
        assert worker.run(pickle.dumps(-1)) == 1
        worker._process.kill()
        assert worker.run(pickle.dumps(-2)) == 2
    finally:
        worker.close()


@pytest.mark.slow
def test_in_a_group_a_crash_or_a_timeout_costs_only_its_own_row():
    rows = [
        partial(abs, -1),
        partial(os._exit, 3),
        partial(abs, -2),
        partial(time.sleep, 600),
        partial(abs, -3),
    ]
    worker = Worker(operator.call, timeout=2)
    try:
        outcomes = [getattr(each, "code", each) for each in worker.run_each(map(pickle.dumps, rows))]
    finally:
        worker.close()
    assert outcomes == [1, "worker_crashed", 2, "timeout", 3]


def test_workers_that_cannot_start_end_the_job_instead_of_failing_every_row():
    with pytest.raises(BatchError, match="could not start: exit status 70"):
        Worker(Crash(), timeout=FOREVER).run(b"")
