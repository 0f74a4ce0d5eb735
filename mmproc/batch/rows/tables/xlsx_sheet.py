"""One sheet of a workbook: its layout, and its rows with each cell as the sheet shows it.

The layout is its merged and hidden cells, links, formulas and pictures.
openpyxl gives these only when it holds the whole workbook in memory, so they are read here from the XML.
"""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, time
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from mmproc.batch.rows.kinds import media_kind
from mmproc.batch.rows.tables.number_formats import shown_text
from mmproc.batch.rows.tables.sheets import Grid, HeaderRow, cleaned, column_names
from mmproc.batch.rows.tables.table import TableRow
from mmproc.errors import BatchError
from mmproc.protocols.openai.responses import Failure

Position = tuple[int, int]
"""A cell's row and column, from 1."""

_RELATION = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}"
_LAST_ROW = 2**20
_EMU_PER_POINT = 12_700
_USUAL_ROW_POINTS = 15.0
_LINK_FORMULA = re.compile(r"\s*(?:HYPERLINK|(?:_xlfn\.)?IMAGE)\(", re.I)
PICTURE_IN_CELL = "is a picture placed in the cell, which cannot be read; in Excel, choose 'Place over Cells'"
_UNSAVED = "is a formula with no saved value; open the workbook in a spreadsheet program and save it"
_LEADING_ZEROS = re.compile("00+")  # the number format that shows 7 as 007
_PADDED = re.compile(r"0\d+")
_TERM = re.compile(r'\s*(?:"((?:[^"]|"")*)"|\$?([A-Z]{1,3})\$?(\d+))\s*([&,)])')
_ON_WINDOWS = re.compile(r"(file:/*)?([a-zA-Z]:[\\/].*|\\\\.*)")


class PlacedPicture(NamedTuple):
    """One that is placed over the cells."""

    part: str
    """Its file in the workbook."""
    is_astride: bool
    """Whether it starts in the lower half of its row, so that it may be meant for the next."""


@dataclass
class Layout:
    """Of one sheet."""

    hidden_rows: set[int] = field(default_factory=set)
    """Those that have something in a cell."""
    merged: dict[Position, Position] = field(default_factory=dict)
    """The last cell of each merged range, by its first."""
    links: dict[Position, str] = field(default_factory=dict)
    link_formulas: dict[Position, str] = field(default_factory=dict)
    unsaved: set[Position] = field(default_factory=set)
    """Formulas that no spreadsheet program has worked out."""
    pictures: dict[Position, list[PlacedPicture]] = field(default_factory=dict)
    """By the cell under their top left corner."""
    pictures_in_cells: set[Position] = field(default_factory=set)


def read_layout(archive: ZipFile, part: str, label: str) -> Layout:
    """`part` is the sheet's file in the workbook."""
    from openpyxl.utils import range_boundaries

    layout, targets = Layout(), _relations(archive, part)
    # A library that cannot calculate, such as XlsxWriter, saves 0 and asks for a calculation on opening.
    zero_is_unsaved = re.search(rb'fullCalcOnLoad="(1|true)"', workbook_xml(archive)) is not None
    shared: dict[str | None, Any] = {}
    heights: dict[int, float] = {}
    line = 0
    with archive.open(part) as data:
        for _, element in iterparse(data):
            match element.tag.rpartition("}")[2]:
                case "row":
                    line = int(float(element.get("r", line + 1)))
                    if line > _LAST_ROW:
                        raise BatchError(f"{label} has a row {line:,}, and a sheet ends at {_LAST_ROW:,}")
                    if element.get("hidden") in ("1", "true") and any(len(cell) for cell in element):
                        layout.hidden_rows.add(line)
                    if targets and "ht" in element.attrib:
                        heights[line] = float(element.attrib["ht"])
                    _note_cells(layout, element, line, shared, zero_is_unsaved)
                    element.clear()
                case "sheetFormatPr":
                    heights[0] = float(element.get("defaultRowHeight", _USUAL_ROW_POINTS))
                case "mergeCell":
                    left, top, right, bottom = range_boundaries(element.attrib["ref"])
                    layout.merged[top or 1, left or 1] = (bottom or _LAST_ROW, right or 2**14)
                case "hyperlink" if target := targets.get(element.get(f"{_RELATION}id", "")):
                    left, top, _, bottom = range_boundaries(element.attrib["ref"])
                    layout.links |= {(row, left): target for row in range(top, min(bottom, line) + 1)}
                case "drawing" if drawing := targets.get(element.get(f"{_RELATION}id", "")):
                    for position, picture in _pictures(archive, drawing, heights):
                        layout.pictures.setdefault(position, []).append(picture)
    return layout


