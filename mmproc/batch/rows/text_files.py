"""Opens an input file as text."""

from __future__ import annotations

import gzip
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TextIO

from mmproc.batch.rows.files import InputFile
from mmproc.errors import BatchError

LONGEST_ROW = 2**27
"""In characters: room for a data URL of 100 MB."""
TOO_LONG = f"a row is over the limit of {LONGEST_ROW:,} characters; name large media by a path or URL"

_GZIP_MAGIC = b"\x1f\x8b"
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a byte that is not UTF-8


@contextmanager
def open_text(file: InputFile) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32, gzipped or not. A byte that is not UTF-8 is kept for `misencoding`."""
    with file.open() as stored:
        data: Any = gzip.GzipFile(fileobj=stored) if _head(stored).startswith(_GZIP_MAGIC) else stored
        encoding = json.detect_encoding(_head(data))
        on_error = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        with io.TextIOWrapper(data, encoding, on_error) as text:
            yield text


def numbered_lines(text: TextIO, label: str) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1. No more of a line is read than a row may have."""
    for number, line in enumerate(iter(partial(text.readline, LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise BatchError(f"{label}, line {number}: {TOO_LONG}")
        yield number, line


def misencoding(text: str) -> str | None:
    """What is wrong with text from `open_text`, if it had a byte that is not UTF-8."""
    escaped = None if text.isascii() else _ESCAPED_BYTE.search(text)
    return f"byte 0x{ord(escaped[0]) & 0xFF:02X} is not UTF-8; save the file as UTF-8" if escaped else None


def _head(data: Any) -> bytes:
    head: bytes = data.read(4)
    data.seek(0)
    return head
