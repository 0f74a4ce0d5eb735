"""Finds the table in a grid as people lay it out: under a title, among empty rows, with stray spaces."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mmproc.batch.rows.kinds import media_kind
from mmproc.batch.rows.tables.table import is_familiar, plain_name
from mmproc.errors import BatchError

_HEADER_ROWS = 50  # the header is among this many first rows that are not empty
_INVISIBLE = "\ufeff\u200b\x1a\0"

Grid = Iterable[tuple[int, Sequence[Any]]]
"""Each row's line, and its cells."""


class HeaderRow(NamedTuple):
    """The row that names the columns."""

    known_names: int
    """How many of its names an option asks for, or are familiar ones such as `image`."""
    width: int
    line: int
    cells: Sequence[Any]


def find_header(grid: Grid, wanted: Sequence[str]) -> HeaderRow | None:
    """Of the rows with the most known names, the first of the widest. None in an empty grid.

    A row that lies under one with a path in it is data, whatever it says.
    """
    rows = list(itertools.islice(filled_rows(grid), _HEADER_ROWS))
    above_data = list(itertools.takewhile(lambda row: not any(map(media_kind, row[1])), rows))
    plain_wanted = set(map(plain_name, wanted))
    headers = []
    for line, cells in above_data or rows:
        names = [cell for cell in cells if cell is not None]
        known = sum(plain_name(name) in plain_wanted or is_familiar(name) for name in names)
        headers.append(HeaderRow(known, len(names), line, cells))
    if not above_data and not any(header.known_names for header in headers):
        return headers[0] if headers else None
    return max(headers, key=lambda header: (header.known_names, header.width))


def column_names(header: HeaderRow, label: str) -> list[str]:
    """A column with no name has the empty one. Refuses a header that is plainly the first row of data."""
    if not header.known_names and any(map(media_kind, header.cells)):
        raise BatchError(f"{label} has no header: add a first row that names the columns, such as 'image'")
    return ["" if cell is None else str(cell) for cell in header.cells]


def filled_rows(grid: Grid) -> Iterator[tuple[int, list[Any]]]:
    """The rows that are not empty, each up to its last cell that is not."""
    for line, cells in grid:
        values = [cleaned(cell) for cell in cells]
        while values and values[-1] is None:
            values.pop()
        if values:
            yield line, values


def cleaned(cell: Any) -> Any:
    """A cell without the spaces around it. An empty one is None."""
    if not isinstance(cell, str):
        return cell
    return cell.strip().strip(_INVISIBLE).strip() or None
