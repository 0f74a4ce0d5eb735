"""The page that a row names: its pictures, its text layer, and whether anything is on it."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from mmproc.documents.blank import INSPECTED_SIDE, Ink
from mmproc.errors import RequestError
from mmproc.kernel.layout import Pixels, Size
from mmproc.kernel.operations import resize
from mmproc.limits import Limits
from mmproc.media import DecodeOptions, MediaPolicy, Source, choose_pages, count_pages, is_pdf, open_source
from mmproc.media.documents.pdf import Pdf, Word
from mmproc.media.images.reader import open_image
from mmproc.media.sources.base import Encoded
from mmproc.processing.examples import MEDIA_FIELDS, is_empty
from mmproc.processing.spellings import file_source
from mmproc.recipes import Question, Recipe
from mmproc.recipes.blocks import WHOLE_PAGE, Box

PAGE_FIELDS = ("image", "images", "document", "pages", "dpi")
_NOT_OF_A_PAGE = [name for name in (*MEDIA_FIELDS, "messages", "conversations") if name not in PAGE_FIELDS]
_LARGEST_SIDE = 4096  # a poster is drawn at less than the recipe's resolution
_SHORTEST_SIDE, _MOST_ASPECT = 28, 50  # image processors refuse a thinner picture, so a region is padded
_FIGURE_DPI = 200
_MOST_COLOURS = 4096  # a figure with more is a photograph, which JPEG stores far better


class Sheet:
    """A page of a PDF, drawn anew for each picture; or a scan, which is decoded once and never enlarged."""

    def __init__(
        self, source: Source, index: int, dpi: float | None, decoding: DecodeOptions, limits: Limits
    ) -> None:
        self._source = source
        self._index = index
        self._asked_dpi = dpi
        self._reader = open_image(source, decoding, limits, index, dpi)
        self._pdf = Pdf(source, decoding, limits) if isinstance(source, Encoded) and is_pdf(source) else None

    @property
    def losses(self) -> list[str]:
        """With `allow_damaged`, what was wrong with the file."""
        return list(dict.fromkeys((self._pdf or self._reader).losses))

    def text(self, box: Box = WHOLE_PAGE) -> str:
        with self._source.reading():
            return self._pdf.text(self._index, box) if self._pdf else ""

    def words(self) -> list[Word]:
        with self._source.reading():
            return self._pdf.words(self._index) if self._pdf else []

    def has_images(self) -> bool:
        with self._source.reading():
            return self._pdf is None or self._pdf.has_images(self._index)

    def is_blank(self) -> bool:
        """A page that is only text is blank only without any, however little that is."""
        if self.text() and not self.has_images():
            return False
        return Ink(self.overview()).is_blank()

    def overview(self) -> Pixels:
        """The page at the size at which its ink is inspected."""
        return self._draw(WHOLE_PAGE, self._size(longest_side=INSPECTED_SIDE))

    def picture(self, question: Question, recipe: Recipe) -> Pixels:
        """What the model is shown. A `dpi` that the user gave comes before the recipe's size."""
        if question.size:
            pixels = self._draw(question.box, self._size(longest_side=max(question.size) * 2))
            pixels = resize(pixels, question.size[1], question.size[0])
        elif self._asked_dpi:
            pixels = self._draw(question.box, self._reader.size)
        else:
            pixels = self._draw(question.box, self._size(recipe.dpi, recipe.longest_side))
        return _padded(np.rot90(pixels, question.turn // 90))

    def figure(self, box: Box) -> bytes:
        """That part of the page as a PNG or JPEG file."""
        image, file = Image.fromarray(self._draw(box, self._size(_FIGURE_DPI))), io.BytesIO()
        if image.getcolors(_MOST_COLOURS):
            image.save(file, "PNG")
        else:
            image.save(file, "JPEG", quality=88)
        return file.getvalue()

    def _size(self, dpi: float = 72, longest_side: int | None = None) -> Size:
        """Of the whole page, in pixels."""
        if self._pdf is None:
            size = self._reader.size
            scale = min((longest_side or math.inf) / max(size), 1)
        else:
            size = self._pdf.size(self._index, dpi)
            scale = (longest_side or min(max(size), _LARGEST_SIDE)) / max(size)
        return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)

    def _draw(self, box: Box, page_size: Size) -> Pixels:
        width = max(round((box[2] - box[0]) * page_size[0]), 1)
        height = max(round((box[3] - box[1]) * page_size[1]), 1)
        if self._pdf:
            with self._source.reading():
                return self._pdf.draw(self._index, (width, height), box)
        rows, columns, _ = self._scan.shape
        top, left = min(int(box[1] * rows), rows - 1), min(int(box[0] * columns), columns - 1)
        part = self._scan[top : math.ceil(box[3] * rows), left : math.ceil(box[2] * columns)]
        return resize(part, height, width)

    @cached_property
    def _scan(self) -> Pixels:
        return self._reader.decode()


@contextmanager
def open_sheet(
    row: Mapping[str, Any], policy: MediaPolicy, decoding: DecodeOptions, limits: Limits
) -> Iterator[Sheet]:
    named = [row[name] for name in ("image", "document") if row.get(name) is not None]
    images = row.get("images")
    named += images if isinstance(images, list | tuple) else [] if images is None else [images]
    if len(named) != 1:
        raise RequestError("to be converted, a row must have one `image` or `document`")
    if others := [name for name in _NOT_OF_A_PAGE if not is_empty(row.get(name))]:
        raise RequestError(f"a row to convert is one page, and takes no `{others[0]}`")
    with open_source(file_source(named[0]), policy, limits, "image") as source:
        indices = choose_pages(row.get("pages"), count_pages(source, decoding, limits))
        if len(indices) > 1:
            raise RequestError(f"the row turned out to have {len(indices):,} pages; give it a .pdf's name")
        yield Sheet(source, indices[0], row.get("dpi"), decoding, limits)


def _padded(pixels: Pixels) -> Pixels:
    least = max(_SHORTEST_SIDE, math.ceil(max(pixels.shape[:2]) / _MOST_ASPECT))
    margins = [(math.ceil(max(least - side, 0) / 2),) * 2 for side in pixels.shape[:2]]
    return np.ascontiguousarray(np.pad(pixels, [*margins, (0, 0)], constant_values=255))
