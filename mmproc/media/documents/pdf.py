"""A PDF file that is checked to be whole and within the limits."""

from __future__ import annotations

import math

from mmproc.errors import DecodeError
from mmproc.limits import Limits
from mmproc.media.arrays import Pixels, Size
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.documents import pdfium
from mmproc.media.sources.base import Encoded

_POINTS_PER_INCH = 72


class Pdf:
    """The pages of a PDF, counted from 0. It holds no open file, and any thread may use it."""

    renderer = f"{pdfium.VERSION}, checked"
    """For cache keys. A page that was stored with no checks may be blank."""

    def __init__(self, source: Encoded, options: DecodeOptions, limits: Limits) -> None:
        self._source = source
        self._limits = limits
        self._allow_damaged = options.allow_damaged
        self.losses: list[str] = []
        self.page_count, is_cut_short = pdfium.survey(source)
        if is_cut_short:
            self._report_loss(pdfium.CUT_SHORT)
        limits.check("max_frames", self.page_count, "too many pages")

    def size(self, page: int, dpi: float) -> Size:
        """In pixels. A part of a pixel counts as a whole one, unless it is only an error of rounding."""
        sides = (side * dpi / _POINTS_PER_INCH for side in pdfium.page_size(self._source, page))
        width, height = (max(math.ceil(round(side, 2)), 1) for side in sides)
        return width, height

    def draw(self, page: int, size: Size) -> Pixels:
        """Refuses a page that cannot be shown whole, or with `allow_damaged` adds the cause to `losses`."""
        what = f"too many pixels in a page drawn at {size[0]}x{size[1]}; lower its dpi"
        self._limits.check("max_image_pixels", math.prod(size), what)
        return pdfium.draw_page(self._source, page, size, self._limits, self._report_loss)

    def _report_loss(self, cause: str) -> None:
        if not self._allow_damaged:
            raise DecodeError(cause)
        if cause not in self.losses:
            self.losses.append(cause)
