"""What every kind of table looks like to a job."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mmproc.protocols.openai.responses import Failure

SAMPLE_ROWS = 20


class TableRow(NamedTuple):
    """A row's cells by column. A missing cell is an empty one."""

    line: int
    cells: Any
    """A mapping, except where a JSON row is not an object."""
    failure: Failure | None = None
    default_id: str | None = None
    """Its id when there is no id column, if that is not its number."""
    shown: Mapping[str, str] | None = None
    """The text of the cells that are shown otherwise than they are stored: 25% for 0.25."""
    media: Mapping[str, Any] | None = None
    """What cells stand for in a column of media: a link's target, or a picture that lies on the cell."""
    released: Mapping[str, Any] | None = None
    """All its cells as earlier releases read them, if that may differ, so that their outputs still resume."""


@dataclass(frozen=True)
class Table:
    """A table that is read a few rows at a time."""

    names: Sequence[str]
    sample: Sequence[Mapping[str, Any]]
    """The first rows' cells, of the columns that might be found to hold media."""
    read: Callable[[Sequence[str]], Iterator[TableRow]]
    """Reads it from the start. It may leave out the columns that it is not asked for."""
    type_of: Callable[[str], Any] | None = field(default=None, repr=False)
    """Gives a column's Arrow type, or None where it has none."""
    holds_requests: bool = False
    """Whether its rows are JSON rows, whose request fields count beside the columns that options name."""
    as_released: Callable[[int], Any] | None = None
    """Gives the row that version 0.1.0 read at an index, if it took this kind of table."""
