"""Parquet and Arrow files, read in small batches and only in the columns that a job uses."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any, BinaryIO

from mmproc.batch.cells import import_arrow
from mmproc.batch.rows.files import InputFile
from mmproc.batch.rows.tables.arrow_cells import (
    decoded_row,
    decoders,
    nested_types,
    python_rows,
    short_floats,
)
from mmproc.batch.rows.tables.table import SAMPLE_ROWS, Table, TableRow

BATCH_ROWS = 256
_BATCH_BYTES = 8 * 2**20
_WORST_BATCH_BYTES = 64 * 2**20  # if every row of a batch were a copy of the largest value

ReadBatches = Callable[[Sequence[str]], Iterable[Any]]
"""Gives record batches with at least these columns."""


def parquet_table(file: InputFile) -> Table:
    import_arrow()

    def open_parquet(data: BinaryIO) -> Any:  # by default, a row group's columns are read whole
        return import_module("pyarrow.parquet").ParquetFile(data, buffer_size=2**20, pre_buffer=False)

    def read_batches(columns: Sequence[str]) -> Iterator[Any]:
        with file.open() as data:
            parquet = open_parquet(data)
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                rows = _rows_in_a_batch(group.num_rows, group.total_byte_size, _shared_bytes(group, columns))
                yield from parquet.iter_batches(rows, [index], columns, use_threads=False)

    with file.open() as data:
        schema = open_parquet(data).schema_arrow
    return batches_table(schema, read_batches)


def arrow_file_table(file: InputFile) -> Table:
    """Either of Arrow's two formats: the file, which Feather is, and the stream, which `datasets` saves."""
    pa = import_arrow()

    def open_ipc(data: BinaryIO) -> tuple[Any, Iterable[Any]]:
        is_file_format = data.read(6) == b"ARROW1"
        data.seek(0)
        if not is_file_format:
            stream = pa.ipc.open_stream(data)
            return stream.schema, stream
        reader = pa.ipc.open_file(data)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))

    def read_batches(_: Sequence[str]) -> Iterator[Any]:
        with file.open() as data:
            yield from open_ipc(data)[1]

    with file.open() as data:
        schema = open_ipc(data)[0]
    return batches_table(schema, read_batches)


def batches_table(
    schema: Any, read_batches: ReadBatches, as_released: Callable[[int], Any] | None = None
) -> Table:
    decode = decoders(schema)

    def read(columns: Sequence[str]) -> Iterator[TableRow]:
        used = {name: decode[name] for name in columns if name in decode}
        floats = [name for name in columns if schema.field(name).type == import_arrow().float32()]
        rows = (cells for batch in read_batches(columns) for cells in _cells(batch.select(columns)))
        for line, cells in enumerate(rows, 1):
            yield short_floats(decoded_row(TableRow(line, cells), used), floats)

    def type_of(name: str) -> Any:
        return None if name in decode else schema.field(name).type

    unique = [field for field in schema if schema.names.count(field.name) == 1]
    candidates = [field.name for field in unique if _could_hold_media(field.type)]
    sample = [row.cells for row in itertools.islice(read(candidates), SAMPLE_ROWS)]
    return Table(schema.names, sample, read, type_of, as_released=as_released)


def _cells(batch: Any) -> Iterator[dict[str, Any]]:
    shared = sum(
        column.nbytes for column in batch.columns if any(map(_shares_values, nested_types(column.type)))
    )
    step = _rows_in_a_batch(batch.num_rows, batch.nbytes, shared)
    for start in range(0, batch.num_rows, step):
        yield from python_rows(batch.slice(start, step))


def _rows_in_a_batch(rows: int, nbytes: int, shared_bytes: int) -> int:
    """`shared_bytes` are stored once, but each row may get its own copy of them."""
    by_average = _BATCH_BYTES * rows // max(nbytes, 1)
    return max(1, min(BATCH_ROWS, by_average, _WORST_BATCH_BYTES // max(shared_bytes, 1)))


def _shares_values(kind: Any) -> bool:
    types = import_arrow().types
    checks = (types.is_dictionary, types.is_run_end_encoded, types.is_binary_view, types.is_string_view)
    return any(check(kind) for check in checks)


def _shared_bytes(group: Any, columns: Sequence[str]) -> int:
    """About the most that one row of a Parquet row group can copy from these columns' dictionaries."""
    prefixes = tuple(f"{name}." for name in columns)
    total = 0
    for chunk in map(group.column, range(group.num_columns)):
        if chunk.physical_type != "BYTE_ARRAY" or not f"{chunk.path_in_schema}.".startswith(prefixes):
            continue
        size = chunk.total_uncompressed_size
        if chunk.has_dictionary_page:  # it lies before the data pages
            stored = chunk.data_page_offset - chunk.dictionary_page_offset
            size = size * stored // max(chunk.total_compressed_size, 1)
        elif not any("DICTIONARY" in name or name == "DELTA_BYTE_ARRAY" for name in chunk.encodings):
            continue
        total += size * chunk.num_values // max(group.num_rows, 1)  # a list has several values to a row
    return total


def _could_hold_media(kind: Any) -> bool:
    types = import_arrow().types
    if types.is_struct(kind):
        return any(field.name in ("bytes", "path") for field in kind)
    if hasattr(kind, "value_type"):  # a list or a dictionary
        return _could_hold_media(kind.value_type)
    return types.is_null(kind) or not (
        types.is_primitive(kind) or types.is_nested(kind) or types.is_decimal(kind)
    )
