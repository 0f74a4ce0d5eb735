"""Holds a table's rows against where the text layer has their cells.

A model that slips by a row keeps every word and number, so counting them shows nothing, and yet each value
then stands under a wrong name.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mmproc.documents.witness import terms
from mmproc.media.documents.pdf import Word
from mmproc.recipes.blocks import Table

_FEWEST_ROWS, _LEAST_SHARE = 2, 0.25  # a single row may be a label that is centred beside several


class _Extent(NamedTuple):
    """A stretch along one axis of the page."""

    start: float
    end: float


class Layer:
    """The terms of a page's text layer in the file's order, each with the word that it is part of."""

    def __init__(self, words: Sequence[Word]) -> None:
        self._terms: list[str] = []
        self._words: list[Word] = []
        self._indices = defaultdict[str, list[int]](list)
        for word in words:
            for term in terms(word.text):
                self._indices[term].append(len(self._terms))
                self._terms.append(term)
                self._words.append(word)

    def has_other_rows(self, table: Table) -> bool:
        """Whether many of the table's rows join cells that lie on different lines of the page.

        The lines of a table that is printed sideways run the other way, so both ways are tried.
        """
        found = [[self._find(cell.text) for cell in row if cell.rows == 1] for row in table]
        rows = [cells for row in found if len(cells := list(filter(None, row))) > 1]
        slipped = min(sum(not _share_a_line(cells, axis) for cells in rows) for axis in (0, 1))
        return slipped >= max(_FEWEST_ROWS, _LEAST_SHARE * len(rows))

    def _find(self, text: str) -> list[Sequence[Word]]:
        """The words of each occurrence of a cell's text."""
        wanted = terms(text)
        if not wanted:
            return []
        stretches = [slice(start, start + len(wanted)) for start in self._indices[wanted[0]]]
        return [self._words[stretch] for stretch in stretches if self._terms[stretch] == wanted]


def _share_a_line(cells: Sequence[Sequence[Sequence[Word]]], axis: int) -> bool:
    """Whether one line crosses an occurrence of every cell."""
    extents = [[_extent(words, axis) for words in occurrences] for occurrences in cells]
    rarest = min(extents, key=len)
    # If any line does, then so does one at the start of some occurrence.
    lines = {each.start for cell in extents for each in cell if _crosses(each.start, rarest)}
    return any(all(_crosses(line, cell) for cell in extents) for line in lines)


def _extent(words: Sequence[Word], axis: int) -> _Extent:
    return _Extent(min(word.box[axis] for word in words), max(word.box[axis + 2] for word in words))


def _crosses(line: float, extents: Sequence[_Extent]) -> bool:
    return any(start <= line <= end for start, end in extents)
