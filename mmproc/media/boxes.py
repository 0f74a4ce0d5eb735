"""The tree of boxes that MP4, MOV, AVIF, HEIC and JPEG XL files are made of."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_MAX_BOXES = 1_000_000


class ByteRange(NamedTuple):
    """Where in the file the body of a box lies, in bytes."""

    start: int
    end: int


def boxes(file: BinaryIO, within: ByteRange) -> Iterator[tuple[bytes, ByteRange]]:
    """The type and body of each box. In a cut file, the last one ends beyond `within`."""
    position = within.start
    for _ in range(_MAX_BOXES):
        if position + 8 > within.end:
            return
        file.seek(position)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\xff"))
        header_length = 8
        if length == 0:  # the box takes the rest
            length = within.end - position
        elif length == 1:  # a 64-bit length follows the type
            length = long_length
            header_length = 16
        if length < header_length:
            return
        yield kind, ByteRange(position + header_length, position + length)
        position += length


def find_boxes(file: BinaryIO, within: ByteRange, kind: bytes, *inner_kinds: bytes) -> Iterator[ByteRange]:
    """The whole boxes at a path of types."""
    for box_kind, body in boxes(file, within):
        if box_kind != kind or body.end > within.end:
            continue
        if inner_kinds:
            yield from find_boxes(file, body, *inner_kinds)
        else:
            yield body


def read_box(file: BinaryIO, within: ByteRange, length: int, *path: bytes) -> bytes:
    """Up to `length` bytes of the first box at a path of types. Empty if there is none."""
    body = next(find_boxes(file, within, *path), ByteRange(0, 0))
    file.seek(body.start)
    return file.read(min(body.end - body.start, length))
