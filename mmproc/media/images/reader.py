"""Opening an image: its upright size from headers, its pixels on demand.

Each format's module is imported when it is first needed, so that a JPEG does not load Pillow.
"""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, cast

from mmproc import checks
from mmproc.errors import DecodeError, OptionError
from mmproc.kernel.layout import Pixels, Size
from mmproc.limits import Limits
from mmproc.media.arrays import channels_last, laid_on, size_of, stretch, to_8_bits
from mmproc.media.decode_options import CHOSEN_BACKGROUND, DecodeOptions
from mmproc.media.failures import IMAGE_BYTES_PER_PIXEL, decoder_errors
from mmproc.media.formats import HEAD_BYTES, PDF, identify
from mmproc.media.geometry import turned, upright
from mmproc.media.images.base import Picture, check_page
from mmproc.media.images.profiles import is_applied
from mmproc.media.sources.base import ArraySource, Encoded, FrameList, Source

if TYPE_CHECKING:
    from mmproc.media.documents.pdf import Pdf
    from mmproc.media.sources.pil import PillowSource

DEFAULT_DPI = 200


def open_image(
    source: Source, options: DecodeOptions, limits: Limits, page: int | None = None, dpi: float | None = None
) -> ImageReader:
    """Read the headers of an image, or of a PDF's page as it measures at `dpi`.

    `page` counts from 0. Without it, a PDF or a TIFF of several pages is refused.
    """
    number = 0 if page is None else checks.integer("page", page, most=math.inf)
    if dpi is not None:
        dpi = checks.positive("dpi", dpi)
        if not is_pdf(source):
            raise OptionError(f"{source.name}: dpi applies only to a PDF, since an image has its own pixels")
    with source.reading():
        if page is None:
            check_whole(source, limits)
        picture = _open_picture(source, options, limits, number, dpi)
        if min(picture.size) <= 0:
            raise DecodeError("the image has no pixels")
        if not picture.is_drawn:  # which is held to the limit at the size that it is drawn at
            limits.check_pixels(*picture.size)
            limits.check_pixels(*_square_size(picture))
        if page is None and picture.page_count > 1:
            raise OptionError(
                f"it has {picture.page_count:,} pages, and an image is one; choose it with `page`, from 0, "
                "or send them all as a `document` part (--document, with --pages to choose)"
            )
    return ImageReader(source, picture, options, limits)


def check_whole(source: Source, limits: Limits) -> None:
    """Refuse a PIL image that shows only the first page of a TIFF."""
    if source.may_hide_pages:
        from mmproc.media.images.tiff import refuse_hidden_pages

        refuse_hidden_pages(cast("PillowSource", source), limits)


def is_pdf(source: Source) -> bool:
    with source.reading():
        return isinstance(source, Encoded) and source.kind() == PDF


class ImageReader:
    """An image of any format whose headers are read."""

    size: Size
    """The upright (width, height)."""
    variant: str
    """What sets these pixels apart from a plain decoding of the file, for the cache key. Usually empty."""
    choices: list[str]
    """The words of `variant` for what the options left to the picture: its profile and its background."""
    losses: list[str]
    """With `allow_damaged`, what was wrong with the file. It is complete once `decode` has run."""

    def __init__(self, source: Source, picture: Picture, options: DecodeOptions, limits: Limits) -> None:
        self._source = source
        self._picture = picture
        self._options = options
        self._limits = limits
        self._square_size = _square_size(picture)
        self.size = turned(self._square_size, picture.orientation)
        self.choices = _choices(picture, options)
        self.variant = ", ".join([*_treatments(picture), *self.choices])
        self.losses = list(picture.losses)

    def decode(self, at_least: Size | None = None) -> Pixels:
        """New upright (H, W, 3) uint8 pixels. A PDF's, or with `fast_decode` any, may be just `at_least`."""
        started = time.monotonic()
        picture = self._picture
        smallest_stored_size = None
        if at_least and (self._options.fast_decode or picture.is_drawn):
            smallest_stored_size = turned(at_least, picture.orientation)
        with self._source.reading():
            pixels = self._decode_or_salvage(smallest_stored_size)
            if smallest_stored_size is None and size_of(pixels) != picture.size:
                raise DecodeError("the file is damaged: its pixels are not the size that its header gives")
            self._limits.check_decode_time(started)
            if picture.crop:
                pixels = picture.crop.of(pixels)
            if picture.pixel_aspect != 1:
                pixels = stretch(pixels, self._square_size)
            return upright(pixels, picture.orientation)

    def text_layer(self) -> str:
        """The text that a PDF holds for this page, on one line. Any other picture has none."""
        with self._source.reading():
            return self._picture.text_layer()

    def _decode_or_salvage(self, at_least: Size | None) -> Pixels:
        size = at_least if at_least and self._picture.is_drawn else self._picture.size
        try:
            with decoder_errors(IMAGE_BYTES_PER_PIXEL * math.prod(size)):
                pixels = self._picture.decode(self._options, at_least)
            self.losses = list(self._picture.losses)
            return pixels
        except DecodeError as error:
            salvaged = self._picture.salvage(self._options) if self._options.allow_damaged else None
            if salvaged is None:
                raise
            self.losses = [f"{error}; the pixels that were lost are blank"]
            return salvaged


