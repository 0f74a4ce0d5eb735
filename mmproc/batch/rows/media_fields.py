"""Finds the paths and URLs in a row, in any of the ways that a row can be spelt."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from mmproc.media import is_remote
from mmproc.processing.examples import CONVERSATION_FIELDS, MEDIA_FIELDS

_SOURCE_KEYS = (*MEDIA_FIELDS, "image_url", "video_url", "url", "path")
_CONTAINER_KEYS = ("body", *CONVERSATION_FIELDS, "completion", "content", "value")
_DEEPEST = 8  # body, messages, a message, content, a part, image_url, url, a frame
_NOT_RELATIVE = re.compile(r"/|~|\s*(data:|file:|[a-z][a-z0-9+.-]+://)|[a-z]:/|[\w+/=]{256}", re.IGNORECASE)


def is_relative_path(source: str) -> bool:
    return bool(source) and _NOT_RELATIVE.match(source) is None


def replace_sources(value: Any, replace: Callable[[str], Any], key: str = "body", depth: int = 0) -> Any:
    """A copy of a row in which each path or URL of media is what `replace` makes of it."""
    if isinstance(value, str | os.PathLike):
        return replace(os.fspath(value)) if key in _SOURCE_KEYS else value
    if depth > _DEEPEST:
        return value
    if isinstance(value, list | tuple):
        items = [replace_sources(item, replace, key, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, Mapping):
        return value
    copy = dict(value)
    for name, item in value.items():
        is_endpoint = name == "url" and key == "body"
        if name in _CONTAINER_KEYS or (name in _SOURCE_KEYS and not is_endpoint):
            copy[name] = replace_sources(item, replace, name, depth + 1)
    return copy


def media_urls(row: Any) -> list[str]:
    """The distinct URLs of a row's images and videos. Not its document's, which serves many rows."""
    sources: list[str] = []
    if isinstance(row, Mapping):
        replace_sources({**row, "document": None}, sources.append)
    return list(dict.fromkeys(filter(is_remote, sources)))
