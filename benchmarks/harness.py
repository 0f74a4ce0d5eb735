"""What the parts share: settings, timing in turn, memory, equality checks and tables."""

from __future__ import annotations

import gc
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from benchmarks.checkpoints import find

T = TypeVar("T")

DOCS = Path(__file__).parents[1] / "docs"
UPDATE_DOCS = "MMPROC_BENCHMARKS_UPDATE_DOCS"  # an environment variable, so that it reaches every process


@dataclass(frozen=True)
class Settings:
    """What the command line passes to each part's `run`."""

    checkpoints: Path | None = None
    quick: bool = False
    """Measure as little as possible, to see that a part works."""

    def checkpoint(self, family: str) -> str:
        """The family's folder under `checkpoints` if there is one, else its hub id or a stand-in."""
        if self.checkpoints and (self.checkpoints / family).is_dir():
            return str(self.checkpoints / family)
        return find(family)

    def rounds(self, usual: int) -> int:
        return 1 if self.quick else usual


def time_in_turn(
    peers: Mapping[str, Callable[[], object]], rounds: int = 5, turn_seconds: float = 0.15
) -> dict[str, float]:
    """Each peer's median wall time for a call, in seconds. Warm them up first, by checking their outputs.

    The peers take turns, so a slow spell of the machine falls on all. A turn is one call, or as many as
    fill `turn_seconds`.
    """
    samples: dict[str, list[float]] = {name: [] for name in peers}
    gc.collect()
    for _ in range(rounds):
        for name, call in peers.items():
            now = time.perf_counter()
            deadline = now + turn_seconds
            while now <= deadline:
                start = now
                call()
                now = time.perf_counter()
                samples[name].append(now - start)
    return {name: statistics.median(times) for name, times in samples.items()}


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Hold this thread, and the threads and processes that it starts, to `count` cores."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    """Call a module-level function in a fresh interpreter, whose memory nothing else has touched."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def added_memory(call: Callable[[], object]) -> int:
    """How far resident memory rises, at its peak, during `call`."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present size
    before = peak_memory()
    call()
    return peak_memory() - before


def require_equal(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """Stop the run unless both hold the same keys, shapes and values."""
    if ours.keys() != theirs.keys():
        raise AssertionError(f"the outputs have different keys: {sorted(ours)} and {sorted(theirs)}")
    for key in ours:
        if not np.array_equal(ours[key], theirs[key]):
            np.testing.assert_array_equal(np.asarray(ours[key]), np.asarray(theirs[key]), err_msg=key)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown. With --update-docs it also replaces the page's table of this title, or is appended."""
    lines = [header, ["---"] * len(header), *rows]
    table = f"### {title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    print(f"\n{table}", end="", flush=True)
    if os.environ.get(UPDATE_DOCS):
        page = DOCS / "benchmarks.md"
        old = re.compile(rf"^### {re.escape(title)}\n\n(\|.*\n)+", re.MULTILINE)
        text, replaced = old.subn(lambda _: table, page.read_text("utf-8"))
        page.write_text(text if replaced else f"{text}\n{table}", "utf-8")


def headline(work: str, speed: str, memory: str = "") -> None:
    """With --update-docs, put figures in the row of the README's table that starts with `work`."""
    if os.environ.get(UPDATE_DOCS):
        page = DOCS.parent / "README.md"
        row = re.compile(rf"^(\| {re.escape(work)}[^|]*\|[^|]*\|).*", re.MULTILINE)
        cells = f" {speed} | {memory} |" if memory else f" {speed} | |"
        text, replaced = row.subn(lambda found: found[1] + cells, page.read_text("utf-8"))
        if replaced != 1:
            raise AssertionError(f"{replaced} rows of the README start with {work!r}")
        page.write_text(text, "utf-8")


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{2 if seconds < 0.001 else 1 if seconds < 0.1 else 0}f} ms"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.{2 if size < 1e6 else 1 if size < 1e7 else 0}f} MB"


def ratio(value: float) -> str:
    return f"{value:.{2 if value < 2 else 1}f}×"
