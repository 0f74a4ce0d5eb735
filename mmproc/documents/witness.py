"""Holds an answer against the page's text layer.

The layer may be missing, partial, garbled or an old OCR pass. So it casts doubt on an answer, and never
takes its place.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from mmproc.batch.report.page import UNSPACED
from mmproc.documents.sheet import Sheet
from mmproc.documents.stored import Check
from mmproc.documents.unread import MARGINS
from mmproc.recipes import Block
from mmproc.recipes.blocks import INLINE_MATH

_TERM = re.compile(rf"\d+|[{UNSPACED}]|[^\W\d_{UNSPACED}]+")
_NOT_TEXT = re.compile(r"</?(?:su[bp]|br ?/?)>|\]\(http[^)]*\)")
_LATEX_COMMAND = re.compile(r"\\(?:begin|end)\{\w*\*?\}|\\[A-Za-z]+")
_FEWEST_TERMS_BESIDE_IMAGES = 20  # fewer may be a stamp on a scan
_MOST_UNREADABLE = 0.1
# An answer disagrees badly from this share of the layer's words or numbers, and at least this many.
_WORDS_SHARE, _FEWEST_WORDS = 0.08, 4
_NUMBERS_SHARE, _FEWEST_NUMBERS = 0.1, 3


def compare(blocks: Sequence[Block], sheet: Sheet) -> Check | None:
    """None if the page has no usable layer.

    An answer may leave out what lies in the margins, in figures and in formulas. LaTeX is not compared.
    """
    text = sheet.text()
    layer, answer = terms(text), [term for block in blocks for term in terms(_prose(block))]
    unreadable = sum(unicodedata.category(char) in ("Cc", "Co", "Cn") or char == "\ufffd" for char in text)
    if not layer or unreadable > _MOST_UNREADABLE * len(text) or _is_enciphered(layer, answer):
        return None
    boxes = [block.box for block in blocks if block.kind in ("figure", "formula") and block.box]
    formulas = [formula for block in blocks for formula in _formulas(block)]
    excused = terms(" ".join([*map(sheet.text, [*MARGINS, *boxes]), *formulas]))
    missing = Counter(layer) - Counter(answer) - Counter(excused)
    added = Counter(answer) - Counter(layer)
    missing, added = _without_respaced(missing, added, answer), _without_respaced(added, missing, layer)
    if len(layer) < _FEWEST_TERMS_BESIDE_IMAGES and sheet.has_images():
        if not missing:  # such a layer can show that something is lost, but not that the rest is right
            return None
        added.clear()
    numbers = sum(map(str.isdecimal, layer))
    return Check(len(layer) - numbers, numbers, tuple(missing.elements()), tuple(added.elements()))


def disagreement(check: Check) -> str | None:
    """A sentence, if the answer disagrees badly. One number that became another is enough."""
    (lost_words, lost_numbers), (new_words, new_numbers) = _counts(check.missing), _counts(check.added)
    if (
        max(lost_words, new_words) < max(_FEWEST_WORDS, _WORDS_SHARE * check.words)
        and max(lost_numbers, new_numbers) < max(_FEWEST_NUMBERS, _NUMBERS_SHARE * check.numbers)
        and not (lost_numbers and new_numbers)
    ):
        return None
    return (
        f"Of the text layer's {check.words:,} words and {check.numbers:,} numbers, the answer leaves out "
        f"{lost_words:,} and {lost_numbers:,}, and it adds {new_words:,} and {new_numbers:,}."
    )


def terms(text: str) -> list[str]:
    """The runs of letters and of digits, without case, accents and ligatures."""
    letters = unicodedata.normalize("NFKD", re.sub("[¹²³⁰⁴-⁹]+", r" \g<0> ", text)).casefold()
    return _TERM.findall("".join(char for char in letters if not unicodedata.combining(char)))


def _counts(found: Iterable[str]) -> tuple[int, int]:
    is_number = Counter(map(str.isdecimal, found))
    return is_number[False], is_number[True]


def text_of(block: Block) -> str:
    """With that of its cells."""
    return " ".join([block.text, *(cell.text for row in block.table for cell in row)])


def _prose(block: Block) -> str:
    return "" if block.kind == "formula" else _NOT_TEXT.sub(" ", INLINE_MATH.sub(" ", text_of(block)))


def _formulas(block: Block) -> list[str]:
    """And an item's number, which the model may have counted and not read."""
    found = [block.text] if block.kind == "formula" else INLINE_MATH.findall(text_of(block))
    return [block.marker, *(_LATEX_COMMAND.sub(" ", formula) for formula in found)]


def _without_respaced(odd: Counter[str], opposite: Counter[str], other_side: Sequence[str]) -> Counter[str]:
    """Less the words that the other side has as part of a word, or cut in pieces. Never a number."""
    wholes = [term for term in opposite if not term.isdecimal()]
    pieces = {"".join(other_side[at : at + n]) for n in (2, 3, 4) for at in range(len(other_side) - n + 1)}

    def is_respaced(term: str) -> bool:
        return term in pieces or any(term in whole and len(whole) > len(term) + 1 for whole in wholes)

    return Counter({term: n for term, n in odd.items() if term.isdecimal() or not is_respaced(term)})


def _is_enciphered(layer: Sequence[str], answer: Sequence[str]) -> bool:
    """A font with a wrong map gives other letters, in words of the right lengths."""

    def rhythm(words: Sequence[str]) -> set[tuple[int, ...]]:
        return {tuple(map(len, words[at : at + 6])) for at in range(len(words) - 5)}

    shared = (Counter(layer) & Counter(answer)).total()
    return shared < len(layer) / 5 and len(rhythm(layer) & rhythm(answer)) > len(layer) / 5
