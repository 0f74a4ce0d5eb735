"""CSV and TSV files. Every cell is text, so an id such as 007 stays as it is."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mmproc import checks
from mmproc.batch.rows.files import LONGEST_ROW, TOO_LONG, InputFile, misencoding, numbered_lines, open_text
from mmproc.batch.rows.kinds import media_kind
from mmproc.batch.rows.row_options import RowOptions
from mmproc.batch.rows.tables.sheets import Grid, HeaderRow, column_names, filled_rows, find_header
from mmproc.batch.rows.tables.table import SAMPLE_ROWS, Table, TableRow
from mmproc.errors import BatchError
from mmproc.protocols.openai.responses import Failure

_SEPARATORS = ",;\t|"
_HEAD_CHARACTERS = 2**20  # the header lies within these
_MOST_SEPARATORS = 2**20  # in one row
_FORCED_TEXT = re.compile(r'="([^"]*)"')  # how exports keep Excel from reading 007 as a number


class _QuoteError(BatchError):
    """The file's quotes do not follow CSV's rules."""


class _Record(NamedTuple):
    """A row's first line, its cells, and the lines of text that they were made of."""

    line: int
    cells: list[str]
    source: list[str]


def csv_table(file: InputFile, options: RowOptions) -> Table:
    """The separator is the one that gives the likeliest header."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    quotes = options.quotes and checks.choice("quotes", options.quotes, ("csv", "text"))
    separator, header = _find_layout(file, options.named_columns, quotes != "text")
    if quotes is None and separator == "\t" and _is_unquoted(file, header):
        quotes = "text"
        separator, header = _find_layout(file, options.named_columns, is_quoted=False)
    names = column_names(header, file.label)

    def read_grid() -> Grid:
        for record in _records(file, separator, quotes != "text"):
            if (
                quotes is None
                and record.line > header.line
                and _may_hide_cells(record, separator, len(names))
            ):
                raise BatchError(
                    f"{file.label}, line {record.line}: a quote here may enclose one cell, or be text that "
                    "would swallow the cells after it; say which with --quotes csv or --quotes text"
                )
            yield record.line, _without_formulas(record.cells)

    def read(_: Sequence[str]) -> Iterator[TableRow]:
        for line, cells in filled_rows(read_grid()):
            if line <= header.line or cells == header.cells:  # joined files repeat the header
                continue
            if cells == ["```"]:  # the end of a table copied from a chat
                continue
            failure = None
            if len(cells) > len(names):
                cause = f"{len(cells)} cells under {len(names)} names; quote a cell that holds the separator"
                failure = Failure("invalid_request", cause)
            yield TableRow(line, dict(zip(names, cells, strict=False)), failure)

    sample = [dict.fromkeys(names) | row.cells for row in itertools.islice(read(names), SAMPLE_ROWS)]
    return Table(names, sample, read)


def _find_layout(file: InputFile, wanted: Sequence[str], is_quoted: bool) -> tuple[str, HeaderRow]:
    with open_text(file) as text:
        head = [line.lstrip("\ufeff") for line in io.StringIO(text.read(_HEAD_CHARACTERS))]

    def grid(separator: str) -> Grid:
        reader, line = _reader(iter(head), separator, is_quoted, strict=False), 1
        for cells in reader:
            yield line, _without_formulas(cells)
            line = reader.line_num + 1

    order = _SEPARATORS if ".csv" in file.name.lower() else "\t" + _SEPARATORS
    headers = [(mark, header) for mark in order if (header := find_header(grid(mark), wanted))]
    if not headers:
        raise BatchError(f"{file.label} is empty")
    return max(headers, key=lambda found: (found[1].known_names, found[1].width))


def _is_unquoted(file: InputFile, header: HeaderRow) -> bool:
    """Whether a TSV breaks CSV's rules for quotes, and has a whole row on each line without them."""
    try:
        for _ in _records(file, "\t", is_quoted=True):
            pass
    except _QuoteError:
        rows = (record for record in _records(file, "\t", is_quoted=False) if record.line >= header.line)
        return len({len(row.cells) for row in rows if any(row.cells)}) == 1
    return False


def _may_hide_cells(record: _Record, separator: str, width: int) -> bool:
    """Whether a row with a quoted cell reads as well if its quotes are text, as in 27" or "Best day."""
    is_one_line = len(record.source) == 1
    if is_one_line and (separator != "\t" or len(record.cells) >= width):
        return False
    plain = [line.split(separator) for line in record.source if line.strip()]
    are_whole_rows = bool(plain) and all(len(cells) == width for cells in plain)
    if separator == "\t":
        return are_whole_rows or (not is_one_line and any("\t" in cell for cell in record.cells))
    # Prose is full of commas, so lines count as rows only if each names media in the same column.
    return (
        are_whole_rows
        and width > 1
        and any(all(map(media_kind, column)) for column in zip(*plain, strict=True))
    )


def _records(file: InputFile, separator: str, is_quoted: bool) -> Iterator[_Record]:
    """A misplaced quote is refused, since it would swallow the rows after it."""
    first_line, characters, separators = 1, 0, 0
    source: list[str] = []

    def lines() -> Iterator[str]:
        nonlocal characters, separators
        with open_text(file) as text:
            for number, line in numbered_lines(text, file.label):
                if cause := misencoding(line):
                    raise BatchError(f"{file.label}, line {number}: {cause} (in Excel, 'CSV UTF-8')")
                characters += len(line)
                separators += line.count(separator) + 1
                if characters > LONGEST_ROW:
                    raise _QuoteError(f"{file.label}, line {first_line}: {TOO_LONG}")
                if separators > _MOST_SEPARATORS:
                    cause = f"a row is over the limit of {_MOST_SEPARATORS:,} separators and line breaks"
                    raise _QuoteError(f"{file.label}, line {first_line}: {cause}")
                source.append(line.lstrip("\ufeff"))
                yield source[-1]

    try:
        for cells in _reader(lines(), separator, is_quoted, strict=True):
            yield _Record(first_line, cells, source)
            first_line += len(source)
            source, characters, separators = [], 0, 0
    except csv.Error as error:
        raise _QuoteError(
            f"{file.label}, line {first_line}: a quoted cell is not closed, or has text after its end "
            f"({error}); write a quote inside a cell twice, or give --quotes text if no cell is quoted"
        ) from None


def _reader(lines: Iterator[str], separator: str, is_quoted: bool, strict: bool) -> Any:
    return csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )


def _without_formulas(cells: Sequence[str]) -> list[str]:
    return [forced[1] if (forced := _FORCED_TEXT.fullmatch(cell)) else cell for cell in cells]
