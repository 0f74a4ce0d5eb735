"""Images that Pillow decodes: files that have no quicker reader here, and the caller's PIL images."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable
from importlib import import_module
from itertools import islice
from typing import Any, BinaryIO

from PIL import Image

from mmproc.errors import DecodeError, LimitError, MissingDependencyError
from mmproc.kernel.layout import Pixels, Size
from mmproc.limits import Limits
from mmproc.media.boxes import ByteRange, boxes, find_boxes, read_box
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.failures import IMAGE_BYTES_PER_PIXEL, decoder_errors
from mmproc.media.formats import HEAD_BYTES, identify, mismatch
from mmproc.media.geometry import clean_aperture
from mmproc.media.hdr import Hdr
from mmproc.media.images.base import Picture, check_page
from mmproc.media.images.colour import to_pixels
from mmproc.media.pil_images import profile_and_alpha, size_and_orientation, stored_tiff_size
from mmproc.media.pillow_internals import (
    allocate,
    keep_what_was_loaded,
    load_with_alpha,
    on_end_of_data,
    refusing_damage,
)
from mmproc.media.sources.base import Encoded
from mmproc.media.sources.pil import PillowSource

_HeifProperties = list[tuple[bytes, bytes]]
"""The type of each box, and the start of its body."""

_MAX_PROPERTIES = 1 << 15  # of an AVIF or HEIC
_MAX_TABLE_BYTES = 1 << 20
_BODY_BYTES = 32

_SIDE_MASK = (1 << 14) - 1  # WebP's simple formats give a side 14 bits
_BYTES_BEFORE_SIZE = 16

# Opening by class keeps out formats that run other programs, and leaves the pixel limit to `Limits`.
_OPENERS = {
    "JPEG": "PIL.JpegImagePlugin.jpeg_factory",
    "PNG": "PIL.PngImagePlugin.PngImageFile",
    "WebP": "PIL.WebPImagePlugin.WebPImageFile",
    "GIF": "PIL.GifImagePlugin.GifImageFile",
    "TIFF": "PIL.TiffImagePlugin.TiffImageFile",
    "BMP": "PIL.BmpImagePlugin.BmpImageFile",
    "AVIF": "PIL.AvifImagePlugin.AvifImageFile",
    "HEIC": "pillow_heif.HeifImageFile",
    "JPEG 2000": "PIL.Jpeg2KImagePlugin.Jpeg2KImageFile",
    "PNM": "PIL.PpmImagePlugin.PpmImageFile",
    "ICO": "PIL.IcoImagePlugin.IcoImageFile",
    "QOI": "PIL.QoiImagePlugin.QoiImageFile",
}
_DECODED_IN_ONE_STEP = ("WEBP", "AVIF", "HEIF")  # these notice truncation themselves


class PillowFilePicture(Picture):
    """One page of a file that Pillow decodes. `image` has read that page's headers, and is not kept."""

    def __init__(self, source: Encoded, image: Image.Image, page: int) -> None:
        self._source = source
        self._page = page
        self.size, self.orientation = size_and_orientation(image)
        self.profile, self.has_alpha = profile_and_alpha(image)
        if image.format in ("AVIF", "HEIF"):
            with source.open() as file:
                properties = _heif_properties(file, source.size)
            self.hdr = _stated_hdr(properties) or Hdr.from_profile(image.info.get("icc_profile"))
            if image.format == "AVIF":  # libheif crops a HEIC itself
                self.crop = clean_aperture(dict(properties).get(b"clap", b""), self.size)

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        return decode_with_pillow(self._source.read(), options, self._page, hdr=self.hdr)

    def salvage(self, options: DecodeOptions) -> Pixels | None:
        return salvage_with_pillow(
            open_with_pillow(io.BytesIO(self._source.read()), page=self._page), options
        )


class PillowImagePicture(Picture):
    """A PIL image that the caller made."""

    def __init__(self, source: PillowSource) -> None:
        self._source = source
        self.size = source.size
        self.orientation = source.orientation
        self.pixel_aspect = source.pixel_aspect
        self.profile, self.has_alpha = source.profile, source.has_alpha

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        return to_pixels(self._source.load(), options)


def open_with_pillow(file: BinaryIO, limits: Limits | None = None, page: int = 0) -> Any:
    """A PIL image that has read its headers. `limits` come before seeking a page, which may decode."""
    file.seek(0)
    head = file.read(HEAD_BYTES)
    kind = identify(head)
    if kind not in _OPENERS:
        raise DecodeError(mismatch(head, "an image"))
    opener = _opener(kind)
    file.seek(0)
    try:
        image = _open_webp(opener, file, limits) if kind == "WebP" else opener(file)
        if limits:
            limits.check_pixels(*image.size)
        if page > 0:
            check_page(page, getattr(image, "n_frames", 1))
            image.seek(page)
    except Image.DecompressionBombError as error:
        raise LimitError(f"too many pixels for PIL.Image.MAX_IMAGE_PIXELS: {error}") from None
    return image


