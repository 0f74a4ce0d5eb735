"""The id that a row gives itself."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmproc.batch.rows.row import Unreadable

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
