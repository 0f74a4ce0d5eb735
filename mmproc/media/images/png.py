"""PNG: headers read by hand, and the common kinds decoded with libdeflate. Pillow decodes the others."""

from __future__ import annotations

import io
import struct
import zlib
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from mmproc.errors import DecodeError
from mmproc.kernel.layout import Pixels, Size
from mmproc.limits import Limits
from mmproc.media.arrays import laid_on
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.images.base import Picture
from mmproc.media.images.profiles import is_applied
from mmproc.media.native import _pixels
from mmproc.media.png_chunks import (
    CUT_SHORT,
    colour_profile,
    is_intact,
    make_chunk,
    png_metadata,
    walk_chunks,
)
from mmproc.media.sources.base import Encoded

_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6  # colour types
_CHANNELS = {_GREY: 1, _RGB: 3, _PALETTE: 1, _GREY_ALPHA: 2, _RGBA: 4}
# The first column and row of each interlacing pass, and its steps across and down.
_PASSES = ((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2))
_ONE_PASS = ((0, 0, 1, 1),)
_HEADER_END = 33


@dataclass(frozen=True)
class _Chunks:
    """The bodies of the chunks that shape the pixels, joined by type. A missing one is empty."""

    pixels: bytes
    palette: bytes
    transparency: bytes
    profile: bytes


class PngPicture(Picture):
    """A PNG file, or the first picture of an animated one."""

    def __init__(self, source: Encoded, file: BinaryIO, options: DecodeOptions, limits: Limits) -> None:
        self._source = source
        file.seek(12)
        header = file.read(17)
        if not header.startswith(b"IHDR") or file.read(4) != zlib.crc32(header).to_bytes(4):
            raise DecodeError("the PNG is truncated or damaged: its header is not whole")
        width, height, self._depth, self._colour_type, self._interlaced = struct.unpack(">4xIIBB2xB", header)
        limits.check_pixels(width, height)
        self.size = width, height
        metadata = png_metadata(file, allow_damaged=options.allow_damaged)
        self.orientation, self.hdr, self.profile = metadata.orientation, metadata.hdr, metadata.profile
        self.has_alpha = metadata.has_transparent_colour or self._colour_type in (_GREY_ALPHA, _RGBA)
        self._channels = _CHANNELS[self._colour_type]

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        data = self._source.read()
        chunks = _read_chunks(data)
        profile = colour_profile(chunks.profile) if is_applied(self.profile, options) else None
        is_plain = self._depth == 8 and self._colour_type != _PALETTE and not self._interlaced
        if is_plain and not chunks.transparency and not profile and not self.hdr:
            return self._decode_plain(chunks, options)
        self._inflate(chunks.pixels)  # raises if a row is missing, which Pillow does not check
        from mmproc.media.images.pillow import decode_with_pillow

        stripped = self._for_pillow(data[:_HEADER_END], chunks)
        return decode_with_pillow(stripped, options, profile=profile, hdr=self.hdr)

    def salvage(self, options: DecodeOptions) -> Pixels | None:
        from mmproc.media.images.pillow import open_with_pillow, salvage_with_pillow

        return salvage_with_pillow(open_with_pillow(io.BytesIO(self._source.read())), options, self.hdr)

    def _decode_plain(self, chunks: _Chunks, options: DecodeOptions) -> Pixels:
        width, height = self.size
        rows = self._inflate(chunks.pixels)
        _pixels.unfilter(rows, height, width, self._channels)
        pixels: Pixels = np.ndarray((height, width, self._channels), np.uint8, rows)
        return pixels if self._colour_type == _RGB else laid_on(pixels, options.background)

    def _for_pillow(self, header: bytes, chunks: _Chunks) -> bytes:
        """The file without its metadata, since Pillow refuses a picture over one bad note in it."""
        if chunks.transparency and self._colour_type == _GREY and self._depth in (2, 4):
            # Pillow widens the samples to 8 bits, but not the one that stands for transparent.
            widened = int.from_bytes(chunks.transparency) * 255 // (2**self._depth - 1)
            chunks = replace(chunks, transparency=widened.to_bytes(2))
        bodies = {b"PLTE": chunks.palette, b"tRNS": chunks.transparency, b"IDAT": chunks.pixels}
        kept = [make_chunk(kind, body) for kind, body in bodies.items() if body]
        return b"".join([header, *kept, make_chunk(b"IEND", b"")])

    def _inflate(self, stream: bytes) -> bytearray:
        """All the rows, still filtered."""
        import deflate

        length = self._inflated_length()
        try:
            rows: bytearray = deflate.zlib_decompress(stream, length)
        except deflate.DeflateError:  # some writers leave bytes behind the last row
            rows = bytearray(zlib.decompressobj().decompress(stream, length))
        if len(rows) < length:
            raise DecodeError(CUT_SHORT)
        return rows

    def _inflated_length(self) -> int:
        width, height = self.size
        passes = _PASSES if self._interlaced else _ONE_PASS
        length = 0
        for left, top, across, down in passes:
            columns = len(range(left, width, across))
            rows = len(range(top, height, down))
            if columns > 0:
                row_bytes = (columns * self._channels * self._depth + 7) // 8
                length += rows * (1 + row_bytes)  # a row starts with the number of its filter
        return length


def _read_chunks(data: bytes) -> _Chunks:
    """A wrong checksum is refused, except that a damaged colour profile is passed over."""
    file = io.BytesIO(data)
    view = memoryview(data)
    bodies: dict[bytes, list[memoryview]] = {b"IDAT": [], b"PLTE": [], b"tRNS": [], b"iCCP": []}
    for kind, length in walk_chunks(file):
        if kind not in bodies:
            continue
        start = file.tell()
        if is_intact(view[start - 4 :], length):
            bodies[kind].append(view[start : start + length])
        elif kind != b"iCCP":
            raise DecodeError("the PNG is damaged: a checksum is wrong")
    return _Chunks(
        pixels=b"".join(bodies[b"IDAT"]),
        palette=b"".join(bodies[b"PLTE"]),
        transparency=b"".join(bodies[b"tRNS"]),
        profile=b"".join(bodies[b"iCCP"]),
    )
