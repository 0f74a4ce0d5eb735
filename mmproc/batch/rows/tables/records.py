"""JSON rows as a table, for a job that names columns; and one record of a Ray dataset as a row."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mmproc.batch.rows.requests import RECORD_FIELDS
from mmproc.batch.rows.row import RawRow
from mmproc.batch.rows.tables.table import SAMPLE_ROWS, Table, TableRow, suspect_columns
from mmproc.errors import RequestError
from mmproc.processing.examples import (
    ALLOW_TEXT_ONLY,
    CALL_FIELDS,
    CONVERSATION_FIELDS,
    MEDIA_FIELDS,
    OPTION_FIELDS,
    decoded,
    read_example,
    without_empty_media,
)


def records_table(read: Callable[[], Iterator[RawRow]], repeatable: bool) -> Table:
    """Its columns are the fields of all its rows or, if it can be read only once, of the first few."""
    rows = read()
    first = list(itertools.islice(rows, SAMPLE_ROWS))
    names: dict[str, None] = {}
    for raw in itertools.chain(first, rows if repeatable else ()):
        if isinstance(raw.value, Mapping):
            names.update(dict.fromkeys(map(str, raw.value)))

    def read_rows(_: Sequence[str]) -> Iterator[TableRow]:
        for raw in read() if repeatable else itertools.chain(first, rows):
            yield TableRow(raw.line, raw.value, default_id=raw.default_id)

    sample = [raw.value for raw in first if isinstance(raw.value, Mapping)]
    return Table(list(names), sample, read_rows, holds_requests=True)


def row_of_record(record: Mapping[str, Any], allow_text_only: bool = False) -> dict[str, Any]:
    """The row that a record's standard columns make. Refuses if its media may be in one of the others."""
    if record.get("body") is not None:
        body = _without_nulls(decoded("body", record["body"]))
        beside = {name: record.get(name) for name in (*CONVERSATION_FIELDS, "system", *MEDIA_FIELDS)}
        return {**without_empty_media(beside), "body": body}
    question = next((name for name in CONVERSATION_FIELDS if record.get(name) is not None), None)
    unused = {*CONVERSATION_FIELDS, "completion"} - {question, "completion" if question == "prompt" else None}
    row = {
        name: _without_nulls(record[name]) for name in RECORD_FIELDS if name in record and name not in unused
    }
    if question is not None:
        row |= {name: _without_nulls(record.get(name)) for name in CALL_FIELDS}
    if allow_text_only:
        row = without_empty_media(row)
    kinds = read_example(row).media_kinds
    table = Table(list(record), [record], lambda _: iter(()))
    if not kinds and not allow_text_only and (suspects := suspect_columns(table, set(RECORD_FIELDS))):
        raise RequestError(f"the column {suspects[0]!r} may hold the media: give to_row; {ALLOW_TEXT_ONLY}")
    return {
        name: cell
        for name, cell in row.items()
        if name not in OPTION_FIELDS or kinds & {*OPTION_FIELDS[name]}
    }


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct in a column the fields of all the others."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