def _opener(kind: str) -> Any:
    module, _, name = _OPENERS[kind].rpartition(".")
    try:
        return getattr(import_module(module), name)
    except ModuleNotFoundError:
        if kind != "HEIC":
            raise
        raise MissingDependencyError("HEIC images need the extra heif: pip install 'mmproc[heif]'") from None


def decode_with_pillow(
    data: bytes, options: DecodeOptions, page: int = 0, profile: bytes | None = None, hdr: Hdr | None = None
) -> Pixels:
    """The pixels as stored. `profile` stands in for the file's own."""
    image = open_with_pillow(io.BytesIO(data), page=page)
    load_whole(image)
    if profile:
        image.info["icc_profile"] = profile
    return to_pixels(image, options, hdr)


def salvage_with_pillow(image: Any, options: DecodeOptions, hdr: Hdr | None = None) -> Pixels | None:
    """The pixels that come before the damage, with the rest blank. None if there are none."""
    if image.format in _DECODED_IN_ONE_STEP:
        return None
    try:
        with decoder_errors():
            load_whole(image)
    except DecodeError:
        keep_what_was_loaded(image)
        if image.getbbox(alpha_only=False) is None:
            return None
    return to_pixels(image, options, hdr)


def load_whole(image: Any) -> None:
    """Decode an image that `open_with_pillow` made, and refuse it if any pixels are lost."""

    def refuse_as_truncated() -> None:
        raise DecodeError(f"the {image.format} is truncated: its data ends early")

    if image.format not in _DECODED_IN_ONE_STEP:
        on_end_of_data(image, refuse_as_truncated)  # another library may have set LOAD_TRUNCATED_IMAGES
    if image.format == "TIFF":
        allocate(image, stored_tiff_size(image))
        with refusing_damage():
            image.load()
    else:
        image.load()


def _heif_properties(file: BinaryIO, size: int) -> _HeifProperties:
    """A file holds several items, such as tiles and a thumbnail, and each has some of its properties."""
    meta = next(find_boxes(file, ByteRange(0, size), b"meta"), ByteRange(0, 0))
    meta = ByteRange(meta.start + 4, meta.end)  # behind its version and flags
    main_item = int.from_bytes(read_box(file, meta, 8, b"pitm")[4:])
    numbers = _property_numbers(read_box(file, meta, _MAX_TABLE_BYTES, b"iprp", b"ipma"), main_item)
    container = next(find_boxes(file, meta, b"iprp", b"ipco"), ByteRange(0, 0))
    properties = []
    for number, (kind, body) in enumerate(islice(boxes(file, container), _MAX_PROPERTIES), 1):
        if number in numbers:
            file.seek(body.start)
            properties.append((kind, file.read(min(body.end - body.start, _BODY_BYTES))))
    return properties


def _property_numbers(table: bytes, item: int) -> list[int]:
    """From the `ipma` box, which lists for each item its id, a count, and that many numbers."""
    if len(table) < 8:
        return []
    id_bytes = 2 if table[0] == 0 else 4
    number_bytes, mask = (2, 0x7FFF) if table[3] & 1 else (1, 0x7F)  # the top bit means "essential"
    position = 8
    while position + id_bytes < len(table):
        start = position + id_bytes + 1
        end = start + table[start - 1] * number_bytes
        if int.from_bytes(table[position : position + id_bytes]) == item:
            return [
                int.from_bytes(table[at : at + number_bytes]) & mask for at in range(start, end, number_bytes)
            ]
        position = end
    return []


def _stated_hdr(properties: _HeifProperties) -> Hdr | None:
    for kind, body in properties:
        if kind == b"colr" and body.startswith(b"nclx"):
            return Hdr.from_tags(*struct.unpack_from(">HH", body, 4))
    return None


def _open_webp(opener: Callable[[Any], Any], file: BinaryIO, limits: Limits | None) -> Any:
    """The PIL image that `opener` makes of `file`, once its canvas is known to be within `limits`."""
    width, height = _canvas_size(file.read(HEAD_BYTES))
    if limits:
        limits.check_pixels(width, height)
    file.seek(0)
    with decoder_errors(IMAGE_BYTES_PER_PIXEL * width * height):
        image = opener(_SizeHidden(file))
    if image.is_animated:  # what no frame covers is transparent, even if no frame has alpha
        load_with_alpha(image)
    return image


def _canvas_size(head: bytes) -> Size:
    first_chunk = head[12:16]
    if first_chunk == b"VP8X":  # extended
        return _little_endian(head[24:27]) + 1, _little_endian(head[27:30]) + 1
    if first_chunk == b"VP8L":  # lossless
        bits = _little_endian(head[21:25])
        return (bits & _SIDE_MASK) + 1, ((bits >> 14) & _SIDE_MASK) + 1
    return _little_endian(head[26:28]) & _SIDE_MASK, _little_endian(head[28:30]) & _SIDE_MASK


def _little_endian(data: bytes) -> int:
    return int.from_bytes(data, "little")


class _SizeHidden:
    """A WebP whose first read stops before its size, so that only `Limits` bounds it, not Pillow."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.seek = file.seek
        self.tell = file.tell

    def read(self, count: int = -1) -> bytes:
        if self.tell() == 0:
            count = min(count, _BYTES_BEFORE_SIZE)
        return self._file.read(count)
