"""Holds what a model read against the page: which blocks to keep, and why not to trust them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mmproc.documents.alignment import Layer
from mmproc.documents.blank import Ink
from mmproc.documents.sheet import Sheet
from mmproc.documents.stored import Check
from mmproc.documents.unread import unread_share
from mmproc.documents.witness import compare, disagreement, terms, text_of
from mmproc.kernel.layout import Pixels
from mmproc.recipes import Block

_NOTHING = "The page is not blank, but the model found nothing on it."
_INVENTED = "The model wrote text where the page is empty, and that is left out."
_LEFT_EMPTY = "The model read nothing in a table, a formula or some code, so that is kept as a picture."
_OTHER_ROWS = "A table's rows join cells that lie on different lines of the page."


class Verdict(NamedTuple):
    blocks: tuple[Block, ...]
    """With the figures' pictures."""
    check: Check | None
    doubts: tuple[str, ...]


def judge(found: Sequence[Block], sheet: Sheet) -> Verdict:
    overview = sheet.overview()
    ink, layer = Ink(overview), Counter(terms(sheet.text()))
    real = [block for block in found if not _is_invented(block, ink, layer)]
    read = [block for block in real if _has_content(block)]
    kept = [block for block in real if _has_content(block) or _is_left_empty(block)]
    check = compare(read, sheet)
    doubts = [
        None if kept else _NOTHING,
        _INVENTED if len(real) < len(found) and check is None else None,  # a layer shows if any is missed
        _LEFT_EMPTY if len(kept) > len(read) else None,
        disagreement(check) if check else None,
        _OTHER_ROWS if check and _has_other_rows(read, sheet) else None,
        _unread_print(kept, overview),
    ]
    return Verdict(tuple(_with_picture(block, sheet) for block in kept), check, tuple(filter(None, doubts)))


def _is_invented(block: Block, ink: Ink, layer: Counter[str]) -> bool:
    """Under a lone heading, a model goes on to write the chapter. Real text may only have a wrong box."""
    if block.box is None or block.kind == "furniture":
        return False
    own = Counter(terms(text_of(block)))
    return 2 * (own & layer).total() < own.total() and ink.is_blank(block.box)


def _has_content(block: Block) -> bool:
    return bool(block.text or block.table or (block.kind == "figure" and block.box))


def _is_left_empty(block: Block) -> bool:
    """Whether the model found a table or the like, and wrote nothing in it."""
    return block.kind in ("table", "code", "formula") and block.box is not None and not _has_content(block)


def _with_picture(block: Block, sheet: Sheet) -> Block:
    if block.box and (block.kind == "figure" or _is_left_empty(block)):
        return Block("figure", block.text, block.box, picture=sheet.figure(block.box))
    return block


def _has_other_rows(blocks: Sequence[Block], sheet: Sheet) -> bool:
    tables = [block.table for block in blocks if block.table]
    return bool(tables) and any(map(Layer(sheet.words()).has_other_rows, tables))


def _unread_print(blocks: Sequence[Block], overview: Pixels) -> str | None:
    boxes = [block.box for block in blocks if block.box]
    if not boxes or len(boxes) < len(blocks):  # what has no box may lie anywhere
        return None
    share = unread_share(overview, boxes)
    return f"About {share:.0%} of the print lies outside all that the model read." if share else None
