"""Reads the tables that models write as HTML or as OTSL."""

from __future__ import annotations

import re
from collections.abc import Sequence
from html.parser import HTMLParser

from mmproc.recipes.blocks import Cell, Table

_OTSL_CELL = re.compile(r"<(fcel|ecel|ched|rhed|srow|lcel|ucel|xcel)>")
_LARGEST_SPAN = 1000  # HTML's own limit for columns


def read_table(answer: str) -> Table:
    """A table in either form. Empty if the answer is in neither."""
    return read_otsl(answer) if _OTSL_CELL.search(answer) else read_html_table(answer)


def read_otsl(answer: str) -> Table:
    """OTSL has a tag for each square of the grid: `lcel` extends the cell to its left, `ucel` the one above.

    `<fcel>A<lcel><nl><fcel>1<fcel>2<nl>` has A over both columns.
    """
    lines = [_OTSL_CELL.split(line)[1:] for line in answer.split("<nl>") if _OTSL_CELL.search(line)]
    grid = [line[::2] for line in lines]
    rows = []
    for top, line in enumerate(lines):
        row = []
        for left, (tag, text) in enumerate(zip(line[::2], line[1::2], strict=True)):
            if tag not in ("lcel", "ucel", "xcel"):
                below = [tags[left] if left < len(tags) else "" for tags in grid[top + 1 :]]
                row.append(Cell(text.strip(), _span(below, "ucel"), _span(grid[top][left + 1 :], "lcel")))
        rows.append(tuple(row))
    return tuple(rows)


def _span(following: Sequence[str], extension: str) -> int:
    return 1 + next((index for index, tag in enumerate(following) if tag != extension), len(following))


def read_html_table(answer: str) -> Table:
    """The cells' text and spans. All other markup is dropped, and a caption becomes a row."""
    parser = _TableParser()
    parser.feed(answer)
    parser.close()
    return tuple(
        tuple(Cell(" ".join("".join(text).split()), rows, columns) for text, rows, columns in row)
        for row in parser.rows
        if any(parser.rows)
    )


class _TableParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.rows: list[list[tuple[list[str], int, int]]] = []
        self._text: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        opens_a_cell = tag in ("td", "th", "caption")
        if tag == "tr" or (opens_a_cell and not self.rows):
            self.rows.append([])
        if opens_a_cell:
            self._text = []
            rows, columns = (_span_attribute(dict(attrs).get(name)) for name in ("rowspan", "colspan"))
            self.rows[-1].append((self._text, rows, columns))
        elif tag in ("br", "p", "div", "li"):
            self._text.append(" ")
        elif tag == "sup":  # or 10 squared would read as 102
            self._text.append("^")

    def handle_data(self, data: str) -> None:
        self._text.append(data)


def _span_attribute(value: str | None) -> int:
    return min(int(value), _LARGEST_SPAN) if value and re.fullmatch(r"[1-9][0-9]{0,8}", value) else 1
