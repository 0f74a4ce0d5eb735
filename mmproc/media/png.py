"""PNG: headers read by hand, since Pillow decodes the pixels to look for EXIF behind them."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from mmproc.errors import DecodeError
from mmproc.limits import Limits
from mmproc.media.arrays import Pixels, Size
from mmproc.media.image import Picture
from mmproc.media.options import DecodeOptions
from mmproc.media.orientation import find_orientation
from mmproc.media.sources import Encoded

_MAX_TEXT = 1 << 20


class PngPicture(Picture):
    def __init__(self, source: Encoded, file: BinaryIO, limits: Limits) -> None:
        self._source = source
        file.seek(12)
        kind, width, height = struct.unpack(">4sII", file.read(12))
        if kind != b"IHDR":
            raise DecodeError("the PNG is damaged: it has no header")
        self.size = width, height
        limits.check_pixels(width, height)
        self.orientation = png_orientation(file)

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        from mmproc.media.pillow import decode_bytes

        return decode_bytes(self._source.read(), options)


def _chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Each chunk's type and length, with the file at its body."""
    position, size = 8, file.seek(0, 2)
    while position + 8 <= size:
        file.seek(position)
        length, kind = struct.unpack(">I4s", file.read(8))
        position += length + 12
        if kind == b"IEND":
            return
        if position > size or not kind.isalpha():
            raise DecodeError("the PNG is truncated or damaged: its data ends early")
        yield kind, length


def png_orientation(file: BinaryIO) -> int:
    exif = xmp = None
    for kind, length in _chunks(file):
        if kind == b"eXIf":
            exif = file.read(min(length, _MAX_TEXT))
        elif kind in (b"tEXt", b"zTXt", b"iTXt"):
            key, _, text = file.read(min(length, _MAX_TEXT)).partition(b"\0")
            with suppress(zlib.error, ValueError, IndexError):
                if key == b"XML:com.adobe.xmp":
                    xmp = _unpack_text(kind, text)
                elif key in (b"Raw profile type exif", b"Raw profile type APP1"):  # ImageMagick's hex dump
                    exif = exif or bytes.fromhex(_unpack_text(kind, text).split(b"\n", 3)[3].decode())
    return find_orientation(exif, xmp)


def _unpack_text(kind: bytes, text: bytes) -> bytes:
    if kind == b"tEXt":
        return text
    packed, text = (True, text[1:]) if kind == b"zTXt" else (text[0] == 1, text[2:].split(b"\0", 2)[2])
    return zlib.decompressobj().decompress(text, _MAX_TEXT) if packed else text