def _square_size(picture: Picture) -> Size:
    """The size once it is cropped, and the coarser of its axes is stretched to make the pixels square."""
    width, height = (picture.crop.width, picture.crop.height) if picture.crop else picture.size
    aspect = picture.pixel_aspect
    return (round(width * aspect), height) if aspect > 1 else (width, round(height / aspect))


def _treatments(picture: Picture) -> list[str]:
    """These words and those of `_choices` are hashed into cache keys, so changing one loses its entries."""
    done = {
        "tone-mapped": picture.hdr is not None,
        "cropped": picture.crop is not None,
        "square pixels": picture.pixel_aspect != 1,
    }
    return [*picture.treatments, *(word for word, is_done in done.items() if is_done)]


def _choices(picture: Picture, options: DecodeOptions) -> list[str]:
    done = {
        "far profile": options.apply_color_profile is None and is_applied(picture.profile, options),
        CHOSEN_BACKGROUND: options.background is None and picture.has_alpha,
    }
    return [word for word, is_done in done.items() if is_done]


def _open_picture(
    source: Source, options: DecodeOptions, limits: Limits, page: int, dpi: float | None
) -> Picture:
    if isinstance(source, FrameList):
        raise DecodeError("a list of frames is a video, not an image")
    if isinstance(source, Encoded):
        limits.check("max_image_bytes", source.size, "too many bytes for an image")
        return _open_file(source, options, limits, page, dpi)
    if page > 0:
        raise OptionError("page applies to a file, not to pixels in memory")
    if isinstance(source, ArraySource):
        return ArrayPicture(source)
    from mmproc.media.images.pillow import PillowImagePicture
    from mmproc.media.sources.pil import PillowSource

    assert isinstance(source, PillowSource)
    return PillowImagePicture(source)


def _open_file(
    source: Encoded, options: DecodeOptions, limits: Limits, page: int, dpi: float | None
) -> Picture:
    with source.open() as file:
        kind = identify(file.read(HEAD_BYTES))
        if kind == "JPEG" and page == 0:
            from mmproc.media.images.jpeg import JpegPicture

            return JpegPicture(source, file, options, limits)
        if kind == "PNG" and page == 0:
            from mmproc.media.images.png import PngPicture

            return PngPicture(source, file, options, limits)
        if kind == "JPEG XL":
            from mmproc.media.images.jpeg_xl import JpegXlPicture

            check_page(page, 1)
            return JpegXlPicture(source, file)
        if kind == PDF:
            from mmproc.media.documents.pdf import Pdf

            return PdfPicture(Pdf(source, options, limits), page, dpi)
        if kind == "TIFF":
            from mmproc.media.images.tiff import open_tiff

            return open_tiff(source, file, limits, page)
        from mmproc.media.images.pillow import PillowFilePicture, open_with_pillow

        return PillowFilePicture(source, open_with_pillow(file, limits, page), page)


class ArrayPicture(Picture):
    """The caller's array, of any layout and sample type."""

    def __init__(self, source: ArraySource) -> None:
        self._samples = channels_last(source.array)
        self.size = size_of(self._samples)
        self.has_alpha = self._samples.shape[2] in (2, 4)

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        return laid_on(to_8_bits(self._samples), options.background)


class PdfPicture(Picture):
    """One page, whose `size` is what it measures at `dpi`."""

    is_drawn = True

    def __init__(self, pdf: Pdf, page: int, dpi: float | None) -> None:
        check_page(page, pdf.page_count)
        self._pdf = pdf
        self._page = page
        dpi = dpi or DEFAULT_DPI
        self.size = pdf.size(page, dpi)
        self.page_count = pdf.page_count
        self.treatments = [f"{pdf.renderer} at {dpi:g} dpi"]
        self.losses = pdf.losses

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        width, height = self.size
        if at_least and at_least[0] <= width and at_least[1] <= height:
            return self._pdf.draw(self._page, at_least)
        return self._pdf.draw(self._page, self.size)

    def text_layer(self) -> str:
        return self._pdf.text(self._page)
