"""One line of a job's output, or of a shard folder's index: version 1 of that format.

A line's `id` is `<kind>_v1_<model>_<options>_<row>_<line>`: digests of what the result came from, and the
row's line in the input. So the file can be moved or copied alone, and no second file can fall out of step.
`provenance.py` explains its `provenance`.

Finished lines never change, yet the output keeps the input's order. A row's order key is at first
`(position,)`. A line stores it as `place`, unless it is the row's line. Once rows have been added above
finished ones, positions no longer agree with the stored keys. A new row then extends the key of the finished
row before it:

    run 1 reads  a b       a: (1,)   b: (2,)
    run 2 reads  x a y b   x: (-1, 1)   y: (1, -1, 3)
    run 3 reads  x a z y b   z: (1, -2, 3)

The negative number falls with each such run, which puts z directly after a, ahead of the older y.
"""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mmproc.batch.cells import unrounded
from mmproc.batch.rows.row import Order, Row
from mmproc.errors import BatchError
from mmproc.protocols.openai.responses import ChatCompletion, Failure

ANSWER_KIND, SHARD_KIND = "batch_req", "shard_row"
_ID = re.compile(r"(\w+)_v1_([0-9a-f]+)_([0-9a-f]+)_([0-9a-f]+)_([0-9]+)")
_BIAS = 2**63  # added to a signed 64-bit number, it gives one of 16 hex digits that sorts the same
_LINE_SEPARATORS = "\x85\u2028\u2029"  # JSON allows them in a string, but some readers end the line there


class Stamp(NamedTuple):
    """The part of a line's id that all of a job's rows share."""

    kind: str
    """`ANSWER_KIND` or `SHARD_KIND`."""
    model_digest: str
    option_digest: str


@dataclass(frozen=True)
class Record:
    """A line that was read back: the row that it stands for, and how that row ended."""

    stamp: Stamp
    row: Row
    """With no payload."""
    failure: Failure | None
    fields: Mapping[str, Any]
    """The line's whole JSON object."""

    @property
    def completion(self) -> ChatCompletion | None:
        """The answer. None for an error row, and in an index."""
        response = self.fields.get("response")
        return response.get("body") if isinstance(response, dict) else None

    @property
    def provenance(self) -> Mapping[str, Any]:
        """Empty for a row that failed before it was read, and on the lines of earlier releases."""
        return self.fields.get("provenance") or {}


def is_cut_short(completion: ChatCompletion | None) -> bool:
    """Whether one of the answers ended for want of tokens."""
    choices = completion.get("choices", ()) if completion else ()
    return any(choice.get("finish_reason") == "length" for choice in choices)


def batch_response(completion: ChatCompletion) -> dict[str, Any]:
    """The `response` of an answered row, in OpenAI's Batch format."""
    request_id = "req_" + completion["id"].removeprefix("chatcmpl-")
    return {"status_code": 200, "request_id": request_id, "body": completion}


def format_line(stamp: Stamp, row: Row, fields: Mapping[str, Any], failure: Failure | None) -> bytes:
    """A finished row's line, with its newline. `fields` are those of this kind of job."""
    error = None
    if failure:
        error = {"code": failure.code, "message": f"line {row.line}: {failure.message}", "line": row.line}
    line_id = f"{stamp.kind}_v1_{stamp.model_digest}_{stamp.option_digest}_{row.digest}_{row.line}"
    line = {
        "id": line_id,
        "custom_id": row.id,
        **fields,
        "error": error,
        **unrounded(dict(row.carried or {})),
    }
    if row.order not in ((), (row.line,)):
        line["place"] = row.order
    return encode_line(line)


def encode_line(fields: Mapping[str, Any]) -> bytes:
    """A JSON object as one line, with its newline."""
    text = json.dumps(fields, ensure_ascii=False)
    for separator in _LINE_SEPARATORS:
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"


def parse_line(line: bytes, kind: str) -> Record | None:
    """The record on a line, or None if it is not one of this kind and version."""
    try:
        fields = json.loads(line)
        parts = _ID.fullmatch(fields["id"])
        row_id, error = fields["custom_id"], fields["error"]
        failure = None if error is None else Failure(error["code"], error.get("message", ""))
        order = tuple(map(operator.index, fields.get("place", ())))
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    if parts is None or not isinstance(row_id, str) or (failure and not failure.code):
        return None
    its_kind, model_digest, option_digest, row_digest, input_line = parts.groups()
    if its_kind != kind:
        return None
    stamp = Stamp(kind, model_digest, option_digest)
    return Record(stamp, Row(row_id, int(input_line), row_digest, order=order), failure, fields)


def read_records(path: Path, kind: str) -> Iterator[tuple[int, Record]]:
    """Each line's offset and record. A running job's last line may be partial, and is passed over."""
    offset = 0
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if record := parse_line(line, kind):
                    yield offset, record
                elif line.strip() and (
                    line.endswith(b"\n") or not (offset or could_start_a_line(line, kind))
                ):
                    cause = "is damaged, of another version, or not from this kind of job"
                    raise BatchError(f"line {number} of {path} {cause}")
                offset += len(line)
    except OSError as error:
        raise BatchError(f"cannot read {path}: {error.strerror}") from None


def is_from_a_job(line: bytes) -> bool:
    """Whether a line, which may be torn or of another version, is one of an output or of an index."""
    return any(
        line.startswith(f'{{"id": "{kind}_v'.encode()) or parse_line(line, kind)
        for kind in (ANSWER_KIND, SHARD_KIND)
    )


def could_start_a_line(data: bytes, kind: str) -> bool:
    """Whether `data` could be what an interrupted write left of a line of this kind."""
    opening = f'{{"id": "{kind}_v1_'.encode()
    return opening.startswith(data) or data.startswith(opening)


def order_of(row: Row) -> Order:
    return row.order or (row.line,)


class Ordering:
    """Gives the unfinished rows their order keys among the finished ones."""

    def __init__(self) -> None:
        self.has_moved = False
        """Whether a finished row may no longer be at its position."""
        self.is_reordered = False
        """Whether the stored keys put finished rows in another order than the input does."""
        self._run = -1
        self._previous: Order = ()

    def note_stored(self, stored: Order) -> None:
        """Take in the key on a line of the output."""
        self._run = min(self._run, min(stored) - 1)

    def rewind(self) -> None:
        self._previous = ()

    def pass_finished(self, row: Row, stored: Order) -> None:
        """The input has reached a finished row."""
        self.has_moved |= stored != order_of(row)
        self.is_reordered |= stored <= self._previous
        self._previous = stored

    def next_key(self, row: Row) -> Order:
        """The input has reached an unfinished row."""
        if not self.has_moved:
            return order_of(row)
        return (*self._previous, self._run, *order_of(row))


def sort_key(row: Row, number: int) -> str:
    """Text that sorts into input order, for the row on line `number` of an output.

    d492f83 stored no keys, so the rows of a one-line array tie. Their ids are their positions unless
    they named their own; then the order in which they finished is the best guess left.
    """
    position = int(row.id) if row.id.isdecimal() and len(row.id) < 16 else 0  # so that 16 hex digits hold it
    key = "".join(f"{part + _BIAS:016x}" for part in order_of(row))
    return f"{key} {position:016x} {number:016x}"
