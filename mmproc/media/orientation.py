"""The eight ways in which a picture can be stored turned or mirrored, numbered as in EXIF."""

from __future__ import annotations

import re
import struct
from contextlib import suppress
from typing import Any

from mmproc.media.arrays import Pixels, Size, to_rgb

ORIENTATION_TAG = 0x0112
_XMP = re.compile(rb"tiff:Orientation(?:=[\"']|>)([1-8])")
_INTEGERS = {1: "B", 3: "H", 4: "I"}


def known_orientation(value: Any) -> int:
    return int(value) if value in range(1, 9) else 1


def find_orientation(exif: bytes | None, xmp: bytes | None) -> int:
    """The orientation in an EXIF block, or failing that in XMP. Damaged metadata counts as none."""
    with suppress(struct.error, KeyError):
        tiff = (exif or b"").removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0")
        order = {b"II": "<", b"MM": ">"}[tiff[:2]]
        (start,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, start)
        for offset in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, offset)
            if tag == ORIENTATION_TAG:
                return known_orientation(struct.unpack_from(order + _INTEGERS[kind], tiff, offset + 8)[0])
    return int(found[1]) if xmp and (found := _XMP.search(xmp)) else 1


def matrix_orientation(matrix: bytes) -> int:
    """The orientation nearest to a video's 3x3 display matrix."""
    a, b, _, c, d = struct.unpack_from("=5i", matrix)
    if abs(a) + abs(d) >= abs(b) + abs(c):
        return {(False, False): 1, (True, False): 2, (True, True): 3, (False, True): 4}[a < 0, d < 0]
    return {(False, False): 5, (False, True): 6, (True, True): 7, (True, False): 8}[b < 0, c < 0]


def turned(size: Size, orientation: int) -> Size:
    """The upright size of a stored size, or the reverse."""
    return (size[1], size[0]) if orientation >= 5 else size


def upright(pixels: Pixels, orientation: int) -> Pixels:
    if orientation == 1:
        return pixels
    view = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
    down, across = (-1 if orientation in flips else 1 for flips in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return to_rgb(view[::down, ::across])
