"""The engine's thread count beside other processes."""

import os
import sys
from contextlib import nullcontext

import pytest
import torch

from mmproc.generation.device import threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/stat")


def test_threads_give_way_to_busy_processes_and_come_back(monkeypatch, tmp_path):
    statistics, clock = tmp_path / "stat", {"now": 0, "own": 0, "user": 0, "nice": 0}

    def pass_a_second(running=9, **cores):
        for name, busy in {"now": 1, **cores}.items():
            clock[name] += busy
        ticks = {name: round(clock[name] * os.sysconf("SC_CLK_TCK")) for name in ("user", "nice")}
        elsewhere = f"cpu9 {clock['now'] * 1000} 0 0 0"
        ours = f"cpu2 {ticks['user']} {ticks['nice']} 0 0"
        statistics.write_text(f"cpu 0 0 0 0\n{ours}\n{elsewhere}\nintr 1\nprocs_running {running}\n")

    def threads_after(is_idle=False, **cores):
        with nullcontext() if is_idle else budget.limit():
            pass_a_second(**cores)
        with budget.limit():
            inside = counts[-1]
        assert counts[-1] == 4
        return inside

    counts = [4]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    monkeypatch.setattr(threads, "_STATISTICS", statistics)
    monkeypatch.setattr(threads, "monotonic", lambda: clock["now"])
    monkeypatch.setattr(threads, "process_time", lambda: clock["own"])
    pass_a_second()
    budget = threads.ThreadBudget()
    assert threads_after(user=4, own=3.9) == 4
    assert threads_after(user=4, own=3.5) == 3
    assert threads_after(user=4, own=0.1) == 1
    assert threads_after(user=1, own=1, nice=3) == 4
    assert threads_after(user=4, running=1) == 4  # they were busy, and have ended
    assert threads_after(user=4, is_idle=True) == 4  # such as the client, while it made its request
    assert threads_after(user=4, own=2) == 2
    assert threads_after(user=4, is_idle=True) == 2
