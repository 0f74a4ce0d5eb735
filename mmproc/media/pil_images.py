"""What a PIL image says of itself: its size, its orientation and the range of its samples.

A caller's image is hashed with these, and every image that Pillow decodes is shown by them.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from typing import Any

from PIL import Image

from mmproc.kernel.layout import Size
from mmproc.media.arrays import SampleRange
from mmproc.media.geometry import ORIENTATION_TAG, find_orientation, known_orientation, turned
from mmproc.media.pillow_internals import file_of, is_unloaded
from mmproc.media.png_chunks import png_metadata

WHITE_IS_ZERO, BLACK_IS_ZERO = 0, 1  # values of TiffTag.PHOTOMETRIC
_MAX_PIXEL_ASPECT = 4.5  # faxes reach 4 to 1; more is a writer's mistake
_STRIP_PIXELS = 1 << 17


class TiffTag(IntEnum):
    """The numbers of the TIFF tags that mmproc uses."""

    SUBFILE_TYPE = 254
    WIDTH = 256
    HEIGHT = 257
    BITS_PER_SAMPLE = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    FILL_ORDER = 266
    STRIP_OFFSETS = 273
    STRIP_BYTE_COUNTS = 279
    X_RESOLUTION = 282
    Y_RESOLUTION = 283
    PLANAR_CONFIGURATION = 284
    TILE_WIDTH = 322
    TILE_HEIGHT = 323
    SAMPLE_FORMAT = 339


def size_and_orientation(image: Image.Image) -> tuple[Size, int]:
    """The size that loading will give, and the orientation that is then left to apply."""
    if image.format == "TIFF" and is_unloaded(image):  # Pillow turns these itself
        orientation = known_orientation(image.getexif().get(ORIENTATION_TAG))
        return turned(stored_tiff_size(image), orientation), 1
    if image.format == "PNG" and is_unloaded(image) and (file := file_of(image)):
        return image.size, png_metadata(file).orientation  # Pillow would decode the pixels to find it
    xmp = image.info.get("xmp") or image.info.get("XML:com.adobe.xmp")
    if isinstance(xmp, str):
        xmp = xmp.encode()
    return image.size, find_orientation(image.info.get("exif"), xmp)


def profile_and_alpha(image: Image.Image) -> tuple[bytes | None, bool]:
    """Its ICC profile, and whether some of it may be transparent."""
    return image.info.get("icc_profile"), image.has_transparency_data


def stored_tiff_size(tiff: Any) -> Size:
    """A TIFF's size before it is turned upright."""
    return tiff.tag_v2[TiffTag.WIDTH], tiff.tag_v2[TiffTag.HEIGHT]


def pixel_aspect(x_resolution: float, y_resolution: float) -> float:
    """A pixel's width over its height, from the pixels in an inch each way. 1 if they make no sense."""
    aspect = y_resolution / x_resolution if x_resolution else 1
    is_credible = 1 / _MAX_PIXEL_ASPECT < aspect < _MAX_PIXEL_ASPECT
    return aspect if is_credible and abs(aspect - 1) > 0.01 else 1


def tiff_pixel_aspect(tiff: Any) -> float:
    """That of a TIFF once Pillow has turned it. A fax has about 204 pixels in an inch across, and 98 down."""
    try:
        across, down = (float(tiff.tag_v2[tag]) for tag in (TiffTag.X_RESOLUTION, TiffTag.Y_RESOLUTION))
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return 1
    is_on_its_side = size_and_orientation(tiff)[0] != stored_tiff_size(tiff)
    return pixel_aspect(down, across) if is_on_its_side else pixel_aspect(across, down)


def stated_sample_range(image: Any) -> SampleRange | None:
    """Black and white of a deep grey image, where its file states them and its mode does not."""
    if image.format == "PPM" and image.mode == "I":
        return 0, 65535
    if image.format != "TIFF":
        return None
    if image.mode.startswith("I;16"):
        largest = 2 ** image.tag_v2[TiffTag.BITS_PER_SAMPLE][0] - 1
        is_inverted = image.tag_v2.get(TiffTag.PHOTOMETRIC) == WHITE_IS_ZERO
        return (largest, 0) if is_inverted else (0, largest)
    if image.mode == "I" and image.tag_v2[TiffTag.BITS_PER_SAMPLE][0] == 16:  # signed
        low, high = image.getextrema()
        if low >= 0 and high > 255:
            return 0, 32767
    return None


def strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Bands of rows and their tops. Work on them stays in cache, and never copies a large image whole."""
    rows = max(_STRIP_PIXELS // max(image.width, 1), 1)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))
