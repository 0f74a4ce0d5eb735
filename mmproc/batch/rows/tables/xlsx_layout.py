"""What a sheet holds beside its values: merged and hidden cells, links, formulas and pictures.

openpyxl gives these only when it holds the whole workbook in memory, so they are read here from the XML.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from mmproc.errors import BatchError

Position = tuple[int, int]
"""A cell's row and column, from 1."""

_RELATION = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}"
_LAST_ROW = 2**20
_EMU_PER_POINT = 12_700
_USUAL_ROW_POINTS = 15.0
LINK_FORMULA = re.compile(r"\s*(?:HYPERLINK|(?:_xlfn\.)?IMAGE)\(", re.I)


class Picture(NamedTuple):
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
    pictures: dict[Position, list[Picture]] = field(default_factory=dict)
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
        if LINK_FORMULA.match(text):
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


def _pictures(archive: ZipFile, part: str, heights: dict[int, float]) -> Iterator[tuple[Position, Picture]]:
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
            yield (line + 1, column + 1), Picture(target, is_astride)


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
