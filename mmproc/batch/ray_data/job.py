"""Runs a job's rows through the Ray Data stages. The driver alone reads the input and writes the output."""

from __future__ import annotations

import itertools
import json
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from mmproc.backends.base import BackendSpec, Outcome
from mmproc.batch.prepare import Preparer
from mmproc.batch.programs import Program
from mmproc.batch.progress import Summary
from mmproc.batch.ray_data import BATCH_ROWS, answer_stage, preprocess_stage, program_stage
from mmproc.batch.ray_data.connection import connected
from mmproc.batch.rows.row import Row
from mmproc.batch.scratch import scratch_file, writing
from mmproc.errors import BatchError
from mmproc.protocols.openai.responses import Failure

_REFUSAL_IN_TRACEBACK = re.compile(r"^mmproc\.errors\.\w+: (.*)", re.MULTILINE)


@contextmanager
def answer_on_ray(
    rows: Iterator[Row],
    preparer: Preparer,
    backend: BackendSpec,
    summary: Summary,
    address: bool | str,
    keywords: Mapping[str, Any],
    program: Program | None = None,
) -> Iterator[Iterator[tuple[Row, Outcome]]]:
    """Like `answer_locally`, on Ray: spool the rows, connect, and chain the two stages.

    `keywords` are the job's options as the caller gave them, since the defaults depend on the cluster.
    """
    model = preparer.processor.checkpoint.name
    options = {name: value for name, value in keywords.items() if value is not None}
    options["media_policy"] = preparer.media_policy  # it knows where relative paths start
    backend = replace(backend, processor_options={**preparer.options.processor, "cache": False})

    with scratch_file() as path:
        offsets, count = _write_spool(path, rows)
        with connected(address):
            spooled = _read_spool(path, offsets)
            if program:
                answered = program_stage(spooled, model, backend, program, options)
            else:
                prepared = preprocess_stage(
                    spooled, model, to_row=_row_of, drop=["row"], backend=backend, **options
                )
                answered = answer_stage(prepared, model, backend)
            yield _outcomes(answered, count, model, summary)


def _outcomes(
    answered: ray.data.Dataset, count: int, model: str, summary: Summary
) -> Iterator[tuple[Row, Outcome]]:
    """Give each of the `count` rows once, as its record arrives."""
    summary.waited_seconds = 0
    has_arrived = bytearray(count)
    for record in _records(answered):
        summary.waited_seconds += record["waited_seconds"]
        if has_arrived[record["number"]]:  # a retried task may repeat rows
            continue
        has_arrived[record["number"]] = True
        row = pickle.loads(record["without_payload"])
        completion: Any = None
        if record["response"]:  # an actor knows a folder by its absolute path
            completion = {**json.loads(record["response"])["body"], "model": model}
        yield (
            row,
            Failure(record["error_code"], record["error"], completion)
            if record["error_code"]
            else completion,
        )
    if missing := has_arrived.count(False):
        raise BatchError(f"Ray returned nothing for {missing:,} rows; run again to resume")


def _records(dataset: ray.data.Dataset) -> Iterator[dict[str, Any]]:
    """Run the dataset. An actor's refusal arrives as the text of a traceback, and is raised as ours."""
    try:
        for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from table.to_pylist()
    except ray.exceptions.RayActorError:
        raise BatchError(
            "an engine on Ray kept dying; see its node's logs, then run again to resume"
        ) from None
    except ray.exceptions.RayError as error:
        refusal = _REFUSAL_IN_TRACEBACK.search(str(error))
        raise BatchError(refusal[1] if refusal else f"the Ray job failed: {error}") from None


def _write_spool(path: Path, rows: Iterator[Row]) -> tuple[list[int], int]:
    """Write the rows in batches. Returns each batch's offset, and the number of rows.

    A document that its pages share is written once, and each page has its offset.
    """
    offsets, count = [], 0
    document, document_offset = None, None
    with writing("the temporary copy of the rows"), path.open("wb") as file:
        while batch := list(itertools.islice(rows, BATCH_ROWS)):
            entries = []
            for row in batch:
                if row.document is not document:
                    document, document_offset = row.document, file.tell()
                    pickle.dump(document, file)
                entries.append((count, row._replace(document=None), document_offset))
                count += 1
            offsets.append(file.tell())
            pickle.dump(entries, file)
    return offsets, count


def _read_spool(path: Path, offsets: list[int]) -> ray.data.Dataset:
    """A dataset of `number`, `row` and `without_payload`. Ray can read any batch again after a failure."""
    return ray.data.read_datasource(
        _SpoolSource(path, offsets),
        override_num_blocks=len(offsets),
        compute=ray.data.TaskPoolStrategy(size=1),
        num_cpus=0,
        memory=2**20,  # keeps Ray from fusing this with the next stage, and tying that to this node
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    )


def _row_of(record: dict[str, Any]) -> Any:
    """The `Row` in one of that dataset's records."""
    return pickle.loads(record["row"])


class _SpoolSource(ray.data.Datasource):  # type: ignore[misc]
    def __init__(self, path: Path, offsets: list[int]) -> None:
        super().__init__()
        self._path = path
        self._offsets = offsets

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        unknown = ray.data.block.BlockMetadata(
            num_rows=None, size_bytes=None, exec_stats=None, input_files=None
        )
        return [ray.data.ReadTask(partial(_read_batch, self._path, at), unknown) for at in self._offsets]


def _read_batch(path: Path, offset: int) -> list[pa.Table]:
    with path.open("rb") as file:

        @cache
        def load(at: int | None) -> Any:
            if at is None:
                return None
            file.seek(at)
            return pickle.load(file)

        records = [
            {
                "number": number,
                "row": pickle.dumps(row._replace(document=load(document_offset))),
                "without_payload": pickle.dumps(row.without_payload()),
            }
            for number, row, document_offset in load(offset)
        ]
    return [pa.Table.from_pylist(records)]
