"""A job's output as a flat table, in input order."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmproc.batch.cells import decode_schema, from_json, import_arrow, is_binary, leaf_types
from mmproc.batch.output.records import ANSWER_KIND, Record, parse_line, read_records, sort_key
from mmproc.batch.rows.fingerprints import PAGE_ID, WINDOW_ID
from mmproc.batch.scratch import DiskDict
from mmproc.errors import BatchError
from mmproc.protocols.openai.readouts import stored_vector

_MOST_FIELDS = 256  # objects with more keys than this are dictionaries of data, not records

_STANDARD_TYPES = {
    "custom_id": "string",
    "text": "string",
    "finish_reason": "string",
    "prompt_tokens": "int64",
    "completion_tokens": "int64",
    "error_code": "string",
    "error": "string",
}
_ANSWER_COLUMNS = ("text", "finish_reason", "completion_tokens")  # of no use beside labels or a vector
# The groups of columns, from left to right.
_STANDARD, _READOUT, _KEPT, _OCCASIONAL, _LABELS, _PARSED, _PART = range(7)
_PREFIXES = {
    _KEPT: "input_",
    _OCCASIONAL: "row_",
    _LABELS: "label_",
    _PARSED: "parsed_",
    _PART: "row_",
}  # for a name that is taken
_MOST_PARSED_COLUMNS = 256
_BATCH_ROWS = 4096
_BATCH_BYTES = 32 * 2**20  # kept cells may be pictures, and an Arrow array of bytes ends at 2 GiB


class _Value(NamedTuple):
    """A value in JSON's types. Any type that its input stated is the field `name` of the encoded `schema`."""

    value: Any
    schema: str | None = None
    name: str = ""


_EMPTY = _Value(None)


class _Column(NamedTuple):
    group: int
    name: str


_VECTOR = _Column(_READOUT, "vector")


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
        self.dimensions: int | None = None
        """The length of its vectors, if it has any."""
        found = dict.fromkeys(_Column(_STANDARD, name) for name in _STANDARD_TYPES)
        for number, (offset, record) in enumerate(read_records(path, ANSWER_KIND)):
            self._offsets.add(sort_key(record.row, number), offset)
            cells = self._cells(record)
            found |= dict.fromkeys(cells)
            if _VECTOR in cells:
                self.dimensions = len(cells[_VECTOR].value)
            if len(found) > _MOST_PARSED_COLUMNS and _count_parsed(found) > _MOST_PARSED_COLUMNS:
                self._has_free_form_answers = True
                found = dict.fromkeys(column for column in found if column.group != _PARSED)
                found[_Column(_PARSED, "parsed")] = None
        self.has_readouts = any(column.group == _READOUT for column in found)
        """Whether its rows have labels or vectors, and so no `text`."""
        if self.has_readouts:
            for name in _ANSWER_COLUMNS:
                del found[_Column(_STANDARD, name)]
        self._columns = _name_columns(found)

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each row's values by column, in JSON's types."""
        for _, cells in self._rows_of_cells():
            row = {name: cell.value for name, cell in cells.items()}
            if self.dimensions and row[_VECTOR.name] is not None:
                row[_VECTOR.name] = row[_VECTOR.name].tolist()
            yield row

    def schema(self) -> Any:
        """The Arrow schema that holds every row."""
        pa = import_arrow()
        known: dict[str, Any] = {
            name: _STANDARD_TYPES[name] for name, column in self._columns.items() if column.group == _STANDARD
        }
        if self.dimensions:
            known[_VECTOR.name] = pa.list_(pa.float32(), self.dimensions)
        types = {name: ColumnType() for name in self._columns if name not in known}
        unsettled = types
        while unsettled:
            for rows in self._batched():
                for name, column_type in unsettled.items():
                    column_type.widen([cells[name] for cells in rows])
            unsettled = {name: each for name, each in unsettled.items() if not each.end_pass()}
        others = [(name, column_type.arrow_type) for name, column_type in types.items()]
        return pa.schema([*known.items(), *others])

    def batches(self, schema: Any) -> Iterator[Any]:
        """The rows as Arrow record batches."""
        for rows in self._batched():
            arrays = [to_array([cells[field.name].value for cells in rows], field.type) for field in schema]
            yield import_arrow().record_batch(arrays, schema=schema)

    def _batched(self) -> Iterator[list[dict[str, _Value]]]:
        batch: list[dict[str, _Value]] = []
        nbytes = 0
        for size, cells in self._rows_of_cells():
            if len(batch) == _BATCH_ROWS or nbytes > _BATCH_BYTES:
                yield batch
                batch, nbytes = [], 0
            batch.append(cells)
            nbytes += size
        if batch:
            yield batch

    def _rows_of_cells(self) -> Iterator[tuple[int, dict[str, _Value]]]:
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

    def _cells(self, record: Record) -> dict[_Column, _Value]:
        cells = {_Column(_STANDARD, name): _Value(value) for name, value in _standard_values(record).items()}
        cells |= _readout_cells(record.completion or {})
        kept_schema = record.fields.get("kept_schema")
        for name, value in record.fields.get("kept", {}).items():
            cells[_Column(_KEPT, name)] = _Value(value, kept_schema, name)
        for name, value in _occasional_values(record).items():
            cells[_Column(_OCCASIONAL, name)] = _Value(value)
        parsed = _first_choice(record).get("message", {}).get("parsed")
        if isinstance(parsed, dict) and not self._has_free_form_answers:
            cells |= {_Column(_PARSED, name): _Value(value) for name, value in parsed.items()}
        elif parsed is not None:
            cells[_Column(_PARSED, "parsed")] = _Value(parsed)
        return cells | {
            _Column(_PART, name): _Value(value) for name, value in _part_values(record.row.id).items()
        }


def _first_choice(record: Record) -> Mapping[str, Any]:
    return (record.completion or {}).get("choices", [{}])[0]  # type: ignore[no-any-return]


def _readout_cells(body: Mapping[str, Any]) -> dict[_Column, _Value]:
    """A row's vector, which stays an array, or its labels."""
    if (vector := stored_vector(body)) is not None:
        return {_VECTOR: _Value(vector)}
    if (scores := body.get("classification")) is None:
        return {}
    label, probabilities = scores["label"], scores["probabilities"]
    best = {"label": label, "probability": probabilities[label], "coverage": scores["coverage"]}
    groups = {_READOUT: best, _LABELS: probabilities}
    return {
        _Column(group, name): _Value(value) for group, each in groups.items() for name, value in each.items()
    }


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


