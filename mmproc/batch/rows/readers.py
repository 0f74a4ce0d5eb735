"""Chooses the reader of one input file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mmproc.batch.rows.files import InputFile, open_text
from mmproc.batch.rows.json_rows import read_json_rows
from mmproc.batch.rows.kinds import kind_of_content, kind_of_name
from mmproc.batch.rows.row import RawRow, Unreadable
from mmproc.batch.rows.row_options import RowOptions
from mmproc.batch.rows.tables.archives import archive_table
from mmproc.batch.rows.tables.arrow import arrow_file_table, parquet_table
from mmproc.batch.rows.tables.csv_file import csv_table
from mmproc.batch.rows.tables.records import records_table
from mmproc.batch.rows.tables.rows import TableRows
from mmproc.batch.rows.tables.table import Table, TableRow, is_familiar, plain_name
from mmproc.batch.rows.tables.xlsx_file import xlsx_table
from mmproc.errors import BatchError
from mmproc.limits import Limits

Reader = Callable[[], Iterator[RawRow]]

_SIGNATURES = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow", b'{"': "json"}
_HEAD_CHARACTERS = 2**16


def numbered(values: Iterable[Any]) -> Iterator[RawRow]:
    for number, value in enumerate(values, 1):
        yield RawRow(number, str(number), value)


def file_reader(file: InputFile, options: RowOptions, limits: Limits) -> tuple[Reader, bool]:
    """What reads the rows of a file that is the whole input, and whether it reads them as a table's."""
    table = _open_table(file, _kind_of(file), options, limits)
    if table is None:
        return lambda: _from_file(read_json_rows(file), file), False
    rows = TableRows(table, options, file.label)
    return lambda: _from_file(rows.read(), file), True


def shard_reader(
    file: InputFile, options: RowOptions, limits: Limits, partition: Mapping[str, Any]
) -> Reader:
    """What reads one of a folder's tables. `partition` has the cells that its path gives to every row."""
    kind = _kind_of(file)
    table = None if kind == "json" else _open_table(file, kind, options, limits)
    if table is None:  # with no ids from their lines, its rows are numbered as any table's are
        table = records_table(lambda: (raw._replace(default_id="") for raw in read_json_rows(file)), True)
    rows = TableRows(_with_cells(table, partition, options), options, file.label, file.name)
    return lambda: _from_file(rows.read(), file)


def embeds_media(file: InputFile, options: RowOptions, limits: Limits) -> bool:
    """Whether a Parquet or Arrow file holds pictures of its own, and not only the names of some."""
    table = _open_table(file, _kind_of(file), options, limits)
    cells = [cell for row in (table.sample if table else ()) for cell in row.values()]
    cells = [cell[0] if isinstance(cell, list) and cell else cell for cell in cells]
    contents = [cell.get("bytes") if isinstance(cell, Mapping) else cell for cell in cells]
    return any(isinstance(content, bytes) and kind_of_content(content) for content in contents)


def _with_cells(table: Table, cells: Mapping[str, Any], options: RowOptions) -> Table:
    """A column that would be used unasked, such as `id`, is added only if an option names it."""
    named = set(map(plain_name, options.named_columns))
    wanted = [name for name in cells if plain_name(name) in named or not is_familiar(name)]
    added = {name: cells[name] for name in wanted if name not in table.names}
    if not added:
        return table
    read_own, own_type = table.read, table.type_of

    def read(columns: Sequence[str]) -> Iterator[TableRow]:
        for row in read_own([name for name in columns if name not in added]):
            if isinstance(row.cells, Mapping):
                row = row._replace(
                    cells={**row.cells, **added}, stored=row.stored and {**row.stored, **added}
                )
            yield row

    def type_of(name: str) -> Any:
        return own_type(name) if own_type and name not in added else None

    return replace(table, names=[*table.names, *added], read=read, type_of=type_of)


def _kind_of(file: InputFile) -> str:
    """By its first bytes, else by its name. Unnamed text with no brace in it, as from a pipe, is a sheet."""
    with file.open() as data:
        head = data.read(8)
    by_content = next((kind for signature, kind in _SIGNATURES.items() if head.startswith(signature)), None)
    if kind := by_content or kind_of_name(file.name):
        return kind
    if ".json" in file.name.lower():
        return "json"
    with open_text(file) as text:
        start = text.read(_HEAD_CHARACTERS).strip()
    is_sheet = "\n" in start and not any(mark in start for mark in "{\0") and not start.startswith(("[", "#"))
    return "csv" if is_sheet else "json"


def _open_table(file: InputFile, kind: str, options: RowOptions, limits: Limits) -> Table | None:
    match kind:
        case "parquet":
            return parquet_table(file)
        case "arrow":
            return arrow_file_table(file)
        case "csv":
            return csv_table(file, options)
        case "xlsx":
            return xlsx_table(file, options)
        case "tar" | "zip":
            return archive_table(file, kind, options, limits)
        case "other sheet":
            raise BatchError(f"cannot read {file.label}: save the sheet as .xlsx or as CSV")
    return records_table(partial(read_json_rows, file), repeatable=True) if options.reads_columns else None


def _from_file(rows: Iterator[RawRow], file: InputFile) -> Iterator[RawRow]:
    """The rows, with their relative paths starting beside the file, for as long as it is unchanged."""
    for raw in rows:
        if file.folder.is_local:  # object storage refuses a read of an object that was replaced
            file.check_unchanged()
        if file.lies_in_base_dir or isinstance(raw.value, Unreadable):
            yield raw
        else:
            yield raw._replace(value=file.with_paths_beside(raw.value), file=file)
    file.check_unchanged()
