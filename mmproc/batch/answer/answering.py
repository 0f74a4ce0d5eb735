"""The part of a job that answers prepared rows, in this process or in a Ray actor.

To answer rows in another way, subclass `Backend` and hand the job a `BackendSpec` of it.
"""

from __future__ import annotations

import itertools
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from mmproc.batch.cells import to_json
from mmproc.batch.failures import cut_failure
from mmproc.batch.job_options import JobOptions
from mmproc.batch.prepare.preparing import Prepared, Preparer, RowPacker
from mmproc.errors import DeviceError
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.fields import json_schema
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.openai.responses import ChatCompletion, Failure

Outcome = ChatCompletion | Failure
Key = TypeVar("Key")

_MOST_BYTES_IN_FLIGHT = 2 * 2**30  # an engine keeps a request's pixels, to recompute it after a preemption


class Backend(ABC):
    """Something that answers many rows at once. One thread calls it."""

    context_length: int | None = None
    """The most tokens of a prompt and its answer together, where it knows that."""

    @classmethod
    def packer(
        cls, processor: MultiModalProcessor, job: JobOptions, options: Mapping[str, Any]
    ) -> RowPacker | None:
        """How the workers are to pack its rows, or None if it takes `ModelInputs`."""
        return None

    @classmethod
    def digested(cls, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those of its options that the job's digest is to see."""
        return options

    @classmethod
    def gpus(cls, options: Mapping[str, Any]) -> int:
        """How many GPUs one of them takes on Ray."""
        return 1

    @abstractmethod
    def __init__(self, model: str | MultiModalProcessor, options: Mapping[str, Any]) -> None:
        """Get ready, or raise `MMProcError`. `model` is the job's processor; in a Ray pipeline, a name."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """What each line records of it: its `backend`, and its `dtype` and `quantization` where known."""
        return {"backend": type(self).__name__}

    @property
    @abstractmethod
    def wants_rows(self) -> bool:
        """Whether one more row would help to keep it busy."""

    @abstractmethod
    def add(self, request_id: int, row: Prepared) -> None:
        """Start on a row, without waiting. Any exception but `DeviceError` fails this row alone."""

    @abstractmethod
    def step(self) -> Iterable[tuple[int, Outcome]]:
        """Work or wait for a moment, and give the rows that ended, by id. An exception aborts the job."""

    @abstractmethod
    def close(self) -> None:
        """Free what it holds. Unfinished rows are dropped."""


@dataclass(frozen=True)
class BackendSpec:
    """Which back end a job uses, and with what options. It pickles, so a Ray actor can start one from it."""

    kind: type[Backend]
    options: Mapping[str, Any] = field(repr=False)  # one may be a token or a key
    processor_options: Mapping[str, Any] | None = field(default=None, repr=False)
    """For an actor, which has only the model's name: how to load the processor that the job has."""

    def set_up(self, preparer: Preparer) -> None:
        """Have the preparer make rows of the form that this back end takes."""
        preparer.packer = self.kind.packer(preparer.processor, preparer.options, self.options)

    def start(self, model: str | MultiModalProcessor) -> Backend:
        if isinstance(model, str) and self.processor_options is not None:
            model = MultiModalProcessor.from_pretrained(model, **self.processor_options)
        return self.kind(model, self.options)


class _InFlight(NamedTuple):
    key: Any
    nbytes: int
    config: GenerationConfig
    as_function_call: bool
    changes: Sequence[str]
    provenance: Mapping[str, Any]


class Answerer(Generic[Key]):
    """Feeds a back end: it bounds the bytes in flight, and times how long the back end has no rows.

    The caller gives each row a key of its own choosing, and gets that back with the outcome.
    """

    def __init__(self, backend: Backend) -> None:
        self.waited_seconds = 0.0
        """The total time between running out of rows and getting the next."""
        self._backend = backend
        self._request_ids = itertools.count()
        self._in_flight: dict[int, _InFlight] = {}
        self._last_step_ended: float | None = None

    @property
    def idle(self) -> bool:
        return not self._in_flight

    @property
    def has_room(self) -> bool:
        if self.idle:
            return True
        nbytes = sum(row.nbytes for row in self._in_flight.values())
        return self._backend.wants_rows and nbytes < _MOST_BYTES_IN_FLIGHT

    def add(self, key: Key, row: Prepared | Failure) -> Failure | None:
        """Start on a row. Returns the failure if it had already failed, or if the back end refuses it."""
        if isinstance(row, Failure):
            return row
        request_id = next(self._request_ids)
        try:
            self._backend.add(request_id, row)
        except DeviceError:
            raise
        except Exception as error:  # even a bug: else this row would end every run of the job
            return Failure.of(error)
        if self.idle and self._last_step_ended is not None:
            self.waited_seconds += time.monotonic() - self._last_step_ended
        provenance = {**self._backend.settings, **row.provenance}
        self._in_flight[request_id] = _InFlight(
            key, row.nbytes, row.config, row.as_function_call, row.changes, provenance
        )
        return None

    def step(self) -> Iterator[tuple[Key, Outcome]]:
        """Let the back end work once, and give the outcome of each row that it finished."""
        for request_id, outcome in self._backend.step():
            row = self._in_flight.pop(request_id)
            if not isinstance(outcome, Failure):
                failure = cut_failure(outcome, row.config, self._backend.context_length)
                _fit_to_row(outcome, row)
                outcome = failure or outcome
            yield row.key, outcome
        self._last_step_ended = time.monotonic()


def _fit_to_row(completion: ChatCompletion, row: _InFlight) -> None:
    """Add what is the same for every back end."""
    completion["provenance"] = dict(row.provenance)  # the job moves it out of the body, into the line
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
