"""The pieces of a page, in the form that every recipe gives and pages.jsonl stores."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the page."""
WHOLE_PAGE: Box = (0, 0, 1, 1)

Kind = Literal[
    "heading", "text", "list_item", "caption", "footnote", "code", "formula", "table", "figure", "furniture"
]
"""Furniture is a running header, a footer or a page number."""

# As Pandoc tells a formula from two prices: no space inside either dollar, and no digit after the second.
INLINE_MATH = re.compile(r"(\$\$.+?\$\$|(?<!\\)\$(?![\s$])[^$\n]+?(?<![\s\\])\$(?!\d))")
_SPACED_MATH = re.compile(r"\\\(\s*(.+?)\s*\\\)|\$ ([^$\n]*[\\^_=][^$\n]*) \$")
_ADJACENT_SCRIPTS = re.compile(r"(?<=\})\$\$(?=[_^]\{)")  # x$_{i}$$^{2}$
_INLINE_MARKUP = re.compile(r"[\\`*]|(?<!\w)_|_(?!\w)|<(?=[A-Za-z/!?])|\](?=[(\[:])|&(?=#?\w+;)|~(?=~)")
_OPENS_A_BLOCK = re.compile(r"^(?:\d{1,9}(?=[.)](?:\s|$))|(?=(?:#{1,6}|[-+])(?:\s|$)|>|[-= ]+$))")


class Cell(Struct, frozen=True, omit_defaults=True):
    """A table's cell, which spans `rows` and `columns`. Its text is plain, but for LaTeX between dollars."""

    text: str
    rows: int = 1
    columns: int = 1


Table = tuple[tuple[Cell, ...], ...]
"""As in HTML, each row has the cells that start in it. The first row is the header."""


class Block(Struct, frozen=True, omit_defaults=True):
    """A paragraph, a table, a figure or the like."""

    kind: Kind
    text: str = ""
    """Markdown, without a heading's or an item's mark. For a formula it is LaTeX, and for code the code."""
    box: Box | None = None
    level: int = 0
    """A heading's, from 1 for the title; or how deeply a list's item is nested, from 0."""
    marker: str = ""
    """A numbered item's, such as "3."; or the language of code."""
    table: Table = ()
    picture: bytes = b""
    """A figure as a PNG or JPEG file. `convert` cuts it out of the page, by its box."""


def scaled_box(corners: Sequence[float], scale: float) -> Box | None:
    """The box of corners that run from 0 to `scale`, within the page. None if it has no area."""
    left, top, right, bottom = (round(min(max(corner / scale, 0), 1), 4) for corner in corners)
    return (left, top, right, bottom) if left < right and top < bottom else None


def share_inside(inner: Box, outer: Box) -> float:
    """How much of one box's area lies in another."""
    width = min(inner[2], outer[2]) - max(inner[0], outer[0])
    height = min(inner[3], outer[3]) - max(inner[1], outer[1])
    return max(width, 0) * max(height, 0) / ((inner[2] - inner[0]) * (inner[3] - inner[1]))


def with_dollars(text: str) -> str:
    """The text with each inline formula as `$x$`, which models also write as `\\(x\\)` and `$ x $`."""
    text = _ADJACENT_SCRIPTS.sub("{}", text)  # a viewer would take their `$$` to open a displayed formula
    return _SPACED_MATH.sub(lambda match: f"${match[1] or match[2].strip()}$", text)


def inert_latex(latex: str) -> str:
    """A viewer that knows no LaTeX would take a formula's `<b` for HTML. To LaTeX the space is nothing."""
    return re.sub(r"<(?=[A-Za-z/!?])|\](?=\()", r"\g<0> ", latex)


def escaped(text: str) -> str:
    """Plain text as Markdown that shows the same, on one line. Inline formulas stay formulas."""
    pieces = INLINE_MATH.split(with_dollars(" ".join(text.split())))
    pieces[::2] = [_INLINE_MARKUP.sub(r"\\\g<0>", piece) for piece in pieces[::2]]
    pieces[1::2] = map(inert_latex, pieces[1::2])
    return "".join(pieces)


def as_paragraph(markdown: str) -> str:
    """A line of Markdown, kept from opening a heading, a quote or a list."""
    return _OPENS_A_BLOCK.sub(r"\g<0>\\", markdown, count=1)
