"""Writes blocks as Markdown."""

from __future__ import annotations

import html
import re
from collections.abc import Callable, Iterable, Iterator

from mmproc.documents.stored import Page
from mmproc.recipes import Block, Cell
from mmproc.recipes.blocks import Table, as_paragraph, escaped, inert_latex

_SUBSECTION = re.compile(r"(?:\d{1,2}|[A-Z])((?:\.\d{1,2})+)\.?\s")


def page_markdown(page: Page) -> str:
    """All that was read on one page, with its furniture, and a word in each figure's place."""
    return "".join(markdown(page.blocks, lambda _: "[Figure]")).strip()


def markdown(blocks: Iterable[Block | str], figure: Callable[[Block], str]) -> Iterator[str]:
    """The text in pieces. A string among the blocks is a paragraph that is Markdown already."""
    in_list, opening = False, ""
    for block in blocks:
        is_item = isinstance(block, Block) and block.kind == "list_item"
        if isinstance(block, str):
            text = block
        elif is_item:
            indent = "    " * block.level if in_list else ""  # a first line that is indented would be code
            text = f"{indent}{block.marker or '-'} {as_paragraph(block.text)}"
        else:
            text = figure(block) if block.kind == "figure" else _block(block)
        yield ("" if is_item and in_list else opening) + text + "\n"
        in_list, opening = is_item, "\n"


def _block(block: Block) -> str:
    if block.kind == "heading":
        numbered = _SUBSECTION.match(block.text)  # models seldom tell levels apart, but "2.1" does
        level = max(block.level, 2 + numbered[1].count(".") if numbered else 1)
        return f"{'#' * min(level, 6)} {block.text}"
    if block.kind == "formula":
        return f"$$\n{as_paragraph(inert_latex(' '.join(block.text.split())))}\n$$"
    if block.kind == "code":
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
        return f"{fence}{re.sub(r'[^A-Za-z0-9+#]', '', block.marker)}\n{block.text}\n{fence}"
    if block.kind == "table":
        spans = any(cell.rows > 1 or cell.columns > 1 for row in block.table for cell in row)
        return _html_table(block.table) if spans else _pipe_table(block.table)
    return as_paragraph(block.text)


def _pipe_table(table: Table) -> str:
    width = max(map(len, table))
    rows = [[escaped(cell.text).replace("|", "\\|") for cell in row] for row in table]
    rows.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row + [''] * (width - len(row)))} |" for row in rows)


def _html_table(table: Table) -> str:
    rows = ("".join(_html_cell(cell, "td" if i else "th") for cell in row) for i, row in enumerate(table))
    return "\n".join(["<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>"])


def _html_cell(cell: Cell, tag: str) -> str:
    spans = {"rowspan": cell.rows, "colspan": cell.columns}
    attributes = "".join(f' {name}="{span}"' for name, span in spans.items() if span > 1)
    return f"<{tag}{attributes}>{html.escape(' '.join(cell.text.split()), quote=False)}</{tag}>"
