"""A job's running totals, and how they are shown."""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple, Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from mmproc.backends.base import Prepared
from mmproc.processing.items.soundtracks import is_sound_left_out
from mmproc.protocols.openai.responses import ChatCompletion, Failure

_LINE_SECONDS = 10


class Projection(NamedTuple):
    """The whole job, as a sample of its rows suggests."""

    rows: int
    seconds: float
    """Without the loading of the model."""
    prompt_tokens: int
    completion_tokens: int

    def __str__(self) -> str:
        tokens = f"{self.prompt_tokens:,} prompt and {self.completion_tokens:,} completion tokens"
        return f"Projected for all {self.rows:,} rows: about {_clock(self.seconds)}, with {tokens}."


@dataclass
class Summary:
    """A job's totals. Counts of rows include earlier runs; tokens and times are of this run alone."""

    rows: int = 0
    resumed: int = 0
    """Rows that earlier runs had finished."""
    errors: Counter[str] = field(default_factory=Counter)
    """Failed rows by error code."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cut_short: int = 0
    """Rows with an answer that ended for want of tokens. Some may have failed for it."""
    seconds: float = 0
    waited_seconds: float | None = None
    """How long the model stood idle between rows for want of prepared ones. None if no model ran."""
    failures: dict[str, str] = field(default_factory=dict, repr=False)
    """Each failed row's message by id. Only a dry run fills it: other jobs have them in their output."""
    without_media: int = 0
    """Rows whose `image` or `video` is null, so that the model gets their text alone."""
    without_sound: int = 0
    """Rows of this run with a video whose sound the model did not get, though it was not turned off."""
    unsampled: int = 0
    """Rows that a job with `sample` has left for a later run."""
    projection: Projection | None = None
    """Of a job with `sample`, from the rows that this run answered."""
    running: tuple[int, int] = field(default=(0, 0), repr=False)
    """While the job runs: the requests that the model has now, and their tokens so far."""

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
        if self.without_sound:
            lines.append(
                f"A video's sound was left out of {self.without_sound:,} of the rows: see their changes."
            )
        if self.without_media:
            lines.append(
                f"{self.without_media:,} of the rows have no media (null), so the model sees text alone."
            )
        if self.waited_seconds is not None:
            lines.append(_describe_wait(self.waited_seconds, self.seconds))
        if self.projection:
            lines.append(str(self.projection))
        if self.unsampled:
            lines.append(
                f"The sample is kept. Without --sample, the job runs the other {self.unsampled:,} rows."
            )
        return "\n".join(lines)


def project(summary: Summary, job_rows: int, seconds: float) -> None:
    """Scale this run's rows, which took the model `seconds`, up to the whole job."""
    summary.unsampled = job_rows - summary.rows
    if summary.prompt_tokens:
        scale = job_rows / (summary.rows - summary.resumed)
        tokens = round(scale * summary.prompt_tokens), round(scale * summary.completion_tokens)
        summary.projection = Projection(job_rows, scale * seconds, *tokens)


def count_prepared(summary: Summary, outcome: Prepared | Failure) -> None:
    summary.rows += 1
    if isinstance(outcome, Failure):
        summary.errors[outcome.code] += 1
    else:
        summary.prompt_tokens += outcome.num_tokens
        summary.without_sound += _lacks_sound(outcome.changes)


def count_answer(summary: Summary, completion: ChatCompletion | None, failure: Failure | None) -> None:
    """A row whose answer was cut may have both."""
    summary.rows += 1
    if failure:
        summary.errors[failure.code] += 1
    if completion:
        summary.prompt_tokens += completion["usage"]["prompt_tokens"]
        summary.completion_tokens += completion["usage"]["completion_tokens"]
        summary.without_sound += _lacks_sound(completion.get("changes", ()))


def _lacks_sound(changes: Sequence[str]) -> bool:
    return any(map(is_sound_left_out, changes))