def workbook_xml(archive: ZipFile) -> bytes:
    """The start of the part that describes the whole workbook. Empty if there is none."""
    names = [name for name in archive.namelist() if posixpath.basename(name) == "workbook.xml"]
    if not names:
        return b""
    with archive.open(names[0]) as data:
        return data.read(2**22)


def _note_cells(
    layout: Layout, row: Element, line: int, shared: dict[str | None, Any], zero_is_unsaved: bool
) -> None:
    """`shared` has the link formulas that later cells repeat, each shifted to its own row."""
    from openpyxl.formula.translate import Translator
    from openpyxl.utils import coordinate_to_tuple, get_column_letter

    namespace = row.tag.removesuffix("row")
    for index, cell in enumerate(row, 1):
        formula = cell.find(f"{namespace}f")
        is_rich = "vm" in cell.attrib and cell.get("t") == "e"  # Excel stores a picture as an error with more
        if formula is None and not is_rich:
            continue
        name = cell.get("r") or f"{get_column_letter(index)}{line}"
        position = coordinate_to_tuple(name)
        text, group = ("", None) if formula is None else (formula.text or "", formula.get("si"))
        if _LINK_FORMULA.match(text):
            layout.link_formulas[position] = text
            if group is not None:
                shared[group] = Translator(f"={text}", name)
        elif not text and group in shared:
            layout.link_formulas[position] = shared[group].translate_formula(name)[1:]
        elif is_rich or "DISPIMG(" in text:  # the latter is WPS Office's
            layout.pictures_in_cells.add(position)
        saved = cell.findtext(f"{namespace}v")
        is_text = cell.get("t") == "inlineStr" or (cell.get("t") == "str" and saved is not None)
        if not is_text and (not saved or (saved == "0" and zero_is_unsaved)):
            layout.unsaved.add(position)


def _pictures(
    archive: ZipFile, part: str, heights: dict[int, float]
) -> Iterator[tuple[Position, PlacedPicture]]:
    """`heights` are the rows' in points, with the default under 0."""
    targets = _relations(archive, part)
    for anchor in fromstring(archive.read(part)):
        line, column, offset = (
            int(anchor.findtext(f".//{{*}}from/{{*}}{tag}", "0")) for tag in ("row", "col", "rowOff")
        )
        height = heights.get(line + 1, heights.get(0, _USUAL_ROW_POINTS)) * _EMU_PER_POINT
        last_line = int(anchor.findtext(".//{*}to/{*}row", str(line + 1)))
        is_astride = anchor.find(".//{*}from") is None or (2 * offset > height and last_line > line)
        for image in anchor.iterfind(".//{*}blip"):
            target = targets.get(image.get(f"{_RELATION}embed") or image.get(f"{_RELATION}link", ""), "")
            yield (line + 1, column + 1), PlacedPicture(target, is_astride)


def _relations(archive: ZipFile, part: str) -> dict[str, str]:
    """What a part refers to, by id: other parts' names, URLs and paths."""
    folder, name = posixpath.split(part)
    try:
        relations = fromstring(archive.read(f"{folder}/_rels/{name}.rels"))
    except KeyError:
        return {}
    targets = {}
    for relation in relations:
        target = relation.get("Target", "")
        if relation.get("TargetMode") != "External":
            target = posixpath.normpath(posixpath.join(folder, target)).lstrip("/")
        elif "://" not in target:
            target = unquote(target)
        targets[relation.get("Id", "")] = target
    return targets


