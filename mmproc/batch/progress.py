"""A job's running totals, and how they are shown."""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from mmproc.batch.failures import Failure

_LINE_SECONDS = 10


@dataclass
class Summary:
    """Rows and errors count earlier runs too. The rest are those of this run."""

    rows: int = 0
    resumed: int = 0
    """Rows that earlier runs had finished."""
    errors: Counter[str] = field(default_factory=Counter)
    """Failed rows by error code."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cut_short: int = 0
    """Rows with an answer that ended for want of tokens."""
    seconds: float = 0
    waited_seconds: float | None = None
    """How long the model stood idle between rows for want of prepared ones. None if no model ran."""
    failures: dict[str, str] = field(default_factory=dict, repr=False)
    """Each failed row's message by id. Only a dry run fills it: other jobs have them in their output."""

    @property
    def failed(self) -> int:
        return sum(list(self.errors.values()))  # a copy, since the progress thread reads it too

    @property
    def succeeded(self) -> int:
        return self.rows - self.failed

    def __str__(self) -> str:
        earlier = f" ({self.resumed:,} from earlier runs)" if self.resumed else ""
        lines = [f"{self.rows:,} rows{earlier}: {self.succeeded:,} succeeded, {self.failed:,} failed"]
        lines += [f"  {code}: {count:,}" for code, count in self.errors.most_common()]
        generated = f" and {self.completion_tokens:,} completion tokens" if self.completion_tokens else ""
        lines.append(f"{self.prompt_tokens:,} prompt tokens{generated} in {_clock(self.seconds)}")
        if self.cut_short:
            lines.append(f"The token limit cut {self.cut_short:,} of the answers short.")
        if self.waited_seconds is not None and self.waited_seconds < max(0.1, 0.02 * self.seconds):
            lines.append("The model did not wait for preprocessing.")
        elif self.waited_seconds is not None:
            lines.append(
                f"The model waited {self.waited_seconds:,.1f} s for preprocessing; more workers may help."
            )
        return "\n".join(lines)


def tally(
    summary: Summary, failure: Failure | None, prompt_tokens: int = 0, completion_tokens: int = 0
) -> None:
    summary.rows += 1
    summary.prompt_tokens += prompt_tokens
    summary.completion_tokens += completion_tokens
    if failure:
        summary.errors[failure.code] += 1


@contextmanager
def show_progress(summary: Summary, total: int | None) -> Iterator[None]:
    """Follow `summary` on standard error: a bar on a terminal, else a line now and then."""
    started = time.monotonic()

    def status() -> str:
        elapsed, done = max(time.monotonic() - started, 1e-6), summary.rows - summary.resumed
        parts = [f"{summary.rows:,}{'' if total is None else f'/{total:,}'} rows"]
        if summary.failed:
            parts.append(f"{summary.failed:,} failed")
        parts.append(f"{(summary.prompt_tokens + summary.completion_tokens) / elapsed:,.0f} tokens/s")
        if summary.completion_tokens:
            parts[-1] += f" ({summary.completion_tokens / elapsed:,.1f} generated)"
        if total is not None and done:
            parts.append(f"{_clock((total - summary.rows) * elapsed / done)} left")
        return ", ".join(parts)

    def bar() -> Table:
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(total, summary.rows, width=20), status())
        return line

    def print_lines() -> None:
        print(status(), file=sys.stderr, flush=True)
        while not over.wait(_LINE_SECONDS):
            print(status(), file=sys.stderr, flush=True)
        print(status(), file=sys.stderr, flush=True)

    console = Console(stderr=True)
    if console.is_interactive:
        with Live(console=console, get_renderable=bar, redirect_stdout=False):
            yield
        return
    over = threading.Event()
    printer = threading.Thread(target=print_lines, daemon=True)
    printer.start()
    try:
        yield
    finally:
        over.set()
        printer.join()


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
