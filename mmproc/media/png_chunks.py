"""The chunks of a PNG file, and the metadata in them.

A chunk is the length of its body (4 bytes), its type (4), the body, and a checksum of type and body (4).
"""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import BinaryIO, NamedTuple

from mmproc.errors import DecodeError
from mmproc.media.geometry import find_orientation
from mmproc.media.hdr import Hdr

CUT_SHORT = "the PNG is truncated or damaged: its data ends early"
_SIGNATURE_BYTES = 8
_FRAMING_BYTES = 12  # of a chunk: all but its body
_MAX_METADATA = 1 << 22
_MAX_CHUNKS = 500_000


def walk_chunks(file: BinaryIO, *, skip_pixels: bool = False) -> Iterator[tuple[bytes, int]]:
    """Each chunk's type and length, with the file at its body.

    With `skip_pixels`, the IDAT chunks after the first are jumped over where that is safe.
    """
    position = _SIGNATURE_BYTES
    file_size = file.seek(0, io.SEEK_END)
    for _ in range(_MAX_CHUNKS):
        file.seek(position)
        length, kind = struct.unpack(">I4s", file.read(8).ljust(8, b"\0"))
        if kind == b"IEND":
            return
        position += length + _FRAMING_BYTES
        if position > file_size or not kind.isalpha():
            raise DecodeError(CUT_SHORT)
        yield kind, length
        if skip_pixels and kind == b"IDAT":
            position = _end_of_pixels(file, position, file_size, length)
            skip_pixels = False
    raise DecodeError("the PNG is damaged: its chunks do not end")


def _end_of_pixels(file: BinaryIO, position: int, file_size: int, usual_length: int) -> int:
    """Where the last of maybe thousands of IDAT chunks ends, or `position` if the tail does not tell."""
    tail_start = file.seek(max(file_size - min(usual_length, 1 << 16) - 4096, position))
    tail = file.read()
    type_at = tail.rfind(b"IDAT")
    if type_at < 4 or b"\x89PNG" in tail:  # there is no whole chunk, or it may be of an appended file
        return position
    length = int.from_bytes(tail[type_at - 4 : type_at])
    if not is_intact(memoryview(tail)[type_at:], length):
        return position
    return tail_start + type_at + length + 8


def is_intact(chunk: memoryview, length: int) -> bool:
    """Whether a chunk, given from its type on, matches its checksum."""
    import deflate

    return bool(chunk[length + 4 : length + 8] == deflate.crc32(chunk[: length + 4]).to_bytes(4))


def make_chunk(kind: bytes, body: bytes) -> bytes:
    checksum = zlib.crc32(body, zlib.crc32(kind))
    return b"".join([len(body).to_bytes(4), kind, body, checksum.to_bytes(4)])


class PngMetadata(NamedTuple):
    """What a PNG says about how to show its pixels."""

    orientation: int
    hdr: Hdr | None
    profile: bytes | None
    has_transparent_colour: bool


def png_metadata(file: BinaryIO, *, allow_damaged: bool = False) -> PngMetadata:
    """The orientation is in EXIF or XMP, which may lie before or behind the pixels."""
    exif = xmp = hdr = profile = None
    has_transparent_colour = False
    with suppress(DecodeError) if allow_damaged else nullcontext():
        for kind, length in walk_chunks(file, skip_pixels=True):
            if kind == b"cICP" and length == 4:
                hdr = Hdr.from_tags(*file.read(2))
            elif kind == b"iCCP":
                profile = colour_profile(file.read(min(length, _MAX_METADATA)))
            elif kind == b"tRNS":
                has_transparent_colour = True
            elif kind == b"eXIf":
                exif = file.read(min(length, _MAX_METADATA))
            elif kind in (b"tEXt", b"zTXt", b"iTXt"):
                key, _, text = file.read(min(length, _MAX_METADATA)).partition(b"\0")
                with suppress(zlib.error, ValueError, IndexError):
                    if key == b"XML:com.adobe.xmp":
                        xmp = _unpack_text(kind, text)
                    elif key in (b"Raw profile type exif", b"Raw profile type APP1") and not exif:
                        exif = _from_hex_dump(_unpack_text(kind, text))
    return PngMetadata(find_orientation(exif, xmp), hdr, profile, has_transparent_colour)


def colour_profile(body: bytes) -> bytes | None:
    """The ICC profile in the body of an iCCP chunk, or None if it is damaged."""
    _name, _, packed = body.partition(b"\0")
    try:
        return _unpack_text(b"zTXt", packed)  # the two are laid out alike
    except zlib.error:
        return None


def _unpack_text(kind: bytes, after_key: bytes) -> bytes:
    """The text of a tEXt, zTXt or iTXt chunk, from what follows its keyword."""
    if kind == b"tEXt":
        return after_key
    if kind == b"zTXt":
        return _inflate(after_key[1:])  # behind the compression method
    is_compressed = after_key[0] == 1
    _language, _translated_key, text = after_key[2:].split(b"\0", 2)
    return _inflate(text) if is_compressed else text


def _inflate(packed: bytes) -> bytes:
    return zlib.decompressobj().decompress(packed, _MAX_METADATA)


def _from_hex_dump(text: bytes) -> bytes:
    """ImageMagick writes metadata as an empty line, a name, a length, and then hexadecimal."""
    _empty, _name, _length, digits = text.split(b"\n", 3)
    return bytes.fromhex(digits.decode())