class _Cell(NamedTuple):
    value: Any = None
    shown: str | None = None
    media: Any = None
    fault: str | None = None
    """Why no row can use it."""


_EMPTY = _Cell()


def stored_grid(worksheet: Any) -> Grid:
    for line, cells in _openpyxl_rows(worksheet):
        yield line, [_stored_value(cell) for cell in cells]


class Worksheet:
    """The table under `header`. It keeps no open file."""

    def __init__(self, title: str, header: HeaderRow, layout: Layout, label: str) -> None:
        self.title = title
        self.label = f"{label}, sheet {title!r}"
        self.header = header
        self.layout = layout
        self.names = column_names(header, self.label)
        self.pictures = {
            position: found for position, found in layout.pictures.items() if position[0] > header.line
        }
        """Those higher up are decoration, such as a logo."""
        for _, column in self.pictures:
            self.names += [""] * (column - len(self.names))
            self.names[column - 1] = self.names[column - 1] or f"column {_letters(column)}"

    def check_pictures(self) -> None:
        """Refuse a picture whose row is in doubt."""
        for (line, column), pictures in self.layout.pictures.items():
            if line >= self.header.line and any(picture.is_astride for picture in pictures):
                raise BatchError(
                    f"{self.label}: the picture at {cell_name((line, column))} lies across two rows; "
                    "move its top left corner into the upper half of its own row"
                )

    def read(self, worksheet: Any, archive: ZipFile, columns: Sequence[str]) -> Iterator[TableRow]:
        """A row fails if its cell in one of `columns` has a fault."""
        used = {name: index for index, name in enumerate(self.names, 1) if name in columns}
        beyond = {line for line, _ in [*self.pictures, *self.layout.unsaved, *self.layout.link_formulas]}
        merged: dict[int, tuple[int, _Cell]] = {}  # by column: the range's last row, and its cell
        for line, stored in _openpyxl_rows(worksheet, max(beyond, default=0)):
            values = [cleaned(_stored_value(cell)) for cell in stored]
            has_values = any(value is not None for value in values)
            if line <= self.header.line or not (has_values or line in beyond) or self._is_header(values):
                continue
            row = {
                column: self._cell(stored, (line, column), archive) for column in self._sources(line, used)
            }
            for column, cell in list(row.items()):
                if last := self.layout.merged.get((line, column)):
                    merged |= {
                        other: (last[0], cell) for other in used.values() if column <= other <= last[1]
                    }
            for column, (last_line, cell) in merged.items():
                if line <= last_line:
                    row[column] = cell._replace(media=row[column].media or cell.media)
            cells = {name: row[column] for name, column in used.items()}
            faults = (
                f"the cell {cell_name((line, used[name]))} of the sheet {self.title!r} {cell.fault}"
                for name, cell in cells.items()
                if cell.fault
            )
            yield TableRow(
                line,
                {name: cell.value for name, cell in cells.items()},
                next((Failure("invalid_request", fault) for fault in faults), None),
                default_id=None if has_values else f"line-{line}",  # only rows with values are numbered
                shown={name: cell.shown for name, cell in cells.items() if cell.shown is not None},
                media={name: cell.media for name, cell in cells.items() if cell.media is not None},
                stored=dict(zip(self.names, values, strict=False)),
            )

    def _is_header(self, values: list[Any]) -> bool:
        """Tables that were pasted one under another repeat it."""
        width = len(self.header.cells)
        return values[:width] == self.header.cells and all(value is None for value in values[width:])

    def _sources(self, line: int, used: Mapping[str, int]) -> set[int]:
        """The columns that are used, and those where a merged range starts that may reach one of them."""
        starts = range(1, len(self.names) + 1) if self.layout.merged else ()
        return {*used.values(), *(column for column in starts if (line, column) in self.layout.merged)}

    def _cell(self, stored: Sequence[Any], position: Position, archive: ZipFile) -> _Cell:
        cell = _plain_cell(stored, position[1])
        if position in self.layout.unsaved:
            cell = _Cell(fault=_UNSAVED)
        if position in self.layout.pictures_in_cells:
            return _Cell(fault=PICTURE_IN_CELL)
        if position in self.pictures:
            try:
                pictures = [archive.read(picture.part) for picture in self.pictures[position]]
            except KeyError:
                return cell._replace(fault="has a picture that is linked, and not saved in the workbook")
            return cell._replace(media=pictures[0] if len(pictures) == 1 else pictures)

        target = self.layout.links.get(position)
        if position in self.layout.link_formulas and (arguments := self._link_arguments(stored, position)):
            target = arguments[0]
            if cell.fault:
                cell = _Cell(arguments[-1])
        return cell._replace(media=_followed(target, cell.value)) if target else cell

    def _link_arguments(self, stored: Sequence[Any], position: Position) -> list[str]:
        """A link formula's target and label, as far as they only join texts and cells of the same row."""
        from openpyxl.utils import column_index_from_string

        formula = self.layout.link_formulas[position]
        start = _LINK_FORMULA.match(formula)
        arguments, text, end = [], "", start.end() if start else 0
        while term := _TERM.match(formula, end):
            quoted, letters, line, after = term.groups()
            if quoted is None:
                source = (int(line), column_index_from_string(letters))
                cell = _plain_cell(stored, source[1])
                if source[0] != position[0] or source in self.layout.unsaved or cell.fault:
                    break
                text += "" if cell.value is None else shown_text(stored[source[1] - 1].value, "General")
            else:
                text += quoted.replace('""', '"')
            if after != "&":
                arguments.append(text)
                text = ""
            end = term.end()
        return arguments


