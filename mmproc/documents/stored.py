"""The `page` of a line of pages.jsonl: version 1 of that format, which docs/convert.md describes."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct

from mmproc.errors import BatchError
from mmproc.recipes import Block

VERSION = 1


class Check(Struct, frozen=True):
    """How an answer compares with the page's text layer."""

    words: int
    numbers: int
    """How many of each the layer has."""
    missing: tuple[str, ...]
    added: tuple[str, ...]
    """The words and numbers that the answer left out, and those that the layer lacks."""


class Page(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What was read on a page."""

    version: int
    blank: bool = False
    blocks: tuple[Block, ...] = ()
    doubts: tuple[str, ...] = ()
    """Each reason not to trust it, as a sentence."""
    check: Check | None = None
    retries: int = 0


def to_json(page: Page) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(page)
    return fields


def check_version(fields: Any, row_id: str) -> None:
    version = fields.get("version") if isinstance(fields, dict) else None
    if version != VERSION:
        raise BatchError(f"this mmproc reads version {VERSION} of pages.jsonl, and {row_id!r} has {version}")


def from_json(fields: Any, row_id: str) -> Page:
    try:
        return msgspec.convert(fields, Page)
    except msgspec.ValidationError as error:
        raise BatchError(f"the line of {row_id!r} is damaged ({error}); delete it to resume") from None
