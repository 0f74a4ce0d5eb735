"""Feeds prepared rows to a back end, here or in a Ray actor, and judges whether each answer is whole."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, Generic, TypeVar

from mmproc.backends.base import Backend, BackendSpec, Outcome, Prepared
from mmproc.batch.cells import to_json
from mmproc.batch.pool import WorkerPool
from mmproc.batch.prepare import Preparer
from mmproc.batch.progress import Summary
from mmproc.batch.rows.row import Row
from mmproc.errors import DeviceError
from mmproc.protocols.config.fields import answer_pattern, json_schema
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.config.tools import tool_use
from mmproc.protocols.loops import find_loop
from mmproc.protocols.openai.responses import ANSWER_CUT, ANSWER_LOOPED, ChatCompletion, Failure

_OPEN_A_CALL = "<[{"  # every family's tool call starts with one of these

_STOP_LOOPS = GenerationConfig(stop_loops=True)

Key = TypeVar("Key")

_MOST_BYTES_IN_FLIGHT = 2 * 2**30  # an engine keeps a request's pixels, to recompute it after a preemption


@contextmanager
def answer_locally(
    rows: Iterator[Row], preparer: Preparer, backend: BackendSpec, summary: Summary
) -> Iterator[Iterator[tuple[Row, Outcome]]]:
    """Start the workers and the back end, and give each row with its outcome, as they finish."""
    # In this order, the workers prepare the first rows while the weights load.
    with WorkerPool(preparer, rows) as pool, closing(backend.start(preparer.processor)) as started:
        yield _outcomes(pool, Answerer(started, summary), summary)


def _outcomes(
    pool: WorkerPool[Prepared], answerer: Answerer[Row], summary: Summary
) -> Iterator[tuple[Row, Outcome]]:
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


class Answerer(Generic[Key]):
    """Feeds a back end: it bounds the bytes in flight, and times how long the back end has no rows.

    The caller gives each row a key of its own choosing, and gets that back with the outcome. A `summary`
    is kept told of what is running.
    """

    def __init__(self, backend: Backend, summary: Summary | None = None) -> None:
        self.waited_seconds = 0.0
        """The total time between running out of rows and getting the next."""
        self._backend = backend
        self._summary = summary
        self._request_ids = itertools.count()
        self._in_flight: dict[int, tuple[Key, Prepared]] = {}
        self._last_step_ended: float | None = None

    @property
    def idle(self) -> bool:
        return not self._in_flight

    @property
    def has_room(self) -> bool:
        if self.idle:
            return True
        nbytes = sum(row.nbytes for _, row in self._in_flight.values())
        return self._backend.wants_rows and nbytes < _MOST_BYTES_IN_FLIGHT

    def add(self, key: Key, row: Prepared | Failure) -> Failure | None:
        """Start on a row. Returns the failure if it had already failed, or if the back end refuses it."""
        if isinstance(row, Failure):
            return row
        row = row._replace(config=_stopping_loops(row.config))
        request_id = next(self._request_ids)
        try:
            self._backend.add(request_id, row)
        except DeviceError:
            raise
        except Exception as error:  # even a bug: else this row would end every run of the job
            return Failure.of(error)
        if self.idle and self._last_step_ended is not None:
            self.waited_seconds += time.monotonic() - self._last_step_ended
        self._in_flight[request_id] = key, row
        self._show_running()
        return None

    def step(self) -> Iterator[tuple[Key, Outcome]]:
        """Let the back end work once, and give the outcome of each row that it finished."""
        for request_id, outcome in self._backend.step():
            key, row = self._in_flight.pop(request_id)
            if not isinstance(outcome, Failure) and row.readout is not None:  # never cut short
                _fit_to_row(outcome, row, self._backend.settings)
            elif not isinstance(outcome, Failure):
                failure = loop_failure(outcome, row.config) or cut_failure(
                    outcome, row.config, self._backend.context_length
                )
                _fit_to_row(outcome, row, self._backend.settings)
                outcome = failure or outcome
            yield key, outcome
        self._show_running()
        self._last_step_ended = time.monotonic()

    def _show_running(self) -> None:
        if self._summary is not None:
            self._summary.running = len(self._in_flight), self._backend.tokens_so_far


def _stopping_loops(config: GenerationConfig) -> GenerationConfig:
    """A job's default, which is in no digest. Whoever forbids an answer to end has asked for its loop."""
    forces_length = config.ignore_eos or config.min_new_tokens or config.min_length
    return config if forces_length else config.with_defaults(_STOP_LOOPS)


