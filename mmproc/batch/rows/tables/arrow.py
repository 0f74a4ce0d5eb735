"""Parquet and Arrow files, read in small batches and only in the columns that a job uses."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any, BinaryIO

import numpy as np

from mmproc.batch.cells import import_arrow, python_values
from mmproc.batch.rows.files import InputFile
from mmproc.batch.rows.tables.table import SAMPLE_ROWS, Table, TableRow
from mmproc.protocols.openai.responses import Failure

BATCH_ROWS = 256
_BATCH_BYTES = 8 * 2**20
_WORST_BATCH_BYTES = 64 * 2**20  # if every row of a batch were a copy of the largest value

ReadBatches = Callable[[Sequence[str]], Iterable[Any]]
"""Gives record batches with at least these columns."""
Convert = Callable[[Any], Any]
"""Takes a cell that is not null."""

_LIST_FEATURES = ("List", "LargeList", "Sequence")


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
    schema: Any, read_batches: ReadBatches, item_at: Callable[[int], Any] | None = None
) -> Table:
    decode = decoders(schema)

    def read(columns: Sequence[str]) -> Iterator[TableRow]:
        used = {name: decode[name] for name in columns if name in decode}
        floats = [name for name in columns if schema.field(name).type == import_arrow().float32()]
        rows = (cells for batch in read_batches(columns) for cells in _cells(batch.select(columns)))
        for line, cells in enumerate(rows, 1):
            yield _short_floats(decoded_row(TableRow(line, cells), used), floats)

    def type_of(name: str) -> Any:
        return None if name in decode else schema.field(name).type

    unique = [field for field in schema if schema.names.count(field.name) == 1]
    candidates = [field.name for field in unique if _could_hold_media(field.type)]
    sample = [row.cells for row in itertools.islice(read(candidates), SAMPLE_ROWS)]
    return Table(schema.names, sample, read, type_of, decoded=tuple(decode), item_at=item_at)


def _cells(batch: Any) -> Iterator[dict[str, Any]]:
    shared = sum(
        column.nbytes for column in batch.columns if any(map(_shares_values, _nested_types(column.type)))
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


# Cells, as the values that they stand for


def decoded_records(table: Any) -> list[dict[str, Any]]:
    """The rows of an Arrow table or batch, with `decoders` applied. A cell that they cannot read stays."""
    decode = decoders(table.schema)
    return [decoded_row(TableRow(0, cells), decode).cells for cells in python_rows(table)]


def python_rows(batch: Any) -> list[dict[str, Any]]:
    columns = dict(zip(batch.schema.names, map(python_values, batch.columns), strict=True))
    return [{name: cells[index] for name, cells in columns.items()} for index in range(batch.num_rows)]


def decoders(schema: Any, parse_json: bool = True) -> dict[str, Convert]:
    """A function for each column that holds class labels or JSON, at any depth."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features") or {}

    def for_leaf(kind: Any, feature: Mapping[str, Any]) -> Convert | None:
        if feature.get("_type") == "ClassLabel" and feature.get("names"):
            return partial(_label_name, feature["names"])
        is_json = feature.get("_type") == "Json" or getattr(kind, "extension_name", None) == "arrow.json"
        return json.loads if is_json and parse_json else None

    found = {field.name: _converter(field.type, features.get(field.name), for_leaf) for field in schema}
    return {name: convert for name, convert in found.items() if convert}


def decoded_row(row: TableRow, decode: Mapping[str, Convert]) -> TableRow:
    """The row with `decoders` applied. It fails if one of them cannot read its cell."""
    if not decode:
        return row
    cells, failure = dict(row.cells), None
    for name in decode.keys() & cells.keys():
        try:
            cells[name] = _applied(decode[name], cells[name])
        except (ValueError, RecursionError) as error:
            failure = Failure("invalid_request", f"the cell in the column {name!r} cannot be read: {error}")
    return row._replace(cells=cells, failure=failure, stored=row.cells)


def _short_floats(row: TableRow, names: list[str]) -> TableRow:
    """The row with its float32 cells shown as 0.1, and not as 0.10000000149011612."""
    shown = {name: str(np.float32(row.cells[name])) for name in names if row.cells[name] is not None}
    return row._replace(shown=shown) if shown else row


def _nested_types(kind: Any) -> Iterator[Any]:
    """The type itself, and every type within it."""
    yield kind
    for index in range(kind.num_fields):
        yield from _nested_types(kind.field(index).type)


def _converter(
    kind: Any, feature: Any, for_leaf: Callable[[Any, Mapping[str, Any]], Convert | None]
) -> Convert | None:
    """What applies `for_leaf`'s functions throughout a cell. None if it has none for this type.

    `feature` is how `datasets` describes the type. Its lists are passed over, since older versions store
    a list of structs as a struct of lists.
    """
    types = import_arrow().types
    while isinstance(feature, list) or (isinstance(feature, dict) and feature.get("_type") in _LIST_FEATURES):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    feature = feature or {}
    if types.is_struct(kind):
        fields = {field.name: _converter(field.type, feature.get(field.name), for_leaf) for field in kind}
        if not any(fields.values()):
            return None
        return lambda cell: {name: _applied(fields.get(name), value) for name, value in cell.items()}
    if types.is_map(kind):
        key, item = (_converter(part, None, for_leaf) for part in (kind.key_type, kind.item_type))
        if not (key or item):
            return None
        return lambda cell: [(_applied(key, name), _applied(item, value)) for name, value in cell]
    if hasattr(kind, "value_field"):  # any kind of list
        each = _converter(kind.value_type, feature, for_leaf)
        return (lambda cell: [_applied(each, value) for value in cell]) if each else None
    return for_leaf(kind, feature)


def _applied(convert: Convert | None, cell: Any) -> Any:
    return cell if convert is None or cell is None else convert(cell)


def _label_name(names: list[str], label: Any) -> Any:
    if not isinstance(label, int | np.integer):  # a transform has already changed it
        return label
    if label >= len(names):
        raise ValueError(f"its label is {label}, and the dataset has only {len(names)} classes")
    return names[label] if label >= 0 else None  # -1 marks an example with no label
