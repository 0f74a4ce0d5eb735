"""Keeps torch's threads off cores that other processes are using.

The threads of one operation wait for each other by spinning. If one of them has to share its core, every
operation waits for the scheduler, and two threads become several times slower than one.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic, process_time
from typing import NamedTuple

import torch

_STATISTICS = Path("/proc/stat")
_USER, _SYSTEM = 0, 2  # its columns
_WINDOW_SECONDS = 0.15  # the kernel counts in hundredths of a second


class _Usage(NamedTuple):
    """A reading of the kernel's counters."""

    seconds: float
    others_seconds: float
    """The CPU time that other processes have had on this one's cores."""
    others_running: int
    """The threads that run or wait for a core at this moment, anywhere, besides the one that asks."""


class ThreadBudget:
    """Lowers torch's thread count while other processes keep cores busy. It does so on Linux only."""

    def __init__(self) -> None:
        self._last = _read_usage() if _STATISTICS.exists() and hasattr(os, "sched_getaffinity") else None
        self._taken_cores = 0
        self._left_at = monotonic()

    @contextmanager
    def limit(self) -> Iterator[None]:
        """Inside, torch has no more threads than there were free cores a moment ago."""
        self._update()
        wanted = allowed = torch.get_num_threads()
        if self._taken_cores:
            allowed = min(wanted, max(1, len(os.sched_getaffinity(0)) - self._taken_cores))
        try:
            if allowed < wanted:
                torch.set_num_threads(allowed)
            yield
        finally:
            if allowed < wanted:
                torch.set_num_threads(wanted)
            self._left_at = monotonic()

    def _update(self) -> None:
        if self._last is None or monotonic() - self._last.seconds < _WINDOW_SECONDS:
            return
        before, now = self._last, _read_usage()
        busy = (now.others_seconds - before.others_seconds) / (now.seconds - before.seconds)
        # A busy process that shares a core with one of these threads gets only half of it.
        taken = int(min(busy, now.others_running) + 0.6)
        if now.seconds - self._left_at > _WINDOW_SECONDS:
            # What ran while the engine was idle may be long over, and the one that runs now only its client.
            taken = min(taken, self._taken_cores)
        self._taken_cores, self._last = taken, now


def _read_usage() -> _Usage:
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = {name: values for name, *values in map(str.split, _STATISTICS.read_text().splitlines())}
    # User and system time. Work at a low priority has a column of its own, and gives way to this process.
    ticks = sum(int(rows[core][_USER]) + int(rows[core][_SYSTEM]) for core in ours if core in rows)
    running = int(rows.get("procs_running", ["1"])[0])
    return _Usage(monotonic(), ticks / os.sysconf("SC_CLK_TCK") - process_time(), max(running - 1, 0))
