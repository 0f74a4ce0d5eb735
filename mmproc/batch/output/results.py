"""A job's output as a flat table, in input order."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mmproc.batch.cells import import_arrow
from mmproc.batch.disk_dict import DiskDict
from mmproc.batch.output.column_types import Cell, ColumnType, as_text, to_array
from mmproc.batch.output.order import sort_key
from mmproc.batch.output.records import ANSWER_KIND, Record, parse_line, read_records
from mmproc.errors import BatchError

_STANDARD_TYPES = {
    "custom_id": "string",
    "text": "string",
    "finish_reason": "string",
    "prompt_tokens": "int64",
    "completion_tokens": "int64",
    "error_code": "string",
    "error": "string",
}
_STANDARD, _KEPT, _OCCASIONAL, _PARSED = range(4)  # the groups of columns, from left to right
_PREFIXES = {_KEPT: "input_", _OCCASIONAL: "row_", _PARSED: "parsed_"}  # for a name that is taken
_MOST_PARSED_COLUMNS = 256
_BATCH_ROWS = 4096
_BATCH_BYTES = 32 * 2**20  # kept cells may be pictures, and an Arrow array of bytes ends at 2 GiB
_EMPTY = Cell(None)


class _Column(NamedTuple):
    group: int
    name: str


def read_results(path: str | os.PathLike[str]) -> Any:
    """The output of `run_batch` as a `pyarrow.Table`, in input order. docs/tables.md lists the columns.

    The job need not have finished.
    """
    pa = import_arrow()
    results = Results(Path(path).expanduser())
    schema = results.schema()
    return pa.Table.from_batches(results.batches(schema), schema)


class Results:
    """Reads an output a few rows at a time, however long it is."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets = DiskDict[int]()
        self._has_free_form_answers = False
        found = dict.fromkeys(_Column(_STANDARD, name) for name in _STANDARD_TYPES)
        for number, (offset, record) in enumerate(read_records(path, ANSWER_KIND)):
            self._offsets.add(sort_key(record.row, number), offset)
            found |= dict.fromkeys(self._cells(record))
            if len(found) > _MOST_PARSED_COLUMNS and _count_parsed(found) > _MOST_PARSED_COLUMNS:
                self._has_free_form_answers = True
                found = dict.fromkeys(column for column in found if column.group != _PARSED)
                found[_Column(_PARSED, "parsed")] = None
        self._columns = _name_columns(found)

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each row's values by column, in JSON's types."""
        for _, cells in self._rows_of_cells():
            yield {name: cell.value for name, cell in cells.items()}

    def schema(self) -> Any:
        """The Arrow schema that holds every row."""
        types = {name: ColumnType() for name in self._columns if name not in _STANDARD_TYPES}
        unsettled = types
        while unsettled:
            for rows in self._batched():
                for name, column_type in unsettled.items():
                    column_type.widen([cells[name] for cells in rows])
            unsettled = {name: each for name, each in unsettled.items() if not each.end_pass()}
        others = [(name, column_type.arrow_type) for name, column_type in types.items()]
        return import_arrow().schema([*_STANDARD_TYPES.items(), *others])

    def batches(self, schema: Any) -> Iterator[Any]:
        """The rows as Arrow record batches."""
        for rows in self._batched():
            arrays = [to_array([cells[field.name].value for cells in rows], field.type) for field in schema]
            yield import_arrow().record_batch(arrays, schema=schema)

    def _batched(self) -> Iterator[list[dict[str, Cell]]]:
        batch: list[dict[str, Cell]] = []
        nbytes = 0
        for size, cells in self._rows_of_cells():
            if len(batch) == _BATCH_ROWS or nbytes > _BATCH_BYTES:
                yield batch
                batch, nbytes = [], 0
            batch.append(cells)
            nbytes += size
        if batch:
            yield batch

    def _rows_of_cells(self) -> Iterator[tuple[int, dict[str, Cell]]]:
        """Each with the length of its line."""
        with self._path.open("rb") as file:
            for _, offset in self._offsets.items():
                file.seek(offset)
                record = parse_line(file.readline(), ANSWER_KIND)
                if record is None:
                    raise BatchError(f"{self._path} changed while it was being read")
                cells = self._cells(record)
                row = {name: cells.get(column, _EMPTY) for name, column in self._columns.items()}
                yield file.tell() - offset, row

    def _cells(self, record: Record) -> dict[_Column, Cell]:
        cells = {_Column(_STANDARD, name): Cell(value) for name, value in _standard_values(record).items()}
        kept_schema = record.fields.get("kept_schema")
        for name, value in record.fields.get("kept", {}).items():
            cells[_Column(_KEPT, name)] = Cell(value, kept_schema, name)
        for name, value in _occasional_values(record).items():
            cells[_Column(_OCCASIONAL, name)] = Cell(value)
        parsed = _first_choice(record).get("message", {}).get("parsed")
        if isinstance(parsed, dict) and not self._has_free_form_answers:
            cells |= {_Column(_PARSED, name): Cell(value) for name, value in parsed.items()}
        elif parsed is not None:
            cells[_Column(_PARSED, "parsed")] = Cell(parsed)
        return cells


def _first_choice(record: Record) -> Mapping[str, Any]:
    return record.completion["choices"][0] if record.completion else {}


def _standard_values(record: Record) -> dict[str, Any]:
    choice = _first_choice(record)
    usage = (record.completion or {}).get("usage") or {}
    return {
        "custom_id": record.row.id,
        "text": choice.get("message", {}).get("content"),
        "finish_reason": choice.get("finish_reason"),
        "prompt_tokens": usage.get("prompt_tokens"),
        "completion_tokens": usage.get("completion_tokens"),
        "error_code": record.failure.code if record.failure else None,
        "error": record.failure.message if record.failure else None,
    }


def _occasional_values(record: Record) -> dict[str, Any]:
    """What has a column only if some row has it."""
    completion = record.completion or {}
    message = _first_choice(record).get("message", {})
    values = {
        "metadata": record.fields.get("metadata"),
        "other_texts": [choice["message"].get("content") for choice in completion.get("choices", [])[1:]]
        or None,
        "reasoning": message.get("reasoning_content") or None,
        "tool_calls": message.get("tool_calls") or None,
        "function_call": message.get("function_call"),
        "changes": completion.get("changes"),
    }
    return {name: value for name, value in values.items() if value is not None}


def _count_parsed(columns: Iterable[_Column]) -> int:
    return sum(column.group == _PARSED for column in columns)


def _name_columns(columns: Iterable[_Column]) -> dict[str, _Column]:
    named: dict[str, _Column] = {}
    for column in sorted(columns, key=lambda column: column.group):
        name = as_text(column.name)
        while name in named:
            name = _PREFIXES[column.group] + name
        named[name] = column
    return named
