"""JPEG: headers read by hand, pixels decoded by libjpeg-turbo straight into an array."""

from __future__ import annotations

import io
import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from mmproc.errors import DecodeError
from mmproc.kernel.layout import Pixels, Size
from mmproc.limits import Limits
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.geometry import find_orientation
from mmproc.media.images.base import Picture
from mmproc.media.images.profiles import is_applied
from mmproc.media.libjpeg import END, SMALLEST, decode_jpeg
from mmproc.media.sources.base import Encoded

_APP1, _APP2, _START_OF_SCAN = 0xE1, 0xE2, 0xDA
_FRAME_HEADERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE = {0xC2, 0xCA}
_HUFFMAN = {0xC0, 0xC1, 0xC2}
_MARKER = re.compile(rb"\xff(?P<marker>[\xc0-\xcf\xda-\xfe])(?P<length>..)", re.DOTALL)
_WINDOW_BYTES = 256
_MAX_SEGMENTS = 20_000
_MAX_SCANS = 500  # encoders write about ten, and each is a pass over all the pixels
_CUT_SHORT = "the JPEG is truncated: its data ends early"


@dataclass
class _Header:
    """What the segments before the first scan say."""

    size: Size = (0, 0)
    components: int = 0
    coding: int = 0
    """The marker of the frame header, which names how the pixels are coded."""
    orientation: int = 1
    profile: bytes = b""


class JpegPicture(Picture):
    """The first picture of a JPEG file. A truncated file is refused already when it is opened."""

    def __init__(self, source: Encoded, file: BinaryIO, options: DecodeOptions, limits: Limits) -> None:
        self._source = source
        self._header = _read_header(file)
        self.size = self._header.size
        self.orientation = self._header.orientation
        self.profile = self._header.profile
        limits.check_pixels(*self.size)
        self._first_scan = file.tell()
        self._has_end = _has_end(file, source.size)
        try:
            if self._is_too_short_for_its_size() or not (self._has_end or self._is_whole_without_end()):
                raise DecodeError(_CUT_SHORT)
        except DecodeError as error:
            if not options.allow_damaged:
                raise
            self.losses = [str(error)]

    def _is_too_short_for_its_size(self) -> bool:
        """Huffman coding takes at least a bit for each block of 8x8 pixels."""
        width, height = self.size
        return self._header.coding in _HUFFMAN and self._source.size * 8 < width * height / 64

    def _is_whole_without_end(self) -> bool:
        """Some cameras leave the end marker out, and then only decoding tells."""
        if self._header.coding in _PROGRESSIVE:  # it would decode with whole scans missing
            return False
        return decode_jpeg(self._source.read() + END, "GRAY", SMALLEST) is not None

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        data = self._read()
        is_cmyk = self._header.components == 4
        if is_cmyk or is_applied(self.profile, options):
            # Pillow must convert the colours, but it hides lost pixels. This raises if there are any.
            decode_jpeg(data, "CMYK" if is_cmyk else "GRAY", SMALLEST)
        else:
            pixels = decode_jpeg(data, "RGB", self._reduced_size(at_least) if at_least else None)
            if pixels is not None:
                return pixels
        from mmproc.media.images.pillow import decode_with_pillow

        return decode_with_pillow(data, options)

    def salvage(self, options: DecodeOptions) -> Pixels | None:
        from mmproc.media.images.pillow import open_with_pillow, salvage_with_pillow

        return salvage_with_pillow(open_with_pillow(io.BytesIO(self._read())), options)

    def _read(self) -> bytes:
        data = self._source.read()
        if not self._has_end:
            data += END
        if self._header.coding in _PROGRESSIVE:
            self._check_scan_count(data)
        return data

    def _check_scan_count(self, data: bytes) -> None:
        scans = data.count(b"\xff\xda", self._first_scan, data.find(END, self._first_scan))
        if scans > _MAX_SCANS:
            raise DecodeError(f"the JPEG is damaged: it has {scans:,} scans")

    def _reduced_size(self, at_least: Size) -> Size | None:
        """The smallest of an eighth, a quarter and a half of the size that is large enough, if any is.

        Only those scales have SIMD code. The others are slower than full size.
        """
        least_width, least_height = at_least
        for factor in (8, 4, 2):
            width, height = (math.ceil(side / factor) for side in self.size)
            if width >= least_width and height >= least_height:
                return width, height
        return None


def _read_header(file: BinaryIO) -> _Header:
    """Leaves the file at the first scan."""
    header = _Header()
    exif = xmp = None
    profile_parts = []  # each starts with its number, and the count of them
    for marker, length in _segments(file):
        if marker in _FRAME_HEADERS:
            height, width, header.components = struct.unpack(">xHHB", file.read(6))
            header.size = width, height
            header.coding = marker
        elif marker == _APP1:
            body = file.read(length)
            if body.startswith(b"Exif\0\0"):
                exif = exif or body
            elif body.startswith(b"http://ns.adobe.com/xap/"):
                xmp = body
        elif marker == _APP2 and file.read(12) == b"ICC_PROFILE\0":
            profile_parts.append(file.read(max(length - 12, 0)))
    header.profile = b"".join(part[2:] for part in sorted(profile_parts))
    header.orientation = find_orientation(exif, xmp)
    return header


def _segments(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Each marker before the first scan and the length of its body, with the file at that body."""
    position = 2
    for _ in range(_MAX_SEGMENTS):
        file.seek(position)
        window = file.read(_WINDOW_BYTES)
        if match := _MARKER.search(window):  # searching skips padding between segments
            marker = ord(match["marker"])
            length = max(int.from_bytes(match["length"]) - 2, 0)  # the length counts its own two bytes
            body_start = file.seek(position + match.end())
            if marker == _START_OF_SCAN:
                return
            yield marker, length
            position = body_start + length
        elif len(window) < _WINDOW_BYTES:
            raise DecodeError(_CUT_SHORT)
        else:
            position += len(window) - 3  # a marker may straddle the window's end
    raise DecodeError("the JPEG is damaged: its headers do not end")


def _has_end(file: BinaryIO, size: int) -> bool:
    """Whether the end marker comes after the file's position.

    It is sought from the back in growing steps: it is usually last, but phones append whole videos.
    """
    first_scan = file.tell()
    end = size
    step = _WINDOW_BYTES
    while end > first_scan:
        start = max(end - step, first_scan)
        file.seek(start)
        if END in file.read(end - start + 1):
            return True
        end = start
        step = min(step * 16, 1 << 20)
    return False
