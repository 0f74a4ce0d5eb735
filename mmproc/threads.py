"""Short-lived threads. No pool outlives a call, so there is nothing to repair after a fork or to pickle."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_threads(work: Callable[[T], R], jobs: Iterable[T], threads: int, ahead: int | None = None) -> list[R]:
    """`work` on each job, in order. At most `ahead` jobs are drawn before their results are in.

    The first job in order that fails gives the error, and no work is still running when it is raised.
    """
    if threads <= 1:
        return [work(job) for job in jobs]
    pool = ThreadPoolExecutor(threads, thread_name_prefix="mmproc")
    try:
        results: list[R] = []
        pending: deque[Future[R]] = deque()
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) == ahead:
                results.append(pending.popleft().result())
        return results + [future.result() for future in pending]
    finally:
        pool.shutdown(cancel_futures=True)
