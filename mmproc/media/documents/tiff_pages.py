"""Where the pages of a TIFF lie.

A TIFF is a chain of *directories*, each of which describes one picture and points to the next. Most are
pages, but a scanner may put a thumbnail between them.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple

from mmproc.errors import DecodeError
from mmproc.limits import Limits
from mmproc.lru import Lru
from mmproc.media.sources.base import Encoded

_SUBFILE_TYPE, _WIDTH = 254, 256  # tags
_REDUCED, _MASK = 1, 4  # flags of the subfile type
_SHORT = 3  # a type of field
_FIRST_ENTRIES = 4  # tags are in rising order, so those two are among them


class Directory(NamedTuple):
    """A page's place in the chain, from 0, and in the file, in bytes."""

    number: int
    offset: int


class _Layout:
    """How wide a file's numbers are, and in which byte order. A BigTIFF's are wider."""

    def __init__(self, head: bytes) -> None:
        self.order = "<" if head.startswith(b"II") else ">"
        is_big = b"+" in head[2:4]
        self.count = struct.Struct(self.order + ("Q" if is_big else "H"))
        self.entry = struct.Struct(self.order + ("HH8x8s" if is_big else "HH4x4s"))
        self.pointer = struct.Struct(self.order + ("Q" if is_big else "I"))
        self.first_pointer_at = 8 if is_big else 4


_recent_pages = Lru[Hashable, Sequence[Directory]](max_items=16)


def tiff_pages(source: Encoded, limits: Limits) -> Sequence[Directory]:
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


def _walk(file: BinaryIO, size: int, limits: Limits) -> Iterator[Directory]:
    layout = _Layout(file.read(4))
    offset = _read(file, layout.first_pointer_at, layout.pointer)
    seen: set[int] = set()  # a chain may run in a circle
    page_width = 0
    while offset and offset not in seen:
        directory = Directory(len(seen), offset)
        seen.add(offset)
        limits.check("max_frames", len(seen), "too many pages")
        entry_count = _read(file, min(offset, size), layout.count)
        end = offset + layout.count.size + entry_count * layout.entry.size
        if end > size:
            yield directory
            return
        tags = _first_tags(file, layout, entry_count)
        flags, width = tags.get(_SUBFILE_TYPE, 0), tags.get(_WIDTH, 0)
        is_thumbnail = flags & _REDUCED and width < page_width
        if directory.number == 0 or not (is_thumbnail or flags & _MASK):
            page_width = width
            yield directory
        offset = _read(file, end, layout.pointer)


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


class StartingAt:
    """A TIFF file whose header points at one page, so that Pillow need not walk the chain to find it."""

    def __init__(self, file: BinaryIO, page: Directory) -> None:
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
