"""Runs a job's rows through the Ray Data stages. The driver alone reads the input and writes the output."""

from __future__ import annotations

import json
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ray

from mmproc.batch.answer.answering import BackendSpec, Outcome
from mmproc.batch.prepare.preparing import Preparer
from mmproc.batch.progress import Summary
from mmproc.batch.ray.connection import connected
from mmproc.batch.ray.spool import read_spool, row_of, write_spool
from mmproc.batch.ray.stages import answer_stage, preprocess_stage
from mmproc.batch.rows.row import Row
from mmproc.batch.scratch import scratch_file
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
) -> Iterator[Iterator[tuple[Row, Outcome]]]:
    """Like `answer_locally`, on Ray: spool the rows, connect, and chain the two stages.

    `keywords` are the job's options as the caller gave them, since the defaults depend on the cluster.
    """
    model = preparer.processor.checkpoint.name
    options = {name: value for name, value in keywords.items() if value is not None}
    options["media_policy"] = preparer.media_policy  # it knows where relative paths start
    backend = replace(backend, processor_options={**preparer.options.processor, "cache": False})

    with scratch_file() as path:
        offsets, count = write_spool(path, rows)
        with connected(address):
            spooled = read_spool(path, offsets)
            prepared = preprocess_stage(
                spooled, model, to_row=row_of, drop=["row"], backend=backend, **options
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
