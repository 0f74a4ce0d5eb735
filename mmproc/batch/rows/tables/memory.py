"""The tables of pandas, Arrow and `datasets`. Whoever made one has imported its library."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mmproc.batch.cells import import_arrow
from mmproc.batch.rows.requests import request_fields
from mmproc.batch.rows.row import RawRow
from mmproc.batch.rows.row_options import QUESTION_FIELDS, RowOptions
from mmproc.batch.rows.tables.arrow import BATCH_ROWS, batches_table, decoded_row, decoders
from mmproc.batch.rows.tables.records import records_table
from mmproc.batch.rows.tables.table import SAMPLE_ROWS, Table, TableRow
from mmproc.errors import OptionError


def memory_table(value: Any, options: RowOptions) -> Table | None:
    """The table, or None for anything that is to be read as an iterable of rows."""
    if _is_a(value, "pandas", "DataFrame"):
        return _frame_table(value)
    if _is_a(value, "datasets", "DatasetDict"):
        raise OptionError(f"rows is a DatasetDict; choose one of its splits: {', '.join(map(str, value))}")
    if _is_a(value, "datasets", "Dataset"):
        return _dataset_table(value, options)
    if _is_a(value, "datasets", "IterableDataset"):
        return _labelled_table(value) if options.reads_columns else None
    if hasattr(value, "__arrow_c_stream__"):
        table = import_arrow().table(value)
        return batches_table(table.schema, lambda _: table.to_batches())
    return None


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _dataset_table(dataset: Any, options: RowOptions) -> Table | None:
    """Read as Arrow, so that the workers decode the images. One of whole requests is not a table."""
    names = dataset.column_names
    asks = any(name in names for name in QUESTION_FIELDS)
    holds_requests = asks and len(request_fields(dict.fromkeys(names))) == len(names)
    if dataset.format["type"] == "custom":
        return _labelled_table(dataset) if options.reads_columns else None
    if holds_requests and not options.reads_columns:
        return None
    stored = dataset.with_format("arrow")
    schema = dataset.data.schema.with_metadata(dataset.features.arrow_schema.metadata)
    return batches_table(schema, lambda _: stored.iter(BATCH_ROWS), dataset.__getitem__)


def _labelled_table(dataset: Any) -> Table | None:
    """A dataset that makes its rows as it goes, with its class labels by name. None if it has none."""
    decode = decoders(dataset.features.arrow_schema, parse_json=False) if dataset.features else {}
    if not decode:
        return None
    table = records_table(lambda: (RawRow(n, str(n), row) for n, row in enumerate(dataset, 1)), False)

    def read(columns: Sequence[str]) -> Iterator[TableRow]:
        return (decoded_row(row, decode) for row in table.read(columns))

    return replace(table, read=read, decoded=tuple(decode))


def _frame_table(frame: Any) -> Table:
    """Read cell by cell, since a frame may hold images and arrays that Arrow cannot."""
    pandas = sys.modules["pandas"]
    named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named_levels:
        frame = frame.reset_index(named_levels)
    names = [str(name) for name in frame.columns]

    def plain(cell: Any) -> Any:
        return None if pandas.api.types.is_scalar(cell) and pandas.isna(cell) else cell

    def holds_days(name: str) -> bool:  # pandas shows these with no time of day
        column = frame.iloc[:, names.index(name)].dropna()
        return bool(pandas.api.types.is_datetime64_dtype(column) and (column == column.dt.normalize()).all())

    def read(columns: Sequence[str]) -> Iterator[TableRow]:
        chosen = frame.iloc[:, [names.index(name) for name in columns]]
        days = list(filter(holds_days, columns))
        for line, (_, *values) in enumerate(chosen.itertuples(name=None), 1):
            cells = dict(zip(columns, map(plain, values), strict=True))
            shown = {name: cells[name].date().isoformat() for name in days if cells[name] is not None}
            yield TableRow(line, cells, shown=shown)

    def type_of(name: str) -> Any:
        pa = import_arrow()
        try:
            return pa.array(frame.iloc[:, names.index(name)]).type
        except pa.ArrowException:  # cells of several types
            return None

    return Table(names, [row.cells for row in itertools.islice(read(names), SAMPLE_ROWS)], read, type_of)
