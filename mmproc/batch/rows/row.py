"""A row of a job: first as its reader gives it, then with an id and a digest."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3
from PIL import Image

from mmproc.protocols.openai.responses import Failure

Order = tuple[int, ...]
"""Where a row stands among the others. Places sort into input order."""


class Unreadable(NamedTuple):
    """Text in an input file that should have been a row."""

    text: str
    cause: str


class ReleasedRow(NamedTuple):
    """How an earlier release read a row that now has another id or value, so that its outputs resume."""

    id: str
    value: Callable[[], Any]
    older: ReleasedRow | None = None
    """How the release before that one read it, if in yet another way."""


class ReleasedCells(NamedTuple):
    """What ae4778e made of a table's row. It is worked out only for a finished row whose digest differs."""

    id: str | None
    """None if it is the same."""
    changed_fields: Callable[[], Mapping[str, Any]]
    """Only those that differ, so that others keep their placed paths and pages. None for one it lacked."""
    kept: Mapping[str, Any]


class RawRow(NamedTuple):
    """What a reader found at one place of the input, not yet checked."""

    line: int
    """Where it starts in a file, or else its place in the input. From 1."""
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
    released: ReleasedRow | None = None
    spare_id: str | None = None
    """Stands in for `default_id` if another file of the input has taken that."""
    released_cells: ReleasedCells | None = None
    document: bytes | None = None
    """A long file that its pages share. The value has only its hash."""


class Row(NamedTuple):
    """A row on its way through a job. Its id is unique in the job."""

    id: str
    line: int
    digest: str
    """Of the row's content, so that the same row saved in another way is still the same."""
    payload: bytes | Failure = b""
    """The pickled row, for a worker; or why there is none."""
    place: Order = ()
    """Empty if its line says it."""
    carried: Mapping[str, Any] | None = None
    """Fields for its line of the output, ready for JSON: the kept cells and its `metadata`."""
    urls: Sequence[str] = ()
    """Its images and videos that have to be downloaded."""
    released: ReleasedRow | None = None
    document: bytes | None = None
    """As in `RawRow`."""

    def without_payload(self) -> Row:
        """All that is needed to write the row's result, which is small enough to keep meanwhile."""
        return self._replace(payload=b"", urls=(), released=None, document=None)


ID_FIELDS = ("custom_id", "id")
_ID_IN_TEXT = re.compile(r'(?:"custom_id"|^\{\s*"id")\s*:\s*"([^"\\]+)"')
# A cache file of `datasets`, and the metadata in a WebDataset.
_RETIRED = re.compile(r"(^|/)cache-[^/]*\.arrow#|(^|#)__[^/]*__(/|$)")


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


def is_retired(row_id: str) -> bool:
    """Whether an earlier release made this row of a file that is no sample. An output may still hold it."""
    return _RETIRED.search(row_id) is not None


def digest_of(value: Any) -> str:
    """16 hex digits that depend on content, but not on key order or on the process."""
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