def cell_name(position: Position) -> str:
    return f"{_letters(position[1])}{position[0]}"


def _letters(column: int) -> str:
    from openpyxl.utils import get_column_letter

    return str(get_column_letter(column))


def _openpyxl_rows(worksheet: Any, least_rows: int = 0) -> Iterator[tuple[int, Sequence[Any]]]:
    worksheet.reset_dimensions()  # some writers state too small a range
    line = 0
    for line, cells in enumerate(worksheet.iter_rows(), 1):
        yield line, cells
    yield from zip(range(line + 1, least_rows + 1), itertools.repeat(()))


def _stored_value(cell: Any) -> Any:
    if type(cell.value) is int and _LEADING_ZEROS.fullmatch(cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


def _plain_cell(stored: Sequence[Any], column: int) -> _Cell:
    """A cell's value and text. A number with zeros in front is a code, so its value is its text."""
    if column > len(stored) or (value := cleaned(stored[column - 1].value)) is None:
        return _EMPTY
    cell = stored[column - 1]
    if cell.data_type == "e":
        return _Cell(value, fault=f"shows the error {value}")
    if isinstance(value, str):
        value = value.replace("_x000D_", "")  # a carriage return, which openpyxl leaves escaped
    shown = shown_text(value, cell.number_format or "General")
    if isinstance(value, datetime) and value.time() == time() and ":" not in shown:
        value = value.date()
    elif isinstance(value, int | float) and (_PADDED.match(shown) or _stored_value(cell) != value):
        value = shown
    return _Cell(value, None if shown == value else shown)


def _followed(target: str, text: Any) -> str | None:
    """The target, unless the cell shows a source of its own: a link outlives a change to its text."""
    on_windows = _ON_WINDOWS.fullmatch(target)
    if isinstance(text, str) and (media_kind(text) or "://" in text):
        path = target.partition("?")[0].replace("\\", "/")
        return target if path.endswith(f"/{text}") and not on_windows else None
    return on_windows[2] if on_windows else target
