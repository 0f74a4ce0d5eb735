"""Rows that ask the model several times, each time knowing the earlier answers.

A `Program` takes a row's turns in the workers. Between two turns, its questions go to the back end among
those of other rows. Only the last turn writes a line, so a row that was interrupted starts again.
"""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mmproc.backends.base import BackendSpec, Outcome, Prepared
from mmproc.batch.answer import Answerer
from mmproc.batch.pool import WorkerPool
from mmproc.batch.prepare import Preparer
from mmproc.batch.progress import Summary
from mmproc.batch.rows.row import Row
from mmproc.errors import RequestError
from mmproc.protocols.openai.responses import Failure, heading

_EARLIER = "mmproc.earlier"  # the field in which a row takes its state and answers to its next turn
_ROWS_AHEAD_OF_A_WORKER = 16  # enough that downloads overlap
# A CPU takes seconds over each picture, and reads all that it is given before it answers much. With more rows
# than this the first results come late, and an interruption loses them all. A few still share each step.
_ROWS_ON_A_CPU = 4
_WAIT_SECONDS = 0.02  # for one pool, before looking at the other
_USAGE = ("prompt_tokens", "completion_tokens", "total_tokens")


class Ask(NamedTuple):
    """A turn that ends in questions."""

    questions: Sequence[Prepared]
    state: Any
    """For the next turn, which may be in another process."""


class Result(NamedTuple):
    """A row's last turn."""

    choices: Sequence[Mapping[str, Any]]
    """The answers that it was made of, as in a chat completion."""
    fields: Mapping[str, Any]
    """For its line of the output, ready for JSON."""
    changes: Sequence[str] = ()


class Program(ABC):
    """What a job does with each row, in place of one request. It pickles."""

    @property
    @abstractmethod
    def digested(self) -> Any:
        """JSON for all of it that shapes results, so that a job is not resumed with another."""

    @abstractmethod
    def turn(
        self, preparer: Preparer, row: Mapping[str, Any], state: Any, answers: Sequence[Outcome]
    ) -> Ask | Result | Failure:
        """Go on with the outcomes of the last turn's questions, in order. At first `state` is None."""


class _Turn(NamedTuple):
    ending: Ask | Result
    provenance: Mapping[str, Any]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.ending.questions) if isinstance(self.ending, Ask) else 0


class _TurnTaker:
    """A worker's task."""

    def __init__(self, program: Program, preparer: Preparer) -> None:
        self.options, self.media_policy = preparer.options, preparer.media_policy
        self._program = program
        self._preparer = preparer

    def __call__(self, row: Any) -> _Turn | Failure:
        if not isinstance(row, dict):
            raise RequestError(f"a row must be an object, got {type(row).__name__}")
        row = self._preparer.with_document_downloaded(row)
        state, answers = row.pop(_EARLIER, (None, ()))
        provenance = self._preparer.files_of([row])[0] if state is None else {}
        ending = self._program.turn(self._preparer, row, state, answers)
        if isinstance(ending, Failure):
            return ending
        return _Turn(ending, provenance | self._preparer.document_of(row) if state is None else {})


@dataclass
class _OpenRow:
    row: Row
    provenance: dict[str, Any] = field(default_factory=dict)
    usage: Counter[str] = field(default_factory=Counter)
    state: Any = None
    answers: dict[int, Outcome] = field(default_factory=dict)
    num_questions: int = 0


class _Turns:
    """A pool of workers that is handed rows one at a time."""

    def __init__(self, pool: WorkerPool[_Turn]) -> None:
        self.pool = pool
        self.count = 0
        """Rows that were added and are not yet taken."""
        self._waiting = deque[Row]()

    def add(self, row: Row) -> None:
        self._waiting.append(row)
        self.count += 1

    def take(self, timeout: float) -> tuple[Row, _Turn | Failure] | None:
        self.pool.refill(self._waiting.popleft() for _ in range(len(self._waiting)))
        ready = self.pool.take(timeout)
        self.count -= ready is not None
        return ready


