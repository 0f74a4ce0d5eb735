"""Writes a job's results as an xlsx workbook, in which text stays text."""

from __future__ import annotations

import math
import re
from typing import Any, BinaryIO

from mmproc.batch.output.results import Results, as_text

_MOST_ROWS = 2**20 - 1  # of a sheet, under its header
_LONGEST_CELL = 2**15 - 1  # in UTF-16 units
_LARGEST_EXACT = 10**15  # a spreadsheet keeps 15 digits
# What XML cannot hold or would change, and text that looks like the format's own escape for those.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write_workbook(results: Results, file: BinaryIO) -> None:
    """A text that is too long for a cell goes on in further columns, and a full sheet on the next."""
    import openpyxl

    widths = dict.fromkeys(results.names, 1)
    for row in results.rows():
        widths = {name: max(width, len(_pieces(row[name]))) for name, width in widths.items()}
    header = [
        name if part == 1 else f"{name} ({part})"
        for name, width in widths.items()
        for part in range(1, width + 1)
    ]

    workbook = openpyxl.Workbook(write_only=True)
    sheet = _new_sheet(workbook, header)
    for number, row in enumerate(results.rows()):
        if number and number % _MOST_ROWS == 0:
            sheet = _new_sheet(workbook, header)
        cells = []
        for name, width in widths.items():
            pieces = _pieces(row[name])
            cells += [_cell(sheet, piece) for piece in pieces] + [None] * (width - len(pieces))
        sheet.append(cells)
    workbook.save(file)


def _new_sheet(workbook: Any, header: list[str]) -> Any:
    number = len(workbook.worksheets) + 1
    sheet = workbook.create_sheet("Results" if number == 1 else f"Results {number}")
    sheet.freeze_panes = "A2"
    sheet.sheet_format.defaultColWidth = 20
    sheet.append([_cell(sheet, _escaped(name)) for name in header])
    return sheet


def _pieces(value: Any) -> list[Any]:
    """The values of the cells that hold one value: a number that a sheet can hold, or else escaped text."""
    is_exact_integer = isinstance(value, int) and abs(value) < _LARGEST_EXACT
    if value is None or is_exact_integer or (isinstance(value, float) and math.isfinite(value)):
        return [value]
    text, pieces = as_text(value), []
    while text:
        length = _LONGEST_CELL
        while len((piece := _escaped(text[:length])).encode("utf-16-le")) > 2 * _LONGEST_CELL:
            length = length * 7 // 8
        pieces.append(piece)
        text = text[length:]
    return pieces


def _escaped(text: str) -> str:
    return _ESCAPED.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _cell(sheet: Any, value: Any) -> Any:
    from openpyxl.cell import WriteOnlyCell

    if not isinstance(value, str):
        return value
    cell = WriteOnlyCell(sheet, value)
    cell.data_type = "s"  # or "=1+1" would be a formula, and "#N/A" an error
    cell.quotePrefix = True  # and it stays text when someone edits it
    return cell
