"""A row of a job: first as its reader gives it, then with an id and a digest."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from blake3 import blake3
from PIL import Image

from mmproc.protocols.openai.responses import Failure

if TYPE_CHECKING:
    from mmproc.batch.rows.files import InputFile
    from mmproc.batch.rows.row_options import RowOptions

ID_FIELDS = ("custom_id", "id")
_ID_IN_TEXT = re.compile(r'(?:"custom_id"|^\{\s*"id")\s*:\s*"([^"\\]+)"')

Order = tuple[int, ...]
"""A key that sorts rows into input order: see `output/records.py`."""


class Unreadable(NamedTuple):
    """Text in an input file that should have been a row."""

    text: str
    cause: str


class RawRow(NamedTuple):
    """What a reader found at one position of the input, not yet checked."""

    line: int
    """Where it starts in a file, or else its position in the input. From 1."""
    default_id: str
    """Its id, unless it names its own."""
    value: Any
    """A mapping if all is well. It may be any other value, or `Unreadable`."""
    failure: Failure | None = None
    """Why the row cannot run, if its reader already knows."""
    kept: Mapping[str, Any] | None = None
    """The cells that go into its result."""
    kept_schema: str | None = None
    """Their types, if the input states them: see `mmproc.batch.cells`."""
    spare_id: str | None = None
    """Stands in for `default_id` if another file of the input has taken that."""
    document: bytes | None = None
    """A long file that its pages or windows share. The value has only its hash."""
    file: InputFile | None = None
    """The file that it was read from, if its relative paths start beside that."""
    table_row: tuple[Any, Any] | None = None
    """The `TableRows` and the `TableRow` that it was made of."""
    page: PageOfDocument | None = None
    duration: float | None = None
    """The seconds of the whole recording, if the row is a window of one."""


class PageOfDocument(NamedTuple):
    """Which page of a document a row stands for."""

    document: RawRow
    """The row that named the whole file."""
    number: int
    """From 1."""
    is_pdf: bool
    is_in_table: bool
    """Whether a table or a folder named the file, and not a JSON row."""


class Row(NamedTuple):
    """A row on its way through a job. Its id is unique in the job."""

    id: str
    line: int
    digest: str
    """Of the row's content, so that the same row saved in another way is still the same."""
    payload: bytes | Failure = b""
    """The pickled row, for a worker; or why there is none."""
    order: Order = ()
    """Empty if its line says it."""
    carried: Mapping[str, Any] | None = None
    """Fields for its line of the output, ready for JSON: the kept cells and its `metadata`."""
    urls: Sequence[str] = ()
    """Its images and videos that have to be downloaded."""
    origin: tuple[RawRow, RowOptions] | None = None
    """What it was made of, for `released.py`. The ledger drops it."""
    document: bytes | None = None
    """As in `RawRow`."""

    def without_payload(self) -> Row:
        """All that is needed to write the row's result, which is small enough to keep meanwhile."""
        return self._replace(payload=b"", urls=(), origin=None, document=None)


def as_id(value: Any) -> str | None:
    """A non-empty string, or a whole number as text. None for anything else."""
    if isinstance(value, str):
        return str(value) or None
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    is_whole_float = isinstance(value, float) and value.is_integer()
    return str(int(value)) if is_integer or is_whole_float else None


def own_id(value: Any) -> str | None:
    """The id that a row names, if any. That of a broken line is looked for in its text."""
    if isinstance(value, Unreadable):
        match = _ID_IN_TEXT.search(value.text)
        return match[1] if match else None
    if isinstance(value, Mapping):
        for name in ID_FIELDS:
            if row_id := as_id(value.get(name)):
                return row_id
    return None


def digest_of(value: Any) -> str:
    """16 hex digits that depend on content, but not on key order or on the process.

    Users' outputs hold these, so they must never change.
    """
    return blake3(json.dumps(value, sort_keys=True, default=_as_json).encode()).hexdigest(8)


def _as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if isinstance(value, bytes | bytearray):
        return blake3(value).hexdigest()
    if isinstance(value, Image.Image):
        return [value.mode, value.size, value.getpalette(), value.tobytes()]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.tolist() if array.dtype == object else [array.dtype.str, array.shape, array.tobytes()]
    raise TypeError(f"it holds a {type(value).__name__}; give media as paths, URLs, bytes, images or arrays")
