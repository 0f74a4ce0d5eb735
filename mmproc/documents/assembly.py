"""Makes one flow of a document's pages: furniture goes, and what a page break cut in two is joined."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from mmproc.documents.stored import Page
from mmproc.recipes import Block, Cell
from mmproc.recipes.blocks import Table, escaped

Numbered = tuple[int, Page]

_REACH = 2  # pages before and after, since left and right pages have their own headers
_EDGE_BLOCKS = 2  # at each end of a page
_LONGEST_HEADER = 120  # characters
_SHORTEST_FULL_LINE = 40  # characters
_GOES_ON = re.compile(r"(?:[a-z]+|[a-z]{2,}[,.;])(?: |$)")  # a word, and not an address or an item's letter
_MARGIN = 0.15  # of the page
_PAGE_NUMBER = re.compile(r"(?:page )?\W*(\d{1,6})\W*(?:(?:of|/) \d+)?", re.IGNORECASE)
_ENDS_A_SENTENCE = re.compile(r"[.!?:。！？：][\"'”’)\]*_]*$")  # noqa: RUF001
_KANA_OR_HAN = re.compile("[\u3001\u3040-\u30ff\u3400-\u9fff\uff0c]")  # no spaces, and no capitals
_FLOATS = ("footnote", "caption", "figure")  # these may lie between the two halves of a paragraph


def flow(pages: Iterable[Numbered], num_pages: int = 0) -> Iterator[Block | str]:
    """The document's blocks, with Markdown for each page's start and doubts, and for pages that are missing.

    A page's mark comes after the paragraph or table that runs onto it. Few pages are in memory at once.
    """
    held: list[Block | str] = []  # the last block that may yet go on, and what has come since
    previous, idle = 0, 0  # pages in a row with nothing but figures
    for number, page, blocks in _without_furniture(pages):
        if number > previous + 1:
            yield from [*held, *_gap(previous + 1, number - 1)]
            held.clear()
        blocks = _with_paragraphs_whole(blocks)
        if held and previous == number - 1 and not page.doubts:
            blocks = _join(held, blocks)
        held.append(f"<!-- page {number}{': blank' if page.blank else ''} -->")
        if page.doubts:
            held.append(f"> **Check page {number}.** {escaped(' '.join(page.doubts))}")
        held += blocks
        idle = idle + 1 if all(block.kind in _FLOATS for block in page.blocks) else 0
        body = [at for at, each in enumerate(held) if isinstance(each, Block) and each.kind not in _FLOATS]
        may_go_on = bool(body) and not page.doubts and not page.blank and idle < _REACH
        start = body[-1] if may_go_on else len(held)
        yield from held[:start]
        del held[:start]
        previous = number
    yield from held
    if num_pages > previous:
        yield from _gap(previous + 1, num_pages)


def _gap(first: int, last: int) -> list[str]:
    if first == last:
        return [f"<!-- page {first}: not converted -->", f"> **Page {first} is not converted.**"]
    return [
        f"<!-- pages {first}-{last}: not converted -->",
        f"> **Pages {first} to {last} are not converted.**",
    ]


def _with_paragraphs_whole(blocks: list[Block]) -> list[Block]:
    """Joins a sentence that runs from one column into the next, or that was read line by line."""
    joined = blocks[:1]
    for block in blocks[1:]:
        last = joined[-1]
        may_go_on = last.kind == block.kind == "text" and len(last.text) >= _SHORTEST_FULL_LINE
        if may_go_on and _GOES_ON.match(block.text) and (text := _one_text(last, block)):
            joined[-1] = replace(last, text=text, box=block.box)
        else:
            joined.append(block)
    return joined


def _join(held: list[Block | str], blocks: list[Block]) -> list[Block]:
    """Add to the first held block its continuation, if the page has one. Returns the page's other blocks."""
    last = held[0]
    assert isinstance(last, Block)
    passed_over = (*_FLOATS, "table") if last.kind != "table" else ()
    at = next((at for at, block in enumerate(blocks) if block.kind not in passed_over), None)
    if at is None:
        return blocks
    first = blocks[at]
    if last.kind == first.kind == "table" and (rows := _further_rows(last, first)) is not None:
        held[0] = replace(last, table=last.table + rows, box=first.box)
    elif last.kind in ("text", "list_item") and first.kind == "text" and (text := _one_text(last, first)):
        held[0] = replace(last, text=text, box=first.box)
    else:
        return blocks
    return blocks[:at] + blocks[at + 1 :]


