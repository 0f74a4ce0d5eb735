"""Whether the data of a PDF's drawings, pictures and fonts is whole. A stream here is one of pypdf's."""

from __future__ import annotations

import io
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from pypdf.errors import PdfReadError
from pypdf.filters import ASCII85Decode, ASCIIHexDecode, LZWDecode, RunLengthDecode

from mmproc.errors import DecodeError
from mmproc.media.libjpeg import END, SMALLEST, decode_jpeg

_FLATE = ("/FlateDecode", "/Fl")
_OTHER_PACKINGS: dict[str, Any] = {
    "/ASCII85Decode": ASCII85Decode,
    "/A85": ASCII85Decode,
    "/ASCIIHexDecode": ASCIIHexDecode,
    "/AHx": ASCIIHexDecode,
    "/LZWDecode": LZWDecode,
    "/RunLengthDecode": RunLengthDecode,
}
_PIECE_BYTES = 1 << 16  # which inflate to 66 MB at most
_MAX_UNPACKED_BYTES = 1 << 30
_FLUSHED = b"\0\0\xff\xff"  # some writers flush a deflate stream, and never end it
_CHANNELS = {"/DeviceRGB": 3, "/CalRGB": 3, "/Lab": 3, "/DeviceCMYK": 4}
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_INNERMOST_STRING = re.compile(rb"\([^()]*\)")
_COMMENT = re.compile(rb"%[^\r\n]*")
_NAME = re.compile(rb"/[^\s\0/()<>\[\]]*")
_INLINE_PICTURE = re.compile(rb"\bBI\s*/")
_NOT_TEXT = re.compile(rb"\0{8}|[^\0\s -~]")
_JPEG_2000 = (b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")
_JPEG_2000_TILE = b"\xff\x90\0\x0a"
_BAD_FAX_CODES = b"\x02\x03\x01\x01" * 16
_UNKNOWN_LENGTH = 0xFFFFFFFF


class _Damaged(Exception):
    """Data that ends early or makes no sense."""


def instructions(streams: Sequence[Any]) -> bytes:
    """The unpacked text of a drawing, which may be spread over several streams."""
    try:
        text = b"\n".join(b"".join(_unpacked(stream)) for stream in streams)
        has_checksums = all(set(_filters(stream)) & set(_FLATE) for stream in streams)
        if not has_checksums and _holds_noise(text):
            raise _Damaged
    except _Damaged:
        raise DecodeError("the PDF is damaged: the page's drawing instructions are cut or corrupt") from None
    return text


def operators(text: bytes) -> bytes:
    """A drawing without its strings and comments."""
    text, count = _ESCAPE.sub(b"", text), 1
    for _ in range(32):  # strings may hold balanced brackets
        if count:
            text, count = _INNERMOST_STRING.subn(b" ", text)
    return _COMMENT.sub(b"", text)


def _holds_noise(text: bytes) -> bool:
    """Only strings, comments, names and inline pictures may hold bytes that are not text."""
    if not _NOT_TEXT.search(text) or _INLINE_PICTURE.search(text):
        return False
    return _NOT_TEXT.search(_NAME.sub(b"", operators(text)).rstrip(b"\0\r\n ")) is not None


def check_font(stream: Any) -> None:
    try:
        sum(map(len, _unpacked(stream)))
    except _Damaged:
        raise DecodeError("the PDF is damaged: a font that the page uses is cut or corrupt") from None


def check_picture(stream: Any) -> None:
    try:
        if not _is_whole_picture(stream):
            raise _Damaged
    except (_Damaged, DecodeError):
        raise DecodeError("the PDF is damaged: a scan or picture on the page is cut or corrupt") from None


def _is_whole_picture(stream: Any) -> bool:
    coding = (_filters(stream) or [""])[-1]
    pieces = _unpacked(stream)
    if coding in ("/DCTDecode", "/DCT"):
        return _is_whole_jpeg(b"".join(pieces))
    if coding == "/JPXDecode":
        data = b"".join(pieces)  # its end marker cannot occur among coded pixels
        return data.startswith(_JPEG_2000) and END in data[data.rfind(_JPEG_2000_TILE) :]
    if coding == "/JBIG2Decode":
        return _is_whole_jbig2(b"".join(pieces))
    if coding in ("/CCITTFaxDecode", "/CCF"):
        return _is_whole_fax(b"".join(pieces), stream)
    row_bits = stream["/Width"] * _channels(stream) * _entry(stream, "/BitsPerComponent", 1)
    rows = stream["/Height"] - 1  # some writers leave the last one short
    return bool(sum(map(len, pieces)) >= rows * ((row_bits + 7) // 8))


def _channels(picture: Any) -> int:
    """At least this many."""
    space = _entry(picture, "/ColorSpace", None)
    if not isinstance(space, list):
        return _CHANNELS.get(space, 1)
    return int(space[1].get_object()["/N"]) if space[0] == "/ICCBased" else _CHANNELS.get(space[0], 1)


def _is_whole_jpeg(data: bytes) -> bool:
    start = data.find(b"\xff\xd8")  # PDFium passes over what comes before
    last_scan = data.rfind(b"\xff\xda")
    if not 0 <= start < last_scan:
        return False
    is_progressive = b"\xff\xc2\0" in data[start : data.find(b"\xff\xda")]
    if is_progressive and END not in data[last_scan:]:  # it would decode with whole scans missing
        return False
    for colours in ("GRAY", "CMYK"):
        if decode_jpeg(data[start:] + END, colours, SMALLEST) is not None:
            break
    return True


def _is_whole_jbig2(data: bytes) -> bool:
    """Whether its segments lie end to end. Their arithmetic coding shows no damage."""
    position = 0
    try:
        while data[position : position + 16].strip(b"\r\n"):
            number, flags, references = struct.unpack_from(">IBB", data, position)
            count, count_bytes = references >> 5, 1
            if count == 7:  # the long form
                count = struct.unpack_from(">I", data, position + 5)[0] & 0x1FFFFFFF
                count_bytes = 4 + (count + 8) // 8
            reference_bytes = 1 if number <= 256 else 2 if number <= 65536 else 4
            page_bytes = 4 if flags & 0x40 else 1
            position += 5 + count_bytes + count * reference_bytes + page_bytes
            (length,) = struct.unpack_from(">I", data, position)
            if length == _UNKNOWN_LENGTH:
                return True
            position += 4 + length
    except struct.error:
        return False
    return 0 < position <= len(data)


def _is_whole_fax(data: bytes, picture: Any) -> bool:
    """Group 4 data is decoded by libtiff, as the one strip of a TIFF. TIFF lacks PDF's other kinds."""
    from PIL import TiffImagePlugin

    from mmproc.media.pil_images import TiffTag
    from mmproc.media.pillow_internals import refusing_damage

    settings = _settings(picture)[-1]
    if _entry(settings, "/K", 0) >= 0 or _entry(settings, "/EncodedByteAlign", False) == True:  # noqa: E712 - pypdf's own type
        return bool(data)
    if b"\0\0\0" in data.rstrip(b"\0\r\n"):  # no codes give this, and libtiff takes it for the end
        return False
    data += _BAD_FAX_CODES  # libtiff stops in silence where data ends early, but reports these
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[TiffTag.WIDTH] = int(_entry(settings, "/Columns", 1728))
    tags[TiffTag.HEIGHT] = int(picture["/Height"])
    tags[TiffTag.COMPRESSION] = 4
    tags[TiffTag.PHOTOMETRIC] = 0
    tags[TiffTag.STRIP_OFFSETS] = 0  # counted from the end of the tags
    tags[TiffTag.STRIP_BYTE_COUNTS] = len(data)
    tags.save(tiff := io.BytesIO())
    try:
        with refusing_damage():
            TiffImagePlugin.TiffImageFile(io.BytesIO(tiff.getvalue() + data)).load()
    except OSError:
        return False
    return True


def _unpacked(stream: Any) -> Iterator[bytes]:
    """The data in pieces, with each general packing undone. A picture's own coding is left."""
    pieces = iter([stream._data])  # pypdf has no public way to it, and its own inflating hides damage
    for name, settings in zip(_filters(stream), _settings(stream), strict=False):
        if name in _FLATE:
            pieces = _inflated(b"".join(pieces))
        elif name in _OTHER_PACKINGS:
            try:
                pieces = iter([_OTHER_PACKINGS[name].decode(b"".join(pieces), settings)])
            except (PdfReadError, LookupError, ValueError):
                raise _Damaged from None
    return pieces


def _inflated(data: bytes) -> Iterator[bytes]:
    """Writers that leave the checksum out are common, so only a wrong one is damage."""
    if not data.strip():
        return
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    checksum, size = zlib.adler32(b""), 0
    for start in range(2, len(data), _PIECE_BYTES):  # behind the header
        try:
            piece = inflater.decompress(data[start : start + _PIECE_BYTES])
        except zlib.error:
            raise _Damaged from None
        checksum, size = zlib.adler32(piece, checksum), size + len(piece)
        if size > _MAX_UNPACKED_BYTES:
            raise OverflowError("too large to check")
        yield piece
        if inflater.eof:
            rest = inflater.unused_data + data[start + _PIECE_BYTES :][:4]
            if len(rest.rstrip(b"\r\n")) >= 4 and int.from_bytes(rest[:4]) not in (checksum, 0):
                raise _Damaged
            return
    if not data.rstrip(b"\r\n").endswith(_FLUSHED):
        raise _Damaged


def _filters(stream: Any) -> list[Any]:
    return _as_list(_entry(stream, "/Filter", []))


def _settings(stream: Any) -> list[Any]:
    """A dictionary for each filter."""
    given = [
        entry if isinstance(entry, dict) else {} for entry in _as_list(_entry(stream, "/DecodeParms", []))
    ]
    return given + [{}] * (len(_filters(stream)) - len(given))


def _as_list(value: Any) -> list[Any]:
    return [entry.get_object() for entry in value] if isinstance(value, list) else [value]


def _entry(holder: Any, key: str, default: Any) -> Any:
    """pypdf's `get` would not follow a reference."""
    return holder[key] if key in holder else default  # noqa: SIM401