class ProgramRunner:
    """Takes rows through their turns, here or in a Ray actor. Rows in it must have distinct ids.

    Later turns have workers of their own. In one queue, a row that needs only its last turn would wait behind
    all the new rows that wait for the model.
    """

    def __init__(
        self, program: Program, preparer: Preparer, backend: BackendSpec, summary: Summary | None = None
    ) -> None:
        self._model_name = preparer.processor.checkpoint.name
        self._most_ahead = _ROWS_AHEAD_OF_A_WORKER * preparer.options.workers
        self._open: dict[str, _OpenRow] = {}
        self._unsent = deque[tuple[tuple[str, int], Prepared]]()  # by the row's id and the question's index
        task = _TurnTaker(program, preparer)
        with ExitStack() as stack:
            self._first, self._later = (_Turns(stack.enter_context(WorkerPool(task, iter(())))) for _ in "12")
            self._backend = stack.enter_context(closing(backend.start(preparer.processor)))
            self.answerer = Answerer[tuple[str, int]](self._backend, summary)
            self._started = stack.pop_all()
        self._takes_few = self._backend.is_on_cpu and not backend.options.get("max_num_seqs")

    def close(self) -> None:
        self._started.close()

    @property
    def idle(self) -> bool:
        return not self._open

    @property
    def wants_rows(self) -> bool:
        return self._first.count < self._most_ahead and self._later.count < self._most_ahead

    def add(self, row: Row) -> None:
        self._open[row.id] = _OpenRow(row)
        self._first.add(row)

    def step(self) -> Iterator[tuple[Row, Outcome]]:
        """Feed the back end and let it work once, or wait a moment. Gives the rows that ended."""
        wait = _WAIT_SECONDS if self.answerer.idle else 0  # a busy model never waits for a turn
        while ready := self._later.take(wait):
            yield from self._after_turn(*ready)
            wait = 0
        while self.answerer.has_room:
            if self._unsent:
                key, question = self._unsent.popleft()
                if failure := self.answerer.add(key, question):
                    self._record(*key, failure)
            elif self._may_begin_a_row and (ready := self._first.take(wait)):
                yield from self._after_turn(*ready)
                wait = 0
            else:
                break
        if not self.answerer.idle:
            for key, outcome in self.answerer.step():
                self._record(*key, outcome)

    @property
    def _may_begin_a_row(self) -> bool:
        num_begun = len(self._open) - self._first.count
        return not self._takes_few or num_begun < _ROWS_ON_A_CPU

    def _after_turn(self, row: Row, turn: _Turn | Failure) -> Iterator[tuple[Row, Outcome]]:
        if isinstance(turn, Failure):
            del self._open[row.id]
            yield row, turn
            return
        open_row = self._open[row.id]
        open_row.provenance |= turn.provenance
        if isinstance(turn.ending, Result):
            yield row, self._completion(self._open.pop(row.id), turn.ending)
            return
        questions, open_row.state = turn.ending
        open_row.answers, open_row.num_questions = {}, len(questions)
        self._unsent.extend(((row.id, index), question) for index, question in enumerate(questions))
        self._go_on_if_answered(open_row)

    def _record(self, row_id: str, index: int, outcome: Outcome) -> None:
        open_row = self._open[row_id]
        open_row.answers[index] = outcome
        if completion := outcome.completion if isinstance(outcome, Failure) else outcome:
            open_row.usage.update({name: completion["usage"][name] for name in _USAGE})
        self._go_on_if_answered(open_row)

    def _go_on_if_answered(self, open_row: _OpenRow) -> None:
        if len(open_row.answers) == open_row.num_questions:
            assert isinstance(open_row.row.payload, bytes)
            earlier = open_row.state, [outcome for _, outcome in sorted(open_row.answers.items())]
            payload = pickle.dumps({**pickle.loads(open_row.row.payload), _EARLIER: earlier}, protocol=5)
            self._later.add(open_row.row._replace(payload=payload))

    def _completion(self, open_row: _OpenRow, result: Result) -> Outcome:
        """One chat completion for the whole row. Its usage counts every question, and it has a choice."""
        nothing = {"message": {"role": "assistant", "content": ""}, "finish_reason": "stop"}
        return {
            **heading("chat.completion", self._model_name),
            "choices": [{**choice, "index": i} for i, choice in enumerate(result.choices or [nothing])],
            "usage": {name: open_row.usage[name] for name in _USAGE},
            **({"changes": list(result.changes)} if result.changes else {}),
            # The job moves these two into the line.
            "provenance": {**self._backend.settings, **open_row.provenance},
            "fields": result.fields,
        }


@contextmanager
def run_locally(
    program: Program, rows: Iterator[Row], preparer: Preparer, backend: BackendSpec, summary: Summary
) -> Iterator[Iterator[tuple[Row, Outcome]]]:
    """Like `answer_locally`, for a job with a program."""
    with closing(ProgramRunner(program, preparer, backend, summary)) as runner:
        yield _outcomes(runner, rows, summary)


def _outcomes(runner: ProgramRunner, rows: Iterator[Row], summary: Summary) -> Iterator[tuple[Row, Outcome]]:
    while True:
        while runner.wants_rows and (row := next(rows, None)):
            runner.add(row)
        if runner.idle:
            summary.waited_seconds = runner.answerer.waited_seconds
            return
        yield from runner.step()
