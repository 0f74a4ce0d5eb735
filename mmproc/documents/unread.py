"""Finds print that lies in none of an answer's boxes, which the model has therefore passed over.

It needs no text layer, so it checks a scan too. The page is cut into squares about a line high.
A square of print has many edges both across and down, and one of a rule, a frame or a shading has not.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmproc.documents.blank import around
from mmproc.kernel.layout import Pixels
from mmproc.recipes.blocks import Box

MARGINS: tuple[Box, ...] = ((0, 0, 1, 0.08), (0, 0.92, 1, 1), (0, 0, 0.06, 1), (0.94, 0, 1, 1))
"""An answer may leave out what lies in these."""

_SQUARE = 12  # pixels of a page whose longer side is `INSPECTED_SIDE`: on A4, 8.4 points
_LEAST_CONTRAST = 48  # levels of 255 between neighbouring pixels
_FEWEST_EDGES = 8  # in a square, each way
_TWO_LINES = 80  # squares. Boxes that are a little off leave fewer


def unread_share(page: Pixels, boxes: Iterable[Box]) -> float:
    """How much of the page's print lies outside the boxes and the margins. 0 for less than two lines."""
    squares = _squares_of_print(page)
    unread = squares.copy()
    for box in (*MARGINS, *boxes):
        unread[around(box, unread.shape)] = False
    side_by_side = unread[:, 1:] & unread[:, :-1]  # a box that is too narrow leaves one square of each line
    return float(unread.sum() / squares.sum()) if side_by_side.sum() >= _TWO_LINES else 0


def _squares_of_print(page: Pixels) -> NDArray[np.bool_]:
    grey = np.asarray(Image.fromarray(page).convert("L"), np.int16)
    rows, columns = ((side - 1) // _SQUARE for side in grey.shape)

    def has_edges(axis: int) -> NDArray[np.bool_]:
        edges = np.abs(np.diff(grey, axis=axis))[: rows * _SQUARE, : columns * _SQUARE] >= _LEAST_CONTRAST
        counts: NDArray[np.int64] = edges.reshape(rows, _SQUARE, columns, _SQUARE).sum((1, 3))
        return counts >= _FEWEST_EDGES

    return has_edges(0) & has_edges(1)
