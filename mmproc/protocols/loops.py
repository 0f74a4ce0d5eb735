"""Tells when an answer has begun to repeat itself without end.

It reads text, so the verdict is the same for every tokenizer and back end. Documents repeat too: a table of
equal cells, a row of leader dots, a column of boxes with one label. Those become loops only once they are
longer than a page could hold. docs/generation.md lists the bounds.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CHECK_EVERY = 32
"""How many tokens a growing answer gains between two looks at it."""

_WINDOW = 2**17  # characters: `_MOST_ROWS` rows of 650
_BOX_WINDOW = 2**14  # characters: `_MOST_LABELS` blocks of 250. Finding boxes is the slow part of a look
_LEAST_REPEATS, _LEAST_CHARACTERS = 4, 800  # of prose. A song's refrain stays under both
_MOST_ROWS = 200  # an A4 page in 4-point type
_MOST_IN_A_LINE, _LONGEST_LINE = 500, 2000  # cells or dots, and their characters
_MOST_BLOCKS, _MOST_LABELS = 12, 64  # with evenly stepping boxes: of a phrase, and of a single word
_BOX_JITTER = 2  # between steps that count as even, since boxes are rounded to a grid
_PROBE = 48  # characters. Prose seldom has so many twice, so that one search ends most looks

_CELL = re.compile(r'\||\t|<t[dh]\b|<\w?cel>|&.*\\\\|"\s*[:,]|\w[,;]\w')
_ROW_END = re.compile(r"</tr>\s*|<nl>\s*|\\\\\s*|[}\]],\s*|\n\s*")
_LETTER = re.compile(r"[^\W\d_]")
_WORD = re.compile(r"[A-Za-z_]+|[^\W\d_]")  # in other scripts each letter counts, since some have no spaces
_MARKUP = re.compile(r'<[^<>]*>|"\w+"\s*:')
_NUMBER = re.compile(r"[0-9]{1,9}")
_COORDINATE = r"[0-9]{1,5}(?:\.[0-9]{1,9})?"
# Four numbers, in a list or each in a tag: `(1,2),(3,4)`, `1 2 3 4`, `<x_1><y_2><x_3><y_4>`.
_BOX = re.compile(
    rf"(?<![0-9])({_COORDINATE})" + rf'(?:[ ,()\[\]]{{1,4}}|["/]*><[a-z_ ="]{{1,20}})({_COORDINATE})' * 3
)
_MASK = "\0"


class Loop(NamedTuple):
    """A text that is written again and again."""

    start: int
    """The offset in the answer at which it has been written once."""
    unit: str
    """One round, as it stands at the end of the answer."""
    repeats: int


def find_loop(text: str) -> Loop | None:
    """The first loop in a whole answer, even if the model got out of it."""
    stride = max(4 * CHECK_EVERY, len(text) // 1024)  # as often as while it grew, at 4 characters a token
    for end in [*range(stride, len(text), stride), len(text)]:
        offset = max(0, end - _WINDOW)
        if loop := ending_loop(text[offset:end]):
            return loop._replace(start=offset + loop.start)
    return None


def ending_loop(text: str) -> Loop | None:
    """The loop in which a growing answer ends, if any."""
    offset = max(0, len(text) - _WINDOW)
    text = text[offset:]
    loop = next(filter(_is_too_long, _repetitions(text)), None) or _stepping_loop(text)
    return loop and loop._replace(start=offset + loop.start)


def _repetitions(text: str) -> Iterator[Loop]:
    """Each way in which the text ends in a unit's repeats, shortest unit first: a cell's, then its row's."""
    length, probe = len(text), _PROBE
    while probe < length and (earlier := text.rfind(text[-probe:], 0, length - 1)) >= 0:
        period = length - probe - earlier
        matched = _matched(text, period)
        if (repeats := matched // period + 1) >= _LEAST_REPEATS:
            yield Loop(length - matched, text[-period:], repeats)
        probe = max(matched + 1, probe * 5 // 4)  # a longer unit also holds what broke this one


def _matched(text: str, period: int) -> int:
    """How many of the last characters are equal to the one `period` before them."""
    end = len(text)

    def differs(count: int) -> bool:
        return not text.endswith(text[end - period - count : end - period])

    return bisect_left(range(1, end - period + 1), True, key=differs)


def _is_too_long(loop: Loop) -> bool:
    characters = len(loop.unit) * loop.repeats
    if characters < _LEAST_CHARACTERS:
        return False
    twice = loop.unit * 2  # a unit may start anywhere, even inside a tag
    if _LETTER.search(twice) and not _CELL.search(twice):
        return True
    if rows := len(_ROW_END.findall(twice + loop.unit)) - len(_ROW_END.findall(twice)):
        return rows * loop.repeats > _MOST_ROWS
    return loop.repeats > _MOST_IN_A_LINE and characters > _LONGEST_LINE


def _stepping_loop(text: str) -> Loop | None:
    """A loop in which only numbers change, and evenly: the boxes of blocks, or the count of a list."""
    text = text.rstrip("0123456789")  # the last number may be unfinished
    without_digits = text.encode(errors="replace").translate(None, b"0123456789").decode("latin-1")
    found = list(_repetitions(without_digits))
    if not found:
        return None
    if loop := _stepping_boxes(text):
        return loop
    return _counting(text) if any(each.repeats > _MOST_ROWS for each in found) else None


def _stepping_boxes(text: str) -> Loop | None:
    offset = max(0, len(text) - _BOX_WINDOW)
    boxes = list(_BOX.finditer(text, offset))
    if len(boxes) < _LEAST_REPEATS:
        return None
    for loop in _repetitions(_BOX.sub(_MASK, text[offset : boxes[-1].end()])):
        per_round, words = loop.unit.count(_MASK), _words_beside_markup(loop.unit)
        if not per_round or not words:
            continue
        needed = _MOST_LABELS if words <= per_round else _MOST_BLOCKS
        needed = min(needed, max(_LEAST_REPEATS, _LEAST_CHARACTERS // (5 * words)))  # 5 characters a word
        if loop.repeats < needed or len(boxes) < needed * per_round:
            continue
        corners = np.array([box.groups() for box in boxes[-needed * per_round :]], float)
        is_a_box = (corners[0, 2:] > corners[0, :2]).any()
        jitter = _BOX_JITTER if corners.max() > 1 else _BOX_JITTER / 1000
        if is_a_box and _steps_evenly(corners.reshape(needed, -1), jitter):
            return _unmasked(text, loop, boxes, per_round)
    return None


def _counting(text: str) -> Loop | None:
    numbers = list(_NUMBER.finditer(text))
    for loop in _repetitions(_NUMBER.sub(_MASK, text)):
        per_round = loop.unit.count(_MASK)
        needed = _MOST_ROWS * per_round
        if loop.repeats > _MOST_ROWS and 0 < needed <= len(numbers) and _LETTER.search(loop.unit):
            values = np.array([number[0] for number in numbers[-needed:]], float)
            if _steps_evenly(values.reshape(_MOST_ROWS, -1), jitter=0):
                return _unmasked(text, loop, numbers, per_round)
    return None


def _words_beside_markup(unit: str) -> int:
    """Counted as what a third round adds to two, since a unit may start inside a tag."""
    two, three = (len(_WORD.findall(_MARKUP.sub(" ", unit * rounds))) for rounds in (2, 3))
    return three - two


def _steps_evenly(rounds: NDArray[np.float64], jitter: float) -> bool:
    """Whether each column of (rounds, numbers) goes up or down by the same amount each time, if at all."""
    return bool((np.ptp(np.diff(rounds, axis=0), axis=0) <= jitter).all())


def _unmasked(text: str, loop: Loop, masked: list[re.Match[str]], per_round: int) -> Loop:
    """A loop that was found with these matches masked, in terms of the text itself."""
    first_of_second_round = max(0, len(masked) - (loop.repeats - 1) * per_round)
    unit = text[masked[-per_round - 1].end() : masked[-1].end()]
    return Loop(masked[first_of_second_round].start(), unit, loop.repeats)
