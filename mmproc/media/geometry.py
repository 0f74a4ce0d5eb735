"""How a stored picture is cropped, and turned or mirrored, before it is shown."""

from __future__ import annotations

import re
import struct
from contextlib import suppress
from typing import Any, NamedTuple

from mmproc.kernel.layout import Pixels, Size
from mmproc.media.arrays import to_rgb

_CLEAN_APERTURE = struct.Struct(">IIIIiIiI")

ORIENTATION_TAG = 0x0112
_XMP_ORIENTATION = re.compile(rb"tiff:Orientation(?:=[\"']|>)([1-8])")
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I"}  # by the type of a TIFF field
_ENTRY_BYTES = 12

# What makes a stored picture upright: first the axes are swapped, then they are reversed.
_SWAPS_AXES = (5, 6, 7, 8)
_REVERSES_ROWS = (3, 4, 7, 8)
_REVERSES_COLUMNS = (2, 3, 6, 7)


class Crop(NamedTuple):
    """In stored pixels, before any stretching or turning."""

    left: int
    top: int
    width: int
    height: int

    def of(self, pixels: Pixels) -> Pixels:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width].copy()


def valid_crop(crop: Crop, size: Size) -> Crop | None:
    """None for a crop that cuts nothing off, or that does not lie within the picture: viewers ignore it."""
    fits_across = 0 <= crop.left < crop.left + crop.width <= size[0]
    fits_down = 0 <= crop.top < crop.top + crop.height <= size[1]
    return crop if fits_across and fits_down and (crop.width, crop.height) != size else None


def clean_aperture(body: bytes, size: Size) -> Crop | None:
    """The crop in the `clap` box of an AVIF or MP4. Four fractions give its size, and its centre's offset."""
    if len(body) < _CLEAN_APERTURE.size:
        return None
    numbers = _CLEAN_APERTURE.unpack_from(body)
    numerators, denominators = numbers[::2], numbers[1::2]
    if 0 in denominators:
        return None
    width, height, right, down = (
        numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)
    )
    left, top = (size[0] - width) / 2 + right, (size[1] - height) / 2 + down
    return valid_crop(Crop(int(left), int(top), int(width), int(height)), size)


def known_orientation(value: Any) -> int:
    """The orientation that a tag's value names. A value that names none counts as upright."""
    return int(value) if value in range(1, 9) else 1


def find_orientation(exif: bytes | None, xmp: bytes | None) -> int:
    """The orientation in an EXIF block, or failing that in XMP. Damaged metadata counts as none."""
    if exif and (orientation := _exif_orientation(exif)):
        return orientation
    if xmp and (match := _XMP_ORIENTATION.search(xmp)):
        return int(match[1])
    return 1


def _exif_orientation(exif: bytes) -> int | None:
    tiff = exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0")  # some writers double the prefix
    with suppress(struct.error, KeyError):
        order = _BYTE_ORDERS[tiff[:2]]
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, directory)
        for number in range(count):
            entry = directory + 2 + number * _ENTRY_BYTES
            tag, field_type = struct.unpack_from(order + "HH", tiff, entry)
            if tag == ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + _INTEGER_FORMATS[field_type], tiff, entry + 8)
                return known_orientation(value)
    return None


def matrix_orientation(matrix: bytes) -> int:
    """The orientation nearest to a video's 3x3 display matrix, whose top left is [[a, b], [c, d]]."""
    a, b, _, c, d = struct.unpack_from("=5i", matrix)
    keeps_axes = abs(a) + abs(d) >= abs(b) + abs(c)
    if keeps_axes:
        return {(False, False): 1, (True, False): 2, (True, True): 3, (False, True): 4}[a < 0, d < 0]
    return {(False, False): 5, (False, True): 6, (True, True): 7, (True, False): 8}[b < 0, c < 0]


def turned(size: Size, orientation: int) -> Size:
    """The upright size of a stored size, or the reverse."""
    width, height = size
    return (height, width) if orientation in _SWAPS_AXES else size


def upright(pixels: Pixels, orientation: int) -> Pixels:
    """Stored (H, W, 3) pixels as they are shown: the same array if it is upright, else a new one."""
    if orientation == 1:
        return pixels
    if orientation in _SWAPS_AXES:
        pixels = pixels.swapaxes(0, 1)
    if orientation in _REVERSES_ROWS:
        pixels = pixels[::-1]
    if orientation in _REVERSES_COLUMNS:
        pixels = pixels[:, ::-1]
    return to_rgb(pixels)
