"""Choosing the reader of a TIFF: Pillow, unless it would refuse or misread the file."""

from __future__ import annotations

import io
from typing import Any, BinaryIO, cast

from mmproc.errors import DecodeError
from mmproc.limits import Limits
from mmproc.media.arrays import Pixels, Size
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.documents.tiff_pages import Directory, StartingAt, tiff_pages
from mmproc.media.images.base import Picture, check_page
from mmproc.media.images.colour import to_pixels
from mmproc.media.images.pillow import load_whole, open_with_pillow, salvage_with_pillow
from mmproc.media.pil_images import (
    WHITE_IS_ZERO,
    TiffTag,
    profile_and_alpha,
    size_and_orientation,
    tiff_pixel_aspect,
)
from mmproc.media.sources.base import Encoded

_BIG_ENDIAN_BIGTIFF = b"MM\0+"
_IMPLIES_COLOURS = (2, 3, 4, 6)  # values of TiffTag.COMPRESSION: the kinds of fax, and old JPEG
_UNSIGNED = 1  # a value of TiffTag.SAMPLE_FORMAT
_SEPARATE_PLANES = 2  # a value of TiffTag.PLANAR_CONFIGURATION


class TiffPicture(Picture):
    """One page of a TIFF, which Pillow decodes and turns upright. `image` has read its headers."""

    def __init__(self, source: Encoded, image: Any, directory: Directory) -> None:
        self._source = source
        self._directory = directory
        self.size, self.orientation = size_and_orientation(image)
        self.pixel_aspect = tiff_pixel_aspect(image)
        self.profile, self.has_alpha = profile_and_alpha(image)

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        # Reading all of a file proves it unchanged since it was hashed, but is too much for one page of many.
        file = io.BytesIO(self._source.read()) if self.page_count == 1 else self._source.open()
        with file:
            image = _open_page(file, self._directory)
            load_whole(image)
        self._source.check_unchanged()
        return to_pixels(image, options)

    def salvage(self, options: DecodeOptions) -> Pixels | None:
        with self._source.open() as file:
            return salvage_with_pillow(_open_page(file, self._directory), options)


def open_tiff(source: Encoded, file: BinaryIO, limits: Limits, page: int) -> Picture:
    """Read the headers of one page."""
    pages = tiff_pages(source, limits)
    check_page(page, len(pages))
    picture = _choose_reader(source, file, limits, pages[page])
    picture.page_count = len(pages)
    if pages[page].number != page:
        picture.treatments = [*picture.treatments, "thumbnails passed over"]
    return picture


def _choose_reader(source: Encoded, file: BinaryIO, limits: Limits, directory: Directory) -> Picture:
    if directory.offset >= source.size:
        raise DecodeError("the TIFF is truncated: its data ends early")
    image = _open_if_supported(file, limits, directory)
    if image is not None:
        limits.check_pixels(image.tag_v2.get(TiffTag.TILE_WIDTH, 0), image.tag_v2.get(TiffTag.TILE_HEIGHT, 0))
        if not _is_misread(image):
            return TiffPicture(source, image, directory)
    from mmproc.media.images.deep_tiff import DeepTiffPicture

    return DeepTiffPicture(source, limits, directory)


def _open_page(file: BinaryIO, directory: Directory, limits: Limits | None = None) -> Any:
    return open_with_pillow(cast(BinaryIO, StartingAt(file, directory)), limits)


def _open_if_supported(file: BinaryIO, limits: Limits, directory: Directory) -> Any | None:
    """The PIL image, or None for a sound file that Pillow does not support."""
    file.seek(0)
    if file.read(4) == _BIG_ENDIAN_BIGTIFF:
        return None
    try:
        return _open_page(file, directory, limits)
    except SyntaxError as error:
        if "pixel mode" not in str(error):
            raise
        return None


def _is_misread(tiff: Any) -> bool:
    """Whether Pillow opens these samples and then gives wrong pixels for them."""
    tags = tiff.tag_v2
    if TiffTag.PHOTOMETRIC not in tags and tags.get(TiffTag.COMPRESSION) not in _IMPLIES_COLOURS:
        return True  # it guesses that zero is white
    bits = tags.get(TiffTag.BITS_PER_SAMPLE, (1,))[0]
    is_unsigned = tags.get(TiffTag.SAMPLE_FORMAT, (_UNSIGNED,))[0] == _UNSIGNED
    if tags.get(TiffTag.PLANAR_CONFIGURATION) == _SEPARATE_PLANES and len(tiff.getbands()) > 1:
        return bool(bits > 8 or tiff.mode == "LA")
    if bits == 32:
        is_big_endian = tags.prefix == b"MM"
        return bool(is_big_endian or is_unsigned or tags.get(TiffTag.PHOTOMETRIC) == WHITE_IS_ZERO)
    return False
