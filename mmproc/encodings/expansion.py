"""The text and the runs of placeholder tokens that stand for one item in a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from mmproc.errors import PluginError
from mmproc.image_processors import ItemPlan


@dataclass(frozen=True)
class Run:
    """`length` placeholder tokens in a row, each of which takes one vision embedding."""

    length: int

    def __post_init__(self) -> None:
        if not isinstance(self.length, Integral) or self.length < 1:
            raise PluginError(f"a run's length must be an integer of at least 1, got {self.length!r}")


Pieces = str | Sequence[str | Run]
"""What `Encoding.expand` returns."""


def rows_with_breaks(plan: ItemPlan, row_end: str, last_row_end: str) -> list[str | Run]:
    """A run for each row of the plan's token grid, and after each the text that ends it."""
    pictures, rows, columns = plan.token_grid
    pieces: list[str | Run] = [Run(columns), row_end] * (pictures * rows)
    pieces[-1] = last_row_end
    return pieces


@dataclass(frozen=True)
class Expansion:
    """`Pieces`, checked against the item's plan. Each run is one placeholder, so it is cheap to tokenise."""

    text: str
    run_lengths: tuple[int, ...]
    """One for each placeholder in `text`. They add up to the plan's tokens."""

    @classmethod
    def of(cls, pieces: Pieces, placeholder: str, num_tokens: int) -> Expansion:
        if isinstance(pieces, str):
            return cls(pieces, _equal_runs(pieces.count(placeholder), placeholder, num_tokens))
        if not isinstance(pieces, Sequence) or not all(isinstance(piece, str | Run) for piece in pieces):
            raise PluginError("it must return a string, or a list of strings and Runs")
        text = "".join(placeholder if isinstance(piece, Run) else piece for piece in pieces)
        lengths = tuple(int(piece.length) for piece in pieces if isinstance(piece, Run))
        if text.count(placeholder) != len(lengths):
            raise PluginError(f"in a list, {placeholder} must be given as a Run and not as text")
        if sum(lengths) != num_tokens:
            raise PluginError(f"its runs add up to {sum(lengths)} tokens, but the plan has {num_tokens}")
        return cls(text, lengths)


def _equal_runs(count: int, placeholder: str, num_tokens: int) -> tuple[int, ...]:
    if count == 0:
        raise PluginError(f"its text has no {placeholder}")
    if num_tokens % count:
        raise PluginError(
            f"the plan's {num_tokens} tokens do not divide evenly among {count} placeholders; "
            "return a list with a Run of the right length for each"
        )
    return (num_tokens // count,) * count
