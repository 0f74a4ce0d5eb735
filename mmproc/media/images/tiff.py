"""TIFF: where its pages lie, and which reader each needs: Pillow, unless it would refuse or misread it.

A TIFF is a chain of *directories*, each of which describes one picture and points to the next. Most are
pages, but a scanner may put a thumbnail between them.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple, cast

from mmproc.errors import DecodeError, OptionError
from mmproc.kernel.layout import Pixels, Size
from mmproc.limits import Limits
from mmproc.lru import Lru
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.images.base import Picture, check_page
from mmproc.media.images.colour import to_pixels
from mmproc.media.images.pillow import load_whole, open_with_pillow, salvage_with_pillow
from mmproc.media.pil_images import (
    WHITE_IS_ZERO,
    TiffTag,
    profile_and_alpha,
    size_and_orientation,
    tiff_pixel_aspect,
)
from mmproc.media.sources.base import Encoded
from mmproc.media.sources.pil import PillowSource

_REDUCED, _MASK = 1, 4  # flags of the subfile type
_SHORT = 3  # a type of field
_FIRST_ENTRIES = 4  # tags are in rising order, so the subfile type and the width are among them

_BIG_ENDIAN_BIGTIFF = b"MM\0+"
_IMPLIES_COLOURS = (2, 3, 4, 6)  # values of TiffTag.COMPRESSION: the kinds of fax, and old JPEG
_UNSIGNED = 1  # a value of TiffTag.SAMPLE_FORMAT
_SEPARATE_PLANES = 2  # a value of TiffTag.PLANAR_CONFIGURATION


def open_tiff(source: Encoded, file: BinaryIO, limits: Limits, page: int) -> Picture:
    """Read the headers of one page."""
    pages = tiff_pages(source, limits)
    check_page(page, len(pages))
    picture = _choose_reader(source, file, limits, pages[page])
    picture.page_count = len(pages)
    if pages[page].number != page:
        picture.treatments = [*picture.treatments, "thumbnails passed over"]
    return picture


class TiffPicture(Picture):
    """One page of a TIFF, which Pillow decodes and turns upright. `image` has read its headers."""

    def __init__(self, source: Encoded, image: Any, directory: _Directory) -> None:
        self._source = source
        self._directory = directory
        self.size, self.orientation = size_and_orientation(image)
        self.pixel_aspect = tiff_pixel_aspect(image)
        self.profile, self.has_alpha = profile_and_alpha(image)

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        # Reading all of a file proves it unchanged since it was hashed, but is too much for one page of many.
        file = io.BytesIO(self._source.read()) if self.page_count == 1 else self._source.open()
        with file:
            image = _open_page(file, self._directory)
            load_whole(image)
        self._source.check_unchanged()
        return to_pixels(image, options)

    def salvage(self, options: DecodeOptions) -> Pixels | None:
        with self._source.open() as file:
            return salvage_with_pillow(_open_page(file, self._directory), options)


def _choose_reader(source: Encoded, file: BinaryIO, limits: Limits, directory: _Directory) -> Picture:
    if directory.offset >= source.size:
        raise DecodeError("the TIFF is truncated: its data ends early")
    image = _open_if_supported(file, limits, directory)
    if image is not None:
        limits.check_pixels(image.tag_v2.get(TiffTag.TILE_WIDTH, 0), image.tag_v2.get(TiffTag.TILE_HEIGHT, 0))
        if not _is_misread(image):
            return TiffPicture(source, image, directory)
    from mmproc.media.images.deep_tiff import DeepTiffPicture

    return DeepTiffPicture(source, limits, directory.number)


def _open_page(file: BinaryIO, directory: _Directory, limits: Limits | None = None) -> Any:
    return open_with_pillow(cast(BinaryIO, _StartingAt(file, directory)), limits)


def _open_if_supported(file: BinaryIO, limits: Limits, directory: _Directory) -> Any | None:
    """The PIL image, or None for a sound file that Pillow does not support."""
    file.seek(0)
    if file.read(4) == _BIG_ENDIAN_BIGTIFF:
        return None
    try:
        return _open_page(file, directory, limits)
    except SyntaxError as error:
        if "pixel mode" not in str(error):
            raise
        return None


def _is_misread(tiff: Any) -> bool:
    """Whether Pillow opens these samples and then gives wrong pixels for them."""
    tags = tiff.tag_v2
    if TiffTag.PHOTOMETRIC not in tags and tags.get(TiffTag.COMPRESSION) not in _IMPLIES_COLOURS:
        return True  # it guesses that zero is white
    bits = tags.get(TiffTag.BITS_PER_SAMPLE, (1,))[0]
    is_unsigned = tags.get(TiffTag.SAMPLE_FORMAT, (_UNSIGNED,))[0] == _UNSIGNED
    if tags.get(TiffTag.PLANAR_CONFIGURATION) == _SEPARATE_PLANES and len(tiff.getbands()) > 1:
        return bool(bits > 8 or tiff.mode == "LA")
    if bits == 32:
        is_big_endian = tags.prefix == b"MM"
        return bool(is_big_endian or is_unsigned or tags.get(TiffTag.PHOTOMETRIC) == WHITE_IS_ZERO)
    return False


class _Directory(NamedTuple):
    """A page's index in the chain, and its offset in the file."""

    number: int
    offset: int


