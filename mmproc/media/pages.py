"""Counting a file's pages, and choosing among them."""

from __future__ import annotations

import re
from typing import Any

from mmproc import checks
from mmproc.errors import OptionError
from mmproc.limits import Limits
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.formats import PDF
from mmproc.media.images.reader import check_whole
from mmproc.media.sources.base import Encoded, Source

_RANGE = re.compile(r"\s*(?P<first>\d{1,9})\s*(?:(?P<dash>[-–])\s*(?P<last>\d{1,9})?\s*)?")
_EXPECTED = "page numbers from 1, or rising ranges of them, such as '1-3,7' or '5-'"


def count_pages(source: Source, options: DecodeOptions, limits: Limits) -> int:
    """The pages of a PDF or a TIFF, found with no drawing. Any other source counts as one."""
    with source.reading():
        if not isinstance(source, Encoded):
            check_whole(source, limits)
            return 1
        kind = source.kind()
        if kind == PDF:
            from mmproc.media.documents.pdf import Pdf

            return Pdf(source, options, limits).page_count
        if kind == "TIFF":
            from mmproc.media.images.tiff import tiff_pages

            return len(tiff_pages(source, limits))
        return 1


def choose_pages(pages: Any, count: int, *, clip: bool = False) -> list[int]:
    """The pages, counted from 0, that a user's `pages` names in a file of `count`: in that order, each once.

    Users count from 1, so "1-3,7" and ["1-3", 7] give [0, 1, 2, 6]. "5-" runs to the end, and None is every
    page. A page past the end is refused or, with `clip`, left out.
    """
    if pages is None:
        return list(range(count))
    parts = pages if isinstance(pages, list | tuple | range) else [pages]
    chosen: dict[int, None] = {}
    for text in dict.fromkeys(",".join(map(str, parts)).split(",")):
        match = _RANGE.fullmatch(text)
        if match is None:
            raise checks.refusal("pages", _EXPECTED, pages)
        first = int(match["first"])
        open_end = max(first, count) if match["dash"] else first
        last = int(match["last"] or open_end)
        if not 1 <= first <= last:
            raise checks.refusal("pages", _EXPECTED, pages)
        if last > count and not clip:
            raise OptionError(f"there is no page {last}: the file has {count}, counted from 1")
        chosen |= dict.fromkeys(range(first - 1, min(last, count)))
    return list(chosen)
