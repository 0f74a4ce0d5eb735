"""PNG: headers read by hand, and the common kinds decoded with libdeflate. Pillow decodes the others."""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from mmproc.errors import DecodeError
from mmproc.limits import Limits
from mmproc.media import _pixels
from mmproc.media.arrays import Pixels, Size, to_rgb
from mmproc.media.image import Picture
from mmproc.media.options import DecodeOptions
from mmproc.media.orientation import find_orientation
from mmproc.media.sources import Encoded

_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # by colour type, for all but palettes
_MAX_TEXT = 1 << 20
_MAX_CHUNKS = 500_000


class PngPicture(Picture):
    def __init__(self, source: Encoded, file: BinaryIO, limits: Limits) -> None:
        self._source = source
        file.seek(12)
        header = file.read(17)
        if not header.startswith(b"IHDR") or file.read(4) != zlib.crc32(header).to_bytes(4):
            raise DecodeError("the PNG is truncated or damaged: its header is not whole")
        width, height, depth, colour_type, interlaced = struct.unpack(">4xIIBB2xB", header)
        limits.check_pixels(width, height)
        self.size, self.orientation = (width, height), png_orientation(file)
        self._channels = _CHANNELS.get(colour_type) if depth == 8 and not interlaced else None

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        data = self._source.read()
        file, view = io.BytesIO(data), memoryview(data)
        kinds, stream = set(), []
        for kind, length in _chunks(file):
            kinds.add(kind)
            if kind in (b"IDAT", b"PLTE") and not _is_intact(view[file.tell() - 4 :], length):
                raise DecodeError("the PNG is damaged: a checksum is wrong")
            if kind == b"IDAT":
                stream.append(view[file.tell() : file.tell() + length])
        special = b"tRNS" in kinds or (b"iCCP" in kinds and options.apply_color_profile)
        if self._channels and not special:
            pixels = _decode_rows(b"".join(stream), self.size, self._channels)
            if pixels is not None:
                return pixels if self._channels == 3 else to_rgb(pixels, options.background)
        from mmproc.media.pillow import decode_bytes

        return decode_bytes(data, options)


def _decode_rows(stream: bytes, size: Size, channels: int) -> Pixels | None:
    """(H, W, channels) pixels, or None for a stream that needs Pillow's more forgiving reader."""
    import deflate

    width, height = size
    try:
        rows = deflate.zlib_decompress(stream, height * (1 + width * channels))
    except deflate.DeflateError:
        return None
    _pixels.unfilter(rows, height, width, channels)
    return np.ndarray((height, width, channels), np.uint8, rows)


def _is_intact(chunk: memoryview, length: int) -> bool:
    """Whether a chunk, given from its type on, matches its checksum."""
    import deflate

    return bool(chunk[length + 4 : length + 8] == deflate.crc32(chunk[: length + 4]).to_bytes(4))


def _chunks(file: BinaryIO, *, skip_pixels: bool = False) -> Iterator[tuple[bytes, int]]:
    """Each chunk's type and length, with the file at its body."""
    position, size = 8, file.seek(0, io.SEEK_END)
    for _ in range(_MAX_CHUNKS):
        file.seek(position)
        length, kind = struct.unpack(">I4s", file.read(8).ljust(8, b"\0"))
        if kind == b"IEND":
            return
        position += length + 12
        if position > size or not kind.isalpha():
            raise DecodeError("the PNG is truncated or damaged: its data ends early")
        yield kind, length
        if skip_pixels and kind == b"IDAT":
            position, skip_pixels = _end_of_pixels(file, position, size, length), False
    raise DecodeError("the PNG is damaged: its chunks do not end")


def _end_of_pixels(file: BinaryIO, position: int, size: int, usual_length: int) -> int:
    """Where the last of maybe thousands of IDAT chunks ends, or `position` if the tail does not tell."""
    start = file.seek(max(size - min(usual_length, 1 << 16) - 4096, position))
    tail = file.read()
    at = tail.rfind(b"IDAT")
    length = int.from_bytes(tail[at - 4 : at])
    whole = at >= 4 and _is_intact(memoryview(tail)[at:], length) and b"\x89PNG" not in tail
    return start + at + length + 8 if whole else position


def png_orientation(file: BinaryIO) -> int:
    exif = xmp = None
    for kind, length in _chunks(file, skip_pixels=True):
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
