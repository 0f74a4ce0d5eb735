"""Hands a job's rows to Ray, through a file on the driver's node."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from mmproc.batch.prepare.fetching import self_contained
from mmproc.batch.ray.stages import BATCH_ROWS
from mmproc.batch.rows.row import Row
from mmproc.batch.scratch import writing


def write_spool(path: Path, rows: Iterator[Row]) -> tuple[list[int], int]:
    """Write the rows in batches. Returns each batch's offset, and the number of rows."""
    offsets, count = [], 0
    records = itertools.starmap(_record, enumerate(rows))
    with writing("the temporary copy of the rows"), path.open("wb") as file:
        while batch := list(itertools.islice(records, BATCH_ROWS)):
            offsets.append(file.tell())
            pickle.dump(batch, file)
            count += len(batch)
    return offsets, count


def _record(number: int, row: Row) -> dict[str, Any]:
    return {
        "number": number,
        "row": pickle.dumps(self_contained(row)),
        "without_payload": pickle.dumps(row.without_payload()),
    }


def read_spool(path: Path, offsets: list[int]) -> ray.data.Dataset:
    """A dataset of `number`, `row` and `without_payload`. Ray can read any batch again after a failure."""
    return ray.data.read_datasource(
        _SpoolSource(path, offsets),
        override_num_blocks=len(offsets),
        compute=ray.data.TaskPoolStrategy(size=1),
        num_cpus=0,
        memory=2**20,  # keeps Ray from fusing this with the next stage, and tying that to this node
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    )


def row_of(record: dict[str, Any]) -> Any:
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
        file.seek(offset)
        return [pa.Table.from_pylist(pickle.load(file))]