class Progress:
    """What a job is doing now. If `shown`, it is followed on standard error for as long as it is entered.

    A terminal gets a bar. A pipe gets a line for each phase, and another now and then while rows run.
    """

    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._phase = "reading the input"
        self._counting: tuple[Summary, int | None] | None = None
        self._started = time.monotonic()
        self._prints_lines = False
        self._last_printed: tuple[str, int | None] | None = None
        self._lock = threading.RLock()
        self._ending = ExitStack()

    def __enter__(self) -> Self:
        if not self._shown:
            return self
        console = Console(stderr=True)
        if console.is_interactive:
            self._ending.enter_context(Live(console=console, get_renderable=self._bar, redirect_stdout=False))
        else:
            self._ending.enter_context(self._printing_lines())
        return self

    def __exit__(self, *exception: object) -> None:
        self._ending.close()

    def enter(self, phase: str, summary: Summary | None = None, total: int | None = None) -> None:
        """Go on to a phase. With a `summary`, it is one in which rows finish."""
        with self._lock:
            self._print_if_new()
            self._phase = phase
            self._counting = None if summary is None else (summary, total)
            self._started = time.monotonic()
            self._print_if_new()

    @contextmanager
    def _printing_lines(self) -> Iterator[None]:
        job_ended = threading.Event()
        printer = threading.Thread(target=self._print_until, args=[job_ended], daemon=True)
        self._prints_lines = True
        self._print_if_new()
        printer.start()
        try:
            yield
        finally:
            job_ended.set()
            printer.join()
            self._print_if_new()

    def _print_until(self, job_ended: threading.Event) -> None:
        while not job_ended.wait(_LINE_SECONDS):
            self._print_if_new(or_running=True)

    def _print_if_new(self, or_running: bool = False) -> None:
        with self._lock:
            state = self._phase, self._counting[0].rows if self._counting else None
            is_running = or_running and self._counting is not None and self._counting[0].running[0] > 0
            if self._prints_lines and (is_running or state != self._last_printed):
                print(self._line(), file=sys.stderr, flush=True)
                self._last_printed = state

    def _bar(self) -> Table:
        summary, total = self._counting or (Summary(), None)
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(total, summary.rows, width=20), self._line())
        return line

    def _line(self) -> str:
        counting = self._counting
        if counting is None:
            return self._phase
        return f"{self._phase}: {_status(*counting, elapsed=max(time.monotonic() - self._started, 1e-6))}"


def _status(summary: Summary, total: int | None, elapsed: float) -> str:
    """Such as `120/300 rows, 1 failed, 8 running, 950 tokens/s (41.5 generated), 0:02:10 left`."""
    parts = [f"{summary.rows:,} rows" if total is None else f"{summary.rows:,}/{total:,} rows"]
    if summary.failed:
        parts.append(f"{summary.failed:,} failed")
    running, written = summary.running
    if running:
        parts.append(f"{running:,} running" + (f" ({written:,} tokens so far)" if written else ""))

    generated = summary.completion_tokens + written
    if tokens := summary.prompt_tokens + generated:
        of_answers = f" ({generated / elapsed:,.1f} generated)" if generated and summary.prompt_tokens else ""
        parts.append(f"{tokens / elapsed:,.0f} tokens/s{of_answers}")

    rows_this_run = summary.rows - summary.resumed
    if total is not None and rows_this_run:
        parts.append(f"{_clock((total - summary.rows) * elapsed / rows_this_run)} left")
    elif elapsed >= 1:
        parts.append(f"{_clock(elapsed)} elapsed")
    return ", ".join(parts)


def _describe_wait(waited_seconds: float, job_seconds: float) -> str:
    if waited_seconds < max(0.1, 0.02 * job_seconds):
        return "The model did not wait for preprocessing."
    return f"The model waited {waited_seconds:,.1f} s for preprocessing; more workers may help."


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