_recent_pages = Lru[Hashable, Sequence[_Directory]](max_items=16)


def tiff_pages(source: Encoded, limits: Limits) -> Sequence[_Directory]:
    """The directory of each page. Where the file is cut, the first lost page is listed, and fails to open."""
    with source.open() as file:
        pages = _walk(file, source.size, limits)
        opening = list(islice(pages, 2))
        if not opening:
            raise DecodeError("the TIFF is damaged: it has no pages")
        if len(opening) == 1:
            return opening
        identity = source.identity()
        found = _recent_pages.get(identity) or list(chain(opening, pages))
    _recent_pages.put(identity, found)
    limits.check("max_frames", len(found), "too many pages")
    return found


def refuse_hidden_pages(source: PillowSource, limits: Limits) -> None:
    """Refuse a PIL image that is at the first of its file's pages, where nothing says that it was chosen."""
    with source.file_of_pages() as file:
        if file and len(list(islice(_walk(file, file.seek(0, io.SEEK_END), limits), 2))) < 2:
            return  # the others are thumbnails
    raise OptionError(
        "it is the first of a TIFF's several pages; pass the file itself as a `document` part to send them "
        "all, or `image.copy()` to send this page alone"
    )


def _walk(file: BinaryIO, size: int, limits: Limits) -> Iterator[_Directory]:
    file.seek(0)
    layout = _Layout(file.read(4))
    offset = _read(file, layout.first_pointer_at, layout.pointer)
    seen: set[int] = set()  # a chain may run in a circle
    page_width = 0
    while offset and offset not in seen:
        directory = _Directory(len(seen), offset)
        seen.add(offset)
        limits.check("max_frames", len(seen), "too many pages")
        entry_count = _read(file, min(offset, size), layout.count)
        end = offset + layout.count.size + entry_count * layout.entry.size
        if end > size:
            yield directory
            return
        tags = _first_tags(file, layout, entry_count)
        flags, width = tags.get(TiffTag.SUBFILE_TYPE, 0), tags.get(TiffTag.WIDTH, 0)
        is_thumbnail = flags & _REDUCED and width < page_width
        if directory.number == 0 or not (is_thumbnail or flags & _MASK):
            page_width = width
            yield directory
        offset = _read(file, end, layout.pointer)


class _Layout:
    """How wide a file's numbers are, and in which byte order. A BigTIFF's are wider."""

    def __init__(self, head: bytes) -> None:
        self.order = "<" if head.startswith(b"II") else ">"
        is_big = b"+" in head[2:4]
        self.count = struct.Struct(self.order + ("Q" if is_big else "H"))
        self.entry = struct.Struct(self.order + ("HH8x8s" if is_big else "HH4x4s"))
        self.pointer = struct.Struct(self.order + ("Q" if is_big else "I"))
        self.first_pointer_at = 8 if is_big else 4


def _read(file: BinaryIO, position: int, number: struct.Struct) -> int:
    """The number at `position`, or 0 beyond the file's end."""
    file.seek(position)
    data = file.read(number.size)
    return int(number.unpack(data)[0]) if len(data) == number.size else 0


def _first_tags(file: BinaryIO, layout: _Layout, entry_count: int) -> dict[int, int]:
    entries = file.read(min(entry_count, _FIRST_ENTRIES) * layout.entry.size)
    return {
        tag: struct.unpack_from(layout.order + ("H" if kind == _SHORT else "I"), value)[0]
        for tag, kind, value in layout.entry.iter_unpack(entries)
    }


class _StartingAt:
    """A TIFF file whose header points at one page, so that Pillow need not walk the chain to find it."""

    def __init__(self, file: BinaryIO, page: _Directory) -> None:
        self._file = file
        file.seek(0)
        layout = _Layout(file.read(4))
        file.seek(0)
        self._header = file.read(layout.first_pointer_at) + layout.pointer.pack(page.offset)

    def read(self, count: int = -1) -> bytes:
        position = self._file.tell()
        data = self._file.read(count)
        header = self._header[position : position + len(data)]
        return header + data[len(header) :]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
