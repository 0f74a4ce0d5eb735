"""Streams the rows of a JSON Lines file or a JSON array, however it was saved.

A broken line of JSON Lines costs one row. In an array, or among indented objects, nothing tells where the
next row starts, so any fault refuses the file.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

from mmproc.batch.rows.files import LONGEST_ROW, TOO_LONG, InputFile, misencoding, numbered_lines, open_text
from mmproc.batch.rows.row import RawRow, Unreadable
from mmproc.errors import BatchError

_DECODER = json.JSONDecoder(strict=False)  # lets a typed tab stand in a string
_PADDING = " \t\n\ufeff\x1a\0"  # joined files have a BOM inside, and DOS tools end a file with Ctrl-Z
_COMMENT_MARKS = ("#", "//", "```")
_CHUNK = 2**16
_LONGEST_LITERAL = 16  # a fault this near the end of what was read may be a literal or an escape cut in two
_COMMENT = f"(?:{'|'.join(_COMMENT_MARKS)}).*"
_GAP = re.compile(f"(?:[{_PADDING},]|{_COMMENT})*+")
_INDENTED_OBJECT = re.compile(rf'\{{[ \t]*(?:{_COMMENT})?\n\s*(?:"|{_COMMENT})')
_BROKEN_LINE_THEN_A_ROW = re.compile(r"\[[^{\n]*[^{\s]\s*\n\{")
_HEAD_CHARACTERS = 2**16


def read_json_rows(file: InputFile) -> Iterator[RawRow]:
    """Each row of the file. Its default id is its line, or its position in an array."""
    with open_text(file) as text:
        head = text.read(_HEAD_CHARACTERS).strip(_PADDING)
        if "\0" in head and not head.startswith(("{", "[")):
            raise BatchError(
                f"{file.label} is a binary file, and not named like a table, an archive or media"
            )
        text.seek(0)
        if _starts_like_an_array(head):
            yield from _read_array(text, file.label)
        else:
            yield from _read_lines(text, file.label)


def _read_lines(text: TextIO, label: str) -> Iterator[RawRow]:
    for number, line in numbered_lines(text, label):
        source = line.strip(_PADDING).strip().removesuffix(",")
        if source and not source.startswith(_COMMENT_MARKS):
            yield RawRow(number, str(number), _parse_line(source))


def _parse_line(source: str) -> Any:
    try:
        return _unless_misencoded(_DECODER.decode(source), source)
    except json.JSONDecodeError as error:
        return Unreadable(source, f"{_describe_fault(error)} at column {error.colno}")
    except (ValueError, RecursionError) as error:  # an integer too long, or nesting too deep
        return Unreadable(source, _describe_fault(error))


def _starts_like_an_array(head: str) -> bool:
    """Whether a file that starts with this text is for `_read_array`, and not JSON Lines."""
    start = head[_gap_end(head, 0) :]
    if not start.startswith("["):
        return _INDENTED_OBJECT.match(start) is not None
    if start.startswith(("{", "]"), _gap_end(start, 1)):
        return True
    return "{" in start and not _BROKEN_LINE_THEN_A_ROW.match(start)


def _read_array(text: TextIO, name: str) -> Iterator[RawRow]:
    """Each row, with the line on which it starts. Its default id is its position, from 1.

    Only a part of the file is held at a time. Commas and comments between the rows are passed over.
    """
    window = _Window(text, name)
    in_array = False
    position = 0
    while character := _next_character(window):
        if character == ("]" if in_array else "["):
            in_array = not in_array
            window.take_until(window.start + 1)
        else:
            position += 1
            yield RawRow(window.line, str(position), _decode_row(window))
    if in_array:
        window.refuse("the array has no closing ']', so the file may be cut short")


class _Window:
    """The part of a file that has been read. What is still to parse is `text[start:]`."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file = file
        self._name = name
        self.text = ""
        self.start = 0
        self.line = 1
        self._column = 1

    def read_more(self) -> bool:
        """At least double what is still to parse, so that a long row takes linear time. False at the end."""
        held = len(self.text) - self.start
        if held > LONGEST_ROW:
            self.refuse(TOO_LONG)
        more = self._file.read(max(_CHUNK, min(held, LONGEST_ROW - held)))
        if more:
            self.text = self.text[self.start :] + more
            self.start = 0
        return bool(more)

    def take_until(self, end: int) -> str:
        """Move on to the index `end` of `text`, and return what was passed."""
        taken = self.text[self.start : end]
        self.start = end
        if "\n" in taken:
            self.line += taken.count("\n")
            self._column = len(taken) - taken.rindex("\n")
        else:
            self._column += len(taken)
        return taken

    def refuse(self, cause: str) -> NoReturn:
        raise BatchError(f"{self._name}, line {self.line}, column {self._column}: {cause}")


def _gap_end(text: str, start: int) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start


def _next_character(window: _Window) -> str:
    """Pass commas, padding and comments, and return what follows them: "" at the end of the file."""
    while True:
        end = _gap_end(window.text, window.start)
        if end < len(window.text) - _LONGEST_LITERAL or not window.read_more():
            window.take_until(end)
            return window.text[end : end + 1]


def _decode_row(window: _Window) -> Any:
    """Take one JSON value, reading on while it looks cut short."""
    while True:
        try:
            value, end = _DECODER.raw_decode(window.text, window.start)
        except json.JSONDecodeError as error:
            at_the_end = error.pos > len(window.text) - _LONGEST_LITERAL
            may_be_cut_short = at_the_end or error.msg.startswith("Unterminated")
            if not (may_be_cut_short and window.read_more()):
                window.take_until(error.pos)
                window.refuse(_describe_fault(error))
        except (ValueError, RecursionError) as error:  # an integer too long, or nesting too deep
            window.refuse(_describe_fault(error))
        else:
            return _unless_misencoded(value, window.take_until(end))


def _unless_misencoded(value: Any, source: str) -> Any:
    """`value`, or `Unreadable` if the text that it was parsed from had a byte that is not UTF-8."""
    cause = misencoding(source)
    return Unreadable(source, cause) if cause else value


def _describe_fault(error: Exception) -> str:
    """Why the decoder failed, without the position."""
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
    return f"not valid JSON: {reason}"
