"""Tells a blank page, scanned specks and all, from one with a short line on it.

Given a blank page, a model invents one. But to skip a page with text is worse, so doubt means "not blank".
Lengths are in pixels of a page whose longer side is `INSPECTED_SIDE`: on A4, one is 0.7 points.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from mmproc.kernel.layout import Pixels
from mmproc.recipes.blocks import WHOLE_PAGE, Box

INSPECTED_SIDE = 1200
_LEAST_CONTRAST = 24  # levels of 255; what shows through from a page's back is fainter
_MOST_SHADING = 80  # paper that varies by more is a picture
_MOST_INK = 0.01  # of the area, as specks
_MARGIN = 0.025  # of each side, where a scanner sees the paper's edge
_SLACK = 0.01  # of the page
_SMALLEST_LETTER = 5
_LARGEST_BLOT = 45  # a punched hole is about 25
# A mark's length over its mean thickness. A dot has 2.5, two that touch about 4, and a word 10 or more.
_MORE_THAN_A_DOT, _SURELY_A_STROKE = 3.2, 6.5


class _Mark(NamedTuple):
    """Ink that hangs together."""

    x: float
    y: float
    length: int
    slenderness: float


class Ink:
    """Where a page differs from its paper. That is worked out only once something asks."""

    def __init__(self, page: Pixels) -> None:
        self._page = page

    @cached_property
    def _mask(self) -> NDArray[np.bool_] | None:
        return _ink(self._page)

    def is_blank(self, box: Box = WHOLE_PAGE) -> bool:
        """Whether this part has nothing but dots and blots, no two of which could be neighbouring letters."""
        if self._mask is None:
            return False
        ink = self._mask[around(box, self._mask.shape)]
        return bool(ink.mean() <= _MOST_INK) and _has_no_letters(ink)


def around(box: Box, shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The rows and columns of a page's array that cover a box, with some slack, since models round boxes."""
    left, top, right, bottom = box
    return tuple(
        slice(max(math.floor((start - _SLACK) * count), 0), math.ceil((end + _SLACK) * count))
        for start, end, count in [(top, bottom, shape[0]), (left, right, shape[1])]
    )


def _has_no_letters(ink: NDArray[np.bool_]) -> bool:
    letters = []
    for mark in _marks(ink):
        is_large = mark.length >= 2 * _SMALLEST_LETTER
        if mark.length > _LARGEST_BLOT or (is_large and mark.slenderness >= _SURELY_A_STROKE):
            return False
        if mark.length >= _SMALLEST_LETTER and mark.slenderness >= _MORE_THAN_A_DOT:
            letters.append(mark)
    return not any(
        max(abs(one.x - other.x), abs(one.y - other.y)) <= 2 * max(one.length, other.length)
        for one, other in itertools.combinations(letters, 2)
    )


def _ink(page: Pixels) -> NDArray[np.bool_] | None:
    """None if the paper is not plain. The margins count as having none."""
    grey = Image.fromarray(page).convert("L")
    whole = np.asarray(grey, np.int16)
    top, left = (int(side * _MARGIN) for side in whole.shape)
    inner = grey.crop((left, top, grey.width - left, grey.height - top))
    shade = inner.reduce(16).filter(ImageFilter.MedianFilter(7))
    if np.ptp(np.asarray(shade)) > _MOST_SHADING:
        return None
    difference = np.abs(np.asarray(inner, np.int16) - np.asarray(shade.resize(inner.size), np.int16))
    grain = float(np.median(difference))  # two thirds of the noise's standard deviation
    return np.pad(difference > max(_LEAST_CONTRAST, 6 * min(grain, 10)), [(top, top), (left, left)])


def _marks(ink: NDArray[np.bool_]) -> Iterator[_Mark]:
    unvisited = set(map(tuple, np.argwhere(ink).tolist()))
    while unvisited:
        pixels = [unvisited.pop()]
        for y, x in pixels:  # which grows
            touching = unvisited.intersection(itertools.product((y - 1, y, y + 1), (x - 1, x, x + 1)))
            unvisited -= touching
            pixels += touching
        own = set(pixels)
        sides = (((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)) for y, x in pixels)
        outline = sum(beside not in own for four in sides for beside in four)
        ys, xs = zip(*pixels, strict=True)
        length = max(max(xs) - min(xs), max(ys) - min(ys)) + 1
        thickness = 2 * len(pixels) / outline
        yield _Mark(sum(xs) / len(xs), sum(ys) / len(ys), length, length / thickness)