def _one_text(last: Block, first: Block) -> str | None:
    before, after = last.text, first.text
    if _ENDS_A_SENTENCE.search(before):
        return None
    if _KANA_OR_HAN.match(before[-1]) and _KANA_OR_HAN.match(after[0]):
        return before + after
    if after[0].islower():
        return before[:-1] + after if re.search(r"[^\W\d]-$", before) else f"{before} {after}"
    # Before a name or a number, only a long paragraph that breaks off in a word or a comma shows it.
    breaks_off = len(before) > 2 * _LONGEST_HEADER and (before[-1].islower() or before[-1] == ",")
    return f"{before} {after}" if breaks_off and last.kind == "text" else None


def _further_rows(last: Block, first: Block) -> Table | None:
    """The second table's rows if it continues the first: it repeats the header, or starts with none."""
    header, opening = last.table[0], first.table[0]
    if sum(cell.columns for cell in header) != sum(cell.columns for cell in opening):
        return None
    if opening == header:
        return first.table[1:]
    if _where_numbers(opening) != _where_numbers(last.table[-1]):
        return None
    fills_its_page = last.box is not None and last.box[3] > 1 - _MARGIN
    return first.table if _where_numbers(opening) != _where_numbers(header) or fills_its_page else None


def _where_numbers(row: Sequence[Cell]) -> list[bool]:
    return [bool(re.fullmatch(r"\W*\d[\d\W]*", cell.text)) for cell in row]


def _without_furniture(pages: Iterable[Numbered]) -> Iterator[tuple[int, Page, list[Block]]]:
    window = deque[Numbered | None]([None] * 2 * _REACH, maxlen=2 * _REACH + 1)
    for entering in chain(pages, [None] * _REACH):
        window.append(entering)
        if (middle := window[_REACH]) is None:
            continue
        number, page = middle
        neighbours = [each for each in window if each and each is not middle]
        elsewhere = [set[str]().union(*_edge_patterns(*each).values()) for each in neighbours]
        running = {
            at
            for at, patterns in _edge_patterns(number, page).items()
            if _is_running(page.blocks[at], number, sum(bool(patterns & other) for other in elsewhere))
        }
        kept = [block for at, block in enumerate(page.blocks) if at not in running]
        yield number, page, _without_labelled_furniture(kept)


def _without_labelled_furniture(blocks: list[Block]) -> list[Block]:
    """A page that is all furniture keeps its words: a model takes a few lines by the edge for a header."""
    has_body = any(block.kind != "furniture" for block in blocks)

    def goes(block: Block) -> bool:
        is_page_number = _PAGE_NUMBER.fullmatch(block.text) and block in (blocks[0], blocks[-1])
        return block.kind == "furniture" and bool(is_page_number or (has_body and _in_margin(block)))

    return [block for block in blocks if not goes(block)]


def _is_running(block: Block, number: int, repeats: int) -> bool:
    """For a model that labels no furniture. Without a box to show it in the margin, once more is too few."""
    if page_number := _PAGE_NUMBER.fullmatch(block.text):
        return int(page_number[1]) == number or repeats > 0
    return repeats >= (1 if block.box else 2) or (repeats > 0 and not _ENDS_A_SENTENCE.search(block.text))


def _edge_patterns(number: int, page: Page) -> dict[int, set[str]]:
    """For the short paragraphs at a page's ends, by index: what each would share with another page's.

    "Report 2024, 17" on page 5 gives itself, and among others "Report 2024, {12}", as 18 does on page 6.
    """
    patterns = {}
    for at, block in enumerate(page.blocks):
        is_top = at < min(_EDGE_BLOCKS, len(page.blocks) / 2)
        if not (is_top or at >= len(page.blocks) - _EDGE_BLOCKS) or len(page.blocks) == 1:
            continue
        if block.kind in ("text", "furniture") and len(block.text) <= _LONGEST_HEADER and _in_margin(block):
            text = block.text
            counted = (
                f"{text[: digits.start()]}{{{int(digits[0]) - number}}}{text[digits.end() :]}"
                for digits in re.finditer(r"\d+", text)
            )
            patterns[at] = {f"{is_top} {each}" for each in (text, *counted)}
    return patterns


def _in_margin(block: Block) -> bool:
    """True if it has no box. What a model calls a header in the middle of a page is no header."""
    if block.box is None:
        return True
    left, top, right, bottom = block.box
    return min(right, bottom) <= _MARGIN or max(left, top) >= 1 - _MARGIN
