"""The actors behind the two stages. Each takes an Arrow table of records, and returns one."""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from mmproc.backends.base import BackendSpec, Outcome, Prepared
from mmproc.batch.answer import Answerer
from mmproc.batch.job_options import JobOptions
from mmproc.batch.output import codec
from mmproc.batch.output.records import batch_response
from mmproc.batch.pool import WorkerPool
from mmproc.batch.prepare import Preparer
from mmproc.batch.programs import Program, ProgramRunner
from mmproc.batch.rows.kinds import media_urls
from mmproc.batch.rows.row import Row
from mmproc.batch.rows.tables.arrow import decoded_records
from mmproc.cores import available_cores
from mmproc.errors import MMProcError
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.openai.responses import Failure


class Preprocess:
    """Prepares records. It works through a job's pool, so a crash costs one row, not endless retries."""

    def __init__(
        self,
        model: str,
        options: JobOptions,
        base_dir: Path,
        to_row: Callable[[Any], Any],
        drop: Sequence[str],
        backend: BackendSpec,
    ) -> None:
        preparer = Preparer(model, options, base_dir, "answer", backend)
        self._pool = WorkerPool(preparer, iter(()), workers=1).__enter__()  # for as long as the actor lives
        self._to_row = to_row
        self._drop = list(drop)

    def __call__(self, table: pa.Table) -> pa.Table:
        self._pool.refill(itertools.starmap(self._row, enumerate(decoded_records(table))))
        by_index = {row.line: outcome for row, outcome in self._pool}
        outcomes = [by_index[index] for index in range(len(table))]
        inputs = [None if isinstance(outcome, Failure) else codec.dumps(outcome) for outcome in outcomes]
        columns = {"inputs": pa.array(inputs, pa.large_binary()), **_error_columns(outcomes)}
        return _with_columns(table.drop_columns(self._drop), columns)

    def _row(self, index: int, record: dict[str, Any]) -> Row:
        """Its `line` is its index in the table."""
        try:
            row = self._to_row(record)
            if isinstance(row, Row):
                return row._replace(line=index)
            return Row("", index, "", pickle.dumps(row, protocol=5), urls=media_urls(row))
        except Exception as error:
            return Row("", index, "", Failure.of(error))


class Generate:
    """Answers records. Its calls share an event loop and a back end, so batching spans Ray's batches."""

    def __init__(
        self, model: str, backend: BackendSpec, config: GenerationConfig, drivers_threads: str | None
    ) -> None:
        _free_threads(backend, drivers_threads)
        self._config = config
        self._finished: dict[object, Outcome] = {}
        self._refusal: MMProcError | None = None
        try:
            self._answerer = Answerer[object](backend.start(model))
        except MMProcError as error:  # raised from a call; from here, Ray would also print its traceback
            self._refusal = error

    async def __call__(self, table: pa.Table) -> pa.Table:
        if self._refusal:
            raise self._refusal
        keys = [object() for _ in range(len(table))]  # unique among all the calls in progress
        waits = [await self._start(key, table, index) for index, key in enumerate(keys)]
        while not all(key in self._finished for key in keys):
            await self._step()

        outcomes = [self._finished.pop(key) for key in keys]
        columns = {
            **_answer_columns(outcomes),
            "waited_seconds": pa.array(waits, pa.float64()),
            **_error_columns(outcomes),
        }
        return _with_columns(table.drop_columns(["inputs"]), columns)

    async def _start(self, key: object, table: pa.Table, index: int) -> float:
        """Add a record once there is room. Returns how long the back end had stood idle before it."""
        while not self._answerer.has_room:
            await self._step()
        waited_before = self._answerer.waited_seconds
        if failure := self._answerer.add(key, self._load(table, index)):
            self._finished[key] = failure
        return self._answerer.waited_seconds - waited_before

    def _load(self, table: pa.Table, index: int) -> Prepared | Failure:
        if code := table["error_code"][index].as_py():
            return Failure(code, table["error"][index].as_py())
        row = codec.loads(table["inputs"][index].as_py())
        return row._replace(config=row.config.with_defaults(self._config))

    async def _step(self) -> None:
        self._finished.update(self._answerer.step())
        await asyncio.sleep(0)  # lets the other calls add their records


class RunProgram:
    """Takes the pickled rows in the column `row` through a program. Its calls share one runner."""

    def __init__(
        self,
        model: str,
        backend: BackendSpec,
        program: Program,
        options: JobOptions,
        drivers_threads: str | None,
    ) -> None:
        _free_threads(backend, drivers_threads)
        self._ids = map(str, itertools.count())  # a row's own may come twice, when Ray tries a call again
        self._finished: dict[str, Outcome] = {}
        self._reported_wait = 0.0
        self._refusal: MMProcError | None = None
        try:
            preparer = Preparer(model, options, Path.cwd(), "answer", backend)
            self._runner = ProgramRunner(program, preparer, backend)
        except MMProcError as error:  # as in `Generate`
            self._refusal = error

    async def __call__(self, table: pa.Table) -> pa.Table:
        if self._refusal:
            raise self._refusal
        ids = [next(self._ids) for _ in range(len(table))]
        for row_id, pickled in zip(ids, table["row"], strict=True):
            while not self._runner.wants_rows:
                await self._step()
            self._runner.add(pickle.loads(pickled.as_py())._replace(id=row_id))
        while not all(row_id in self._finished for row_id in ids):
            await self._step()

        outcomes = [self._finished.pop(row_id) for row_id in ids]
        waited = self._runner.answerer.waited_seconds - self._reported_wait
        self._reported_wait += waited
        waits = pa.array([waited / len(ids)] * len(ids), pa.float64())
        columns = {**_answer_columns(outcomes), "waited_seconds": waits, **_error_columns(outcomes)}
        return _with_columns(table.drop_columns(["row"]), columns)

    async def _step(self) -> None:
        self._finished.update((row.id, outcome) for row, outcome in self._runner.step())
        await asyncio.sleep(0)


def _free_threads(backend: BackendSpec, drivers_threads: str | None) -> None:
    if backend.options["device"] == "cpu":  # Ray would hold torch to one thread
        os.environ["OMP_NUM_THREADS"] = drivers_threads or str(available_cores())


def _answer_columns(outcomes: Sequence[Outcome]) -> dict[str, pa.Array]:
    texts, responses = [], []
    for outcome in outcomes:
        completion = outcome.completion if isinstance(outcome, Failure) else outcome
        if completion is None:
            text, response = None, None
        else:
            text = completion["choices"][0]["message"]["content"] if "choices" in completion else None
            response = json.dumps(batch_response(completion))
        texts.append(text)
        responses.append(response)
    return {"text": pa.array(texts, pa.string()), "response": pa.array(responses, pa.string())}


def _error_columns(outcomes: Sequence[object]) -> dict[str, pa.Array]:
    codes, messages = [], []
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            code, message = outcome.code, outcome.message.encode(errors="backslashreplace")
        else:
            code, message = None, None
        codes.append(code)
        messages.append(message)
    return {"error_code": pa.array(codes, pa.string()), "error": pa.array(messages, pa.string())}


def _with_columns(table: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
    """The table with these columns added, in place of any with the same names."""
    existing = dict(zip(table.column_names, table.columns, strict=True))
    return pa.table(existing | columns)
