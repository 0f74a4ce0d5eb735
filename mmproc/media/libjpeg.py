"""Decoding with libjpeg-turbo, which tells when pixels are lost. It serves JPEG files and a PDF's scans."""

from __future__ import annotations

import re

from mmproc.errors import DecodeError
from mmproc.kernel.layout import Pixels, Size
from mmproc.media.failures import is_lack_of_memory

END = b"\xff\xd9"
SMALLEST = (1, 1)  # to decode at, where only errors matter
# libjpeg's warnings that mean lost pixels. Its others are about quirks that every viewer forgives.
_LOST_PIXELS = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)


def decode_jpeg(data: bytes, colorspace: str, at_least: Size | None) -> Pixels | None:
    """The pixels, or None for a file that needs Pillow's more forgiving reader."""
    import simplejpeg

    width, height = at_least or (0, 0)
    try:
        pixels: Pixels = simplejpeg.decode_jpeg(data, colorspace, min_width=width, min_height=height)
    except ValueError as error:
        if is_lack_of_memory(error):
            raise
        if _LOST_PIXELS.search(str(error)):
            raise DecodeError(f"the JPEG is truncated or damaged ({error})") from None
        return None
    return pixels
