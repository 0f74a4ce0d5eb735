"""Excel workbooks: which of their sheets and rows make the table."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any
from zipfile import ZipFile

from mmproc import checks
from mmproc.batch.rows.files import InputFile
from mmproc.batch.rows.kinds import media_kind
from mmproc.batch.rows.row import ID_FIELDS
from mmproc.batch.rows.row_options import RowOptions
from mmproc.batch.rows.tables.sheets import HeaderRow, filled_rows, find_header
from mmproc.batch.rows.tables.table import SAMPLE_ROWS, Table, TableRow, is_familiar, plain_name
from mmproc.batch.rows.tables.xlsx_sheet import (
    PICTURE_IN_CELL,
    Worksheet,
    cell_name,
    read_layout,
    stored_grid,
    workbook_xml,
)
from mmproc.errors import BatchError, MissingDependencyError, OptionError

_SAY_HIDDEN = "say what to do with hidden rows and sheets: --hidden read or --hidden skip"
_LARGE_PART = 2**27
_MOST_EXPANSION = 200  # of a large part; a sheet's XML packs to about a tenth


def xlsx_table(file: InputFile, options: RowOptions) -> Table:
    """The rows of every sheet that holds the table. The first sheet's are numbered as if it were alone."""
    if options.hidden is not None:
        checks.choice("hidden", options.hidden, ("read", "skip"))

    def read_open(workbook: Any, archive: ZipFile, columns: Sequence[str]) -> Iterator[TableRow]:
        for sheet in sheets:
            for number, row in enumerate(sheet.read(workbook[sheet.title], archive, columns), 1):
                if sheet is not sheets[0]:
                    row = row._replace(default_id=f"{sheet.title}#row={number}", stored=None)
                if options.hidden != "skip" or row.line not in sheet.layout.hidden_rows:
                    yield row

    def read(columns: Sequence[str]) -> Iterator[TableRow]:
        with _open_workbook(file) as (workbook, archive):
            yield from read_open(workbook, archive, columns)

    with _open_workbook(file) as (workbook, archive):
        sheets = _choose_sheets(workbook, archive, options, file.label)
        names = [*sheets[0].names]
        names += dict.fromkeys(name for sheet in sheets[1:] for name in sheet.names if name not in names)
        rows = itertools.islice(read_open(workbook, archive, names), SAMPLE_ROWS)
        sample = [{**row.cells, **(row.media or {})} for row in rows]
        for sheet in sheets:
            _check_sheet(sheet, options)
            # A column's first picture may lie far down.
            parts = {sheet.names[column - 1]: found[0].part for (_, column), found in sheet.pictures.items()}
            sample += [
                {name: archive.read(part)} for name, part in parts.items() if part in archive.namelist()
            ]
    return Table(names, sample, read)


@contextmanager
def _open_workbook(file: InputFile) -> Iterator[tuple[Any, ZipFile]]:
    try:
        from openpyxl import load_workbook
    except ImportError as error:
        raise MissingDependencyError("reading xlsx needs mmproc's 'tables' extra") from error
    with file.open() as data, ZipFile(data) as archive:
        _check_archive(archive, file.label)
        with closing(load_workbook(data, read_only=True, data_only=True)) as workbook:
            yield workbook, archive


def _check_archive(archive: ZipFile, label: str) -> None:
    for part in archive.infolist():
        if part.file_size > max(_LARGE_PART, _MOST_EXPANSION * part.compress_size):
            raise BatchError(
                f"{label}: {part.filename} unpacks to {part.file_size:,} bytes, "
                f"which is over the limit of {_MOST_EXPANSION} times its packed size"
            )
    if b"purl.oclc.org/ooxml/spreadsheetml" in workbook_xml(archive):
        raise BatchError(f"{label} is a Strict Open XML workbook; save it as an 'Excel Workbook (.xlsx)'")


def _choose_sheets(workbook: Any, archive: ZipFile, options: RowOptions, label: str) -> list[Worksheet]:
    """The sheet with the likeliest header, and then each other that has rows for a job."""
    worksheets = _offered_sheets(workbook, options, label)
    headers = {
        each: header
        for each in worksheets
        if (header := find_header(stored_grid(each), options.named_columns))
    }
    if not headers:
        raise BatchError(f"{label} is empty")
    layouts = {each: read_layout(archive, each._worksheet_path, label) for each in headers}
    first = max(headers, key=lambda each: (each.sheet_state == "visible", headers[each].known_names))

    def has_rows_for_a_job(worksheet: Any) -> bool:
        header, layout = headers[worksheet], layouts[worksheet]
        rows = [cells for line, cells in itertools.islice(filled_rows(stored_grid(worksheet)), 100)]
        pictures = [line for line, _ in [*layout.pictures, *layout.pictures_in_cells] if line > header.line]
        if pictures or any(media_kind(cell) for cells in rows for cell in cells):
            return True
        return len(rows) > 1 and (header.known_names >= headers[first].known_names or _names_a_role(header))

    chosen = [first, *(each for each in headers if each is not first and has_rows_for_a_job(each))]
    if options.hidden is None and options.sheet is None:
        for worksheet in chosen:
            if worksheet.sheet_state != "visible":
                raise OptionError(f"{label}: the sheet {worksheet.title!r} is hidden; {_SAY_HIDDEN}")
    for worksheet in chosen:
        if _plain_names(headers[worksheet]) != _plain_names(headers[first]):
            raise OptionError(
                f"{label}: the sheets {first.title!r} and {worksheet.title!r} have different columns; "
                "choose one with --sheet"
            )
    sheets = [Worksheet(each.title, headers[each], layouts[each], label) for each in chosen]
    spellings = {plain_name(name): name for name in sheets[0].names}
    for sheet in sheets[1:]:
        sheet.names = [spellings.get(plain_name(name), name) for name in sheet.names]
    return sheets


def _offered_sheets(workbook: Any, options: RowOptions, label: str) -> list[Any]:
    if options.sheet is None:
        return [
            each for each in workbook.worksheets if options.hidden != "skip" or each.sheet_state == "visible"
        ]
    named = [each for each in workbook.worksheets if each.title.casefold() == options.sheet.casefold()]
    if not named:
        titles = ", ".join(repr(each.title) for each in workbook.worksheets)
        raise OptionError(f"{label} has no sheet {options.sheet!r}; it has {titles}")
    return named


def _plain_names(header: HeaderRow) -> set[str]:
    return {plain_name(cell) for cell in header.cells if cell is not None}


def _names_a_role(header: HeaderRow) -> bool:
    """Whether it has a column for media or a question. A sheet to look things up in may have ids."""
    return any(map(is_familiar, _plain_names(header) - set(ID_FIELDS)))


def _check_sheet(sheet: Worksheet, options: RowOptions) -> None:
    """Refuse what would leave rows or pictures out, or take them in, without the user's knowing."""
    hidden = [line for line in sheet.layout.hidden_rows if line > sheet.header.line]
    if hidden and options.hidden is None:
        raise OptionError(f"{sheet.label}: row {min(hidden)} is hidden or filtered out; {_SAY_HIDDEN}")
    in_cells = [position for position in sheet.layout.pictures_in_cells if position[0] > sheet.header.line]
    if in_cells and not (options.image_column or options.video_column):
        raise BatchError(f"{sheet.label}: the cell {cell_name(min(in_cells))} {PICTURE_IN_CELL}")
    sheet.check_pictures()