def _fit_to_row(completion: ChatCompletion, row: Prepared, settings: Mapping[str, Any]) -> None:
    """Add what is the same for every back end."""
    completion["provenance"] = {**settings, **row.provenance}  # the job moves it into the line
    if json_schema(row.config.response_format) is not None:
        _add_parsed(completion)
    if row.as_function_call:
        _use_function_call(completion)
    if row.changes:
        completion["changes"] = [*row.changes, *completion.get("changes", ())]


def _use_function_call(completion: ChatCompletion) -> None:
    """Answer a row that offered `functions` in that older form."""
    for choice in completion["choices"]:
        if calls := choice["message"].pop("tool_calls", None):
            choice["message"]["function_call"] = calls[0]["function"]
        if choice["finish_reason"] == "tool_calls":
            choice["finish_reason"] = "function_call"


def _add_parsed(completion: ChatCompletion) -> None:
    """Give each whole answer its `parsed` value, as OpenAI's client does."""
    for choice in completion["choices"]:
        if choice["finish_reason"] == "stop":
            with suppress(ValueError, RecursionError):  # a stop string may have ended it early
                choice["message"]["parsed"] = to_json(json.loads(choice["message"]["content"] or ""))


def loop_failure(completion: ChatCompletion, config: GenerationConfig) -> Failure | None:
    """The failure of an answer that was stopped in a loop, or that a back end let run on in one."""
    if not config.stop_loops:
        return None
    for choice in completion["choices"]:
        message, was_stopped = choice["message"], choice["finish_reason"] == "repetition"
        loop = find_loop(message["content"] or "")
        if loop is None and choice["finish_reason"] in (
            "length",
            "repetition",
        ):  # it may never have left its thought
            loop = find_loop(str(message.get("reasoning_content") or ""))
        if loop or was_stopped:
            what = f"{loop.unit[:60]!r} {loop.repeats:,} times" if loop else "itself"
            tokens = completion["usage"]["completion_tokens"]
            return Failure(ANSWER_LOOPED, f"the answer repeats {what} (after {tokens:,} tokens)", completion)
    return None


def cut_failure(
    completion: ChatCompletion, config: GenerationConfig, context_length: int | None = None
) -> Failure | None:
    """The failure of an answer that is not whole, unless it is prose that the user's own limit cut.

    `config` holds only what the user set, with none of the checkpoint's defaults.
    """
    cut = [choice["message"] for choice in completion["choices"] if choice["finish_reason"] == "length"]
    has_schema = json_schema(config.response_format) is not None
    if cut and not _reached_own_limit(completion["usage"], len(cut), config, context_length):
        why = "a limit that you did not set cut the answer: the context, or the model's or server's default"
    elif cut and has_schema:
        why = "the token limit cut the answer's JSON"
    elif cut and answer_pattern(config.response_format) is not None:
        why = "the token limit cut the answer before it matched its regex or choice"
    elif any(_may_be_calling(message, config) for message in cut):
        why = "the token limit cut a tool call"
    elif has_schema and any(_lacks_json(choice["message"]) for choice in completion["choices"]):
        why = "a stop string or token ended the answer before its JSON was whole"
    else:
        return None
    return Failure(
        ANSWER_CUT, f"{why} (after {completion['usage']['completion_tokens']:,} tokens)", completion
    )


def _reached_own_limit(
    usage: Mapping[str, int], num_cut: int, config: GenerationConfig, context_length: int | None
) -> bool:
    prompt = usage["prompt_tokens"]
    limits = [config.max_new_tokens, config.max_length and config.max_length - prompt]
    limit = min((each for each in limits if each is not None), default=None)
    if limit is None or (context_length is not None and prompt + limit > context_length):
        return False
    # Some servers count a thought's tokens only in the total.
    generated = max(usage["completion_tokens"], (usage.get("total_tokens") or 0) - prompt)
    return generated >= limit * num_cut


def _may_be_calling(message: Mapping[str, Any], config: GenerationConfig) -> bool:
    """Whether a cut answer is other than plain prose. An unfinished call is left in the text, or lost."""
    use = tool_use(config)
    if not use.functions:
        return False
    text = message["content"] or ""
    has_calls = use.mode == "required" or message.get("tool_calls")
    return (
        bool(has_calls) or not text.strip() or any(mark in text for mark in (*_OPEN_A_CALL, *use.functions))
    )


def _lacks_json(message: Mapping[str, Any]) -> bool:
    if message.get("tool_calls"):
        return False
    try:
        json.loads(message["content"] or "")
    except (ValueError, RecursionError):
        return True
    return False