def _part_values(row_id: str) -> dict[str, Any]:
    """Which part of which file a row is, if it is a page or a window."""
    if page := PAGE_ID.fullmatch(row_id):
        return {"file": page["file"], "page": int(page["number"])}
    if window := WINDOW_ID.fullmatch(row_id):
        return {"file": window["file"], "start": float(window["start"]), "end": float(window["end"])}
    return {}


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


# The one Arrow type that holds a column. Where there is none, the column is text.


class ColumnType:
    """The type of a column, as far as its cells have been seen. It holds each of them unchanged."""

    def __init__(self) -> None:
        self._type = import_arrow().null()
        self._is_mixed = False
        self._tried: set[Any] = set()  # the types in which this pass has tried values

    def widen(self, cells: Sequence[_Value]) -> None:
        """Take in more cells."""
        if self._is_mixed or all(cell == _Value(None) for cell in cells):
            return
        pa = import_arrow()
        stated = [decode_schema(cell.schema).get(cell.name) for cell in cells]
        plain = [cell.value for cell, kind in zip(cells, stated, strict=True) if kind is None]
        try:
            kinds = {self._type, *stated, *_inferred_types(plain)} - {None}
            schemas = [pa.schema({"column": kind}) for kind in kinds]
            self._type = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            values = [cell.value for cell in cells]
            self._is_mixed = _would_be_misread(kinds) or not _holds(self._type, values)
            self._tried.add(self._type)
        except (pa.ArrowException, ArithmeticError, ValueError, TypeError, AttributeError):
            self._is_mixed = True

    def end_pass(self) -> bool:
        """Whether the type is settled. If it grew on the way, the first cells must be taken in again."""
        tried, self._tried = self._tried, set()
        return self._is_mixed or len(tried) <= 1

    @property
    def arrow_type(self) -> Any:
        return import_arrow().string() if self._is_mixed else self._type


def to_array(values: Sequence[Any], kind: Any) -> Any:
    """The values as an Arrow array of a type that `ColumnType` chose."""
    pa = import_arrow()
    if kind in (pa.string(), pa.large_string()):
        return pa.array([None if value is None else as_text(value) for value in values], kind)
    if any(isinstance(value, np.ndarray) for value in values):  # vectors
        return pa.array(values, kind)
    return pa.array([from_json(value, kind) for value in values], kind)


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON. What UTF-8 cannot hold, as in a file's name, is escaped."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _inferred_types(values: Sequence[Any]) -> Iterator[Any]:
    """One for each Python type among the values, since together Arrow would read True as 1.0."""
    for python_type in set(map(type, values)):
        yield import_arrow().array([value for value in values if type(value) is python_type]).type


def _would_be_misread(kinds: Iterable[Any]) -> bool:
    """Arrow joins text with bytes, and decimals with floats. Text is no base64, and a float would round."""
    types = import_arrow().types
    leaves = [leaf for kind in kinds for leaf in leaf_types(kind)]

    def paths(*checks: Callable[[Any], bool]) -> set[tuple[str, ...]]:
        return {path for path, kind in leaves if any(check(kind) for check in checks)}

    texts = paths(types.is_string, types.is_large_string, types.is_string_view)
    return bool(texts & paths(is_binary) or paths(types.is_decimal) & paths(types.is_floating))


def _holds(kind: Any, values: Sequence[Any]) -> bool:
    """Found by trying, which may raise: only Arrow knows what it cannot write to Parquet or read back."""
    if not _fits_in_parquet(kind):
        return False
    pa, parquet = import_arrow(), import_module("pyarrow.parquet")
    array, file = to_array(values, kind), pa.BufferOutputStream()
    parquet.write_table(pa.table({"column": array}), file, compression="none")
    parquet.ParquetFile(file.getvalue()).read(use_threads=False)
    return bool(array.type == kind)  # a dictionary's indices may have had to grow


def _fits_in_parquet(kind: Any) -> bool:
    if import_arrow().types.is_struct(kind) and not 0 < kind.num_fields <= _MOST_FIELDS:
        return False
    return all(_fits_in_parquet(kind.field(index).type) for index in range(kind.num_fields))
