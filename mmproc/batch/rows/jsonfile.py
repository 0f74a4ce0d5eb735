"""Streams the rows of a JSON Lines file or a JSON array, however it was saved."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, TextIO

from mmproc.batch.rows.files import InputFile
from mmproc.batch.rows.json_array import read_array, starts_like_an_array
from mmproc.batch.rows.json_text import COMMENT_MARKS, DECODER, PADDING, describe_fault, unless_misencoded
from mmproc.batch.rows.row import RawRow, Unreadable
from mmproc.batch.rows.text_files import numbered_lines, open_text
from mmproc.errors import BatchError

_HEAD_CHARACTERS = 2**16


def read_json_rows(file: InputFile) -> Iterator[RawRow]:
    """Each row of the file. Its default id is its line, or its place in an array."""
    with open_text(file) as text:
        head = text.read(_HEAD_CHARACTERS).strip(PADDING)
        if "\0" in head and not head.startswith(("{", "[")):
            raise BatchError(
                f"{file.label} is a binary file, and not named like a table, an archive or media"
            )
        text.seek(0)
        if starts_like_an_array(head):
            yield from read_array(text, file.label)
        else:
            yield from _read_lines(text, file.label)


def _read_lines(text: TextIO, label: str) -> Iterator[RawRow]:
    for number, line in numbered_lines(text, label):
        source = line.strip(PADDING).strip().removesuffix(",")
        if source and not source.startswith(COMMENT_MARKS):
            yield RawRow(number, str(number), _parse_line(source))


def _parse_line(source: str) -> Any:
    try:
        return unless_misencoded(DECODER.decode(source), source)
    except json.JSONDecodeError as error:
        return Unreadable(source, f"{describe_fault(error)} at column {error.colno}")
    except (ValueError, RecursionError) as error:  # an integer too long, or nesting too deep
        return Unreadable(source, describe_fault(error))
